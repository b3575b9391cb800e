"""Attention over a tree of tokens, in which each token sees only the path that leads to it.

Sampling and training both feed a model the tree's nodes as one flat sequence, so a shared prefix is computed once.
"""

import functools
import sys
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface

from toolrl.modeling.prefix_tree import Branch
from toolrl.modeling.product_attention import Block, product_attention
from toolrl.modeling.shape import SCORES_KEPT
from toolrl.modeling.tiles import Bucket, plan_buckets
from toolrl.modeling.tree_cache import TreeCache

ATTENTION_NAME = "toolrl_tree"
_AS_PRODUCTS = {("cpu", torch.bfloat16)}
# Past these, memory would grow faster than the context does.
_PAIRS_KEPT = 2**22
_COPIES_KEPT = 2.5


class _Layout:
    """Where each bucket finds its inputs. A row is one key head of one node, so that one gather lays out a batch."""

    def __init__(self, buckets: list[Bucket], nodes: int, key_heads: int) -> None:
        heads = torch.arange(key_heads, device=buckets[0].keys.device)[:, None]
        self.queries = [(each.queries[0, :, None] * key_heads + heads).ravel() for each in buckets]
        self.keys = [(each.keys[0, :, None] * key_heads + heads).ravel() for each in buckets]
        filled = torch.cat([each.filled.repeat_interleave(key_heads, 0).ravel() for each in buckets])
        self.place = heads.new_zeros(nodes * key_heads)  # of each row, among all the buckets' results
        self.place[torch.cat(self.queries)[filled]] = filled.nonzero()[:, 0]


def _attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float, softcap: float | None) -> Tensor:
    """`query` is (tiles, key heads, height * groups, size), and the others (tiles, key heads, width, size).

    The query heads of one key head stand in as further queries, so that keys are not repeated.
    """
    if softcap:
        scores = (query @ key.mT).mul_(scale / softcap).tanh() * softcap + bias
        return scores.softmax(-1, dtype=torch.float32).to(value.dtype) @ value
    return scaled_dot_product_attention(query, key, value, bias, scale=scale)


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
        self._pairs = sum(tiles * height * width for tiles, height, width in (each.shape for each in self._buckets))
        self._copies = sum(tiles * width for tiles, _, width in (each.shape for each in self._buckets))
        self._layouts: dict[int, _Layout] = {}
        self._bias = functools.cache(Bucket.bias) if self._pairs <= _PAIRS_KEPT else Bucket.bias
        self._blocks: dict[tuple[int, int | None], list[Block]] = {}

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
        (nodes, heads, size), key_heads = query.shape, key.shape[1]
        if (layout := self._layouts.get(key_heads)) is None:
            layout = self._layouts[key_heads] = _Layout(self._buckets, nodes, key_heads)
        key, value = key.reshape(-1, size), value.reshape(-1, size)
        if (self.device.type, value.dtype) in _AS_PRODUCTS and not softcap:
            scaled = (query * scale).to(value.dtype).reshape(nodes * key_heads, -1)
            blocks = self._blocks_for(key_heads, window, value.dtype)
            attended = product_attention(scaled, key, value, blocks, keeps=self._pairs * heads <= SCORES_KEPT)
            return attended.index_select(0, layout.place).view(query.shape)

        def in_bucket(n: int, *tables: Tensor) -> Tensor:
            bucket, rows = self._buckets[n], (layout.queries[n], layout.keys[n], layout.keys[n])
            shape = bucket.shape[0], key_heads, -1, size
            queries, keys, values = (t.index_select(0, r).view(shape) for t, r in zip(tables, rows, strict=True))
            bias = self._bias(bucket, window, heads // key_heads, value.dtype)
            return _attend(queries, keys, values, bias, scale, softcap).reshape(len(rows[0]), -1)

        is_large = self._pairs > _PAIRS_KEPT or self._copies * key_heads > _COPIES_KEPT * len(key)
        if torch.is_grad_enabled() and is_large:
            in_bucket = functools.partial(checkpoint, in_bucket, use_reentrant=False, preserve_rng_state=False)
        tables = query.to(value.dtype).reshape(nodes * key_heads, -1), key, value
        parts = [in_bucket(n, *tables) for n in range(len(self._buckets))]
        return (torch.cat(parts) if parts[1:] else parts[0]).index_select(0, layout.place).view(query.shape)

    def _blocks_for(self, key_heads: int, window: int | None, dtype: torch.dtype) -> list[Block]:
        if (key_heads, window) not in self._blocks:
            layout = self._layouts[key_heads]
            biases: list[Any] = [functools.partial(each.last_bias, window, dtype) for each in self._buckets]
            open_pairs = 0 if window else sum(each.filled.numel() * each.open_keys for each in self._buckets)
            if self._pairs - open_pairs <= _PAIRS_KEPT:
                biases = list(map(functools.cache, biases))
            batches = [each.shape[0] * key_heads for each in self._buckets]
            self._blocks[key_heads, window] = list(map(Block, batches, layout.queries, layout.keys, biases))
        return self._blocks[key_heads, window]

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
