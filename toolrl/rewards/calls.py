"""Outcome rewards that judge the calls: by their arguments, or by the rows that a query returns."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import Field

from toolrl.episode import ANY_TOOL, Episode, ExpectedCall, Task, ToolCall, ToolSchema, Turn
from toolrl.errors import ToolError
from toolrl.rewards.base import Grader, OutcomeReward, RewardSpec
from toolrl.rewards.matching import same_json, without_fence
from toolrl.runtime.resources import Resources
from toolrl.runtime.workers.pool import JobError
from toolrl.runtime.workers.sqlite import cell_text
from toolrl.settings import FilePath
from toolrl.tasks.records import Record
from toolrl.tools.sql import Database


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
        if not self.partial and not _could_match(episode.tool_calls, expected):
            return 0.0
        score = match_calls(episode.tool_calls, expected, episode.task.tools or ())
        if self.partial:
            return score / 2 if broken else score
        return float(score > 1 - 1e-9 and not broken)


_MOST_ROWS = 100_000
_NESTED = re.compile(r"'[^']*'|\"[^\"]*\"|\([^()]*\)")


def _is_ordered(sql: str) -> bool:
    while (outer := _NESTED.sub(" ", sql)) != sql:
        sql = outer
    return re.search(r"\border\s+by\b", sql, re.IGNORECASE) is not None


def _comparable(rows: list[list[Any]], ordered: bool) -> object:
    cells = [tuple(float(cell_text(cell)) if isinstance(cell, float) else cell for cell in row) for row in rows]
    return cells if ordered else Counter(cells)


class SqlMatch(RewardSpec):
    """1 for a query with the same rows as the right one. Their order counts if that has an ORDER BY."""

    scopes = ("outcome",)
    is_local = True

    database: FilePath
    column: str = "sql"
    """The task's column with the right query."""
    source: Literal["call", "answer"] = "call"
    """The model's query: the last one that it ran, or its final answer."""
    timeout: float = Field(10.0, gt=0)

    def _right_query(self, task: Task) -> Any:
        return Record(task.columns, task.origin).find(self.column)

    def check_task(self, task: Task) -> str | None:
        return None if isinstance(self._right_query(task), str) else f"it has no query in the column `{self.column}`"

    def _query(self, episode: Episode) -> str | None:
        if self.source == "answer":
            return episode.answer and without_fence(episode.answer)
        ran = (call.arguments.get("query") for call in reversed(episode.tool_calls) if call.succeeded)
        return next((query for query in ran if isinstance(query, str)), None)

    async def open(self, resources: Resources) -> Grader:
        database = Database(resources, self.database, None, self.timeout)

        async def grade(episode: Episode, turn: Turn | None) -> float | None:
            right, written = self._right_query(episode.task), self._query(episode)
            _, expected = await database.query(right, _MOST_ROWS)  # if this fails, the episode is unscored
            try:
                _, found = await database.query(written or "", len(expected))
            except (ToolError, JobError):
                return 0.0
            return float(_comparable(found, _is_ordered(right)) == _comparable(expected, _is_ordered(right)))

        return grade
