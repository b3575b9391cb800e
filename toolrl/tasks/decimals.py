"""Numbers in a table's cells, whose marks depend on the country that the file comes from."""

import re

from toolrl.tasks.records import Record

_NUMBER_WITH_COMMA = re.compile(r"[-+]?\d[\d. \u00a0\u202f]*,\d+")
_NUMBER_WITH_DOTS = re.compile(r"[-+]?[1-9]\d{0,2}(\.\d{3})+")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")


def with_decimal_point(text: str, decimal: str | None) -> str:
    if decimal == "," and (_NUMBER_WITH_COMMA.fullmatch(text) or _NUMBER_WITH_DOTS.fullmatch(text)):
        return re.sub(r"[.\s]", "", text).replace(",", ".")
    return text


def ungrouped(text: str) -> str:
    """For a number that has a decimal point."""
    return text.replace(",", "") if _GROUPED.fullmatch(text) else text


def doubt_about(text: str, row: Record, decimal: str | None) -> str | None:
    """Why a cell may be either of two numbers, and what settles that."""
    if decimal is not None or row.separator is None:
        return None
    remedy = 'Under `tasks`, set `decimal: ","` if it is, or `decimal: "."` if it is not.'
    if _NUMBER_WITH_COMMA.fullmatch(text) and (row.separator == ";" or not _THOUSANDS.fullmatch(text)):
        return f"the comma in the answer `{text}` may be a decimal mark. {remedy}"
    if row.separator == ";" and _NUMBER_WITH_DOTS.fullmatch(text):
        return f"the dot in the answer `{text}` groups thousands if the decimal mark is a comma. {remedy}"
    return None
