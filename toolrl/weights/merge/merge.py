"""Merges runs, model folders and adapters into one model folder."""

import itertools
import json
import math
import re
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from toolrl.errors import InputError
from toolrl.recipe.load import RECIPE_FILE, dump_recipe
from toolrl.recipe.schema import Recipe
from toolrl.runs.names import find_checkpoint
from toolrl.runs.observer import Observer
from toolrl.runtime.files import new_folder
from toolrl.runtime.seeds import seed_of
from toolrl.weights.merge.method import Merge, Method
from toolrl.weights.merge.saved import (
    SMALL_FILES,
    Layout,
    SavedModel,
    require_one_tokenizer,
    shared_base,
    shared_layouts,
    write_tensors,
)

MERGE_FILE = "merge.json"
_HALF_BITS = 16


@dataclass(frozen=True)
class Parent:
    """A model that goes into a merge."""

    model: SavedModel
    start: SavedModel | None  # What it was trained from, if that is known.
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
    name: str,
    layout: Layout,
    parents: list[Parent],
    base: SavedModel | None,
    method: Method,
    overlap: Overlap,
    momentum: Parent | None = None,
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
        if base is None or (method.name == "average" and method.scale == 1):
            yield (weights / weights.sum()) @ torch.stack([each.model.read(name, block).float() for each in parents])
            continue
        if method.name == "dare":
            updates *= (torch.rand(updates.shape, generator=chance) < method.density) / method.density
        change = _ties(updates, weights, least) if method.name == "ties" else weights @ updates
        change *= method.scale / (weights.sum() if method.name == "average" else 1)
        if momentum:
            change += momentum.weight * momentum.update(name, block)
        yield base.read(name, block).float() + change


def _copy_small_files(model: SavedModel, folder: Path, dtype: torch.dtype) -> None:
    for source in (model.base_folder, model.folder):
        for path in (path for pattern in SMALL_FILES for path in source.glob(pattern) if path.is_file()):
            shutil.copyfile(path, folder / path.name)
    if model.config:
        config = {key: value for key, value in model.config.items() if key != "torch_dtype"}
        config["dtype"] = str(dtype).removeprefix("torch.")
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def write_merge(
    parents: dict[str, Parent],
    base: SavedModel | None,
    method: Method,
    out: Path,
    recipe: Recipe | None,
    observer: Observer,
    momentum: Parent | None = None,
    record: Merge | None = None,
) -> Merge:
    """Each parent's update, from its own start, is added to `base`. A `record` is saved in the place of its own."""
    models, overlap = [parent.model for parent in parents.values()], Overlap()
    models.sort(key=lambda model: model.reads_images)  # the first sets what the merge holds
    shared = shared_layouts([*models, *filter(None, [base, *(parent.start for parent in parents.values())])])
    layouts = {name: layout for name, layout in shared_layouts(models).items() if name in shared}
    require_one_tokenizer(models, base)

    def values(name: str) -> Iterable[torch.Tensor]:
        yield from combined(name, layouts[name], list(parents.values()), base, method, overlap, momentum)
        observer.advance()

    with new_folder(out) as folder:
        observer.begin("Merging", len(layouts))
        write_tensors(folder, layouts, values)
        trained = next((model for model in models if base is None or model.folder != base.folder), models[0])
        _copy_small_files(trained, folder, max(layouts.values(), key=lambda layout: layout.size).dtype)
        places = {name: parent.model.name for name, parent in parents.items()}
        weights = [parent.weight for parent in parents.values()]
        pairs = overlap.pairs(list(parents))
        merge = record or Merge(out, method.name, base.name if base else None, places, weights, pairs, method.scale)
        (folder / MERGE_FILE).write_text(json.dumps(merge.to_json(), indent=1) + "\n", encoding="utf-8")
        if recipe is not None:
            (folder / RECIPE_FILE).write_text(dump_recipe(recipe), encoding="utf-8")
    return merge


def distinct(names: list[str]) -> list[str]:
    """A repeated name gets its place as a number, and again if that makes it another's."""
    while len(set(names)) < len(names):
        names = [name if names.count(name) == 1 else f"{name}-{n}" for n, name in enumerate(names, 1)]
    return names


def joint_recipe(recipes: list[Recipe], base: SavedModel | None) -> Recipe | None:
    """The runs' environments together, so that `eval`, `chat` and `export` know the merge as they know a run."""
    if not recipes:
        return None
    envs = list({repr(env): env for recipe in recipes for env in recipe.environments}.values())
    names = distinct([env.name for env in envs])
    envs = [env.model_copy(update={"name": name}) for env, name in zip(envs, names, strict=True)]
    roomiest = max(recipes, key=lambda recipe: recipe.generation.max_new_tokens)
    model = roomiest.model.model_copy(update={"name": base.name, "revision": base.revision} if base else {})
    return roomiest.model_copy(update={"model": model, "env": None, "envs": envs})


def _check_weights(weights: Sequence[float], count: int, method: Method) -> None:
    if count < 2:
        raise InputError("Name at least two models to merge.")
    if len(weights) != count or not all(map(math.isfinite, weights)):
        raise InputError(f"Give one finite weight for each of the {count} models.")
    if method.name in ("average", "distill") and (min(weights) < 0 or not sum(weights)):
        raise InputError("An average takes weights that are not negative, and not all 0.")


def _open_base(models: list[SavedModel], given: str | None, method: Method, observer: Observer) -> SavedModel | None:
    named = shared_base(models, (find_checkpoint(given).model, None) if given else None)
    is_needed = method.name not in ("average", "distill") or method.scale != 1
    if named is None and is_needed:
        what = "--scale multiplies what is added" if method.scale != 1 else f"`{method.name}` adds updates"
        raise InputError(f"{what} to a base, and these folders name none. Give --base.")
    try:
        return SavedModel(*named) if named else None
    except InputError as error:
        if given or is_needed:
            raise
        observer.warn(f"The updates can't be compared without their base. {error}")
        return None


def open_parents(
    names: Sequence[str | Path], method: Method, weights: Sequence[float] | None, base: str | None, observer: Observer
) -> tuple[dict[str, Parent], SavedModel | None]:
    """The models by short names, and their base."""
    weights = [1.0] * len(names) if weights is None else weights
    _check_weights(weights, len(names), method)
    found = [find_checkpoint(name, observer) for name in names]
    models = [SavedModel(each.model) for each in found]
    start = _open_base(models, base, method, observer)
    parents = [Parent(model, start, weight) for model, weight in zip(models, weights, strict=True)]
    short = distinct([(each.run.path if each.run else Path(each.model)).name for each in found])
    return dict(zip(short, parents, strict=True)), start
