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
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface

from toolrl.engines.prefixes import shared_length

ATTENTION_NAME = "toolrl_tree"
_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "smollm3")
_LONGEST_BRANCH = 256
# Costs, in query-key pairs: of copying one key into a tile, and of one more kernel call.
_KEY_COST = 12
_CALL_COST = 6000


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


@dataclass(frozen=True, slots=True)
class Branch:
    path: list[int]
    """The key index of every node from the root on."""
    first_query: int
    """Where its new nodes start in the flat sequence."""
    new: int
    """How many nodes at the end of the path are new."""


@dataclass
class _Tile:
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
    for branch in sorted((piece for branch in branches for piece in _pieces(branch)), key=lambda piece: piece.path):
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


class Tree:
    """The plan of one forward pass. Every layer reuses it."""

    def __init__(
        self,
        branches: list[Branch],
        device: torch.device,
        remember: Callable[[int, torch.Tensor, torch.Tensor], tuple[torch.Tensor, torch.Tensor]] | None = None,
    ) -> None:
        """`remember` stores a layer's new keys and values, and returns the cache that the paths index."""
        self._remember = remember
        self._masks: list[torch.Tensor] = []  # each (tiles, queries, keys)
        self._biases: dict[tuple[int, torch.dtype], torch.Tensor] = {}
        query_index, key_index = [], []
        place = np.zeros(sum(branch.new for branch in branches), np.int64)
        padded = 0
        for bucket in _buckets(_tiles(branches)):
            height = max(tile.queries for tile in bucket)
            width = -(-max(len(tile.keys) for tile in bucket) // 8) * 8  # CUDA's kernels want aligned masks
            queries, keys = np.zeros((len(bucket), height), np.int64), np.zeros((len(bucket), width), np.int64)
            mask = np.zeros((len(bucket), height, width), bool)
            for n, tile in enumerate(bucket):
                keys[n] = tile.keys[0]  # padding must be a real node: a stale NaN would survive the mask
                keys[n, : len(tile.keys)] = tile.keys
                mask[n, tile.queries :, 0] = True
                row = 0
                for branch, columns in tile.members:
                    flat, rows = slice(branch.first_query, branch.first_query + branch.new), slice(row, row + branch.new)
                    mask[n, rows][:, columns] = np.tri(branch.new, len(columns), len(columns) - branch.new, bool)
                    queries[n, rows] = np.arange(flat.start, flat.stop)
                    place[flat] = padded + n * height + np.arange(rows.start, rows.stop)
                    row += branch.new
            padded += queries.size
            query_index.append(queries.ravel())
            key_index.append(keys.ravel())
            self._masks.append(torch.from_numpy(mask).to(device))
        self._queries = torch.from_numpy(np.concatenate(query_index)).to(device)
        self._keys = torch.from_numpy(np.concatenate(key_index)).to(device)
        self._place = torch.from_numpy(place).to(device)

    def _bias(self, bucket: int, group: int, dtype: torch.dtype) -> torch.Tensor:
        if (bucket, dtype) not in self._biases:
            mask = self._masks[bucket].repeat_interleave(group, dim=1)[:, None]
            self._biases[bucket, dtype] = torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, -torch.inf)
        return self._biases[bucket, dtype]

    def attend(self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float) -> torch.Tensor:
        """Takes and returns (nodes, heads, size)."""
        query, key = query.to(value.dtype), key.to(value.dtype)
        if self._remember is not None:
            key, value = self._remember(layer, key, value)
        (_, heads, size), key_heads = query.shape, key.shape[1]
        group = heads // key_heads
        query_counts = [mask.shape[0] * mask.shape[1] for mask in self._masks]
        key_counts = [mask.shape[0] * mask.shape[2] for mask in self._masks]
        queries = query.index_select(0, self._queries).split(query_counts)
        keys, values = (each.index_select(0, self._keys).split(key_counts) for each in (key, value))
        outputs = []
        for bucket, mask in enumerate(self._masks):
            tiles, height, width = mask.shape
            # The query heads of one key head stand in as further queries, so that keys are not repeated.
            folded = queries[bucket].view(tiles, height, key_heads, group, size).transpose(1, 2)
            attended = scaled_dot_product_attention(
                folded.reshape(tiles, key_heads, height * group, size),
                keys[bucket].view(tiles, width, key_heads, size).transpose(1, 2),
                values[bucket].view(tiles, width, key_heads, size).transpose(1, 2),
                attn_mask=self._bias(bucket, group, query.dtype),
                scale=scale,
            )
            outputs.append(attended.unflatten(2, (height, group)).transpose(1, 2).reshape(-1, heads, size))
        return (outputs[0] if len(outputs) == 1 else torch.cat(outputs)).index_select(0, self._place)

    def model_inputs(self, tokens: list[int], positions: list[int]) -> dict[str, Any]:
        device = self._place.device
        return {
            "input_ids": torch.tensor([tokens], device=device),
            "position_ids": torch.tensor([positions], device=device),
            "attention_mask": torch.ones(1, 1, 1, 1, dtype=torch.bool, device=device),  # so that none is built
            "use_cache": False,
            "tree": self,
        }


def _attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    tree: Tree | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    if tree is None:
        return AttentionInterface()["sdpa"](module, query, key, value, attention_mask, **options)
    by_node = (each.squeeze(0).transpose(0, 1) for each in (query, key, value))
    return tree.attend(module.layer_idx, *by_node, scale=options["scaling"])[None], None  # type: ignore[call-arg,misc]


AttentionInterface.register(ATTENTION_NAME, _attention)
AttentionMaskInterface.register(ATTENTION_NAME, AttentionMaskInterface()["sdpa"])
