"""Compares a function-calling task's calls with the expected ones."""

import re
from collections import Counter
from typing import Any

from toolrl.episode import Episode, ExpectedCall, Task, ToolCall
from toolrl.rewards.base import OutcomeReward, RewardSpec
from toolrl.rewards.matching import same_json


def _standard(value: Any) -> Any:
    """Text without the case, spaces and punctuation that BFCL also ignores. Marks inside numbers stay."""
    if isinstance(value, str):
        return re.sub(r"[ _]|(?<!\d)[.,/*^]|[-.,/*^](?!\d)", "", value).casefold().replace("'", '"')
    if isinstance(value, list):
        return [_standard(item) for item in value]
    return {key: _standard(item) for key, item in value.items()} if isinstance(value, dict) else value


def _argument_credit(call: ToolCall, expected: ExpectedCall) -> float:
    """From 0 to 1: the overlap of argument names, plus a point for each right value, over the most there could be."""
    given = call.arguments.keys()
    wanted = expected.accepted.keys() - (expected.optional - given)
    names = len(given & wanted) / len(given | wanted) if given | wanted else 1.0
    read = _standard if expected.loose else lambda value: value
    values = sum(
        any(same_json(read(call.arguments[name]), read(value)) for value in expected.accepted[name])
        for name in given & wanted
    )
    return (names + values) / (1 + len(wanted))


def match_calls(calls: list[ToolCall], expected: list[ExpectedCall]) -> float:
    """The correctness reward of arXiv 2504.13958, scaled to run from 0 to 1. Order doesn't matter."""
    from scipy.optimize import linear_sum_assignment

    if not calls or not expected:
        return float(not calls and not expected)
    made, wanted = Counter(call.name for call in calls), Counter(call.name for call in expected)
    names = (made & wanted).total() / (made | wanted).total()
    worth = [1 + len(each.accepted.keys() - each.optional) for each in expected]
    credit = [
        [points * _argument_credit(call, each) if call.name == each.name else 0.0 for call in calls]
        for each, points in zip(expected, worth, strict=True)
    ]
    pairs = zip(*linear_sum_assignment(credit, maximize=True), strict=True)
    return (names + sum(credit[row][column] for row, column in pairs)) / (1 + sum(worth))


class CallMatch(OutcomeReward):
    """From 0 to 1 for the expected names, arguments and values. As a check, only all of them will do."""

    partial: bool = True
    """Give partial credit."""

    def as_check(self) -> RewardSpec:
        return self.model_copy(update={"partial": False})

    def check_task(self, task: Task) -> str | None:
        return "it has no expected calls. Name their column in `tasks.calls`" if task.expected_calls is None else None

    def score(self, episode: Episode) -> float:
        expected = episode.task.expected_calls or []
        broken = any(turn.malformed or turn.cut_off for turn in episode.turns)
        if not expected:  # a broken call or an empty reply is no way to decline
            return float(not episode.tool_calls and not broken and bool(episode.answer))
        if episode.task.logged:  # words that are cut off after the calls don't undo them
            broken = any(turn.malformed for turn in episode.turns)
        score = match_calls(episode.tool_calls, expected)
        if self.partial:
            return score / 2 if broken else score
        return float(score > 1 - 1e-9 and not broken)
