"""Lazy lists of alternatives, cheapest first. A cost is in nats, so the costs of independent choices add up."""

import heapq
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import itemgetter
from typing import Generic, TypeVar

T = TypeVar("T")
U = TypeVar("U")
Ranked = Iterable[tuple[float, T]]


def merged(lists: Iterable[Ranked[T]]) -> Ranked[T]:
    """The alternatives of all the lists."""
    return heapq.merge(*lists, key=itemgetter(0))


def dearer(extra: float, alternatives: Ranked[T]) -> Ranked[T]:
    return ((cost + extra, value) for cost, value in alternatives)


def mapped(change: Callable[[T], U], alternatives: Ranked[T]) -> Ranked[U]:
    return ((cost, change(value)) for cost, value in alternatives)


def product(lists: Sequence[Ranked[tuple[T, ...]]]) -> Ranked[tuple[T, ...]]:
    """Every way to take one tuple from each list, joined in order."""
    if len(lists) <= 1:
        return lists[0] if lists else [(0.0, ())]
    half = len(lists) // 2
    return _pairs(_Remembered(product(lists[:half])), _Remembered(product(lists[half:])))


class _Remembered(Generic[T]):
    """A lazy list that can be read by position."""

    def __init__(self, alternatives: Ranked[T]) -> None:
        self._rest = iter(alternatives)
        self.read: list[tuple[float, T]] = []

    def has(self, position: int) -> bool:
        if position >= len(self.read):
            self.read += itertools.islice(self._rest, 1)
        return position < len(self.read)


def _pairs(
    left: _Remembered[tuple[T, ...]], right: _Remembered[tuple[T, ...]]
) -> Iterator[tuple[float, tuple[T, ...]]]:
    frontier: list[tuple[float, int, int]] = []

    def offer(row: int, column: int) -> None:
        if left.has(row) and right.has(column):
            heapq.heappush(frontier, (left.read[row][0] + right.read[column][0], row, column))

    offer(0, 0)
    while frontier:
        cost, row, column = heapq.heappop(frontier)
        yield cost, left.read[row][1] + right.read[column][1]
        offer(row, column + 1)
        if column == 0:  # so that each pair is offered once
            offer(row + 1, 0)
