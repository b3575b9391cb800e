"""math-verify's verdict. Its time-outs use signals, so it needs a worker's main thread."""

import re
from decimal import Decimal
from typing import Any

import math_verify

_MARKED = re.compile(r"\\boxed|\$.+\$|\\[(\[]", re.DOTALL)
_PROSE = re.compile(r"(?<![\\A-Za-z])(?!sqrt|sin|cos|tan|log|exp)[A-Za-z]{2,}")
_ALTERNATIVES = re.compile(r"\d\W*\bor\b\W*\d")
_E_NOTATION = re.compile(r"(?<![\w.])\d+(?:\.\d+)?[eE][-+]?\d{1,3}(?![\w.]*\w)")


def _in_full(text: str) -> str:
    """As LaTeX, 4e-05 is four times Euler's number, less five."""
    return _E_NOTATION.sub(lambda number: format(Decimal(number[0]), "f"), text)


def _parse(text: str) -> Any:
    # Unmarked, `2x+1` would be read as its last number.
    bare_formula = not _MARKED.search(text) and not _PROSE.search(text)
    return math_verify.parse(f"${text.rstrip('.')}$" if bare_formula else text)


def is_equal(answer: str, accepted: list[Any]) -> bool:
    if "\\boxed" not in answer and _ALTERNATIVES.search(answer):  # the library would take "3 or 4" as 4
        return False
    said = _parse(_in_full(answer))
    for expected in map(_in_full, map(str, accepted)):
        zeros = re.fullmatch(r"-?0\.(0*)\d+", expected)  # it rounds to six places, where 4e-08 would equal 0
        if math_verify.verify(_parse(expected), said, float_rounding=6 + len(zeros[1] if zeros else "")):
            return True
    return False
