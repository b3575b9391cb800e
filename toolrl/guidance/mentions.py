"""Where a request speaks of a name that is listed elsewhere in the context, if only by some of its words."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

Words = tuple[str, ...]
_MOST_RUNS = 24  # a text such as a grid repeats a few words everywhere


class Mention(NamedTuple):
    """A run of words on one line."""

    line: int
    start: int
    end: int


def _words(pieces: Sequence[str]) -> Words:
    """Without marks or a plural's `s`, in which a name and its mention often differ."""
    return tuple(each.removesuffix("s") or each for each in pieces if each[0].isalnum())


class Mentions:
    """Of one context, whose lines are given as pieces without case, from the last."""

    def __init__(self, lines: list[list[str]]) -> None:
        self._lines = list(map(_words, lines))
        self._places: dict[str, list[tuple[int, int]]] = {}
        for line, words in enumerate(self._lines):
            for at, word in enumerate(words):
                self._places.setdefault(word, []).append((line, at))
        self._runs = functools.cache(self._find_runs)

    def _find_runs(self, words: Words) -> list[Mention]:
        """The longest runs of these words, in that order."""
        found = []
        for first, word in enumerate(words):
            for line, start in self._places.get(word, ()):
                pairs = zip(words[first:], self._lines[line][start:], strict=False)
                length = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
                found.append(Mention(line, start, start + length))
        return sorted(found, key=lambda each: each.start - each.end)[:_MOST_RUNS]

    def features(self, pieces: Sequence[str], own_line: int) -> Words:
        """How much of them another line says, and between which words."""
        words = _words(pieces)
        best = next((each for each in self._runs(words) if each.line != own_line), None)
        if best is None:
            return ("not mentioned",)
        line = self._lines[best.line]
        said = sum(word in line for word in words) / len(words)
        if said <= 0.5:
            return ("mentioned partly",)
        amount = "whole" if best.end - best.start == len(words) else "mostly"
        before = " ".join(line[max(0, best.start - 1) : best.start])
        after = " ".join(line[best.end : best.end + 1])
        place = min(best.start // 2, 4)
        return f"mentioned {amount}", f"mention after {before}", f"mention before {after}", f"mention at {place}"

    def gap(self, key: Sequence[str], value: Sequence[str]) -> int | None:
        """1 if the value directly follows the key, and -1 if it directly precedes it. None if they share no line."""
        key, value = _words(key), _words(value)
        gaps = [
            copy.start - name.end + 1 if copy.start >= name.end else copy.end - name.start - 1
            for copy in self._runs(value)
            if copy.end - copy.start == len(value)
            for name in self._runs(key)
            if name.line == copy.line and 2 * (name.end - name.start) >= len(key)
            if copy.start >= name.end or copy.end <= name.start
        ]
        return min(gaps, key=abs, default=None)
