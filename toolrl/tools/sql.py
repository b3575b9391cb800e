"""A SQLite database, read-only, as a tool."""

from typing import Any

from pydantic import Field

from toolrl.episode import Task
from toolrl.errors import ToolError
from toolrl.runtime.resources import Resources, inspect_ref
from toolrl.runtime.workers.sqlite import cell_text
from toolrl.settings import FilePath
from toolrl.tasks.readers.database import read_tables
from toolrl.tasks.readers.text import local_copy
from toolrl.tools.base import Tool, ToolSpec, one_text

_WORKERS = 8


class Database:
    """A SQLite file, queried in workers."""

    def __init__(self, resources: Resources, location: str, tables: list[str] | None, timeout: float) -> None:
        path = local_copy(location)
        self.tables = read_tables(path, tables)
        self.pool = resources.workers("toolrl.runtime.workers.sqlite:query", _WORKERS)
        self._settings = {"database": str(path), "tables": tables}
        self._timeout = timeout

    async def query(self, sql: str, most_rows: int) -> tuple[list[str], list[list[Any]]]:
        """Gives one row too many if there are more."""
        arguments = self._settings | {"sql": sql, "most_rows": most_rows}
        reply = await self.pool.run("call", self._timeout, arguments=arguments)
        if "error" in reply:
            raise ToolError(reply["error"])
        return reply["columns"], reply["rows"]


class Sql(ToolSpec):
    """Runs read-only queries on a SQLite file."""

    is_local = True
    knows_its_writes = True

    database: FilePath
    """The file, or its URL."""
    tables: list[str] | None = Field(None, min_length=1)
    """The only tables that the model is told of and may read."""
    max_rows: int = Field(20, ge=1)

    async def open(self, resources: Resources) -> list[Tool]:
        database = Database(resources, self.database, self.tables, self.timeout)
        await inspect_ref(database.pool, "load")

        async def run(arguments: dict[str, Any], task: Task) -> str:
            columns, rows = await database.query(arguments["query"], self.max_rows)
            if len(rows) == len(columns) == 1:
                return cell_text(rows[0][0])
            lines = [" | ".join(map(cell_text, row)) for row in (columns, *rows[: self.max_rows])]
            more = [f"[only the first {self.max_rows} rows]"] if len(rows) > self.max_rows else []
            return "\n".join(lines + more) if rows else "No rows."

        tables = " ".join(f"{table.name}({', '.join(table.columns)})" for table in database.tables.values())
        return [Tool("sql", f"Run a SQLite query. Tables: {tables}", one_text("query"), run, keeps_time=True)]
