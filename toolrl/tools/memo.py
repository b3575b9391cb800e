"""Remembers what slow work gave."""

import asyncio
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

T = TypeVar("T")
_MOST_KEPT = 10_000


class Memo(Generic[T]):
    """A group asks the same thing at the same moment, so work in flight is shared too. Failures are forgotten."""

    def __init__(self) -> None:
        self._results: OrderedDict[str, asyncio.Future[T]] = OrderedDict()

    async def get(self, key: str, work: Callable[[], Awaitable[T]]) -> T:
        if key not in self._results:
            self._results[key] = asyncio.ensure_future(work())
        self._results.move_to_end(key)
        pending = self._results[key]
        if len(self._results) > _MOST_KEPT:
            self._results.popitem(last=False)
        try:
            return await asyncio.shield(pending)
        except Exception:
            self._results.pop(key, None)
            raise
