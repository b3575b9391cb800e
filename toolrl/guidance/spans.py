"""The spans of a conversation that an argument may be copied from, each with the features that it is ranked by."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import regex

from toolrl.episode import Message
from toolrl.guidance.mentions import Mentions
from toolrl.tasks.records import UNSPACED

PIECE = regex.compile(rf"(?V1)\d+(?:[.,]\d+)*|[\w--{UNSPACED}]+|\S")
"""A number, a word or a mark."""
_MOST_PIECES = 160
_MOST_CUES = 24
_LONGEST_SPAN = 12
_LONGEST_AFFIX = 2
_SEPARATORS = "|;,、"
_OPENED_BY = dict(zip(")]}）", "([{（", strict=True))
_CASES: dict[str, Callable[[str], str]] = {"as is": str, "lower": str.lower, "upper": str.upper, "title": str.title}


@dataclass(frozen=True)
class Form:
    """How a span is written as a value: `>5` is the span `5` with a prefix."""

    case: str = "as is"
    prefix: str = ""
    suffix: str = ""

    def of(self, span: str) -> str:
        return self.prefix + _CASES[self.case](span) + self.suffix


@dataclass(frozen=True)
class Span:
    """A run of pieces on one line."""

    text: str
    features: tuple[str, ...]
    words: tuple[str, ...]  # Its pieces, without case.
    start: int  # How many pieces of the context come before it.
    lead: tuple[str, ...]  # The two pieces before it on its line, without case.
    is_item: bool  # Whether it is one whole item of a list, such as `b c` in `a | b c | d`.

    @property
    def end(self) -> int:
        return self.start + len(self.words)


def shape(text: str) -> str:
    return "number" if text[:1].isdigit() else "word" if text[:1].isalnum() else "mark"


class Context:
    """What the model had been told before a turn. Only the latest part is read, which bounds the work."""

    def __init__(self, messages: list[Message]) -> None:
        told = [message["content"] for message in messages if message["role"] != "assistant"]
        self._lines = [line for text in told for line in text.splitlines() if line.strip()][::-1]

    @functools.cached_property
    def _pieces(self) -> list[list[regex.Match[str]]]:
        """By line, from the last."""
        lines = []
        room = _MOST_PIECES
        for line in self._lines:
            if room <= 0:
                break
            lines.append(list(PIECE.finditer(line))[-room:])
            room -= len(lines[-1])
        return lines

    @property
    def length(self) -> int:
        """In pieces."""
        return sum(map(len, self._pieces))

    @functools.cached_property
    def words(self) -> list[str]:
        return list(dict.fromkeys(piece[0] for line in self._pieces for piece in line if shape(piece[0]) != "mark"))

    @functools.cached_property
    def cues(self) -> list[str]:
        """The latest words, without case."""
        return list(dict.fromkeys(word.lower() for word in self.words))[:_MOST_CUES]

    @functools.cached_property
    def spans(self) -> list[Span]:
        earlier = [self.length - later for later in itertools.accumulate(map(len, self._pieces))]
        found = [
            (age, _span(pieces, start, end, age, earlier[age]))
            for age, pieces in enumerate(self._pieces)
            for start, end in _bounds([piece[0] for piece in pieces])
        ]
        lines = Counter(text for _, text in {(age, span.text.lower()) for age, span in found})
        spans = []
        for age, span in found:
            is_repeated = lines[span.text.lower()] > 1
            mention = self._mentions.features(span.words, age) if is_repeated or span.is_item else ()
            spans.append(replace(span, features=(*span.features, *["repeated"] * is_repeated, *mention)))
        return spans

    @functools.cached_property
    def _mentions(self) -> Mentions:
        return Mentions([[piece[0].lower() for piece in line] for line in self._pieces])

    def gap(self, key: str, value: str) -> int | None:
        """How many words after a mention of `key` the nearest copy of `value` starts; if before it, below 0."""
        return self._mentions.gap(PIECE.findall(key.lower()), PIECE.findall(value.lower()))

    @functools.cached_property
    def _by_text(self) -> dict[str, list[Span]]:
        found: dict[str, list[Span]] = {}
        for span in self.spans:
            found.setdefault(span.text.lower(), []).append(span)
        return found

    @functools.cached_property
    def _sole_places(self) -> dict[str, range]:
        return {text: range(spans[0].start, spans[0].end) for text, spans in self._by_text.items() if len(spans) == 1}

    def overlap(self, arguments: dict[str, Any]) -> bool:
        """Whether two of these arguments must have been copied from the same words."""
        taken: set[int] = set()
        for value in arguments.values():
            if isinstance(value, str) and (places := self._sole_places.get(value.lower())):
                if not taken.isdisjoint(places):
                    return True
                taken.update(places)
        return False

    def sources(self, value: str) -> tuple[Form, list[Span]] | None:
        """The spans that a value may have been copied from, and how. None if it wasn't copied."""
        affixes = [(before, after) for before in range(_LONGEST_AFFIX + 1) for after in range(_LONGEST_AFFIX + 1)]
        for before, after in sorted(affixes, key=sum):
            end = max(before, len(value) - after)
            prefix = value[:before]
            middle = value[before:end]
            suffix = value[end:]
            if any(map(str.isalnum, prefix + suffix)) or not (spans := self._by_text.get(middle.lower())):
                continue
            for case, write in _CASES.items():
                if fitting := [span for span in spans if write(span.text) == middle]:
                    return Form(case, prefix, suffix), fitting
            return Form("as is", prefix, suffix), spans
        return None


