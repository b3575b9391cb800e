"""Guesses the next tokens, so that one forward pass can confirm several. A wrong guess costs time and nothing else.

A call is mostly a fixed frame, which the hints hold, and values that are copied from the context. A trained model's
replies mostly repeat the wording of its earlier ones.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from toolrl.engines.base import Hints

_START = "\U0010ffff"
_LONGEST_MATCH = 4
_EARLIER_MATCHES = (8, 4, 2, 1)
_LONGEST_DRAFT = 32
_MOST_ENDINGS = 50_000  # or a server would keep all that it ever wrote
_GRADES = 5  # of the share that a token has had after an ending
# How often a guess is taken to be right before any has been tried, by its source and the length of its match.
_PRIORS = {("hint", 4): 0.9, ("hint", 2): 0.7, ("copy", 4): 0.7, ("copy", 3): 0.7, ("copy", 2): 0.6, ("copy", 1): 0.3}
_PRIORS |= {(f"earlier {grade}", n): (grade + 0.25) / _GRADES for grade in range(_GRADES) for n in _EARLIER_MATCHES}
_PRIOR_WEIGHT = 8

Source = tuple[str, int]
Guess = tuple[str, Source]
Kind = tuple[Source, int, int]
"""Of a guess: its source, how many sources make it, and how many make any. All agree on a call's frame."""


def as_text(ids: Iterable[int]) -> str:
    """One character an id, for the speed of `str.rfind`."""
    return "".join(map(chr, ids))


def _ending(output: str, length: int) -> str:
    return output[-length:].rjust(length, _START)


@functools.lru_cache(maxsize=64)
def _agreed(hints: Hints) -> dict[str, str]:
    """The token that follows an ending in the hints, or "" where they differ."""
    following: dict[str, str] = {}
    for text in map(as_text, hints):
        for position, token in enumerate(text):
            for length in (_LONGEST_MATCH, 2):
                ending = _ending(text[:position], length)
                following[ending] = token if following.get(ending, token) == token else ""
    return following


def _hinted(output: str, hints: dict[str, str]) -> Iterator[Guess]:
    for length in (_LONGEST_MATCH, 2):
        if token := hints.get(_ending(output, length)):
            yield token, ("hint", length)


def _copied(prompt: str, output: str) -> Iterator[Guess]:
    context = prompt + output
    for length in range(min(_LONGEST_MATCH, len(output)), 0, -1):
        if (found := context.rfind(output[-length:], 0, -1)) >= 0:
            yield context[found + length], ("copy", length)


class _Following:
    """The tokens that have come after one ending."""

    def __init__(self) -> None:
        self._counts: dict[str, int] = {}
        self._total = 0
        self.commonest = ""

    def add(self, token: str) -> None:
        self._counts[token] = self._counts.get(token, 0) + 1
        self._total += 1
        if self._counts[token] >= self._counts.get(self.commonest, 0):
            self.commonest = token

    @property
    def grade(self) -> int:
        return _GRADES * self._counts[self.commonest] // (self._total + 1)


class NgramProposer:
    """Proposes drafts by n-gram lookup, and learns how often each kind of match is right."""

    def __init__(self, earlier: Iterable[list[int]] = ()) -> None:
        """It starts with these `earlier` outputs, and adds those that it observes."""
        self._tried: Counter[Kind] = Counter()
        self._right: Counter[Kind] = Counter()
        self._observed: list[tuple[str, str]] = []  # since the last draft
        self._after: dict[str, _Following] = defaultdict(_Following)
        self._seen: set[str] = set()
        for text in map(as_text, earlier):
            for position, token in enumerate(text):
                self._remember(text[:position], token)

    def _remember(self, output: str, token: str) -> None:
        if len(self._after) + len(self._seen) > _MOST_ENDINGS:
            self._after.clear()
            self._seen.clear()
        # A group's episodes often agree, which says little about another task's.
        if (stretch := _ending(output, _LONGEST_DRAFT) + token) not in self._seen:
            self._seen.add(stretch)
            for length in _EARLIER_MATCHES:
                self._after[_ending(output, length)].add(token)

    def _repeated(self, output: str) -> Iterator[Guess]:
        for length in _EARLIER_MATCHES:
            if following := self._after.get(_ending(output, length)):
                yield following.commonest, (f"earlier {following.grade}", length)

    def _guesses(self, prompt: str, output: str, hints: dict[str, str]) -> list[tuple[str, Kind]]:
        """Each source's longest match."""
        sources = _hinted(output, hints), _copied(prompt, output), self._repeated(output)
        guesses = [guess for each in sources if (guess := next(each, None))]
        tokens = [token for token, _ in guesses]
        return [(token, (source, tokens.count(token), len(tokens))) for token, source in guesses]

    def _chance(self, guess: tuple[str, Kind]) -> float:
        kind = guess[1]
        return (self._right[kind] + _PRIORS[kind[0]] * _PRIOR_WEIGHT) / (self._tried[kind] + _PRIOR_WEIGHT)

    def propose(self, prompt: str, output: str, hints: Hints, room: int, least_chance: float) -> list[int]:
        # Only now, or one sequence's token would count as a right guess for all others of the same pass.
        for each in self._observed:
            self._remember(*each)
        self._observed.clear()
        draft, chance, agreed = "", 1.0, _agreed(hints)
        while len(draft) < min(room, _LONGEST_DRAFT) and (guesses := self._guesses(prompt, output + draft, agreed)):
            best = max(guesses, key=self._chance)
            chance *= self._chance(best)
            if chance < least_chance:
                break
            draft += best[0]
        return list(map(ord, draft))

    def observe(self, prompt: str, output: str, hints: Hints, sampled: int) -> None:
        for token, kind in self._guesses(prompt, output, _agreed(hints)):
            self._tried[kind] += 1
            self._right[kind] += token == chr(sampled)
        self._observed.append((output, chr(sampled)))
