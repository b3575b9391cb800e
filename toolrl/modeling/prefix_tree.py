"""Rows of tokens as one tree, in which a shared prefix is stored, and so computed, once."""

from dataclasses import dataclass


def shared_length(left: list[int], right: list[int]) -> int:
    low = 0
    high = min(len(left), len(right))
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


class PrefixTree:
    """The distinct tokens of some rows as one flat sequence of nodes. Add the rows in sorted order."""

    def __init__(self, known: int = 0) -> None:
        """All rows start with `known` tokens that an earlier pass has computed. Those are nodes 0 to `known` - 1."""
        self.tokens: list[int] = []  # Of the new nodes.
        self.positions: list[int] = []  # Each one's place in its rows.
        self.branches: list[Branch] = []
        self.ids: list[list[int]] = []  # Of each branch's whole path.
        self._known = known
        self._last_ids: list[int] = []
        self._last_path = list(range(known))

    def add(self, ids: list[int]) -> list[int]:
        """Returns the node of each token."""
        shared = max(self._known, shared_length(ids, self._last_ids))
        first = len(self.tokens)
        path = [*self._last_path[:shared], *range(self._known + first, self._known + first + len(ids) - shared)]
        if shared < len(ids):
            self.branches.append(Branch(path, first, len(ids) - shared))
            self.ids.append(ids)
        self.tokens += ids[shared:]
        self.positions += range(shared, len(ids))
        self._last_ids = ids
        self._last_path = path
        return path
