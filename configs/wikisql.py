"""WikiSQL: a question about one table. The world runs the model's query, and compares its result with the answer."""

import json
import random
import tarfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal

Aggregate = Literal["max", "min", "count", "sum", "avg"]
Value = float | str

_REDUCE: dict[str, Callable[[list[Any]], Value]] = {
    "max": max,
    "min": min,
    "count": len,
    "sum": sum,
    "avg": lambda cells: sum(cells) / len(cells),
}


def _value(cell: object) -> Value:
    """Cells compare as numbers where they can, and else without case."""
    text = str(cell).strip().lower()
    try:
        return text if text.isalpha() else float(text.replace(",", ""))  # `Nan` is a name
    except ValueError:
        return text


def _plain(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


def _fits(cell: Value, sign: str, wanted: Value) -> bool:
    if not sign:
        return cell == wanted
    return isinstance(cell, float) and isinstance(wanted, float) and (cell > wanted if sign == ">" else cell < wanted)


def _select(rows: list[list[Value]], column: int, conditions: list[tuple[int, str, Value]]) -> list[Value]:
    for at, sign, wanted in conditions:
        rows = [row for row in rows if _fits(row[at], sign, wanted)]
    return [row[column] for row in rows]


def _same(found: list[Any], answer: list[Any]) -> bool:
    def texts(cells: list[Any]) -> list[str]:
        return sorted(each if isinstance(each, str) else f"{each:.3f}" for each in map(_value, cells))

    return texts(found) == texts(answer)


class Table:
    """One instance an episode. It ends with the first query."""

    def __init__(self, header: list[str], rows: list[list[Value]]) -> None:
        self._header = header
        self._rows = rows
        self.found: list[Value] = []
        self.done = False

    def _place(self, column: str) -> int:
        """Copies of the tables differ in their spaces and marks, so those count only to tell two columns apart."""
        if column.lower() in self._header:
            return self._header.index(column.lower())
        if (name := _plain(column)) not in (names := list(map(_plain, self._header))):
            raise LookupError(f"there is no column {column}")
        return names.index(name)

    def query(self, column: str, where: dict[str, str], aggregate: Aggregate | None = None) -> list[Value]:
        """Get a column of the rows that match. A value may start with > or <."""
        self.done = True
        conditions = []
        for name, text in where.items():
            sign = text[0] if text.startswith((">", "<")) else ""
            conditions.append((self._place(name), sign, _value(text.removeprefix(sign))))
        cells = _select(self._rows, self._place(column), conditions)
        self.found = [_REDUCE[aggregate](cells)] if aggregate and cells else cells
        return self.found

    def score(self, expected: list[Value]) -> bool:
        return _same(self.found, expected)


def _rows(source: str, name: str) -> list[dict[str, Any]]:
    import fsspec

    from toolrl import local_copy

    if Path(source).is_dir():
        with fsspec.open(f"{source}/{name}*", compression="infer", expand=True) as file:
            return list(map(json.loads, file))
    with tarfile.open(local_copy(source)) as archive:
        return list(map(json.loads, archive.extractfile(f"data/{name}") or ()))


def tasks(count: int, seed: int, source: str, split: str) -> Iterator[dict[str, Any]]:
    """`source` is the official archive, or a folder with its files. The gold query gives the answer, and is dropped.

    A question is left out if its query matches no row, or misses an answer that the file states.
    """
    tables = {table["id"]: table for table in _rows(source, f"{split}.tables.jsonl")}
    for table in tables.values():
        table["header"] = [name.lower() for name in table["header"]]
        table["rows"] = [list(map(_value, row)) for row in table["rows"]]
    rows = _rows(source, f"{split}.jsonl")
    for row in random.Random(seed).sample(rows, len(rows)):  # an evaluation takes the first ones
        table, sql = tables[row["table_id"]], row["sql"]
        conditions = [(at, ("", ">", "<")[sign], _value(value)) for at, sign, value in sql["conds"]]
        if not (cells := _select(table["rows"], sql["sel"], conditions)):
            continue
        try:
            expected = [list(_REDUCE.values())[sql["agg"] - 1](cells)] if sql["agg"] else cells
        except TypeError:  # a sum of texts
            continue
        if _same(expected, row.get("answer", expected)):
            prompt = f"Columns: {' | '.join(table['header'])}\n{row['question']}"
            yield {"prompt": prompt, "header": table["header"], "rows": table["rows"], "expected": expected}
