"""Turns a row of SVAMP's training problems into a task, with the sum that solves it."""

import operator
import re
from collections.abc import Iterator
from typing import Any

_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


def infix(prefix: Iterator[str]) -> tuple[str, float]:
    """An equation such as `* + 1 2 3` as a calculator takes it, and its value."""
    if (word := next(prefix)) not in _OPERATORS:
        return word.removesuffix(".0"), float(word)
    (left, a), (right, b) = infix(prefix), infix(prefix)
    return f"({left}{word}{right})", _OPERATORS[word](a, b)


def training_task(row: dict[str, str]) -> dict[str, Any] | None:
    """None unless its equation gives its answer, and that is a whole number."""
    numbers = [number.removesuffix(".0") for number in row["Numbers"].split()]
    question, equation = (
        re.sub(r"number(\d+)", lambda m: numbers[int(m[1])], row[k]) for k in ("Question", "Equation")
    )
    expression, value = infix(iter(equation.split()))
    if not value.is_integer() or value != float(row["Answer"]):
        return None
    prompt = re.sub(r" ([.,?!']|n't)", r"\1", question)
    return {"prompt": prompt, "answer": int(value), "expression": expression.removeprefix("(").removesuffix(")")}
