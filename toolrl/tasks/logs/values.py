"""What every reader of logs needs."""

import contextlib
import json
from typing import Any

from toolrl.tasks.python_calls import read_literal


class Unusable(Exception):
    """Its message is the reason, in the same words for every row that has it."""


def decoded(value: Any, problem: str) -> Any:
    """What a client logged as JSON, or as a Python literal, inside JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        with contextlib.suppress(ValueError):
            return read_literal(value)
        raise Unusable(problem) from None


def unpacked(value: Any) -> Any:
    """The object or list that a text holds as JSON, even twice over. Any other value is left as it is."""
    found = value
    with contextlib.suppress(Unusable):
        while isinstance(found, str) and found.lstrip().startswith(("{", "[", '"')):
            found = decoded(found, "")
    return found if isinstance(found, dict | list) else value


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def first_of(mapping: dict[str, Any], *keys: str) -> Any:
    """Each source has its own name for the same thing."""
    return next((mapping[key] for key in keys if mapping.get(key) is not None), None)


def tagged(tag: str, text: str) -> tuple[str, list[str]]:
    """The text outside a tag, and each one's inside. Some data sets have their line breaks written out."""
    outside, *pieces = text.split(f"<{tag}>")
    parts = [piece.partition(f"</{tag}>") for piece in pieces]
    insides = [inside.strip().removeprefix("\\n").removesuffix("\\n").strip() for inside, _, _ in parts]
    texts = [outside, *(after for _, _, after in parts)]
    return "".join(each for each in texts if not (parts and each.strip() == "\\n")), insides
