"""Scores a base, its specialists and their merge, each on every specialist's environment."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from toolrl.evaluation.metrics import Estimate
from toolrl.evaluation.subjects import Subject, choose_recipe, measure
from toolrl.recipe.schema import Recipe
from toolrl.runs.names import find_checkpoint
from toolrl.runs.observer import Observer

BASE, MERGE = "(base)", "(merge)"


@dataclass(frozen=True)
class Column:
    """One environment's accuracies, by model."""

    accuracy: dict[str, Estimate]

    @property
    def best(self) -> Estimate:
        """The best specialist's."""
        return max((each for name, each in self.accuracy.items() if name not in (BASE, MERGE)), key=lambda e: e.mean)

    @property
    def gain_kept(self) -> float | None:
        """The merge's gain over the base, as a share of the best specialist's."""
        if BASE not in self.accuracy:
            return None
        start = self.accuracy[BASE].mean
        gain = self.best.mean - start
        return (self.accuracy[MERGE].mean - start) / gain if gain > 0 else None

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"gain_kept": self.gain_kept}


def recipes_of(names: Sequence[str], given: str | None, overrides: Sequence[str], trust: bool) -> dict[str, Recipe]:
    """Each distinct recipe once, by the name of its run."""
    found: dict[str, Path | None] = {Path(given).stem: None} if given else {}
    found = found or {name: recipe for name in names if (recipe := find_checkpoint(name).recipe)}
    recipes = {name: choose_recipe(own, given, overrides, trust) for name, own in (found or {"": None}).items()}
    distinct = {repr(recipe.environments): name for name, recipe in reversed(recipes.items())}
    return {name: recipe for name, recipe in recipes.items() if name in distinct.values()}


def cross_eval(models: dict[str, str], recipes: dict[str, Recipe], observer: Observer) -> dict[str, Column]:
    columns: dict[str, Column] = {}
    for title, recipe in recipes.items():
        for name, weights in models.items():
            observer.note("Scoring", f"{name} on {title}")
            result = measure(Subject(weights=weights), recipe, observer)
            for env, part in (result.envs or {title: result}).items():
                if "accuracy" in part.metrics:
                    columns.setdefault(env, Column({})).accuracy[name] = part.metrics["accuracy"]
    return columns
