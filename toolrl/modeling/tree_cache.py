"""What one pass over a prefix tree knows of the nodes that earlier passes computed."""

from collections.abc import Hashable
from typing import Protocol

import torch
from torch import Tensor


class TreeCache(Protocol):
    """The sampler's KV cache is one, and training's `PrefixCache` another."""

    def extend(self, name: Hashable, values: Tensor) -> Tensor:
        """Takes a row for each new node, such as a layer's keys. Returns the table that the branches' paths index."""

    def save_state(self, layer: int, node: int, state: Tensor) -> None:
        """A recurrent layer's state after that node."""

    def load_state(self, layer: int, node: int) -> Tensor: ...


class PrefixCache:
    """One training pass's nodes, after those of its `parent`.

    A pass that is `shared` computes a prefix for several later ones. They read detached copies of its keys and values,
    in which their gradients add up, and `backward` then takes the sum through the prefix once.
    """

    def __init__(self, parent: "PrefixCache | None" = None, shared: bool = False) -> None:
        self._parent = parent
        self._shared = shared
        self._kept: dict[Hashable, tuple[Tensor, Tensor]] = {}  # each tensor, and its detached copy

    def _keep(self, name: Hashable, tensor: Tensor) -> Tensor:
        if self._shared and name not in self._kept:  # gradient checkpointing comes by twice
            self._kept[name] = tensor, tensor.detach().requires_grad_(tensor.requires_grad)
        return tensor

    def extend(self, name: Hashable, values: Tensor) -> Tensor:
        return self._keep(name, torch.cat([self._parent._kept[name][1], values]) if self._parent else values)

    def save_state(self, layer: int, node: int, state: Tensor) -> None:
        self._keep(("state", layer, node), state)

    def load_state(self, layer: int, node: int) -> Tensor:
        assert self._parent is not None
        found = self._parent._kept.get(("state", layer, node))
        return found[1] if found else self._parent.load_state(layer, node)

    def backward(self, output: Tensor) -> None:
        """`output` is what the model returned. FSDP must see a gradient reach that first, so it gets zeros."""
        pairs = [(tensor, copy.grad) for tensor, copy in self._kept.values() if copy.grad is not None]
        self._shared = False
        self._kept.clear()
        tensors, gradients = zip((output, torch.zeros_like(output)), *pairs, strict=True)
        torch.autograd.backward(tensors, gradients)
