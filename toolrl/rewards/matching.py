"""When two texts, numbers or JSON values say the same thing."""

import re
import unicodedata
from collections import Counter
from decimal import Decimal
from typing import Any

_DIGITS = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d{1,3}(?!\d))?"
_NUMBER_IN_TEXT = re.compile(rf"(?:(?<![\w)])[-−][$€£]?)?(?!(?<=\w)\.){_DIGITS}")
_LONE_NUMBER = re.compile(rf"[-−+]?[$€£]?{_DIGITS}")
_WRAPPING = " \t\r\n*_`\"'$%"
_CODE = re.compile(r"0\d")
_ARTICLES = {"a", "an", "the"}


def _decimal(text: str) -> Decimal:
    return Decimal(re.sub("[,$€£]", "", text).replace("−", "-"))


def lone_number(value: Any) -> Decimal | None:
    """The number that a value is, with nothing else to it."""
    if isinstance(value, bool):
        return None
    text = str(value).strip(_WRAPPING).removesuffix(".").strip(_WRAPPING)
    return _decimal(text) if _LONE_NUMBER.fullmatch(text) else None


def expected_number(value: Any) -> Decimal | None:
    """As `lone_number`, but `007` is a code, to be matched as text."""
    return None if _CODE.match(str(value)) else lone_number(value)


def numbers_in(text: str) -> list[Decimal]:
    return [_decimal(match) for match in _NUMBER_IN_TEXT.findall(text)]


def words(value: Any) -> list[str]:
    """SQuAD's normalisation, except that symbols stay (C++ is not C) and so do marks inside numbers (1.5 is not 15)."""
    text = unicodedata.normalize("NFKC", str(value)).casefold()
    text = re.sub(r"(?<=\d),(?=\d)(?!\d{3}(?!\d))", " ", text)  # only a thousands separator joins digits
    kept = []
    for position, character in enumerate(text):
        before, after = text[position - 1 : position], text[position + 1 : position + 2]
        in_number = after.isdigit() and (
            (before.isdigit() and character != ",") or (character == "-" and not before.strip())
        )
        is_sign = character == "-" and before.isalpha() and after in ("", ".")  # a grade or a blood group
        if (
            in_number
            or is_sign
            or character == "#"
            or not (unicodedata.category(character)[0] == "P" or character == "`")
        ):
            kept.append(character)
    found = "".join(kept).split()
    return [word for word in found if word not in _ARTICLES] or found or text.split()  # the answer may be "A" or "?"


def same_text(reply: str, expected: Any) -> bool:
    return words(reply) == words(expected)


def f1(reply: str, expected: Any) -> float:
    said, wanted = Counter(words(reply)), Counter(words(expected))
    shared = (said & wanted).total()
    return 2 * shared / (said.total() + wanted.total()) if shared else 0.0


def contains(text: str, expected: Any) -> bool:
    if (number := expected_number(expected)) is not None:
        return number in numbers_in(text)
    wanted, found = (re.findall(r"\w+", str(part).casefold()) for part in (expected, text))
    wanted = [word for word in wanted if word not in _ARTICLES] or wanted
    found = [word for word in found if word not in _ARTICLES or word in wanted]
    return f" {' '.join(wanted)} " in f" {' '.join(found)} " if wanted else str(expected) in text


def same_json(left: Any, right: Any) -> bool:
    """Python's equality, but true is not 1."""
    if isinstance(left, dict) and isinstance(right, dict):
        return left.keys() == right.keys() and all(same_json(left[key], right[key]) for key in left)
    if isinstance(left, list) and isinstance(right, list):
        return len(left) == len(right) and all(map(same_json, left, right))
    return isinstance(left, bool) == isinstance(right, bool) and left == right


def without_fence(text: str) -> str:
    fenced = re.fullmatch(r"```(?:\w*\n)?(.*?)```", text.strip(), re.DOTALL)
    return (fenced[1] if fenced else text).strip()
