"""A row of data, and the ways a recipe can point into it."""

import re
from dataclasses import dataclass, replace
from typing import Any

import regex

from toolrl.episode import Cell
from toolrl.errors import InputError, suggest

MISSING: Any = object()
PROMPT_NAMES = ("prompt", "question", "query", "input", "instruction", "problem", "messages", "task", "text")
LARGEST_ROW = 10_000_000
DEEPEST_ROW = 100
_REASONS_SHOWN = 12
UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]"
_WORD = regex.compile(rf"(?V1)[{UNSPACED}&&\w]\p{{M}}*|[\w--{UNSPACED}]+")
_WORD_OR_SYMBOLS = regex.compile(rf"(?V1){UNSPACED}\p{{M}}*|[\S--{UNSPACED}]+")
_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}\"\n]+)\}")


def loose(name: str) -> str:
    """A column name without the case and spacing that people vary."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def plain_words(text: str) -> str:
    """A text without its case, spacing or punctuation. Operators stay: 3+4 is not 3*4."""
    return "".join(re.findall(r"\w+|[+*/^%<>=]|-(?=\s*\d)|(?<=\d)\.(?=\d)", text.casefold()))


def word_breaks(text: str, symbols: bool = False) -> list[str]:
    """A text's words. In scripts that are written without spaces, each character with its marks is one."""
    return (_WORD_OR_SYMBOLS if symbols else _WORD).findall(text)


def without_nulls(value: Any) -> Any:
    """Arrow gives every object in a column the keys of all the others, with null for those that it lacked."""
    if isinstance(value, dict):
        return {key: without_nulls(member) for key, member in value.items() if member is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def placeholders(template: str) -> list[str]:
    return [match[1] for match in _PLACEHOLDER.finditer(template) if match[1]]


def _member(value: Any, key: str) -> Any:
    if isinstance(value, list):
        return value[int(key)] if key.isdecimal() and int(key) < len(value) else MISSING
    if not isinstance(value, dict):
        return MISSING
    if key in value:
        return value[key]
    return next((member for name, member in value.items() if loose(name) == loose(key)), MISSING)


@dataclass(frozen=True, slots=True)
class Record:
    """One row of a data file, and where it stands in it."""

    values: dict[str, Any]
    origin: str
    separator: str | None = None  # Of a delimited file. Semicolons come from places that write 3,5 for 3.5.
    padded: bool = False  # It comes from Arrow.
    labels: dict[str, list[str]] | None = None  # By column, the names of the classes that it holds by number.

    def with_label_names(self) -> "Record":
        def named(value: Any, names: list[str]) -> Any:
            if isinstance(value, list):
                return [named(each, names) for each in value]
            return names[value] if value in range(len(names)) else None  # -1 is a row without a label

        changed = {column: named(self.values[column], names) for column, names in (self.labels or {}).items()}
        return replace(self, values=self.values | changed, labels=None) if changed else self

    def unpadded(self, value: Any) -> Any:
        return without_nulls(value) if self.padded else value

    def find(self, column: str) -> Any:
        """A column's value, or MISSING. `passages.0.text` reaches inside lists and objects."""
        value = _member(self.values, column)
        if value is MISSING and "." in column:
            value = self.values
            for key in column.split("."):
                value = _member(value, key)
        return value

    def get(self, column: str) -> Any:
        value = self.find(column)
        if value is MISSING:
            raise self.error(f"there is no column `{column}`. {suggest(column, self.values)}")
        if isinstance(value, Cell) and value.problem:
            raise self.error(f"{value.problem}.")
        return value

    def fill(self, template: str) -> str:
        def value(match: re.Match[str]) -> str:
            found = self.get(match[1]) if match[1] else match[0][0]
            return "" if found is None else getattr(found, "shown", None) or str(found)

        return _PLACEHOLDER.sub(value, template)

    def excess(self) -> str | None:
        """Which limit it is past, if any."""
        size, level = 0, list(self.values.values())
        for _ in range(DEEPEST_ROW):
            size += sum(len(value) if isinstance(value, str) else 1 for value in level)
            if size > LARGEST_ROW:
                return f"the row is over {LARGEST_ROW:,} characters"
            inner = (
                each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list)
            )
            if not (level := [value for values in inner for value in values]):
                return None
        return f"the row is nested more than {DEEPEST_ROW} deep"

    def error(self, message: str) -> InputError:
        return InputError(f"{self.origin}: {message}")


class LeftOut:
    """Rows that can't be used, counted by reason."""

    def __init__(self) -> None:
        self.origins: dict[str, list[str]] = {}

    def add(self, reason: str, origin: str) -> None:
        self.origins.setdefault(reason, []).append(origin)

    def __len__(self) -> int:
        return sum(map(len, self.origins.values()))

    def __str__(self) -> str:
        commonest = sorted(self.origins.items(), key=lambda pair: -len(pair[1]))[:_REASONS_SHOWN]
        reasons = "".join(f"\n  {len(places):,}: {reason} (first: {places[0]})" for reason, places in commonest)
        return f"{len(self):,} {'row is' if len(self) == 1 else 'rows are'} unusable and left out:{reasons}"
