"""Guesses the next tokens, so that one forward pass can confirm several. A wrong guess costs time and nothing else.

A call is mostly a fixed frame, which the hints hold, and values that are copied from the context.
"""

import functools
from collections import Counter

from toolrl.engines.base import Hints

_START = "\U0010ffff"
_LONGEST_MATCH = 4
_LONGEST_DRAFT = 32
# How often a guess is taken to be right before any has been tried, by its source and the length of its match.
_PRIORS = {("hint", 4): 0.9, ("hint", 2): 0.7, ("copy", 4): 0.7, ("copy", 3): 0.7, ("copy", 2): 0.6, ("copy", 1): 0.3}
_PRIOR_WEIGHT = 8

Source = tuple[str, int]


def as_text(ids: list[int] | tuple[int, ...]) -> str:
    """One character an id, for the speed of `str.rfind`."""
    return "".join(map(chr, ids))


@functools.lru_cache(maxsize=64)
def _agreed(hints: Hints) -> dict[str, str]:
    """The token that follows an ending in the hints, or "" where they differ."""
    following: dict[str, str] = {}
    for hint in hints:
        text = _START * _LONGEST_MATCH + as_text(hint)
        for position in range(_LONGEST_MATCH, len(text)):
            for length in (_LONGEST_MATCH, 2):
                ending, token = text[position - length : position], text[position]
                following[ending] = token if following.get(ending, token) == token else ""
    return following


def _guess(prompt: str, output: str, hints: dict[str, str]) -> tuple[str, Source] | None:
    padded = _START * _LONGEST_MATCH + output[-_LONGEST_MATCH:]
    if token := hints.get(padded[-_LONGEST_MATCH:]):
        return token, ("hint", _LONGEST_MATCH)
    if token := hints.get(padded[-2:]):
        return token, ("hint", 2)
    context = prompt + output
    for length in range(min(_LONGEST_MATCH, len(output)), 0, -1):
        if (found := context.rfind(output[-length:], 0, -1)) >= 0:
            return context[found + length], ("copy", length)
    return None


class NgramProposer:
    """Proposes drafts by n-gram lookup, and learns how often each kind of match is right."""

    def __init__(self) -> None:
        self._tried: Counter[Source] = Counter()
        self._right: Counter[Source] = Counter()

    def propose(self, prompt: str, output: str, hints: Hints, room: int, least_chance: float) -> list[int]:
        draft, chance, agreed = "", 1.0, _agreed(hints)
        while len(draft) < min(room, _LONGEST_DRAFT) and (guess := _guess(prompt, output + draft, agreed)):
            token, source = guess
            chance *= (self._right[source] + _PRIORS[source] * _PRIOR_WEIGHT) / (self._tried[source] + _PRIOR_WEIGHT)
            if chance < least_chance:
                break
            draft += token
        return list(map(ord, draft))

    def observe(self, prompt: str, output: str, hints: Hints, sampled: int) -> None:
        if guess := _guess(prompt, output, _agreed(hints)):
            self._tried[guess[1]] += 1
            self._right[guess[1]] += guess[0] == chr(sampled)
