"""When two texts or JSON values say the same thing."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import Any

from toolrl.episode import ToolCall, ToolSchema
from toolrl.rewards.numbers import expected_number, holds_number
from toolrl.tasks.records import word_breaks

_ARTICLES = {"an", "the"}
_LEADING_A = re.compile(r"^\W*a +(?=\w\w)")  # anywhere else it may be a label: vitamin A, or options A and C


def words(value: Any) -> list[str]:
    """SQuAD's normalisation, except that symbols stay (C++ is not C) and so do marks inside numbers (1.5 is not 15)."""
    text = _LEADING_A.sub("", unicodedata.normalize("NFKC", str(value)).casefold())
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
    found = word_breaks("".join(kept), symbols=True)
    return [word for word in found if word not in _ARTICLES] or found or text.split()  # the answer may be "A" or "?"


def same_text(reply: str, expected: Any) -> bool:
    return words(reply) == words(expected)


def f1(reply: str, expected: Any) -> float:
    said, wanted = Counter(words(reply)), Counter(words(expected))
    shared = (said & wanted).total()
    return 2 * shared / (said.total() + wanted.total()) if shared else 0.0


def codes(text: Any) -> list[str]:
    """The words that hold a digit, such as `007`, `2024-03-04` or `B12`."""
    return [word for word in words(text) if any(map(str.isdigit, word))]


def contains(text: str, expected: Any) -> bool:
    if (number := expected_number(expected)) is not None:
        return holds_number(text, number)
    wanted, found = word_breaks(_LEADING_A.sub("", str(expected).casefold())), word_breaks(text.casefold())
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


def declared_defaults(tool: str, tools: Sequence[ToolSchema]) -> dict[str, Any]:
    """Of its optional arguments."""
    schema: Any = next((each["function"]["parameters"] for each in tools if each["function"]["name"] == tool), {})
    required = schema["required"] if isinstance(schema.get("required"), list) else []
    members = schema.get("properties", {}).items()
    return {
        name: m["default"] for name, m in members if isinstance(m, dict) and "default" in m and name not in required
    }


def without_defaults(call: ToolCall, tools: Sequence[ToolSchema]) -> ToolCall:
    """Stating an argument's declared default, and leaving it out, are the same call."""
    defaults = declared_defaults(call.name, tools)
    stated = {name: v for name, v in call.arguments.items() if name not in defaults or not same_json(v, defaults[name])}
    return call if len(stated) == len(call.arguments) else ToolCall(call.name, stated)


def same_call(left: ToolCall, right: ToolCall, tools: Sequence[ToolSchema]) -> bool:
    if left.name != right.name:
        return False
    return same_json(without_defaults(left, tools).arguments, without_defaults(right, tools).arguments)


def without_fence(text: str) -> str:
    fenced = re.fullmatch(r"```(?:\w*\n)?(.*?)```", text.strip(), re.DOTALL)
    return (fenced[1] if fenced else text).strip()
