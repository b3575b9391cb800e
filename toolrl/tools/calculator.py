"""Arithmetic, evaluated in process because every operation is bounded."""

import ast
import math
import operator
from collections.abc import Callable
from typing import Any

import simpleeval

from toolrl.episode import Task
from toolrl.errors import ToolError
from toolrl.runtime.resources import Resources
from toolrl.tools.base import Tool, ToolSpec, one_text

_LONGEST_EXPRESSION = 1000
_MOST_BITS = 4096
_TOO_LARGE = "the result is too large"


def _power(base: float, exponent: float) -> float:
    if abs(base) > 1 and exponent * math.log2(abs(base)) > _MOST_BITS:
        raise ToolError(_TOO_LARGE)
    return base**exponent


def _divide(left: float, right: float) -> float:
    exact = isinstance(left, int) and isinstance(right, int) and left % right == 0
    return left // right if exact else left / right


def _round(value: float, digits: int = 0) -> float:
    return round(value, max(-308, min(digits, 308)))  # round(1, -10**9) would build 10**(10**9)


def _bounded(operation: Callable[..., Any]) -> Callable[..., Any]:
    def apply(*operands: float) -> float:
        result = operation(*operands)
        if isinstance(result, int) and result.bit_length() > _MOST_BITS:
            raise ToolError(_TOO_LARGE)
        return result

    return apply


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: _divide,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_FUNCTIONS = {"abs": abs, "round": _round, "min": min, "max": max} | {
    name: getattr(math, name) for name in ("sqrt", "floor", "ceil", "log", "log10", "exp", "sin", "cos", "tan")
}
_NODES = (ast.BinOp, ast.UnaryOp, ast.Call, ast.Name, ast.Load, *_OPERATORS)
_SPELLINGS = str.maketrans({"^": "**", "×": "*", "÷": "/", "−": "-"})


def calculate(expression: str) -> str:
    if len(expression) > _LONGEST_EXPRESSION:
        raise ToolError(f"the expression is over {_LONGEST_EXPRESSION} characters")
    evaluator = simpleeval.SimpleEval(
        operators={node: _bounded(operation) for node, operation in _OPERATORS.items()},
        functions=_FUNCTIONS,
        names={"pi": math.pi, "e": math.e},
    )
    try:
        tree = ast.parse(expression.translate(_SPELLINGS).strip(), mode="eval").body
        for node in ast.walk(tree):
            if not isinstance(node, _NODES) and type(getattr(node, "value", None)) not in (int, float):
                raise SyntaxError
        value = evaluator.eval(expression, previously_parsed=tree)
    except ZeroDivisionError:
        raise ToolError("division by zero") from None
    except OverflowError:
        raise ToolError(_TOO_LARGE) from None
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError, simpleeval.InvalidExpression):
        raise ToolError("not valid arithmetic") from None
    if isinstance(value, int):
        return str(value)
    if not isinstance(value, float) or not math.isfinite(value):
        raise ToolError("the result is not a real number")
    return str(int(value)) if value.is_integer() and abs(value) < 1e15 else f"{value:.15g}"


class Calculator(ToolSpec):
    """Evaluates arithmetic."""

    is_local = True
    knows_its_writes = True

    async def open(self, resources: Resources) -> list[Tool]:
        async def run(arguments: dict[str, Any], task: Task) -> str:
            return calculate(arguments["expression"])

        return [Tool("calculator", "Evaluate an arithmetic expression.", one_text("expression"), run)]
