"""The ways to combine models' weights, block by block, and how their updates lie to each other."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from toolrl.errors import InputError
from toolrl.rollout.lanes import seed_of
from toolrl.weights.method import Method
from toolrl.weights.saved import SavedModel
from toolrl.weights.tensors import Layout

_HALF_BITS = 16


@dataclass(frozen=True)
class Parent:
    model: SavedModel
    start: SavedModel | None
    """What it was trained from, if that is known."""
    weight: float

    def update(self, name: str, block: range) -> torch.Tensor:
        assert self.start is not None
        return self.model.read(name, block).float() - self.start.read(name, block).float()


class Overlap:
    """For each layer: the updates' products, their signs' products, and how many values both have changed."""

    def __init__(self) -> None:
        self._sums: dict[str, Any] = defaultdict(int)

    def add(self, name: str, updates: torch.Tensor) -> None:
        layer = found[0] if (found := re.search(r"\w+\.\d+(?=\.)", name)) else name.removesuffix(".weight")
        signs = updates.sign()
        self._sums[layer] += torch.stack([each @ each.T for each in (updates, signs, signs.abs())]).double()

    def pairs(self, names: list[str]) -> list[dict[str, Any]]:
        def figures(sums: Any, a: int, b: int) -> dict[str, float | None]:
            product, agreement, shared = sums[:, a, b].tolist()
            lengths = math.sqrt(sums[0, a, a] * sums[0, b, b])
            conflicts = (1 - agreement / shared) / 2 if shared else None
            return {"cosine": product / lengths if lengths else None, "sign_conflicts": conflicts}

        layers = sorted(self._sums, key=lambda layer: re.sub(r"\d+", lambda number: number[0].zfill(6), layer))
        return [
            {"models": [names[a], names[b]], **figures(sum(self._sums.values()), a, b)}
            | {"layers": {layer: figures(self._sums[layer], a, b) for layer in layers}}
            for a, b in (itertools.combinations(range(len(names)), 2) if layers else ())
        ]


def _least_kept(parent: Parent, name: str, layout: Layout, density: float) -> float:
    """The k-th largest size in a whole tensor's update. Positive floats sort as their bits, so two counts find it."""
    wanted, known = max(1, int(density * layout.size)), 0
    for shift in (_HALF_BITS, 0):
        counts = torch.zeros(2**_HALF_BITS, dtype=torch.int64)
        for block in layout.blocks():
            bits = parent.update(name, block).abs_().view(torch.int32) >> shift
            counts += torch.bincount(bits[bits >> _HALF_BITS == known] % 2**_HALF_BITS, minlength=2**_HALF_BITS)
        digit = int((counts.flip(0).cumsum(0) >= wanted).sum()) - 1
        wanted, known = wanted - int(counts[digit + 1 :].sum()), known << _HALF_BITS | digit
    return torch.tensor(known, dtype=torch.int32).view(torch.float32).item()


def _ties(updates: torch.Tensor, weights: torch.Tensor, least: torch.Tensor) -> torch.Tensor:
    from peft.utils.merge_utils import calculate_majority_sign_mask, disjoint_merge

    trimmed = updates * (updates.abs() >= least[:, None])
    return disjoint_merge(trimmed * weights[:, None], calculate_majority_sign_mask(trimmed))


def _unchanged(name: str, layout: Layout, parents: list[Parent]) -> Iterator[torch.Tensor]:
    for block in layout.blocks():
        first, *others = (parent.model.read(name, block) for parent in parents)
        if not all(torch.equal(first, other) for other in others):
            raise InputError(f"The models differ in `{name}`, which holds whole numbers and can't be blended.")
        yield first


def combined(
    name: str, layout: Layout, parents: list[Parent], base: SavedModel | None, method: Method, overlap: Overlap
) -> Iterable[torch.Tensor]:
    """One tensor of the merge."""
    if not layout.dtype.is_floating_point:
        yield from _unchanged(name, layout, parents)
        return
    weights = torch.tensor([parent.weight for parent in parents], dtype=torch.float32)
    trims = parents if method.name == "ties" and layout.size else []
    least = torch.tensor([_least_kept(parent, name, layout, method.density) for parent in trims])
    chance = torch.Generator().manual_seed(seed_of(method.seed, name))
    for block in layout.blocks():
        if base is not None:
            overlap.add(name, updates := torch.stack([parent.update(name, block) for parent in parents]))
        if method.name == "average" or base is None:
            yield (weights / weights.sum()) @ torch.stack([each.model.read(name, block).float() for each in parents])
            continue
        if method.name == "dare":
            updates *= (torch.rand(updates.shape, generator=chance) < method.density) / method.density
        change = _ties(updates, weights, least) if method.name == "ties" else weights @ updates
        yield base.read(name, block).float() + change
