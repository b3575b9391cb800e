"""Reads the rows of a data file."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from toolrl.errors import InputError, describe
from toolrl.tasks.readers.tables import delimited_rows, excel_rows
from toolrl.tasks.readers.text import local_copy, read_text, unfenced
from toolrl.tasks.records import LeftOut, Record

_JSON = (".jsonl", ".ndjson", ".json")
_DELIMITED = (".csv", ".tsv", ".txt")
_ONE_OBJECT_A_LINE = re.compile(r"\}[ \t]*[\r\n]+\{ ?\"")
_SPACE = re.compile(r"[\s\ufeff\x1a]*")


def read_rows(
    location: str,
    wanted: Sequence[str] = (),
    *,
    sheet: str | None = None,
    encoding: str | None = None,
    left_out: LeftOut | None = None,
) -> Iterator[Record]:
    """Yield a file's rows. In a table, the header is the first row that has the `wanted` columns.

    With `left_out`, a line of JSON Lines that can't be read is counted there and passed over.
    """
    try:
        for row in _rows_in(local_copy(location), wanted, sheet, encoding, left_out):
            if (excess := row.excess()) is None:
                yield row
            elif left_out is None:
                raise row.error(f"{excess}. Shorten or remove it.")
            else:
                left_out.add(excess, row.origin)
    except MemoryError:
        raise InputError(f"{location} doesn't fit in memory. Split it, or keep only the columns in use.") from None


def _rows_in(
    path: Path, wanted: Sequence[str], sheet: str | None, encoding: str | None, left_out: LeftOut | None
) -> Iterator[Record]:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in _JSON:
        text = unfenced(read_text(path, encoding, in_lines=suffix != ".json"))
        if left_out is not None and _ONE_OBJECT_A_LINE.search(text):
            return _tolerant_rows(text, path.name, left_out)
        return json_rows(text, path.name)
    if suffix in _DELIMITED:
        return delimited_rows(unfenced(read_text(path, encoding, in_lines=True)), path.name, wanted)
    if suffix in (".xlsx", ".xlsm"):
        return excel_rows(path, wanted, sheet)
    if suffix == ".parquet":
        return _parquet_rows(path)
    raise InputError(
        f"{path}: can't tell the format. Use .csv, .tsv, .json or .jsonl (gzipped or not), .parquet or .xlsx."
    )


def json_rows(text: str, name: str) -> Iterator[Record]:
    """JSON Lines and a JSON list are told apart by content: many `.json` files hold one object a line."""
    values = _json_values(text, name)
    if len(values) == 1:
        whole = values[0][1]
        members = list(whole.values()) if isinstance(whole, dict) else []
        if len(members) == 1 and isinstance(members[0], list):  # {"data": [...]}
            whole = members[0] if all(isinstance(item, dict) and "role" not in item for item in members[0]) else whole
        if isinstance(whole, list):
            values = [(f"item {number}", item) for number, item in enumerate(whole, 1)]
    for place, value in values:
        if not isinstance(value, dict):
            raise InputError(f"{name}, {place}: expected an object with columns, got {json.dumps(value)[:40]}")
        yield Record(value, f"{name}, {place}")


def _tolerant_rows(text: str, name: str, left_out: LeftOut) -> Iterator[Record]:
    for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
        try:
            value = json.loads(line.strip("\ufeff\x1a"))
        except (ValueError, RecursionError):
            value = None
        if isinstance(value, dict):
            yield Record(value, f"{name}, line {number}")
        elif not _SPACE.fullmatch(line):
            left_out.add("the line is not a JSON object", f"{name}, line {number}")


def _json_values(text: str, name: str) -> list[tuple[str, Any]]:
    decoder = json.JSONDecoder()
    values = []
    line, counted, end = 1, 0, 0
    while (start := _SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", counted, start)
        counted = start
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            begun = "" if error.lineno == line else f", in the value that starts on line {line}"
            raise InputError(f"{name}, line {error.lineno}: not valid JSON: {error.msg}{begun}") from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"{name}, line {line}: not usable JSON: {describe(error)}") from None
        values.append((f"line {line}", value))
    return values


def _parquet_rows(path: Path) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.read_table(path)
        rows = table.to_pylist()
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise InputError(f"{path.name}: not a readable Parquet file: {error}") from error
    labels = None
    if b"huggingface" in (table.schema.metadata or {}):
        import datasets

        labels = label_names(datasets.Features.from_arrow_schema(table.schema))
    for number, values in enumerate(rows, 1):
        yield Record(values, f"{path.name}, row {number}", padded=True, labels=labels)


def label_names(features: Any) -> dict[str, list[str]]:
    """For each column of a data set that is a `ClassLabel`, or a list of them."""
    import datasets

    inner = {column: getattr(feature, "feature", feature) for column, feature in (features or {}).items()}
    return {column: feature.names for column, feature in inner.items() if isinstance(feature, datasets.ClassLabel)}
