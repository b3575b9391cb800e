"""Compares what the model's query returns with what the right one does."""

import re
from collections import Counter
from typing import Any, Literal

from pydantic import Field

from toolrl.episode import Episode, Task, Turn
from toolrl.rewards.base import Grader, RewardSpec
from toolrl.rewards.matching import without_fence
from toolrl.settings import FilePath
from toolrl.tasks.rows import Row
from toolrl.tools.base import ToolError
from toolrl.tools.resources import Resources
from toolrl.tools.sql import Database
from toolrl.workers.pool import JobError
from toolrl.workers.sqlite import cell_text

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

    database: FilePath
    column: str = "sql"
    """The task's column with the right query."""
    source: Literal["call", "answer"] = "call"
    """The model's query: the last one that it ran, or its final answer."""
    timeout: float = Field(10.0, gt=0)

    def _right_query(self, task: Task) -> Any:
        return Row(task.columns, task.origin).find(self.column)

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
