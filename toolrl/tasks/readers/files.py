"""Reads the rows of a data file. Tables are read as people save them: with titles, gaps and their own separators."""

import csv
import datetime
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from toolrl.errors import InputError, describe, suggest
from toolrl.tasks.readers.text import local_copy, read_text
from toolrl.tasks.records import LeftOut, Record, loose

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
        text = read_text(path, encoding, in_lines=suffix != ".json")
        if left_out is not None and _ONE_OBJECT_A_LINE.search(text):
            return _tolerant_rows(text, path.name, left_out)
        return json_rows(text, path.name)
    if suffix in _DELIMITED:
        return delimited_rows(read_text(path, encoding, in_lines=True), path.name, wanted)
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
        rows = pyarrow.parquet.read_table(path).to_pylist()
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise InputError(f"{path.name}: not a readable Parquet file: {error}") from error
    for number, values in enumerate(rows, 1):
        yield Record(values, f"{path.name}, row {number}")


_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 50
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\t]*(?:\r\n|\r|\n)', re.IGNORECASE)

_Line = tuple[int, list[str]]
"""A row's number and its cells."""


def _find_header(lines: Iterable[_Line], wanted: Sequence[str]) -> tuple[tuple[int, int], _Line]:
    """The likeliest header, and its fit: how many wanted columns it has, then how many filled cells."""
    names = {loose(column) for column in wanted}
    best: tuple[tuple[int, int], _Line] = ((0, 0), (0, []))
    for line in itertools.islice(lines, _HEADER_WITHIN):
        cells = [loose(cell) for cell in line[1] if cell.strip()]
        fit = (len(names & set(cells)), len(cells))
        if fit[0] > best[0][0] or (fit[0] == 0 and fit > best[0]):
            best = (fit, line)
    return best


def _rows_under(header: _Line, lines: Iterable[_Line], name: str, semicolons: bool = False) -> Iterator[Record]:
    header_number, cells = header
    columns = [cell.strip() for cell in cells]
    named = [loose(column) for column in columns if column]
    if repeated := next((column for column in named if named.count(column) > 1), None):
        raise InputError(f"{name}, row {header_number}: two columns are called `{repeated}`. Rename one.")
    for number, cells in lines:
        if number <= header_number or not any(cell.strip() for cell in cells):
            continue
        if [cell.strip() for cell in cells] == columns:  # files joined end to end repeat it
            continue
        if any(cell.strip() for cell in cells[len(columns) :]):
            raise InputError(
                f"{name}, row {number}: {len(cells)} cells under a header of {len(columns)}. "
                "A cell that holds the separator needs double quotes around it."
            )
        values = {column: cell for column, cell in itertools.zip_longest(columns, cells, fillvalue="") if column}
        yield Record(values, f"{name}, row {number}", semicolons)


def _lines(text: str, name: str, delimiter: str, strict: bool) -> Iterator[_Line]:
    lines = io.StringIO(text, newline=None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    number = 0
    try:
        for number, cells in enumerate(reader, 1):
            yield number, cells
    except csv.Error as error:
        raise InputError(
            f"{name}, row {number + 1}: a double quote is out of place or never closed ({error}). "
            'Put quotes around the whole cell, and write "" for a quote inside it.'
        ) from None


def delimited_rows(text: str, name: str, wanted: Sequence[str]) -> Iterator[Record]:
    csv.field_size_limit(2**31 - 1)
    text = text.removesuffix("\x1a")
    candidates = _DELIMITERS
    if stated := _SEPARATOR_LINE.match(text):
        candidates, text = stated[1], "\n" + text[stated.end() :]
    if candidates in '" \r\n':
        raise InputError(f"{name}, row 1: `{candidates}` can't be the separator.")
    start = text[:1_000_000]
    found = {mark: _find_header(_lines(start, name, mark, strict=False), wanted) for mark in candidates}

    def fit(mark: str) -> tuple[int, int, int]:
        """With no column to go by, the separator is the one that gives the most rows the header's width."""
        (matches, filled), (_, header) = found[mark]
        rows = itertools.islice(_lines(start, name, mark, strict=False), _HEADER_WITHIN)
        return matches, 0 if matches else sum(len(cells) == len(header) > 1 for _, cells in rows), filled

    delimiter = max(found, key=fit)
    return _rows_under(found[delimiter][1], _lines(text, name, delimiter, strict=True), name, delimiter == ";")


def _cell_text(cell: Any) -> str:
    """A cell as a CSV export of the sheet would have it."""
    value = cell.value
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        if re.fullmatch("00+", cell.number_format or "") and value == int(value):  # 7, shown as 007
            return str(int(value)).zfill(len(cell.number_format))
        return str(value) if isinstance(value, int) else f"{value:.15g}"
    if isinstance(value, datetime.datetime):
        return value.isoformat(sep=" ").removesuffix(" 00:00:00")
    return "" if value is None else str(value)


def excel_rows(path: Path, wanted: Sequence[str], sheet: str | None) -> Iterator[Record]:
    import openpyxl

    try:
        book = openpyxl.load_workbook(path, data_only=True)
        sheets = {
            page.title: [(number, [_cell_text(cell) for cell in row]) for number, row in enumerate(page.rows, 1)]
            for page in book.worksheets
            if page.sheet_state == "visible" or page.title == sheet
        }
    except Exception as error:  # openpyxl passes on whatever zipfile and the XML parser raise
        raise InputError(f"{path.name}: not a readable Excel workbook: {describe(error)}") from error
    if sheet is not None and sheet not in sheets:
        raise InputError(f"{path.name}: there is no sheet `{sheet}`. {suggest(sheet, sheets)}")
    headers = {title: _find_header(lines, wanted) for title, lines in sheets.items() if sheet in (None, title)}
    if not headers:
        raise InputError(f"{path.name} has no visible sheet. Name a hidden one with `sheet`.")
    title = max(headers, key=lambda name: headers[name][0])
    most = headers[title][0][0]
    if most and len(rivals := [name for name, (fit, _) in headers.items() if fit[0] == most]) > 1:
        raise InputError(f"{path.name}: the sheets {', '.join(rivals)} all have these columns. Name one with `sheet`.")
    return _rows_under(headers[title][1], sheets[title], f"{path.name}, sheet {title}")
