"""The tables of a SQLite file that a recipe names."""

import contextlib
import sqlite3
from dataclasses import dataclass
from pathlib import Path

from toolrl.errors import InputError, suggest
from toolrl.runtime.workers.sqlite import connect, quoted, table_names


@dataclass(frozen=True)
class Table:
    """A table's columns and keys."""

    name: str
    columns: list[str]
    key: str | None  # Its primary key, if that is one column.
    links: list[tuple[str, str, str | None]]  # Each foreign key's column, the table it points to, and the column there.


def read_tables(path: Path, wanted: list[str] | None = None) -> dict[str, Table]:
    try:
        with contextlib.closing(connect(path)) as connection:
            names = table_names(connection)
            if missing := next((name for name in wanted or () if name not in names), None):
                raise InputError(f"{path.name} has no table `{missing}`. {suggest(missing, names)}")
            tables = {name: _table(connection, name) for name in wanted or names}
    except sqlite3.Error as error:
        raise InputError(f"{path} is not a SQLite database that can be read: {error}") from error
    if not tables:
        raise InputError(f"{path} has no tables.")
    return tables


def _table(connection: sqlite3.Connection, name: str) -> Table:
    columns = connection.execute(f"PRAGMA table_info({quoted(name)})").fetchall()
    keys = [column[1] for column in columns if column[5]]
    links = [(link[3], link[2], link[4]) for link in connection.execute(f"PRAGMA foreign_key_list({quoted(name)})")]
    return Table(name, [column[1] for column in columns], keys[0] if len(keys) == 1 else None, links)
