"""A spreadsheet's cell, as it is stored and as it is shown."""

import datetime
import re
from decimal import ROUND_HALF_UP, Decimal
from typing import Any

from toolrl.episode import Cell

_LITERAL = r'"[^"]*"|\\.|\[[^\]]*\]|[_*].'
_NUMBER = re.compile(r"([#0?,]*[#0?])(?:\.([#0?]+))?(,*)([eE][-+]0+)?")
_DATE_PART = re.compile(rf"\[h+\]|\[m+\]|{_LITERAL}|am/pm|y+|m+|d+|h+|s+", re.IGNORECASE)
_STRFTIME = {"yyyy": "%Y", "yy": "%y", "mmmm": "%B", "mmm": "%b", "dddd": "%A", "ddd": "%a", "am/pm": "%p"}


def _literal(code: str) -> str:
    """Text in quotes, an escaped character, or a currency such as [$€-407]. Colours and padding show nothing."""
    currency = re.fullmatch(r"\[\$([^-\]]*).*", code)
    return currency[1] if currency else {'"': code[1:-1], "\\": code[1:]}.get(code[0], "")


def _shown_number(value: float, code: str) -> str | None:
    sections = code.split(";")
    own_sign = value < 0 and len(sections) > 1
    parts = re.split(f"({_LITERAL})", sections[own_sign])
    formats = [n for n in range(0, len(parts), 2) if _NUMBER.search(parts[n])]
    if len(formats) != 1 or len(found := _NUMBER.findall(parts[formats[0]])) != 1:
        return None  # General, a fraction or a telephone number
    (whole, decimals, thousands, exponent), is_percent = found[0], "%" in "".join(parts[::2])
    number = abs(Decimal(f"{value:.15g}")).scaleb(2 * is_percent - 3 * len(thousands))
    if exponent:
        text = format(float(number), f".{len(decimals)}E")
    else:
        number = number.scaleb(len(decimals)).to_integral_value(ROUND_HALF_UP).scaleb(-len(decimals))
        left, _, right = format(number, f"{',' * (',' in whole)}.{len(decimals)}f").partition(".")
        right = right.rstrip("0").ljust(decimals.count("0"), "0")
        text = left.zfill(whole.count("0")) + f".{right}" * bool(right)
    parts[formats[0]] = _NUMBER.sub(text, parts[formats[0]])
    shown = "".join(_literal(part) if n % 2 else part for n, part in enumerate(parts)).strip()
    return f"-{shown}" if value < 0 and not own_sign else shown


def _shown_time(value: Any, code: str) -> str | None:
    if code == "mm-dd-yy":  # the short date, which each locale shows in its own way
        return None
    seconds = value.total_seconds() if isinstance(value, datetime.timedelta) else 0
    if isinstance(value, datetime.timedelta):
        value = datetime.datetime(2000, 1, 1) + value
    elif isinstance(value, datetime.time):
        value = datetime.datetime.combine(datetime.date(2000, 1, 1), value)
    code = code.split(";")[0]

    def part(match: re.Match[str]) -> str:
        token = match[0].lower()
        if token in _STRFTIME:
            return value.strftime(_STRFTIME[token])
        if token[:2] in ("[h", "[m") and token[-2] == token[1]:
            return str(int(seconds // (3600 if token[1] == "h" else 60)))
        is_minute = code[: match.start()].endswith(":") or code[match.end() :].startswith(":")
        hour = (value.hour - 1) % 12 + 1 if "am/pm" in code.lower() else value.hour
        numbers = {"y": value.year, "m": value.minute if is_minute else value.month, "d": value.day}
        number = (numbers | {"h": hour, "s": value.second}).get(token[0])
        return _literal(match[0]) if number is None else str(number).zfill(len(token))

    return _DATE_PART.sub(part, code).strip()


def read_cell(cell: Any, has_formula: bool) -> str:
    """The stored value as text. Where the sheet shows something else, or nothing usable, that goes along with it."""
    value, code = cell.value, cell.number_format or "General"
    if cell.data_type == "e":
        return Cell(
            str(value), problem=f"the cell {cell.coordinate} holds the error {value}. Mend it or remove the row"
        )
    if value is None and has_formula and cell.data_type not in ("s", "str"):
        remedy = "Open the workbook in a spreadsheet program, and save it"
        return Cell("", problem=f"the cell {cell.coordinate} has a formula that was never calculated. {remedy}")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        stored, shown = str(value) if isinstance(value, int) else f"{value:.15g}", _shown_number(value, code)
        return shown if shown and re.fullmatch("00+", code) and value == int(value) else Cell(stored, shown)  # 007
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return Cell(str(value).removesuffix(" 00:00:00"), _shown_time(value, code))
    return "" if value is None else str(value)
