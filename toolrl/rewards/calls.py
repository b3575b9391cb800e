"""An outcome reward that judges the calls by their names, arguments and order."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from toolrl.episode import ANY_TOOL, Episode, ExpectedCall, Task, ToolCall, ToolSchema, Turn
from toolrl.rewards.base import OutcomeReward, RewardSpec
from toolrl.rewards.matching import contains, same_json, without_defaults
from toolrl.runtime.workers.jobs import as_text
from toolrl.tasks.function_calls import looks_like_call


def _standard(value: Any) -> Any:
    """Text without the case, spaces and punctuation that BFCL also ignores. Marks inside numbers stay."""
    if isinstance(value, str):
        return re.sub(r"[ _]|(?<!\d)[.,/*^]|[-.,/*^](?!\d)", "", value).casefold().replace("'", '"')
    if isinstance(value, list):
        return [_standard(item) for item in value]
    return {key: _standard(item) for key, item in value.items()} if isinstance(value, dict) else value


def _has_its_type(value: Any, schema: Any) -> bool:
    """BFCL takes 5 for a float but not 5.0 for an integer, and "" only for a string."""
    kind = schema.get("type") if isinstance(schema, dict) else None
    if isinstance(value, list) and kind == "array":
        return all(_has_its_type(item, schema.get("items")) for item in value)
    return not (kind == "integer" and isinstance(value, float)) and (value != "" or kind in (None, "string"))


def _argument_credit(call: ToolCall, expected: ExpectedCall, properties: dict[str, Any]) -> float:
    """From 0 to 1: the overlap of argument names, plus a point for each right value, over the most there could be."""
    given = call.arguments.keys()
    wanted = expected.accepted.keys() - (expected.optional - given)
    names = len(given & wanted) / len(given | wanted) if given | wanted else 1.0
    read = _standard if expected.loose else lambda value: value
    values = sum(
        any(same_json(read(call.arguments[name]), read(value)) for value in expected.accepted[name])
        for name in given & wanted
        if not expected.loose or _has_its_type(call.arguments[name], properties.get(name))
    )
    return (names + values) / (1 + len(wanted))


def match_calls(calls: list[ToolCall], expected: list[ExpectedCall], tools: Sequence[ToolSchema] = ()) -> float:
    """The correctness reward of arXiv 2504.13958, scaled to run from 0 to 1. Order doesn't matter."""
    from scipy.optimize import linear_sum_assignment

    if not calls or not expected:
        return float(not calls and not expected)
    if expected[0].name == ANY_TOOL:
        return 1.0
    schemas = {tool["function"]["name"]: tool["function"]["parameters"].get("properties", {}) for tool in tools}
    made, wanted = Counter(call.name for call in calls), Counter(call.name for call in expected)
    names = (made & wanted).total() / (made | wanted).total()
    worth = [1 + len(each.accepted.keys() - each.optional) for each in expected]
    credit = [
        [points * _argument_credit(call, each, schemas.get(each.name, {})) * (call.name == each.name) for call in calls]
        for each, points in zip(expected, worth, strict=True)
    ]
    pairs = zip(*linear_sum_assignment(credit, maximize=True), strict=True)
    return (names + sum(credit[row][column] for row, column in pairs)) / (1 + sum(worth))


def _could_match(calls: list[ToolCall], expected: list[ExpectedCall]) -> bool:
    """A quick test of the names alone, as search checks thousands of calls."""
    return expected[0].name == ANY_TOOL or all(
        any(call.name == each.name and call.arguments.keys() <= each.accepted.keys() for each in expected)
        for call in calls
    )


def compared_calls(episode: Episode) -> tuple[list[ToolCall], list[ExpectedCall]]:
    """Its own and the expected ones, both without arguments that state their defaults. BFCL has a rule of its own."""
    expected = episode.task.expected_calls or []
    tools = episode.tools or episode.task.tools or ()
    if any(each.loose for each in expected):
        return episode.tool_calls, expected
    plain = [ExpectedCall.of(without_defaults(each.as_call(), tools)) for each in expected]
    return [without_defaults(call, tools) for call in episode.tool_calls], plain


def _values(value: Any) -> list[Any]:
    if isinstance(value, dict | list):
        return [each for member in (value.values() if isinstance(value, dict) else value) for each in _values(member)]
    return [] if value in (None, "") or isinstance(value, bool) else [value]


def is_too_early(episode: Episode) -> bool:
    """Whether a call passes a value that the log got only from a result, before the episode had that result."""
    said = " ".join(str(message["content"]) for message in episode.opening or episode.task.messages)
    logged_results = ""
    learned = []
    for turn in episode.task.logged or ():
        values = [value for call in turn.calls for value in _values(call.arguments)]
        passed_earlier = as_text([c.arguments for c in _calls_before(episode.task.logged or [], turn)])
        learned += [v for v in values if contains(logged_results, v) and not contains(f"{said} {passed_earlier}", v)]
        logged_results += "".join(f" {call.result or ''}" for call in turn.calls)
    results = ""
    for turn in episode.turns if learned else ():
        values = [value for call in turn.tool_calls for value in _values(call.arguments)]
        if any(value in learned and not contains(results, value) for value in values):
            return True
        results += "".join(f" {call.result or ''}" for call in turn.tool_calls)
    return False


def _calls_before(turns: list[Turn], turn: Turn) -> list[ToolCall]:
    return [call for each in itertools.takewhile(lambda each: each is not turn, turns) for call in each.calls]


class CallMatch(OutcomeReward):
    """From 0 to 1 for the expected names, arguments and values. As a check, only all of them will do."""

    partial: bool = True
    """Give partial credit."""
    favour_calls: bool = False
    """Making no call earns 0 where that is right and -1 where it is wrong, so that never calling doesn't pay."""

    def as_check(self) -> RewardSpec:
        return self.model_copy(update={"partial": False, "favour_calls": False})

    def check_task(self, task: Task) -> str | None:
        return "it has no expected calls. Name their column in `tasks.calls`" if task.expected_calls is None else None

    def score(self, episode: Episode) -> float:
        calls, expected = compared_calls(episode)
        tools = episode.tools or episode.task.tools or ()
        broken = any(turn.malformed or turn.cut_off for turn in episode.turns)
        if self.favour_calls and not (calls and expected):
            return -1.0 if expected else 0.0
        if not expected:  # a broken call, one without its tags or an empty reply is no way to decline
            names = [tool["function"]["name"] for tool in tools]
            return float(
                not (calls or broken) and bool(episode.answer) and not looks_like_call(episode.answer or "", names)
            )
        if not self.partial and not _could_match(calls, expected):
            return 0.0
        if episode.task.logged:  # words that are cut off after the calls don't undo them
            broken = any(turn.malformed for turn in episode.turns) or is_too_early(episode)
        score = match_calls(calls, expected, episode.task.tools or ())
        if self.partial:
            return score / 2 if broken else score
        return float(score > 1 - 1e-9 and not broken)
