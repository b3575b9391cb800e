"""Attention over a training pass's prefix tree in one FlexAttention kernel, where tiles would take hundreds.

A tree's nodes are numbered depth first, so a node's descendants are the run of nodes that follows it. A query then
sees a key if it lies between that key and the key's last descendant.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from toolrl.modeling.prefix_tree import Branch
from toolrl.modeling.tree_attention import TreeAttention
from toolrl.modeling.tree_cache import TreeCache

_MOST_VARIANTS = 64  # It compiles one for each dtype, grad mode, window and kind of length.


@functools.cache
def kernel(device: str) -> Callable[..., Any]:
    """Uncompiled it keeps every score, and serves only to check the mask on a CPU."""
    if device != "cuda":
        return flex_attention
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, _MOST_VARIANTS)
    # Under 128 queries it would pick its decoding kernel, which fails for grouped heads.
    chosen = functools.partial(flex_attention, kernel_options={"BACKEND": "TRITON"})
    return torch.compile(chosen, dynamic=True, fullgraph=True)


@functools.cache
def _mask_maker(device: str) -> Callable[..., BlockMask]:
    """Uncompiled, it takes ten bytes for each pair of nodes."""
    return torch.compile(create_block_mask, dynamic=True) if device == "cuda" else create_block_mask


class FlexTreeAttention(TreeAttention):
    """For the branches of a `PrefixTree`. The sampler's cache numbers its nodes otherwise, and keeps its tiles."""

    def __init__(self, branches: list[Branch], device: torch.device, cache: TreeCache) -> None:
        self.branches = branches
        self.device = device
        self.cache = cache
        self.windows = set()
        self._nodes = branches[-1].path[-1] + 1
        self._known = self._nodes - sum(branch.new for branch in branches)  # those of earlier passes
        last = np.zeros(self._nodes, np.int64)
        positions = np.zeros(self._nodes, np.int64)
        for branch in branches:
            path = np.array(branch.path)
            last[path] = path[-1]
            positions[path] = np.arange(len(path))
        self._last = torch.from_numpy(last).to(device)
        self._positions = torch.from_numpy(positions).to(device)
        self._masks: dict[int | None, BlockMask] = {}

    def _mask(self, window: int | None) -> BlockMask:
        last = self._last
        positions = self._positions
        known = torch.tensor(self._known, device=self.device)  # a plain number would be compiled into the kernel

        def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            node = query + known
            is_ancestor = (key <= node) & (node <= last[key])
            return is_ancestor if window is None else is_ancestor & (positions[key] > positions[node] - window)

        if window not in self._masks:
            queries = self._nodes - self._known
            self._masks[window] = _mask_maker(self.device.type)(sees, None, None, queries, self._nodes, self.device)
        return self._masks[window]

    def attend(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None = None,
        softcap: float | None = None,
    ) -> Tensor:
        """Takes and returns (nodes, heads, size)."""
        self.windows.add(window)
        keys = self.cache.extend(("key", layer), key.to(value.dtype))
        values = self.cache.extend(("value", layer), value)

        def capped(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (score / softcap).tanh() * softcap if softcap else score

        by_head = [each.transpose(0, 1)[None] for each in (query.to(value.dtype), keys, values)]
        options = {"score_mod": capped if softcap else None, "scale": scale, "enable_gqa": True}
        return kernel(self.device.type)(*by_head, block_mask=self._mask(window), **options)[0].transpose(0, 1)
