"""Attention as plain matrix products, with its own backward pass, for a CPU.

In bfloat16 PyTorch's fused kernel takes three times as long for each pair of a query and a key. In float32 only its
backward pass is the slower.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from toolrl.modeling.shape import SCORES_KEPT
from toolrl.modeling.tiles import Layout


class _Block(NamedTuple):
    """One bucket of tiles, as rows of the tables of queries and of keys."""

    batch: int  # Tiles times key heads.
    queries: Tensor
    keys: Tensor
    bias: Callable[[], Tensor]
    """(tiles, 1, height, 1, columns), for the last columns. Every query sees the keys before those."""


def _gathered(table: Tensor, rows: Tensor, block: _Block, size: int) -> Tensor:
    return table.index_select(0, rows).view(block.batch, -1, size)


def _probabilities(queries: Tensor, keys: Tensor, block: _Block) -> Tensor:
    scores = torch.bmm(queries, keys.mT)
    bias = block.bias()
    tiles, _, height, _, columns = bias.shape
    width = scores.shape[-1]
    scores.view(tiles, block.batch // tiles, height, -1, width)[..., width - columns :].add_(bias)
    return torch.softmax(scores, -1, out=scores)


def _attend(query: Tensor, key: Tensor, value: Tensor, blocks: list[_Block], kept: list[Tensor] | None) -> Tensor:
    """`query` is (nodes * key heads, groups * size), scaled already. The others are (nodes * key heads, size)."""
    size = key.shape[1]
    parts = []
    for block in blocks:
        queries, keys = _gathered(query, block.queries, block, size), _gathered(key, block.keys, block, size)
        probabilities = _probabilities(queries, keys, block)
        parts.append(torch.bmm(probabilities, _gathered(value, block.keys, block, size)).view(-1, query.shape[1]))
        if kept is not None:
            kept.append(probabilities)
    return torch.cat(parts) if parts[1:] else parts[0]


class _Attention(torch.autograd.Function):
    """It gathers the keys again in the backward pass, as all tiles' copies would outgrow the context."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, blocks: list[_Block], keeps: bool) -> Tensor:
        kept: list[Tensor] = []
        attended = _attend(query, key, value, blocks, kept if keeps else None)
        ctx.save_for_backward(query, key, value, *kept)
        ctx.blocks = blocks
        return attended

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        query, key, value, *kept = ctx.saved_tensors
        size = key.shape[1]
        grad_query, grad_key, grad_value = (torch.zeros_like(each) for each in (query, key, value))
        by_block = grad_output.contiguous().split([len(block.queries) for block in ctx.blocks])
        for number, (block, part) in enumerate(zip(ctx.blocks, by_block, strict=True)):
            queries, keys = _gathered(query, block.queries, block, size), _gathered(key, block.keys, block, size)
            probabilities = kept[number] if kept else _probabilities(queries, keys, block)
            grad_attended = part.view_as(queries)
            grad_value.index_add_(0, block.keys, torch.bmm(probabilities.mT, grad_attended).view(-1, size))
            grad_scores = torch.bmm(grad_attended, _gathered(value, block.keys, block, size).mT)
            torch.ops.aten._softmax_backward_data.out(grad_scores, probabilities, -1, key.dtype, grad_input=grad_scores)
            grad_query.index_add_(0, block.queries, torch.bmm(grad_scores, keys).view(-1, query.shape[1]))
            grad_key.index_add_(0, block.keys, torch.bmm(grad_scores.mT, queries).view(-1, size))
        return grad_query, grad_key, grad_value, None, None


class ProductAttention:
    """One pass's plan, for the layers that have the same key heads and window."""

    def __init__(self, layout: Layout, window: int | None, dtype: torch.dtype) -> None:
        self._layout = layout
        biases: list[Any] = [functools.partial(each.last_bias, window, dtype) for each in layout.buckets]
        if layout.keeps_biases(0 if window else sum(each.filled.numel() * each.open_keys for each in layout.buckets)):
            biases = list(map(functools.cache, biases))
        batches = [each.shape[0] * layout.key_heads for each in layout.buckets]
        self._blocks = list(map(_Block, batches, layout.queries, layout.keys, biases))

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Takes and returns (nodes, heads, size)."""
        layout = self._layout
        nodes, heads, size = query.shape
        scaled = (query * scale).to(value.dtype).reshape(nodes * layout.key_heads, -1)
        inputs = scaled, key.reshape(-1, size), value.reshape(-1, size), self._blocks
        if torch.is_grad_enabled():
            attended = _Attention.apply(*inputs, layout.pairs * heads <= SCORES_KEPT[value.dtype.itemsize])
        else:
            attended = _attend(*inputs, None)
        return attended.index_select(0, layout.place).view(query.shape)
