"""An outcome reward that judges a query by the rows that it returns."""

import re
from collections import Counter
from typing import Any, Literal

from pydantic import Field

from toolrl.episode import Episode, Task, Turn
from toolrl.errors import ToolError
from toolrl.rewards.base import Grader, RewardSpec
from toolrl.rewards.matching import without_fence
from toolrl.runtime.faults import Unavailable
from toolrl.runtime.resources import Resources
from toolrl.runtime.workers.pool import JobError
from toolrl.runtime.workers.sqlite import cell_text
from toolrl.settings import FilePath
from toolrl.tasks.records import Record
from toolrl.tools.sql import Database

Row = tuple[Any, ...]
_MOST_ROWS = 100_000
_NESTED = re.compile(r"'[^']*'|\"[^\"]*\"|--[^\n]*|/\*.*?\*/|\([^()]*\)", re.DOTALL)
_ENDING = re.compile(r"(?:\blimit\s+(\d+)(?:\s*(,|offset)\s*(\d+))?\s*)?(?:;\s*)?\Z", re.IGNORECASE)


def _outermost(sql: str) -> str:
    """With its strings, comments and brackets blanked out. Positions stay as they are."""
    while (outer := _NESTED.sub(lambda found: " " * len(found[0]), sql)) != sql:
        sql = outer
    return sql


async def _rows(database: Database, sql: str, most: int = _MOST_ROWS) -> list[Row]:
    _, rows = await database.query(sql, most)
    return [tuple(float(cell_text(cell)) if isinstance(cell, float) else cell for cell in row) for row in rows]


async def _differs_only_in_ties(database: Database, right: str, found: list[Row]) -> bool:
    """Runs the right query with its ties broken each way. A tie ends where the two have given the same rows."""
    ending = _ENDING.search(_outermost(right))
    assert ending is not None
    skipped = int(ending[1] if ending[2] == "," else ending[3] or 0)
    ordinals = range(1, len(found[0]) + 1)
    rising, falling = [
        await _rows(database, right[: ending.start()] + "\n" + "".join(f", {n} {way}" for n in ordinals))
        for way in ("ASC", "DESC")
    ]
    start = 0
    balance: Counter[Row] = Counter()
    for end, (up, down) in enumerate(zip(rising, falling, strict=True), 1):
        balance.update([up])
        balance.subtract([down])
        for row in (each for each in {up, down} if not balance[each]):
            del balance[row]
        if not balance:
            if not Counter(found[max(0, start - skipped) : max(0, end - skipped)]) <= Counter(rising[start:end]):
                return False
            start = end
    return start >= skipped + len(found)


class SqlMatch(RewardSpec):
    """1 for a query with the same rows as the right one. Their order counts as far as its ORDER BY fixes it."""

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
            expected = await _rows(database, right)  # if this fails, the episode is unscored
            try:
                found = await _rows(database, written or "", len(expected))
                if not re.search(r"\border\s+by\b", _outermost(right), re.IGNORECASE):
                    return float(Counter(found) == Counter(expected))
                if found == expected or [*map(len, found)] != [*map(len, expected)]:
                    return float(found == expected)
                return float(await _differs_only_in_ties(database, right, found))
            except Unavailable:
                raise
            except (ToolError, JobError):
                return 0.0

        return grade
