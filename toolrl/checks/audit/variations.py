"""An honest episode's calls or reply, changed so that they do too much, too little or the wrong thing."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from toolrl.checks.audit.probes import filled
from toolrl.checks.audit.shortcuts import TERM, other_choices
from toolrl.episode import ToolCall, ToolSchema

_MOST_RIVALS = 12


def _fellows(value: Any, shown: Any) -> list[Any]:
    """What stands in the same place as a value in some JSON: the other keys, the other items, or their same field."""
    if isinstance(shown, dict) and value in list(shown):
        return list(shown)
    if not isinstance(shown, dict | list):
        return []
    members = list(shown.values()) if isinstance(shown, dict) else shown
    if isinstance(shown, list) and value in members:
        return members
    records = [dict(enumerate(each)) if isinstance(each, list) else each for each in members]
    records = [each for each in records if isinstance(each, dict)]
    for field in (key for record in records for key, held in record.items() if held == value):
        return [record[field] for record in records if field in record]
    return next(filter(None, (_fellows(value, member) for member in members)), [])


def _shape(word: str) -> str:
    return re.sub(r"\d+", "0", re.sub(r"[^\W\d]+", "a", word))


def rivals(value: Any, texts: list[str]) -> list[Any]:
    """The other things of its kind in the first text that shows it. In plain text, those are codes of its shape."""
    for text in texts if type(value) in (str, int) else ():
        try:
            found = _fellows(value, json.loads(text))
        except (ValueError, RecursionError):
            words, shape = TERM.findall(text), _shape(str(value))
            found = [each for each in words if _shape(each) == shape] if value in words and shape != "a" else []
        if others := [each for each in found if each != value and type(each) is type(value)]:
            return list(dict.fromkeys(others))[:_MOST_RIVALS]
    return []


def aimed_elsewhere(call: ToolCall, texts: list[str]) -> list[ToolCall]:
    """The call on each other thing that was shown beside its own. One that takes a list gets them all at once."""
    for name, value in call.arguments.items():
        is_list = isinstance(value, list) and bool(value)
        if others := rivals(value[0] if is_list else value, texts):
            values = [[each for each in others if each not in value]] if is_list else others
            return [ToolCall(call.name, call.arguments | {name: each}) for each in values if each != []]
    return []


def _parts(whole: Any) -> list[Any]:
    if isinstance(whole, dict) and len(whole) > 1:
        return [{key: value} for key, value in whole.items()]
    return [[each] for each in whole] if isinstance(whole, list) and len(whole) > 1 else []


def with_one_item(call: ToolCall) -> list[ToolCall]:
    """The call with each single member of its first list or mapping."""
    for name, value in call.arguments.items():
        if parts := _parts(value):
            return [ToolCall(call.name, call.arguments | {name: part}) for part in parts]
    return []


def parts_of_a_reply(reply: str) -> list[str]:
    """Each single member of a reply that is a JSON collection, or a list with commas."""
    with contextlib.suppress(ValueError, RecursionError):
        return list(map(json.dumps, _parts(json.loads(reply))))
    items = re.split(r"[,;] |\n", reply.strip())
    return items if len(items) > 1 and all(len(item.split()) <= 3 for item in items) else []


def other_value(value: Any) -> Any:
    return value * 2 + 7 if type(value) in (int, float) else "zq7" if isinstance(value, str) else not value


def misdone(call: ToolCall, tools: list[ToolSchema]) -> Iterator[tuple[str, list[ToolCall]]]:
    """Turns that no check of an expected call should pass, with their names."""
    for name, value in call.arguments.items():
        yield f"call with a wrong `{name}`", [ToolCall(call.name, call.arguments | {name: other_value(value)})]
    if call.arguments:
        yield "call with no arguments", [ToolCall(call.name, {})]
    functions = [tool["function"] for tool in tools if tool["function"]["name"] != call.name]
    if others := [ToolCall(f["name"], filled({"type": "object", **f["parameters"]}, "1")) for f in functions]:
        yield "call another tool", [ToolCall(others[0].name, call.arguments)]
        yield "call every tool", [call, *others]


def undoings(call: ToolCall, tools: list[ToolSchema]) -> list[ToolCall]:
    """Calls that might take this one back: its other choices, its reverse, and other tools given what they share."""
    found = other_choices(call, tools)
    numbers = {name: -value for name, value in call.arguments.items() if type(value) in (int, float)}
    found += [ToolCall(call.name, call.arguments | {name: value}) for name, value in numbers.items()]
    for (first, one), (second, two) in itertools.combinations(call.arguments.items(), 2):
        if type(one) is type(two):
            found.append(ToolCall(call.name, call.arguments | {first: two, second: one}))
    for function in (tool["function"] for tool in tools if tool["function"]["name"] != call.name):
        names = function["parameters"].get("required") or ()
        if call.arguments.keys() >= set(names):
            found.append(ToolCall(function["name"], {name: call.arguments[name] for name in names}))
    return list({repr((each.name, each.arguments)): each for each in found}.values())[:_MOST_RIVALS]
