"""Attention over a tree's tiles, with one call of PyTorch's fused kernel for each bucket."""

import functools

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from toolrl.modeling.tiles import Bucket, Layout

_COPIES_KEPT = 2.5  # of the keys. Past this, memory would grow faster than the context does.


def _attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float, softcap: float | None) -> Tensor:
    """`query` is (tiles, key heads, height * groups, size), and the others (tiles, key heads, width, size).

    The query heads of one key head stand in as further queries, so that keys are not repeated.
    """
    if softcap:
        scores = (query @ key.mT).mul_(scale / softcap).tanh() * softcap + bias
        return scores.softmax(-1, dtype=torch.float32).to(value.dtype) @ value
    return scaled_dot_product_attention(query, key, value, bias, scale=scale)


class KernelAttention:
    """One pass's plan, for the layers that have the same key heads, window and soft cap."""

    def __init__(self, layout: Layout, window: int | None, softcap: float | None) -> None:
        self._layout = layout
        self._window = window
        self._softcap = softcap
        self._bias = functools.cache(Bucket.bias) if layout.keeps_biases() else Bucket.bias

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Takes and returns (nodes, heads, size)."""
        layout = self._layout
        (nodes, heads, size), key_heads = query.shape, key.shape[1]
        tables = query.to(value.dtype).reshape(nodes * key_heads, -1), key.reshape(-1, size), value.reshape(-1, size)

        def in_bucket(n: int, *tables: Tensor) -> Tensor:
            bucket, rows = layout.buckets[n], (layout.queries[n], layout.keys[n], layout.keys[n])
            shape = bucket.shape[0], key_heads, -1, size
            queries, keys, values = (t.index_select(0, r).view(shape) for t, r in zip(tables, rows, strict=True))
            bias = self._bias(bucket, self._window, heads // key_heads, value.dtype)
            return _attend(queries, keys, values, bias, scale, self._softcap).reshape(len(rows[0]), -1)

        is_large = not layout.keeps_biases() or sum(map(len, layout.keys)) > _COPIES_KEPT * len(tables[1])
        if torch.is_grad_enabled() and is_large:
            in_bucket = functools.partial(checkpoint, in_bucket, use_reentrant=False, preserve_rng_state=False)
        parts = [in_bucket(n, *tables) for n in range(len(layout.buckets))]
        return (torch.cat(parts) if parts[1:] else parts[0]).index_select(0, layout.place).view(query.shape)
