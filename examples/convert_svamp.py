"""Turns SVAMP's training problems (train.csv) or its test problems (SVAMP.json) into tasks with whole-number answers.

    python examples/convert_svamp.py SVAMP/data/mawps-asdiv-a_svamp/train.csv > svamp-train.jsonl

From github.com/arkilpatel/SVAMP (MIT). The training problems are MAWPS and ASDiv-A, and ASDiv is CC BY-NC 4.0.
"""

import csv
import json
import operator
import re
import sys
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


def infix(prefix: Iterator[str]) -> tuple[str, Fraction]:
    """An equation such as `* + 1 2 3` as a calculator takes it, and its value."""
    if (word := next(prefix)) not in _OPERATORS:
        return word.removesuffix(".0"), Fraction(word)
    (left, a), (right, b) = infix(prefix), infix(prefix)
    return f"({left}{word}{right})", _OPERATORS[word](a, b)


def training_task(row: dict[str, str]) -> dict[str, Any] | None:
    """None unless its equation gives its answer, and that is a whole number."""
    numbers = [number.removesuffix(".0") for number in row["Numbers"].split()]
    question, equation = (
        re.sub(r"number(\d+)", lambda m: numbers[int(m[1])], row[k]) for k in ("Question", "Equation")
    )
    expression, value = infix(iter(equation.split()))
    if value.denominator != 1 or value != Fraction(row["Answer"]):
        return None
    prompt = re.sub(r" ([.,?!']|n't)", r"\1", question)
    return {"prompt": prompt, "answer": str(value), "expression": expression.removeprefix("(").removesuffix(")")}


def tasks(path: Path) -> Iterator[dict[str, Any]]:
    with path.open(encoding="utf-8", newline="") as file:
        if path.suffix == ".csv":
            yield from filter(None, map(training_task, csv.DictReader(file)))
            return
        for row in json.load(file):
            yield {"prompt": f"{row['Body']} {row['Question']}", "answer": str(row["Answer"]).removesuffix(".0")}


if __name__ == "__main__":
    for task in tasks(Path(sys.argv[1])):
        print(json.dumps(task, ensure_ascii=False))
