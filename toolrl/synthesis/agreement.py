"""The calls on which a teacher's samples agree."""

import json
from collections import Counter
from typing import Any

from toolrl.episode import ToolCall
from toolrl.rewards.matching import same_json


def _sorted(calls: list[ToolCall]) -> list[ToolCall]:
    return sorted(calls, key=lambda call: (call.name, json.dumps(call.arguments, sort_keys=True).casefold()))


def _one_value(request: str, values: list[Any]) -> list[Any]:
    """A list of that value, or an empty one. Texts that differ only in case are settled by the request's spelling."""
    if all(same_json(value, values[0]) for value in values):
        return values[:1]
    is_one_text = all(isinstance(value, str) for value in values) and len({v.casefold() for v in values}) == 1
    return [value for value in values if value in request][:1] if is_one_text else []


def agreed_calls(request: str, samples: list[list[ToolCall]]) -> list[ToolCall] | None:
    """None if they differ in a tool or a value. An argument that most of them leave out is left out.

    To ask for whole calls alike would keep only the requests with few arguments, and so starve some tools.
    """
    lined_up = [_sorted(calls) for calls in samples]
    if len({tuple(call.name for call in calls) for calls in lined_up}) != 1:
        return None
    agreed: dict[int, ToolCall] = {}
    for versions in zip(*lined_up, strict=True):
        votes, arguments = Counter(name for call in versions for name in call.arguments), {}
        for name in (name for name, count in votes.items() if 2 * count > len(samples)):
            if not (found := _one_value(request, [c.arguments[name] for c in versions if name in c.arguments])):
                return None
            arguments[name] = found[0]
        agreed[id(versions[0])] = ToolCall(versions[0].name, arguments)
    return [agreed[id(call)] for call in samples[0]]
