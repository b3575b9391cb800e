"""Turns a GSM8K solution into a reference: each `<<48/2=24>>` in it is a call, and the words before it are its text."""

import re
from typing import Any

_STEP = re.compile(r"([^\n]*?)<<([^=<>]+)=([^<>]+)>>")
_SUM_AT_THE_END = re.compile(r"[-\d\s$.,+*/x×()%=]*$")  # the call says it again


def with_reference(row: dict[str, str]) -> dict[str, Any]:
    """A solution whose last sum isn't its answer keeps its task, without a reference."""
    solution, _, answer = row["answer"].partition("#### ")
    steps = _STEP.findall(solution)
    calls = [
        {"text": _SUM_AT_THE_END.sub("", text), "name": "calculator", "arguments": {"expression": expression}}
        for text, expression, _ in steps
    ]
    is_solved = bool(steps) and steps[-1][2] == answer.replace(",", "")
    return row | {"reference": calls if is_solved else None}
