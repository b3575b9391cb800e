"""Calls that a log holds as text: in tags, as JSON, as Python or in ReAct's form."""

import re
from typing import Any

from toolrl.episode import ToolCall, ToolSchema
from toolrl.tasks.function_calls import ARGUMENT_KEYS, looks_like_call
from toolrl.tasks.logs.messages import read_call
from toolrl.tasks.logs.values import Unusable, decoded, first_of, listed, tagged, unpacked
from toolrl.tasks.python_calls import CALLS_START, read_calls

Calls = list[tuple[Any, ToolCall]]
_TAGS = ("tool_call", "TOOLCALL", "tool_calls", "function_call")
_OTHER_CALL = re.compile(
    r"<functioncall>|<function=|\[TOOL_CALLS]|<\|python_tag\|>|<invoke name=|<start_function_call>|to=functions\."
    r"|<.?tool.calls?.begin|```tool_(?:code|call)"
)
_ACTION = re.compile(r"^Action: *(.+?)\s*^Action Input: *(.*)", re.MULTILINE | re.DOTALL)
_FINAL_ANSWER = re.compile(r"\A(?:Thought:.*?\n\s*)?Final Answer:", re.DOTALL)
_FENCED = re.compile(r"```\w*\s(.*)```", re.DOTALL)


def _in_tags(text: str) -> tuple[str, Calls]:
    calls: Calls = []
    for tag in _TAGS:
        text, insides = tagged(tag, text)
        for inside in insides:
            calls += _in_python(inside) or map(read_call, listed(decoded(inside, "a call is not valid JSON")))
    return text, calls


def _in_python(text: str) -> Calls:
    if not CALLS_START.match(text):
        return []
    try:
        return [(None, ToolCall(*each)) for each in read_calls(text)]
    except ValueError:
        raise Unusable("a call in brackets, as in [name(a=1)], can't be read") from None


def _in_json(text: str, names: list[str] | None) -> Calls:
    """An answer may be JSON too, so it must name a known tool, or else have a name and arguments."""
    found = unpacked(text)
    items = listed(found.get("tool_calls", found) if isinstance(found, dict) else found)
    functions = [item.get("function", item) if isinstance(item, dict) else None for item in items]

    def is_call(function: Any) -> bool:
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            return False
        has_arguments = first_of(function, *ARGUMENT_KEYS) is not None
        return has_arguments if names is None else function["name"] in names and (has_arguments or len(function) == 1)

    return list(map(read_call, items)) if all(map(is_call, functions)) else []


def _in_react(name: str, given: str, tools: list[ToolSchema] | None) -> Calls:
    """The input of a tool with one argument may be bare text."""
    if re.search(r"^(?:Observation|Action):", given, re.MULTILINE):
        raise Unusable("a reply holds several of ReAct's steps, which can't be read")
    arguments = unpacked(given)
    own = [tool["function"]["parameters"] for tool in tools or () if tool["function"]["name"] == name]
    declared = [argument for parameters in own for argument in parameters.get("properties", ())]
    if not isinstance(arguments, dict) and len(declared) == 1:
        arguments = {declared[0]: given.strip().strip('"')}
    if not isinstance(arguments, dict):
        raise Unusable("an `Action Input` of ReAct can't be read")
    return [(None, ToolCall(name, arguments))]


def split_written_calls(text: str, tools: list[ToolSchema] | None, has_calls: bool) -> tuple[str, Calls]:
    """What an assistant's text says, and what it calls. `has_calls` says whether its message has others."""
    names = None if tools is None else [tool["function"]["name"] for tool in tools]
    text, calls = _in_tags(text.split("</think>", 1)[-1])
    if _OTHER_CALL.search(text):
        raise Unusable("a call is written in a format that can't be read")
    bare = re.sub(r"<\|tool_call_(?:start|end)\|>", "", text).strip()
    if whole := _in_python(bare):
        return "", calls + whole
    if calls or has_calls:
        return text, calls
    bare = fenced[1].strip() if (fenced := _FENCED.fullmatch(bare)) else bare
    is_python = bare.partition("(")[0] in (names or ()) and bare.endswith(")")
    if whole := _in_python(f"[{bare}]") if is_python else _in_json(bare, names):
        return "", whole
    if action := _ACTION.search(text):
        return text[: action.start()].strip().removeprefix("Thought:"), _in_react(action[1], action[2], tools)
    if looks_like_call(text, names or []):
        raise Unusable("a reply looks like a call written as text, which can't be read")
    return _FINAL_ANSWER.sub("", text), []
