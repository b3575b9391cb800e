"""SCONE's Alchemy: five instructions over seven beakers, each of which may refer back to those before it."""

import itertools
import random
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import Field

Beaker = Annotated[int, Field(ge=1, le=7)]

_COLOURS = {"r": "red", "o": "orange", "y": "yellow", "g": "green", "p": "purple", "b": "brown"}
_CAPACITY = 4
_COUNTS = ("one", "two", "three", "four")
_WRONG = "That is not what I asked for."


def _beakers(state: str) -> list[str]:
    """`gg _ yr` is two green units, an empty beaker, and red on top of yellow."""
    return [units.strip("_") for units in state.split()]


def _described(beakers: list[str]) -> str:
    def contents(units: str) -> str:
        layers = (f"{_COUNTS[len(list(run)) - 1]} {_COLOURS[unit]}" for unit, run in itertools.groupby(units))
        return " ".join(layers) or "empty"

    return ", ".join(f"{contents(units)} #{number}" for number, units in enumerate(beakers, 1))


class Bench:
    """One instance an episode. It gives the next instruction after each action, and ends at the first wrong one."""

    def __init__(self, start: str, instructions: list[str], states: list[str]) -> None:
        self._beakers = _beakers(start)
        self._instructions = instructions
        self._states = states
        self.right = 0
        self.done = False

    def reset(self) -> str:
        return f"{_described(self._beakers)}\n{self._instructions[self.right]}"

    def drain(self, beaker: Beaker, units: Annotated[int, Field(ge=1, le=_CAPACITY)]) -> str:
        """Throw out units from the top of a beaker."""
        held = self._beakers[beaker - 1]
        self._beakers[beaker - 1] = held[:-units]
        return self._judge(is_possible=units <= len(held))

    def pour(self, source: Beaker, target: Beaker) -> str:
        """Pour all of one beaker into another."""
        poured = self._beakers[source - 1]
        self._beakers[source - 1] = ""
        self._beakers[target - 1] += poured[::-1]
        return self._judge(is_possible=source != target)

    def mix(self, beaker: Beaker) -> str:
        """Mix a beaker, which turns brown."""
        self._beakers[beaker - 1] = "b" * len(self._beakers[beaker - 1])
        return self._judge(is_possible=True)

    def _judge(self, is_possible: bool) -> str:
        if not is_possible or self._beakers != _beakers(self._states[self.right]):
            self.done = True
            return _WRONG
        self.right += 1
        self.done = self.right == len(self._states)
        return "Done." if self.done else self.reset()

    def score(self) -> bool:
        return self.right == len(self._states)


def right_state(calls: list[dict[str, Any]]) -> int:
    """A turn reward: how many of this turn's actions made the state that was asked for."""
    return sum(call["result"] not in (None, _WRONG) for call in calls)


def tasks(count: int, seed: int, folder: str, split: str) -> Iterator[dict[str, Any]]:
    """`folder` is a path or a URL. A line has an id, a state, and then each instruction with the state after it."""
    from toolrl import local_copy

    lines = local_copy(f"{folder}/alchemy-{split}.tsv").read_text(encoding="utf-8").splitlines()
    for line in random.Random(seed).sample(lines, len(lines)):  # an evaluation takes the first ones
        name, *cells = line.split("\t")
        start, *states = (" ".join(beaker.partition(":")[2] for beaker in state.split()) for state in cells[::2])
        yield {"prompt": "Beakers:", "id": name, "start": start, "instructions": cells[1::2], "states": states}
