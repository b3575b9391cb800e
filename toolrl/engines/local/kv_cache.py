"""The local engine's KV cache."""

import heapq
from collections.abc import Hashable

import torch

ROOT = -1
_FIRST_SLOTS = 4096
# Up to both of these it frees nothing, as guided episodes repeat the start of ended ones.
_KEPT_SLOTS = 16384
_KEPT_BYTES = 2**29


class KVCache:
    """A trie of tokens, so that sequences and turns share whatever they have in common.

    Each node has a slot in preallocated tensors. When room runs out, those that no episode needs are freed.
    """

    def __init__(self, limit: int) -> None:
        """It grows past `limit` slots only for what the running sequences need."""
        self._limit = limit
        self._children: dict[tuple[int, int], int] = {}
        self._free: list[int] = []
        self._slots = 0
        self._stores: dict[Hashable, torch.Tensor] = {}
        self._states: dict[tuple[int, int], torch.Tensor] = {}
        self.new_slots = torch.zeros(0)  # Of the nodes that the current pass computes.

    def child(self, parent: int, token: int) -> tuple[int, bool]:
        """The slot of a node, and whether it is new and so has yet to be computed."""
        slot = self._children.get((parent, token))
        if slot is not None:
            return slot, False
        if not self._free:
            self._grow()
        # Low slots first: untouched pages cost nothing.
        slot = self._children[parent, token] = heapq.heappop(self._free)
        return slot, True

    def make_room(self, incoming: int, running: list[list[int]], waiting: list[list[int]]) -> bool:
        """Free slots for about `incoming` nodes. Returns whether the paths of the `waiting` episodes were kept."""
        is_small = self._slots - len(self._free) + incoming <= min(_KEPT_SLOTS, self._limit // 2)
        if (is_small and self.bytes <= _KEPT_BYTES) or len(self._free) >= max(self._slots // 4, incoming):
            return True
        live = set[int]().union(*running, *waiting)
        if not (kept := len(live) + max(self._limit // 4, incoming) <= self._limit):
            live = set[int]().union(*running)
        self._children = {edge: slot for edge, slot in self._children.items() if slot in live}
        self._states = {key: state for key, state in self._states.items() if key[1] in live}
        self._free = [slot for slot in range(self._slots) if slot not in live]
        if len(self._free) < self._slots // 3 and self._slots < self._limit:  # or every step would sweep
            self._grow()
        return kept

    def _grow(self) -> None:
        larger = min(max(_FIRST_SLOTS, self._slots * 3 // 2), max(self._limit, self._slots + self._slots // 16 + 16))
        self._free += range(self._slots, larger)
        self._slots = larger

    def extend(self, name: Hashable, values: torch.Tensor) -> torch.Tensor:
        """Store one row of `values` in each of `new_slots`. Returns the whole store."""
        store = self._stores.get(name)
        if store is None or len(store) < self._slots:
            larger = values.new_empty(self._slots, *values.shape[1:])
            if store is not None:
                larger[: len(store)] = store
            store = self._stores[name] = larger
        return store.index_copy_(0, self.new_slots, values)

    def read(self, name: Hashable, slots: list[int]) -> torch.Tensor:
        return self._stores[name][slots]

    def save_state(self, layer: int, node: int, state: torch.Tensor) -> None:
        self._states[layer, node] = state.clone()  # or it would keep its whole batch alive

    def load_state(self, layer: int, node: int) -> torch.Tensor:
        return self._states[layer, node]

    @property
    def bytes(self) -> int:
        return sum(each.nbytes for each in (*self._stores.values(), *self._states.values()))
