"""The numbers that a text states, however they are written."""

import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any
from unicodedata import normalize

PIECE = Decimal("NaN")
"""Stands for a number that is only part of a value, as in √7 or 6π. It equals nothing."""

_GROUPED = r"\d{1,3}(?:,\d{3})+(?!\d)|\d{1,2}(?:,\d\d)+,\d{3}(?!\d)"  # the second is India's
_DIGITS = rf"(?:(?:{_GROUPED}|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(?:[eE][-+]?\d{{1,3}}(?!\d))?"
_POWERS = {"hundred": 2, "thousand": 3, "lakh": 5, "million": 6, "crore": 7, "billion": 9, "trillion": 12}
_POWERS |= {"bn": 9, "k": 3, "百": 2, "千": 3, "万": 4, "萬": 4, "百万": 6, "千万": 7, "亿": 8, "億": 8, "万亿": 12}
_SCALE = "|".join(sorted(_POWERS, key=len, reverse=True))
_VALUE = re.compile(
    rf"""(?:(?P<whole>\d+)\ )?(?<![\d./])(?P<top>\d+)\ ?/\ ?(?P<bottom>\d+)(?![\d/]|\.\d)
    | (?P<digits>{_DIGITS})
      (?:\ ?[x×*·]\ ?10\^[{{(]?(?P<power>[-+]?\d{{1,3}})[}})]?
        | \ ?(?!(?<=\ )K)(?P<scale>(?i:{_SCALE}))(?![a-zA-Z/]))?""",
    re.VERBOSE,
)
# After a number or capitals (5-3, F-16) a dash subtracts or joins. After a word, a long one is punctuation.
_MINUS = re.compile(r"(?:(?<![\d)%A-Z-])-|(?<![a-zA-Z\d])—|(?<![\d)] )(?i:\b(?:minus|negative) )|负|負|零下)[$€£¥]?$")
_INSIDE = re.compile(
    r"(?:(?:sqrt|√|\\?(?:log|ln|sin|cos|tan|exp)(?=[ (_{]))(?:\[\d+])?[ ({]*|[\d)}]\^[{(]?-?|\d[:.]|\d,(?=\d))$"
)
_GOES_ON = re.compile(r"\^(?![{(]?\\?(?:circ|o\b|th|st|nd|rd))| ?(?:\\pi|π|pi\b|\\sqrt|√|sqrt)|[xyzi]\b|[:.]\d")
_UNIT_POWER = re.compile(r"(?<=[a-zA-Z])\^[{(]?-?\d[})]?")
_LATEX_FRACTION = re.compile(r"\\[dtc]?frac\s*(?:\{(-?)(\d+)\}|(\d))\s*(?:\{(\d+)\}|(\d))")
_GROUP_MARK = r"\{,\}|,\\!|\\[,; ]|[\u00a0\u2009\u202f'’_]"
_WRAPPING = " \t\r\n*_`\"'$%"
_CODE = re.compile(r"0\d")
_LONE = re.compile(rf"[-−–+]?[$€£¥]?{_DIGITS}")
_NEAR = 16  # characters on each side of a number that can change its meaning


def _plain(text: str, spaces_group: bool) -> str:
    """One spelling for each way to write groups of digits, fractions, powers and signs."""
    text = re.sub("[⁻⁰¹²³⁴⁵⁶⁷⁸⁹]+", r"^\g<0>", re.sub(r"(?<=\d)[¼-¾⅐-⅞]", r" \g<0>", text))
    marks = _GROUP_MARK + "| " * spaces_group
    groups = rf"(?<![\d.,/])\d{{1,3}}(?:(?:{marks})\d{{3}}(?![\d/]))+"
    text = re.sub(groups, lambda match: re.sub(r"\D", "", match[0]), text)
    text = re.sub("[−–‐‑‒]", "-", normalize("NFKC", text)).replace("⁄", "/").replace("{.}", ".").replace("\\$", "$")
    text = re.sub(r"(?<=\d)(?=\\[dtc]?frac)", " ", re.sub(r"\\(?:times|cdot)", "×", text))
    return _UNIT_POWER.sub("", _LATEX_FRACTION.sub(lambda m: f"{m[1] or ''}{m[2] or m[3]}/{m[4] or m[5]}", text))


def _value(match: re.Match[str]) -> Decimal:
    if match["digits"]:
        power = int(match["power"] or _POWERS.get((match["scale"] or "").lower(), 0))
        sign, digits, exponent = Decimal(match["digits"].replace(",", "")).as_tuple()
        return Decimal((sign, digits, int(exponent) + power))  # exact, where multiplying would round
    if len(match[0]) > 50 or not int(match["bottom"]) or not int(match["top"]) % int(match["bottom"]):
        return PIECE  # 98376/4099 is a division that has not been done
    return int(match["whole"] or 0) + Decimal(match["top"]) / Decimal(match["bottom"])


def _values(text: str) -> Iterator[Decimal]:
    for match in _VALUE.finditer(text):
        before = text[max(0, match.start() - _NEAR) : match.start()]
        if _INSIDE.search(before) or _GOES_ON.match(text, match.end()):
            yield PIECE
        else:
            yield _value(match).copy_negate() if _MINUS.search(before) else _value(match)


def numbers_in(text: str) -> list[Decimal]:
    return list(_values(_plain(text, spaces_group=True)))


def holds_number(text: str, number: Decimal) -> bool:
    """In a tool's result, `12 345` may be two cells, `7/12` a path, and `order-7` a name."""
    apart = re.sub(r"[/:]|(?<=[a-zA-Z])-", " ; ", _plain(text, spaces_group=False))
    return number in numbers_in(text) or number in _values(apart)


def lone_number(value: Any) -> Decimal | None:
    """The number that a value is, with nothing else to it."""
    text = _plain(str(value).strip(_WRAPPING).removesuffix(".").strip(_WRAPPING), spaces_group=True)
    sign = re.match("[-+]?[$€£¥]?", text)
    if isinstance(value, bool) or not (sign and _VALUE.fullmatch(text, sign.end())):
        return None
    return number if (number := next(_values(text))).is_finite() else None


def expected_number(value: Any) -> Decimal | None:
    """As `lone_number`, for digits alone. `007` is a code and `24/7` a phrase, to be matched as text."""
    text = str(value).strip(_WRAPPING).removesuffix(".").strip(_WRAPPING)
    is_digits = _LONE.fullmatch(re.sub(_GROUP_MARK, ",", text))
    return lone_number(value) if is_digits and not _CODE.match(text) else None
