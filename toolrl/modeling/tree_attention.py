"""Attention over a tree of tokens, in which each token sees only the path that leads to it.

Sampling and training both feed a model the tree's nodes as one flat sequence, so a shared prefix is computed once.
One mask over the whole tree would cost its size squared. Instead, neighbouring branches form a tile that attends to
just the nodes on their paths, and tiles of like size share a call of PyTorch's fused kernel.
"""

import functools
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface

from toolrl.modeling.prefix_tree import Branch, shared_length
from toolrl.modeling.tree_cache import TreeCache

ATTENTION_NAME = "toolrl_tree"
_LONGEST_BRANCH = 256
# Costs, in query-key pairs: of copying one key into a tile, and of one more kernel call.
_KEY_COST = 12
_CALL_COST = 6000
_KEY_MULTIPLE = 16  # CUDA's kernels want aligned masks, and oneDNN compiles a kernel for each shape
# In bfloat16 on a CPU, two plain products are over twice as fast as the fused kernel. They keep every score, though.
_NARROW = 1024
# Past these, memory would grow faster than the context does.
_PAIRS_A_CALL, _PAIRS_KEPT, _COPIES_KEPT = 2**21, 2**22, 2.5


@dataclass
class _Tile:
    """Neighbouring branches that attend to one set of keys."""

    keys: list[int] = field(default_factory=list)
    queries: int = 0
    members: list[tuple[Branch, int]] = field(default_factory=list)
    """Each branch, and how many nodes of its path the one before has too."""

    def shared_with_last(self, branch: Branch) -> int:
        return shared_length(self.members[-1][0].path, branch.path) if self.members else 0

    def add(self, branch: Branch, shared: int) -> None:
        self.members.append((branch, shared))
        self.keys += branch.path[shared:]
        self.queries += branch.new


def _cost(queries: int, keys: int) -> int:
    return (queries + _KEY_COST) * keys


def _pieces(branch: Branch) -> Iterator[Branch]:
    """A long branch in parts, so that its early tokens skip the keys that they can't see anyway."""
    known = len(branch.path) - branch.new
    for start in range(0, branch.new, _LONGEST_BRANCH):
        new = min(_LONGEST_BRANCH, branch.new - start)
        yield Branch(branch.path[: known + start + new], branch.first_query + start, new)


def _tiles(branches: list[Branch]) -> list[_Tile]:
    tiles = [_Tile()]
    for branch in sorted((piece for whole in branches for piece in _pieces(whole)), key=lambda piece: piece.path):
        tile = tiles[-1]
        shared = tile.shared_with_last(branch)
        together = _cost(tile.queries + branch.new, len(tile.keys) + len(branch.path) - shared)
        apart = _cost(tile.queries, len(tile.keys)) + _cost(branch.new, len(branch.path))
        if tile.members and together > min(apart, _PAIRS_A_CALL):
            tiles.append(_Tile())
            shared = 0
        tiles[-1].add(branch, shared)
    return tiles


def _buckets(tiles: list[_Tile]) -> list[list[_Tile]]:
    """Tiles that are cheaper to pad to one shape than to run apart."""
    buckets: list[list[_Tile]] = []
    queries = keys = 0
    for tile in sorted(tiles, key=lambda tile: (tile.queries, len(tile.keys)), reverse=True):
        count, wider = len(buckets[-1]) if buckets else 0, max(keys, len(tile.keys))
        apart = count * _cost(queries, keys) + _cost(tile.queries, len(tile.keys)) + _CALL_COST
        if buckets and (count + 1) * _cost(queries, wider) <= min(apart, _PAIRS_A_CALL):
            buckets[-1].append(tile)
            keys = wider
        else:
            buckets.append([tile])
            queries, keys = tile.queries, len(tile.keys)
    return buckets


