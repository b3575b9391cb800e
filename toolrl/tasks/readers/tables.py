"""Tables as people save them, delimited or from Excel: with titles, gaps and their own separators."""

import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from toolrl.errors import InputError, describe, suggest
from toolrl.tasks.readers.cells import read_cell
from toolrl.tasks.records import Record, loose

_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 50
_NUMBER_STARTS, _NUMBER_GOES_ON = re.compile(r"[\s$€£]\d{1,3}$"), re.compile(r"\d{3}(?!\d)(?:.*[^\d\s].*[.!]|.*\?)")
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


def _rows_under(header: _Line, lines: Iterable[_Line], name: str, separator: str | None = None) -> Iterator[Record]:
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
        yield Record(values, f"{name}, row {number}", separator)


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


def _swallows_rows(cell: str, width: int, separator: str) -> bool:
    """A quote that opens a cell and is not closed takes in whole rows, up to one that happens to end a cell."""
    first, *middle, last = cell.split("\n") if "\n" in cell else ("", "")
    counts = [line.count(separator) for line in middle]
    across = first.count(separator) + last.count(separator) == width - 1 > 0
    return across and f"{separator} " not in cell and set(counts) <= {width - 1} and bool(counts or separator == "\t")


def _whole_cells(lines: Iterable[_Line], width: int, text: str, name: str, separator: str) -> Iterator[_Line]:
    """Refuses rows that have the right number of cells, but not the right cells."""
    for number, cells in lines:
        if any("\n" in cell and _swallows_rows(cell, width, separator) for cell in cells):
            raise InputError(
                f"{name}, row {number}: a cell starts with a double quote that is not closed, so it takes in the rows "
                'below. Put quotes around the whole cell, and write "" for a quote inside it.'
            )
        for left, right in itertools.pairwise(cells[:-1]) if separator == "," else ():
            if _NUMBER_STARTS.search(left[-6:]) and _NUMBER_GOES_ON.fullmatch(right) and f"{left},{right}" in text:
                raise InputError(
                    f"{name}, row {number}: the comma in `{left[-20:]},{right[:20]}` splits a cell, and shifts those "
                    "after it. A cell that holds the separator needs double quotes around it."
                )
        yield number, cells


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
    header, lines = found[delimiter][1], _lines(text, name, delimiter, strict=True)
    return _rows_under(header, _whole_cells(lines, len(header[1]), text, name, delimiter), name, delimiter)


def excel_rows(path: Path, wanted: Sequence[str], sheet: str | None) -> Iterator[Record]:
    import openpyxl

    try:
        book, written = (openpyxl.load_workbook(path, data_only=values) for values in (True, False))
        formulas = {(page.title, c.coordinate) for page in written for row in page for c in row if c.data_type == "f"}

        def texts(page: Any, row: Any) -> list[str]:
            return [read_cell(cell, (page.title, cell.coordinate) in formulas) for cell in row]

        sheets = {
            page.title: [(number, texts(page, row)) for number, row in enumerate(page.rows, 1)]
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
