"""Questions about any SQLite database, each with the query that answers it."""

import contextlib
import functools
import random
import re
import sqlite3
from collections.abc import Iterator, Sequence
from typing import Any

from toolrl.errors import InputError, suggest
from toolrl.runtime.workers.sqlite import cell_text, connect, quoted
from toolrl.tasks.readers.database import Table, read_tables
from toolrl.tasks.readers.text import local_copy

KINDS = ("lookup", "count", "extreme", "join")
_ROWS_READ = 5000
_LONGEST_VALUE = 40
_TRIES_A_TASK = 20
_WORDINGS = {
    "lookup": (
        "What is the {column} of the {table} with {where} {value}?",
        "Give the {column} of the {table} whose {where} is {value}.",
        "For the {table} with {where} {value}, what is the {column}?",
    ),
    "count": ("How many {table} rows have {where} {value}?", "Count the rows of {table} whose {where} is {value}."),
    "extreme": (
        "What is the {most} {column} in {table} with {where} {value}?",
        "Among the {table} rows whose {where} is {value}, find the {most} {column}.",
    ),
    "join": ("What is the {column} of the {other} of the {table} with {where} {value}?",),
}


def _literal(value: Any) -> str:
    return "'" + value.replace("'", "''") + "'" if isinstance(value, str) else str(value)


def _is_short(value: Any) -> bool:
    return isinstance(value, int | float | str) and 0 < len(str(value).strip()) <= _LONGEST_VALUE


class _Asker:
    """Draws questions about one database."""

    def __init__(self, connection: sqlite3.Connection, tables: dict[str, Table], rng: random.Random) -> None:
        self._connection, self._tables, self._rng = connection, tables, rng
        self._rows = {name: self._read(table) for name, table in tables.items()}
        self._name = functools.cache(self._plainest)

    def _read(self, table: Table) -> list[dict[str, Any]]:
        found = self._connection.execute(f"SELECT * FROM {quoted(table.name)} LIMIT {_ROWS_READ}")
        return [dict(zip(table.columns, row, strict=False)) for row in found]

    def _plainest(self, name: str) -> str:
        """A name without quotes, unless it is a keyword or has odd characters."""
        with contextlib.suppress(sqlite3.Error):
            bare = re.fullmatch(r"[A-Za-z_]\w*", name)
            if bare and self._connection.execute(f"SELECT {name} FROM (SELECT 7 AS {quoted(name)})").fetchone() == (7,):
                return name
        return quoted(name)

    def ask(self, kind: str) -> dict[str, Any] | None:
        """None if the table and row that were drawn don't suit this kind."""
        rng, name = self._rng, self._name
        table = rng.choice(list(self._tables.values()))
        if not self._rows[table.name]:
            return None
        row, column, words = rng.choice(self._rows[table.name]), rng.choice(table.columns), {}
        where = table.key if kind in ("lookup", "join") and table.key else rng.choice(table.columns)
        source, selected, condition = name(table.name), name(column), name(where)
        if kind == "count":
            selected, column = "COUNT(*)", ""
        elif kind == "extreme":
            function, words["most"] = rng.choice((("MAX", "highest"), ("MIN", "lowest")))
            selected = f"{function}({selected})"
        elif kind == "join":
            link, other, target = rng.choice(table.links or [("", "", None)])
            if other not in self._tables or other == table.name or not (target := target or self._tables[other].key):
                return None
            column, words["other"] = rng.choice(self._tables[other].columns), other
            source += f" AS a JOIN {name(other)} AS b ON a.{name(link)} = b.{name(target)}"
            selected, condition = f"b.{name(column)}", f"a.{condition}"
        if column == where or not _is_short(row[where]) or isinstance(row[where], float):
            return None
        if kind in ("count", "extreme") and where == table.key:
            return None
        sql = f"SELECT {selected} FROM {source} WHERE {condition} = {_literal(row[where])}"
        found = self._connection.execute(sql).fetchmany(2)
        if len(found) != 1 or not _is_short(found[0][0]) or (kind == "extreme" and isinstance(found[0][0], str)):
            return None
        if kind == "count" and found[0][0] == 1:  # most values occur once, so a guess would be right
            return None
        words |= {"table": table.name, "column": column, "where": where, "value": _literal(row[where])}
        prompt = rng.choice(_WORDINGS[kind]).format(**words)
        return {"prompt": prompt, "answer": cell_text(found[0][0]), "sql": sql, "kind": kind}


def generate(
    count: int, seed: int, database: str, tables: list[str] | None = None, kinds: Sequence[str] = KINDS
) -> Iterator[dict[str, Any]]:
    """No query is asked for twice, so none is both trained on and held out. A small database gives fewer."""
    if unknown := next((kind for kind in kinds if kind not in KINDS), None):
        raise InputError(f"The `sql` generator has no kind `{unknown}`. {suggest(unknown, KINDS)}")
    path, rng = local_copy(database), random.Random(seed)
    described = read_tables(path, tables)
    with contextlib.closing(connect(path)) as connection:
        asker, asked = _Asker(connection, described, rng), set()
        for _ in range(count * _TRIES_A_TASK):
            if (task := asker.ask(rng.choice(kinds))) and task["sql"] not in asked:
                asked.add(task["sql"])
                yield task
