"""Rows of tokens as one tree, in which a shared prefix is stored, and so computed, once."""

from dataclasses import dataclass, field


def shared_length(left: list[int], right: list[int]) -> int:
    low, high = 0, min(len(left), len(right))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if left[low:middle] == right[low:middle] else (low, middle - 1)
    return low


@dataclass(frozen=True, slots=True)
class Branch:
    """A run of nodes to compute, with the path that leads to them."""

    path: list[int]  # The key index of every node from the root on.
    first_query: int  # Where its new nodes start in the flat sequence.
    new: int  # How many nodes at the end of the path are new.


@dataclass
class PrefixTree:
    """The distinct tokens of some rows as one flat sequence of nodes. Add the rows in sorted order."""

    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)  # Each node's place in its rows.
    branches: list[Branch] = field(default_factory=list)
    _last: tuple[list[int], list[int]] = ([], [])

    def add(self, ids: list[int]) -> list[int]:
        """Returns the node of each token."""
        (last_ids, last_path), first = self._last, len(self.tokens)
        shared = shared_length(ids, last_ids)
        path = [*last_path[:shared], *range(first, first + len(ids) - shared)]
        if shared < len(ids):
            self.branches.append(Branch(path, first, len(ids) - shared))
        self.tokens += ids[shared:]
        self.positions += range(shared, len(ids))
        self._last = ids, path
        return path
