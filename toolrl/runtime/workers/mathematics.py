"""math-verify's verdict. Its time-outs use signals, so it needs a worker's main thread."""

import re
from typing import Any

import math_verify

_MARKED = re.compile(r"\\boxed|\$.+\$|\\[(\[]", re.DOTALL)
_PROSE = re.compile(r"(?<![\\A-Za-z])(?!sqrt|sin|cos|tan|log|exp)[A-Za-z]{2,}")
_ALTERNATIVES = re.compile(r"\d\W*\bor\b\W*\d")


def _parse(text: str) -> Any:
    # Unmarked, `2x+1` would be read as its last number.
    bare_formula = not _MARKED.search(text) and not _PROSE.search(text)
    return math_verify.parse(f"${text.rstrip('.')}$" if bare_formula else text)


def is_equal(answer: str, accepted: list[Any]) -> bool:
    if "\\boxed" not in answer and _ALTERNATIVES.search(answer):  # the library would take "3 or 4" as 4
        return False
    said = _parse(answer)
    return any(math_verify.verify(_parse(str(expected)), said) for expected in accepted)
