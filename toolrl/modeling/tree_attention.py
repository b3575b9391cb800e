"""Attention over a tree of tokens, in which each token sees only the path that leads to it.

Sampling and training both feed a model the tree's nodes as one flat sequence, so a shared prefix is computed once.
One mask over the whole tree would cost its size squared. Instead, neighbouring branches form a tile that attends to
just the nodes on their paths, and tiles of like size share a call of PyTorch's fused kernel.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface

from toolrl.modeling.prefix_tree import Branch, shared_length

ATTENTION_NAME = "toolrl_tree"
_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "smollm3")
_LONGEST_BRANCH = 256
# Costs, in query-key pairs: of copying one key into a tile, and of one more kernel call.
_KEY_COST = 12
_CALL_COST = 6000
_KEY_MULTIPLE = 16  # CUDA's kernels want aligned masks, and oneDNN compiles a kernel for each shape
# In bfloat16 on a CPU, two plain products are over twice as fast as the fused kernel. They keep every score, though.
_NARROW = 1024


def why_not_tree(config: Any) -> str | None:
    """What keeps a model off the fast path."""
    layers = set(getattr(config, "layer_types", None) or ())
    if layers - {"full_attention"}:
        return f"it has {' and '.join(sorted(layers - {'full_attention'}))} layers"
    if not layers and getattr(config, "sliding_window", None):
        return "it has a sliding window"
    if (getattr(config, "rope_parameters", None) or {}).get("rope_type") in ("dynamic", "longrope"):
        return "its position encoding changes with the length"
    if config.model_type not in _FAMILIES:
        return f"the fast path is not tested with the {config.model_type} architecture"
    return None


@dataclass
class _Tile:
    """Neighbouring branches that attend to one set of keys."""

    keys: list[int] = field(default_factory=list)
    queries: int = 0
    members: list[tuple[Branch, list[int]]] = field(default_factory=list)
    """Each branch, and where its path is in `keys`."""

    def shared_with_last(self, branch: Branch) -> int:
        return shared_length(self.members[-1][0].path, branch.path) if self.members else 0

    def add(self, branch: Branch, shared: int) -> None:
        known = self.members[-1][1][:shared] if shared else []
        self.members.append((branch, [*known, *range(len(self.keys), len(self.keys) + len(branch.path) - shared)]))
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
        if together > _cost(tile.queries, len(tile.keys)) + _cost(branch.new, len(branch.path)):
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
        added = (count + 1) * _cost(queries, wider) - count * _cost(queries, keys)
        if buckets and added <= _cost(tile.queries, len(tile.keys)) + _CALL_COST:
            buckets[-1].append(tile)
            keys = wider
        else:
            buckets.append([tile])
            queries, keys = tile.queries, len(tile.keys)
    return buckets


@dataclass(frozen=True)
class _Bucket:
    """Tiles padded to one shape, for one call of the kernel."""

    queries: np.ndarray  # (tiles, height)
    keys: np.ndarray  # (tiles, width)
    mask: np.ndarray  # (tiles, height, width)
    filled: np.ndarray  # (tiles, height): the queries that are not padding

    @classmethod
    def of(cls, tiles: list[_Tile]) -> "_Bucket":
        height = max(tile.queries for tile in tiles)
        width = -(-max(len(tile.keys) for tile in tiles) // _KEY_MULTIPLE) * _KEY_MULTIPLE
        queries, keys = np.zeros((len(tiles), height), np.int64), np.zeros((len(tiles), width), np.int64)
        mask = np.zeros((len(tiles), height, width), bool)
        for n, tile in enumerate(tiles):
            keys[n] = tile.keys[0]  # padding must be a real node: a stale NaN would survive the mask
            keys[n, : len(tile.keys)] = tile.keys
            mask[n, tile.queries :, 0] = True
            row = 0
            for branch, columns in tile.members:
                rows = slice(row, row + branch.new)
                mask[n, rows][:, columns] = np.tri(branch.new, len(columns), len(columns) - branch.new, bool)
                queries[n, rows] = np.arange(branch.first_query, branch.first_query + branch.new)
                row += branch.new
        return cls(queries, keys, mask, np.arange(height) < np.array([[tile.queries] for tile in tiles]))


class _Layout:
    """Where each tile finds its inputs. A row is one key head of one node, so that one gather lays out every batch."""

    def __init__(self, buckets: list[_Bucket], query: Tensor, key_heads: int) -> None:
        def rows(nodes: np.ndarray) -> np.ndarray:
            return (nodes[:, None] * key_heads + np.arange(key_heads)[:, None]).ravel()

        queries = np.concatenate([rows(each.queries) for each in buckets])
        keys = np.concatenate([rows(each.keys) for each in buckets])
        filled = np.concatenate([each.filled.repeat(key_heads, 0).ravel() for each in buckets])
        place = np.zeros(len(query) * key_heads, np.int64)
        place[queries[filled]] = filled.nonzero()[0]
        self.queries, self.keys, self.place = (torch.from_numpy(a).to(query.device) for a in (queries, keys, place))
        self.query_counts = [each.queries.size * key_heads for each in buckets]
        self.key_counts = [each.keys.size * key_heads for each in buckets]
        self.biases = []
        for bucket in buckets:
            # The query heads of one key head stand in as further queries, so that keys are not repeated.
            mask = torch.from_numpy(bucket.mask).to(query.device).repeat_interleave(query.shape[1] // key_heads, dim=1)
            bias = torch.zeros_like(mask, dtype=query.dtype).masked_fill_(~mask, -torch.inf)
            by_products = query.device.type == "cpu" and query.dtype == torch.bfloat16 and mask.shape[2] <= _NARROW
            self.biases.append(bias.repeat_interleave(key_heads, dim=0) if by_products else bias[:, None])


def _attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float) -> Tensor:
    size, (height, width) = key.shape[1], bias.shape[-2:]
    if bias.dim() == 3:
        scores = torch.baddbmm(bias, query.view(-1, height, size), key.view(-1, width, size).mT, alpha=scale)
        return torch.bmm(scores.softmax(-1), value.view(-1, width, size)).view_as(query)
    keys, values = key.view(len(bias), -1, width, size), value.view(len(bias), -1, width, size)
    attended = scaled_dot_product_attention(query.view(len(bias), -1, height, size), keys, values, bias, scale=scale)
    return attended.reshape(query.shape)


class TreeAttention:
    """The plan of one forward pass. Every layer reuses it."""

    def __init__(
        self,
        branches: list[Branch],
        device: torch.device,
        update_kv_cache: Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]] | None = None,
    ) -> None:
        """`update_kv_cache` stores a layer's new keys and values, and returns the cache that the paths index."""
        self._device, self._update_kv_cache = device, update_kv_cache
        self._buckets = [_Bucket.of(tiles) for tiles in _buckets(_tiles(branches))]
        self._layout: _Layout | None = None

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Takes and returns (nodes, heads, size)."""
        query, key = query.to(value.dtype), key.to(value.dtype)
        if self._update_kv_cache is not None:
            key, value = self._update_kv_cache(layer, key, value)
        _, key_heads, size = key.shape
        layout = self._layout = self._layout or _Layout(self._buckets, query, key_heads)
        queries = query.reshape(len(query) * key_heads, -1).index_select(0, layout.queries)
        keys, values = (each.reshape(-1, size).index_select(0, layout.keys) for each in (key, value))
        if len(layout.biases) == 1:
            attended = _attend(queries, keys, values, layout.biases[0], scale)
        else:
            parts = queries.split(layout.query_counts), keys.split(layout.key_counts), values.split(layout.key_counts)
            attended = torch.cat([_attend(*each, scale=scale) for each in zip(*parts, layout.biases, strict=True)])
        return attended.index_select(0, layout.place).view(query.shape)

    def model_inputs(self, tokens: list[int], positions: list[int]) -> dict[str, Any]:
        device = self._device
        return {
            "input_ids": torch.tensor([tokens], device=device),
            "position_ids": torch.tensor([positions], device=device),
            "attention_mask": torch.ones(1, 1, 1, 1, dtype=torch.bool, device=device),  # so that none is built
            "use_cache": False,
            "tree": self,
        }


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    tree: TreeAttention | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if tree is None:
        return AttentionInterface()["sdpa"](module, query, key, value, attention_mask, **options)
    query, key, value = (each.squeeze(0).transpose(0, 1) for each in (query, key, value))
    return tree.attend(module.layer_idx, query, key, value, options["scaling"])[None], None


AttentionInterface.register(ATTENTION_NAME, _attention)
AttentionMaskInterface.register(ATTENTION_NAME, AttentionMaskInterface()["sdpa"])
