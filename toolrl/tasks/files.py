"""Reads the rows of a data file, whatever its format and encoding."""

import codecs
import gzip
import json
import re
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from toolrl.errors import InputError, describe
from toolrl.tasks.download import local_copy
from toolrl.tasks.rows import Row
from toolrl.tasks.tables import delimited_rows, excel_rows

_JSON = (".jsonl", ".ndjson", ".json")
_DELIMITED = (".csv", ".tsv", ".txt")
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_SPACE = re.compile(r"[\s\ufeff\x1a]*")


def read_rows(
    location: str, wanted: Sequence[str] = (), *, sheet: str | None = None, encoding: str | None = None
) -> Iterator[Row]:
    """Yield a file's rows. In a table, the header is the first row that has the `wanted` columns."""
    path = local_copy(location)
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in _JSON:
        return json_rows(read_text(path, encoding), path.name)
    if suffix in _DELIMITED:
        return delimited_rows(read_text(path, encoding), path.name, wanted)
    if suffix in (".xlsx", ".xlsm"):
        return excel_rows(path, wanted, sheet)
    if suffix == ".parquet":
        return _parquet_rows(path)
    raise InputError(
        f"{path}: can't tell the format. Use .csv, .tsv, .json or .jsonl (gzipped or not), .parquet or .xlsx."
    )


def read_text(path: Path, encoding: str | None = None) -> str:
    try:
        data = path.read_bytes()
        if data.startswith(b"\x1f\x8b"):
            data = gzip.decompress(data)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path}: can't be read: {describe(error)}") from error
    if data.startswith(b"PK\x03\x04"):
        raise InputError(f"{path.name} is a zip archive or an Excel workbook. If it is a workbook, name it .xlsx.")
    encoding = encoding or _detect_encoding(data)
    try:
        return data.decode(encoding).removeprefix("\ufeff")
    except LookupError:
        raise InputError(f"{path.name}: there is no encoding called `{encoding}`.") from None
    except UnicodeError as error:
        line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise InputError(
            f"{path.name}, line {line}: the text is not valid {encoding}. Save the file as UTF-8, or set `encoding`."
        ) from None


def _detect_encoding(data: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if data.startswith(mark):
            return encoding
    start = data[:200]
    if start.count(0) > len(start) / 4:
        return "utf-16-le" if start[1::2].count(0) > start[::2].count(0) else "utf-16-be"
    # A file with some valid UTF-8 sequences is damaged UTF-8: as Windows-1252 they would all be garbled.
    return "utf-8" if data.isascii() or not data.decode("utf-8", "ignore").isascii() else "cp1252"


def json_rows(text: str, name: str) -> Iterator[Row]:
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
        yield Row(value, f"{name}, {place}")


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


def _parquet_rows(path: Path) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        rows = pyarrow.parquet.read_table(path).to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path.name}: not a readable Parquet file: {error}") from error
    for number, values in enumerate(rows, 1):
        yield Row(values, f"{path.name}, row {number}")