class _Bucket:
    """Tiles padded to one shape, for one call of the kernel.

    A tile's branches are sorted, so those that pass through a key are neighbours. A key's first and last branch and
    its position then say who sees it, and no mask need be stored.
    """

    def __init__(self, tiles: list[_Tile], device: torch.device) -> None:
        height = max(tile.queries for tile in tiles)
        width = -(-max(len(tile.keys) for tile in tiles) // _KEY_MULTIPLE) * _KEY_MULTIPLE
        queries = np.zeros((3, len(tiles), height), np.int64)  # node, position, branch
        keys = np.full((4, len(tiles), width), -1, np.int64)  # node, position, first branch, last branch
        for n, tile in enumerate(tiles):
            keys[0, n] = tile.keys[0]  # padding must be a real node: a stale NaN would survive the mask
            keys[0, n, : len(tile.keys)] = tile.keys
            row, column, columns = 0, 0, np.zeros(0, np.int64)
            for number, (branch, shared) in enumerate(tile.members):
                length, rows = len(branch.path), slice(row, row + branch.new)
                added = np.arange(column, column + length - shared)
                columns = np.concatenate([columns[:shared], added])
                keys[1, n, added], keys[2, n, added], keys[3, n, columns] = np.arange(shared, length), number, number
                queries[0, n, rows] = np.arange(branch.first_query, branch.first_query + branch.new)
                queries[1, n, rows], queries[2, n, rows] = np.arange(length - branch.new, length), number
                row, column = rows.stop, column + len(added)
        self.queries, self.keys = torch.from_numpy(queries).to(device), torch.from_numpy(keys).to(device)
        self.filled = torch.from_numpy(np.arange(height) < np.array([[tile.queries] for tile in tiles])).to(device)
        self.shape = len(tiles), height, width

    def bias(self, window: int | None, groups: int, dtype: torch.dtype) -> Tensor:
        """(tiles, 1, height * groups, width): 0 where a query sees a key, and else -inf."""
        (_, position, branch), (_, key_position, first, last) = self.queries[..., None], self.keys[:, :, None]
        seen = (first <= branch) & (branch <= last) & (key_position <= position)
        if window is not None:
            seen &= key_position > position - window
        bias = torch.zeros_like(seen, dtype=dtype).masked_fill_(~seen, -torch.inf)
        return bias[:, None, :, None].expand(-1, -1, -1, groups, -1).flatten(2, 3)


class _Layout:
    """Where each bucket finds its inputs. A row is one key head of one node, so that one gather lays out a batch."""

    def __init__(self, buckets: list[_Bucket], nodes: int, key_heads: int) -> None:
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
    if query.device.type == "cpu" and query.dtype == torch.bfloat16 and key.shape[2] <= _NARROW:
        return torch.add(bias, query @ key.mT, alpha=scale).softmax(-1) @ value
    return scaled_dot_product_attention(query, key, value, bias, scale=scale)


class TreeAttention:
    """The plan of one forward pass. Every layer reuses it."""

    def __init__(self, branches: list[Branch], device: torch.device, cache: TreeCache) -> None:
        self.branches, self.device, self.cache = branches, device, cache
        self.windows: set[int | None] = set()  # Those that the layers have asked for.
        self._buckets = [_Bucket(tiles, device) for tiles in _buckets(_tiles(branches))]
        self._pairs = sum(tiles * height * width for tiles, height, width in (each.shape for each in self._buckets))
        self._copies = sum(tiles * width for tiles, _, width in (each.shape for each in self._buckets))
        self._layouts: dict[int, _Layout] = {}
        self._bias = functools.cache(_Bucket.bias) if self._pairs <= _PAIRS_KEPT else _Bucket.bias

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
        query, key = query.to(value.dtype), key.to(value.dtype)
        key, value = self.cache.extend(("key", layer), key), self.cache.extend(("value", layer), value)
        (nodes, heads, size), key_heads = query.shape, key.shape[1]
        if (layout := self._layouts.get(key_heads)) is None:
            layout = self._layouts[key_heads] = _Layout(self._buckets, nodes, key_heads)

        def in_bucket(n: int, *tables: Tensor) -> Tensor:
            bucket, rows = self._buckets[n], (layout.queries[n], layout.keys[n], layout.keys[n])
            shape = bucket.shape[0], key_heads, -1, size
            queries, keys, values = (t.index_select(0, r).view(shape) for t, r in zip(tables, rows, strict=True))
            bias = self._bias(bucket, window, heads // key_heads, value.dtype)
            return _attend(queries, keys, values, bias, scale, softcap).reshape(len(rows[0]), -1)

        if torch.is_grad_enabled() and (self._pairs > _PAIRS_KEPT or self._copies > _COPIES_KEPT * len(key)):
            in_bucket = functools.partial(checkpoint, in_bucket, use_reentrant=False, preserve_rng_state=False)
        tables = query.reshape(nodes * key_heads, -1), key.reshape(-1, size), value.reshape(-1, size)
        parts = [in_bucket(n, *tables) for n in range(len(self._buckets))]
        return (torch.cat(parts) if parts[1:] else parts[0]).index_select(0, layout.place).view(query.shape)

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
