"""Attention over a tree of tokens, in which each token sees only the path that leads to it.

Sampling and training both feed a model the tree's nodes as one flat sequence, so a shared prefix is computed once.
"""

import sys
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from toolrl.modeling.kernel_attention import KernelAttention
from toolrl.modeling.prefix_tree import Branch
from toolrl.modeling.product_attention import ProductAttention
from toolrl.modeling.tiles import Bucket, Layout, plan_buckets
from toolrl.modeling.tree_cache import TreeCache

ATTENTION_NAME = "toolrl_tree"


def _products_are_faster(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cpu" and (dtype == torch.bfloat16 or (dtype == torch.float32 and torch.is_grad_enabled()))


class TreeAttention:
    """The plan of one forward pass. Every layer reuses it."""

    def __init__(
        self, branches: list[Branch], device: torch.device, cache: TreeCache, buckets: list[Bucket] | None = None
    ) -> None:
        """`buckets` are those of these branches, if they are planned already."""
        self.branches = branches
        self.device = device
        self.cache = cache
        self.windows: set[int | None] = set()  # Those that the layers have asked for.
        self._buckets = buckets or plan_buckets(branches, device)
        self._plans: dict[Hashable, KernelAttention | ProductAttention] = {}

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
        key, value = self.cache.extend(("key", layer), key.to(value.dtype)), self.cache.extend(("value", layer), value)
        kind = key.shape[1], value.dtype, window, softcap
        if kind not in self._plans:
            self._plans[kind] = self._plan(len(query), *kind)
        return self._plans[kind](query, key, value, scale)

    def _plan(
        self, nodes: int, key_heads: int, dtype: torch.dtype, window: int | None, softcap: float | None
    ) -> KernelAttention | ProductAttention:
        layout = Layout(self._buckets, nodes, key_heads)
        if _products_are_faster(self.device, dtype) and not softcap:
            return ProductAttention(layout, window, dtype)
        return KernelAttention(layout, window, softcap)

    def model_inputs(self, tokens: list[int], positions: list[int]) -> dict[str, Any]:
        return {
            "input_ids": torch.tensor([tokens], device=self.device),
            "position_ids": torch.tensor([positions], device=self.device),
            "attention_mask": torch.ones(1, 1, 1, 1, dtype=torch.bool, device=self.device),  # so that none is built
            "use_cache": False,
            "tree": self,
        }


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, Any]:
    """What transformers' layers call. Without a tree it is the architecture's own reference attention."""
    if (tree := options.pop("tree", None)) is None:
        eager = sys.modules[type(module).__module__].eager_attention_forward
        return eager(module, query, key, value, attention_mask, **options)
    if options.get("s_aux") is not None:  # a small input may hardly show them
        raise NotImplementedError("it has attention sinks")
    query, key, value = (each.squeeze(0).transpose(0, 1) for each in (query, key, value))
    settings = options["scaling"], options.get("sliding_window"), options.get("softcap")
    return tree.attend(module.layer_idx, query, key, value, *settings)[None], None


AttentionInterface.register(ATTENTION_NAME, _attention)
AttentionMaskInterface.register(ATTENTION_NAME, AttentionMaskInterface()["eager"])
