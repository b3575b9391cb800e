"""Stocktaking: a shelf's count after six deliveries and sales, which a small model can't work out in one step.

The second shelf's movements come only once the first count is recorded, so an episode needs two thoughts.
"""

import itertools
import random
from collections.abc import Iterator
from typing import Any

_MOST, _MOVEMENTS = 20, 6


def _shelf(rng: random.Random) -> list[int]:
    """Its count at the start, and after each movement."""
    counts = [rng.randint(0, _MOST)]
    while len(counts) <= _MOVEMENTS:
        counts.append(rng.choice([n for n in range(_MOST + 1) if 0 < abs(n - counts[-1]) < 10]))
    return counts


def _movements(counts: list[int]) -> str:
    changes = (f"{abs(new - old)} {'in' if new > old else 'out'}" for old, new in itertools.pairwise(counts))
    return f"A shelf holds {counts[0]}. Then: {', '.join(changes)}."


def tasks(count: int, seed: int, think: bool = True) -> Iterator[dict[str, Any]]:
    """Without `think`, the tasks are the same and their references make only the calls."""
    rng = random.Random(seed)
    for _ in range(count):
        shelves, solution = [_shelf(rng), _shelf(rng)], list[dict[str, Any]]()
        for counts in shelves:
            thought = " ".join(f"{old}{new - old:+}={new}" for old, new in itertools.pairwise(counts))
            solution += [{"name": "think", "arguments": {"thought": thought}}] * think
            solution.append({"name": "record", "arguments": {"count": counts[-1]}})
        yield {"prompt": _movements(shelves[0]), "shelves": shelves, "solution": solution}


class Stocktaking:
    """One instance an episode."""

    def __init__(self, shelves: list[list[int]]) -> None:
        self._shelves = shelves
        self.recorded: list[int] = []
        self.done = False

    def record(self, count: int) -> str:
        """Record what the shelf holds in the end."""
        self.recorded.append(count)
        self.done = len(self.recorded) == len(self._shelves)
        return "Done." if self.done else _movements(self._shelves[len(self.recorded)])

    def score(self) -> bool:
        return self.recorded == [counts[-1] for counts in self._shelves]
