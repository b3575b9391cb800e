"""Plans tree attention: which keys each query is compared with.

One mask over the whole tree would cost its size squared. Instead, neighbouring branches form a tile that attends to
just the nodes on their paths, and tiles of like size form a bucket, which is one call of PyTorch's fused kernel.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from toolrl.modeling.prefix_tree import Branch, shared_length

_LONGEST_BRANCH = 256
# Costs, in query-key pairs: of copying one key into a tile, and of one more kernel call.
_KEY_COST = 12
_CALL_COST = 6000
_KEY_MULTIPLE = 16  # CUDA's kernels want aligned masks, and oneDNN compiles a kernel for each shape
# Past these, memory would grow faster than the context does.
_PAIRS_A_CALL = 2**21
_PAIRS_KEPT = 2**22
_LONGEST_TAIL = 64  # nodes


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


def _grouped(tiles: list[_Tile]) -> list[list[_Tile]]:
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


@dataclass(frozen=True, eq=False)
class Bucket:
    """Tiles padded to one shape, for one call of the kernel.

    A tile's branches are sorted, so those that pass through a key are neighbours. A key's first and last branch and
    its position then say who sees it, and no mask need be stored.
    """

    queries: Tensor  # (3, tiles, height): node, position, branch.
    keys: Tensor  # (4, tiles, width): node, position, first branch, last branch.
    filled: Tensor  # (tiles, height): whether a query is no padding.

    @property
    def shape(self) -> tuple[int, int, int]:
        """Tiles, height and width."""
        return self.queries.shape[1], self.queries.shape[2], self.keys.shape[2]

    def _bias(self, start: int, window: int | None, dtype: torch.dtype) -> Tensor:
        _, position, branch = self.queries[..., None]
        _, key_position, first, last = self.keys[:, :, None, start:]
        seen = (first <= branch) & (branch <= last) & (key_position <= position)
        if window is not None:
            seen &= key_position > position - window
        return torch.zeros_like(seen, dtype=dtype).masked_fill_(~seen, -torch.inf)[:, None, :, None]

    def bias(self, window: int | None, groups: int, dtype: torch.dtype) -> Tensor:
        """(tiles, 1, height * groups, width): 0 where a query sees a key, and else -inf."""
        return self._bias(0, window, dtype).expand(-1, -1, -1, groups, -1).flatten(2, 3)

    @functools.cached_property
    def open_keys(self) -> int:
        """How many of the first keys every query sees, if there is no window. Padding may see what it likes."""
        _, position, branch = self.queries
        _, key_position, first, last = self.keys
        earliest = position.masked_fill(~self.filled, position.max()).amin(1, keepdim=True)
        is_open = (first == 0) & (branch.amax(1, keepdim=True) <= last) & (key_position <= earliest)
        return int(is_open.all(0).cumprod(0).sum())

    def last_bias(self, window: int | None, dtype: torch.dtype) -> Tensor:
        """(tiles, 1, height, 1, columns): the same, less any first columns that would be 0 throughout."""
        return self._bias(0 if window else self.open_keys, window, dtype)


class Layout:
    """Where each bucket finds its inputs. A row is one key head of one node, so that one gather lays out a batch."""

    def __init__(self, buckets: list[Bucket], nodes: int, key_heads: int) -> None:
        self.buckets = buckets
        self.key_heads = key_heads
        self.pairs = sum(math.prod(each.shape) for each in buckets)
        heads = torch.arange(key_heads, device=buckets[0].keys.device)[:, None]
        self.queries = [(each.queries[0, :, None] * key_heads + heads).ravel() for each in buckets]
        self.keys = [(each.keys[0, :, None] * key_heads + heads).ravel() for each in buckets]
        filled = torch.cat([each.filled.repeat_interleave(key_heads, 0).ravel() for each in buckets])
        self.place = heads.new_zeros(nodes * key_heads)  # of each row, among all the buckets' results
        self.place[torch.cat(self.queries)[filled]] = filled.nonzero()[:, 0]

    def keeps_biases(self, open_pairs: int = 0) -> bool:
        """Whether they are small enough to keep from layer to layer. Open pairs need none."""
        return self.pairs - open_pairs <= _PAIRS_KEPT


def _blank_keys(tiles: list[_Tile], most: int) -> NDArray[np.int64]:
    """Room for so many keys in each tile. No query sees them yet."""
    keys = np.full((4, len(tiles), -(-most // _KEY_MULTIPLE) * _KEY_MULTIPLE), -1, np.int64)
    keys[0] = [tile.keys[:1] for tile in tiles]  # padding must be a real node: a stale NaN would survive the mask
    return keys


def _keys(tiles: list[_Tile], device: torch.device) -> Tensor:
    keys = _blank_keys(tiles, max(len(tile.keys) for tile in tiles))
    for n, tile in enumerate(tiles):
        nodes, positions, first, last = keys[:, n]
        nodes[: len(tile.keys)] = tile.keys
        used = 0
        columns = np.zeros(0, np.int64)  # Of the latest branch's path.
        for number, (branch, shared) in enumerate(tile.members):
            added = np.arange(used, used + len(branch.path) - shared)
            columns = np.concatenate([columns[:shared], added])
            positions[added] = np.arange(shared, len(branch.path))
            first[added] = number
            last[columns] = number
            used += len(added)
    return torch.from_numpy(keys).to(device)


def _bucket(keys: Tensor, askers: list[list[tuple[int, Branch]]]) -> Bucket:
    """`askers` has for each tile the branches with queries, and their numbers in it."""
    heights = [sum(branch.new for _, branch in own) for own in askers]
    queries = np.zeros((3, len(askers), max(heights)), np.int64)
    for n, own in enumerate(askers):
        row = 0
        for number, branch in own:
            rows = slice(row, row + branch.new)
            queries[0, n, rows] = np.arange(branch.first_query, branch.first_query + branch.new)
            queries[1, n, rows] = np.arange(len(branch.path) - branch.new, len(branch.path))
            queries[2, n, rows] = number
            row = rows.stop
    filled = np.arange(max(heights)) < np.array(heights)[:, None]
    return Bucket(torch.from_numpy(queries).to(keys.device), keys, torch.from_numpy(filled).to(keys.device))


def plan_buckets(branches: list[Branch], device: torch.device) -> list[Bucket]:
    """For one pass. It reads every node of every path."""
    return [
        _bucket(_keys(tiles, device), [list(enumerate(branch for branch, _ in tile.members)) for tile in tiles])
        for tiles in _grouped(_tiles(branches))
    ]


class GrowingPlan:
    """For the passes of decoding. The paths' stems are planned once, and each pass adds only the tails after them."""

    def __init__(self, paths: list[list[int]], stems: list[int], device: torch.device) -> None:
        """The first `stems[n]` nodes of `paths[n]` never change. Each of these lists must go on to grow in place."""
        self._paths = paths  # kept, so that no other list can take their ids
        self._stems = dict(zip(map(id, paths), stems, strict=True))
        self._groups = _grouped(_tiles([Branch(path[: stems[n]], n, 1) for n, path in enumerate(paths)]))
        self._keys = [_keys(tiles, device) for tiles in self._groups]
        self._places = {
            id(paths[stem.first_query]): (group, n, number)
            for group, tiles in enumerate(self._groups)
            for n, tile in enumerate(tiles)
            for number, (stem, _) in enumerate(tile.members)
        }

    def suits(self, paths: list[list[int]]) -> bool:
        """Whether these are most of its paths and no others, and none has grown far."""
        return 2 * len(paths) > len(self._paths) and all(
            id(path) in self._stems and len(path) - self._stems[id(path)] <= _LONGEST_TAIL for path in paths
        )

    def buckets(self, branches: list[Branch]) -> list[Bucket]:
        """As `plan_buckets`, for branches whose new nodes all come after their stems."""
        askers: dict[int, dict[int, list[tuple[int, Branch]]]] = defaultdict(lambda: defaultdict(list))
        for branch in branches:
            group, tile, number = self._places[id(branch.path)]
            askers[group][tile].append((number, branch))
        found = []
        for group, by_tile in askers.items():
            in_order = [by_tile[n] for n in range(len(self._groups[group]))]
            tails = torch.from_numpy(self._tails(self._groups[group], in_order)).to(self._keys[group].device)
            found.append(_bucket(torch.cat([self._keys[group], tails], -1), in_order))
        return found

    def _tails(self, tiles: list[_Tile], askers: list[list[tuple[int, Branch]]]) -> NDArray[np.int64]:
        """The keys after the stems. Each is seen by its own branch alone."""
        lengths = [sum(len(each.path) - self._stems[id(each.path)] for _, each in own) for own in askers]
        keys = _blank_keys(tiles, max(lengths))
        for n, own in enumerate(askers):
            used = 0
            for number, branch in own:
                stem = self._stems[id(branch.path)]
                columns = slice(used, used + len(branch.path) - stem)
                keys[0, n, columns] = branch.path[stem:]
                keys[1, n, columns] = np.arange(stem, len(branch.path))
                keys[2:, n, columns] = number
                used = columns.stop
        return keys
