"""The local engine's KV cache: a trie of tokens, so that rows and turns share whatever they have in common."""

import heapq
from collections.abc import Iterable

import torch

ROOT = -1
_FIRST_SLOTS = 4096


class KVCache:
    """Each node has a slot in preallocated tensors. When room runs out, those that no episode needs are freed."""

    def __init__(self) -> None:
        self._children: dict[tuple[int, int], int] = {}
        self._free: list[int] = []
        self._slots = 0
        self._stores: dict[object, torch.Tensor] = {}

    def child(self, parent: int, token: int) -> tuple[int, bool]:
        """The slot of a node, and whether it is new and so has yet to be computed."""
        slot = self._children.get((parent, token))
        if slot is not None:
            return slot, False
        if not self._free:
            self._grow()
        slot = self._children[parent, token] = heapq.heappop(
            self._free
        )  # low slots first: untouched pages cost nothing
        return slot, True

    def make_room(self, live_paths: Iterable[list[int]]) -> None:
        if len(self._free) < self._slots // 4:
            live = set().union(*live_paths)
            self._children = {edge: slot for edge, slot in self._children.items() if slot in live}
            self._free = [slot for slot in range(self._slots) if slot not in live]
            if len(self._free) < self._slots // 3:  # or every step would sweep
                self._grow()

    def _grow(self) -> None:
        larger = max(_FIRST_SLOTS, self._slots * 3 // 2)
        self._free += range(self._slots, larger)
        self._slots = larger

    def write(self, name: object, slots: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        """Store one row of `values` in each slot. Returns the whole store."""
        store = self._stores.get(name)
        if store is None or len(store) < self._slots:
            larger = values.new_empty(self._slots, *values.shape[1:])
            if store is not None:
                larger[: len(store)] = store
            store = self._stores[name] = larger
        return store.index_copy_(0, slots, values)

    def read(self, name: object, slots: list[int]) -> torch.Tensor:
        return self._stores[name][slots]
