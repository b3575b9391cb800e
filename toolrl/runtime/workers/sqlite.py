"""Read-only SQLite queries. They run in a worker, because one SQL function call can't be interrupted."""

import contextlib
import re
import sqlite3
from pathlib import Path
from typing import Any

from toolrl.runtime.faults import is_outage

_LARGEST_VALUE = 1_000_000
_MOST_MEMORY = 512 * 2**20
_READING = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_RECURSIVE, sqlite3.SQLITE_FUNCTION)
_DESCRIBING = ("table_info", "foreign_key_list")


def connect(database: str | Path) -> sqlite3.Connection:
    return sqlite3.connect(f"{Path(database).absolute().as_uri()}?mode=ro", uri=True)


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def table_names(connection: sqlite3.Connection) -> list[str]:
    found = connection.execute("SELECT name FROM sqlite_master WHERE type IN ('table', 'view') ORDER BY name")
    return [name for (name,) in found if not name.startswith("sqlite_")]


def query(database: str, sql: str, most_rows: int, tables: list[str] | None = None) -> dict[str, Any]:
    """`columns` and up to `most_rows` + 1 `rows`, or an `error`."""
    with contextlib.closing(connect(database)) as connection:
        hidden = {name.lower() for name in table_names(connection)} - {name.lower() for name in tables or ()}
        hidden = hidden | {"sqlite_master", "sqlite_schema"} if tables else set()
        # A listed view may read any table. A WITH clause could pose as one, so then none may.
        views = set() if re.search(r"\bwith\b", sql, re.IGNORECASE) else {name.lower() for name in tables or ()}

        def authorize(action: int, first: str | None, second: str | None, schema: str | None, view: str | None) -> int:
            if action == sqlite3.SQLITE_READ and (view or "").lower() in views:
                allowed = True
            elif action == sqlite3.SQLITE_PRAGMA:
                allowed = (first or "").lower() in _DESCRIBING and (second or "").lower() not in hidden
            else:
                allowed = (first or "").lower() not in hidden if action == sqlite3.SQLITE_READ else action in _READING
            return sqlite3.SQLITE_OK if allowed else sqlite3.SQLITE_DENY

        connection.executescript(f"PRAGMA temp_store = MEMORY; PRAGMA hard_heap_limit = {_MOST_MEMORY}")
        connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, _LARGEST_VALUE)
        connection.text_factory = lambda data: data.decode(errors="replace")
        connection.set_authorizer(authorize)
        try:
            cursor = connection.execute(sql)
            rows = cursor.fetchmany(most_rows + 1)
        except (sqlite3.Error, ValueError, MemoryError) as error:
            if is_outage(error):
                raise
            denied = getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_AUTH
            return {
                "error": "not allowed: only SELECT on the listed tables" if denied else str(error) or "out of memory"
            }
        if cursor.description is None:
            return {"error": "the query is empty"}
        cells = [[f"<{len(cell)} bytes>" if isinstance(cell, bytes) else cell for cell in row] for row in rows]
        return {"columns": [column[0] for column in cursor.description], "rows": cells}


def cell_text(cell: Any) -> str:
    return "NULL" if cell is None else f"{cell:.12g}" if isinstance(cell, float) else str(cell)
