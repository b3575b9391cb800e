"""Turns a GSM8K solution into a reference: each `<<48/2=24>>` in it is a call, and every word around them is kept."""

import re
from typing import Any

_SUM = re.compile(r"<<([^=<>]+)=[^<>]+>>")
_RESULT = re.compile(r"=(-?[\d.]+)>>")
_LONE_NUMBER = re.compile(r"<<[+-]?[\d.]+=[^<>]+>>")  # nothing to work out


def with_reference(row: dict[str, str]) -> dict[str, Any]:
    """A solution in which no sum gives the answer keeps its task, without a reference."""
    solution, _, answer = _LONE_NUMBER.sub("", row["answer"]).partition("#### ")
    if float(answer.replace(",", "")) not in map(float, _RESULT.findall(solution)):
        return row | {"reference": None}
    *steps, ending = _SUM.split(solution)
    calls = [
        {"text": text.strip(), "name": "calculator", "arguments": {"expression": expression}}
        for text, expression in zip(steps[::2], steps[1::2], strict=True)
    ]
    return row | {"reference": [*calls, {"text": f"{ending}The answer is {answer}."}]}
