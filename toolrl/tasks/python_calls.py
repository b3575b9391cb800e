"""Values and calls that are written as Python: `{'car': True}`, and `[tides.get(harbour="Quay 0"), ping()]`."""

import ast
import json
import re
import warnings
from typing import Any

_JSON_WORDS = {"true": True, "false": False, "null": None}
_STRING = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_TOKEN = re.compile(rf"{_STRING}|[\[\](){{}},]|[^\[\](){{}},'\"]+|.", re.DOTALL)
_LONGEST = 1_000_000
CALLS_START = re.compile(r"\s*\[\s*[A-Za-z_][\w. /-]{0,100}\((?:\s*[\w.-]+\s*=|\s*\)\s*[],])")


class _JsonWords(ast.NodeTransformer):
    """Models mix JSON's words into Python."""

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_JSON_WORDS[node.id]) if node.id in _JSON_WORDS else node


def read_literal(text: str) -> Any:
    """Raises ValueError for anything but a value that JSON can hold."""
    # A string may hold a real line break, which Python would refuse.
    text = re.sub(_STRING, lambda string: string[0].replace("\n", "\\n"), text.strip()[:_LONGEST], flags=re.DOTALL)
    try:
        with warnings.catch_warnings(action="ignore"):  # of an escape such as \d
            value = ast.literal_eval(_JsonWords().visit(ast.parse(text, mode="eval")))
        return json.loads(json.dumps(value, allow_nan=False))
    except (SyntaxError, TypeError, MemoryError, RecursionError) as error:
        raise ValueError(f"not a Python literal: {error}") from None


def _split(text: str) -> list[str]:
    """At the commas that are outside all brackets and strings."""
    parts: list[list[str]] = [[]]
    depth = 0
    for token in _TOKEN.findall(text):
        depth += (token in "([{") - (token in ")]}")
        if token == "," and not depth:
            parts.append([])
        else:
            parts[-1].append(token)
    return [part for part in map(str.strip, map("".join, parts)) if part]


def read_calls(text: str) -> list[tuple[str, dict[str, Any]]]:
    """Names may hold dots and spaces, and arguments be called `from`, so only the values are left to Python."""
    if not (listed := re.fullmatch(r"\s*\[(.*)\]\s*", text, re.DOTALL)) or not (parts := _split(listed[1])):
        raise ValueError("the calls must be a list, as in [name(argument=1)]")
    calls = []
    for part in parts:
        call = re.fullmatch(r"([^()'\"]+)\((.*)\)", part, re.DOTALL)
        pairs = [re.fullmatch(r"([\w.-]+)\s*=(.*)", each, re.DOTALL) for each in _split(call[2])] if call else [None]
        if not call or not all(pairs):
            raise ValueError("each call must be written as name(argument=value)")
        calls.append((call[1].strip(), {pair[1]: read_literal(pair[2]) for pair in pairs if pair}))
    return calls