def _bounds(pieces: list[str]) -> Iterator[tuple[int, int]]:
    """None parts a pair of brackets: a lenient tool would accept `height (cm`, and the model would learn that."""
    pairs = []
    opened: list[int] = []
    for at, piece in enumerate(pieces):
        if piece in _OPENED_BY.values():
            opened.append(at)
        elif opened and pieces[opened[-1]] == _OPENED_BY.get(piece):
            pairs.append((opened.pop(), at))
    for start in range(len(pieces)):
        for end in range(start + 1, min(start + _LONGEST_SPAN, len(pieces)) + 1):
            if all((start <= left < end) == (start <= right < end) for left, right in pairs):
                yield start, end


def _span(pieces: list[regex.Match[str]], start: int, end: int, age: int, earlier: int) -> Span:
    first = pieces[start]
    last = pieces[end - 1]
    text = first.string[first.start() : last.end()]
    before = pieces[start - 1] if start else None
    after = pieces[end] if end < len(pieces) else None
    inside = [piece[0].lower() for piece in pieces[start:end]]
    separator = _separator(before[0] if before else "", inside, after[0] if after else "")
    features = [
        f"text {text.lower()}",
        f"item between {separator}" if separator else f"pieces {end - start}",  # a long item is as likely as a short
        f"line {age}",
        f"before {before[0].lower() if before else ''}",
        f"after {after[0].lower() if after else ''}",
        f"first {inside[0]}",
        f"last {inside[-1]}",
        f"starts with a {shape(inside[0])}",
        "ends with a bracket" if inside[-1] in _OPENED_BY else f"ends with a {shape(inside[-1])}",
        *(f"holds {piece}" for piece in dict.fromkeys(inside[1:-1])),
    ]
    if first[0][0].isupper() and last[0][0].isupper():
        features.append("capitals")
    if before and before.end() == first.start():
        features.append(f"joins a {shape(before[0])} before")
    if after and after.start() == last.end():
        features.append(f"joins a {shape(after[0])} after")
    lead = tuple(piece[0].lower() for piece in pieces[max(0, start - 2) : start])
    return Span(text, tuple(features), tuple(inside), earlier + start, lead, bool(separator))


def _separator(before: str, inside: list[str], after: str) -> str | None:
    """That of the list which these pieces are an item of. An empty text is the line's start or end."""
    for mark in _SEPARATORS:
        if mark in (before, after) and before in (mark, ":", "") and after in (mark, "") and mark not in inside:
            return mark
    return None
