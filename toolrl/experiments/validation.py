"""Judges merges on validation tasks: to choose a scale, to find the best, and to notice a lost skill."""

import math
import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from toolrl.evaluation.evaluate import Evaluation, validate
from toolrl.evaluation.metrics import Estimate
from toolrl.evaluation.subjects import open_sampler
from toolrl.recipe.load import load_recipe
from toolrl.recipe.schema import Recipe
from toolrl.rollout.context import open_context
from toolrl.rollout.runner import RolloutRunner
from toolrl.runs.names import find_checkpoint
from toolrl.runs.observer import Observer
from toolrl.runtime.faults import Patience
from toolrl.runtime.files import PARTIAL

_SCALES_TRIED = 5
Accuracies = dict[str, Estimate]
"""By environment."""


def accuracies(result: Evaluation, recipe: Recipe) -> Accuracies:
    parts = result.envs or {recipe.environments[0].name: result}
    return {name: part.metrics["accuracy"] for name, part in parts.items() if "accuracy" in part.metrics}


def mean_accuracy(found: Accuracies) -> float:
    """Each skill counts alike, however many tasks it has."""
    return math.fsum(each.mean for each in found.values()) / len(found)


def validated(model: Path, recipe: Recipe, observer: Observer) -> Accuracies:
    recipe = recipe.model_copy(update={"eval": recipe.eval.model_copy(update={"set_aside": True})})
    patience = Patience(recipe.train.patience, observer.warn)
    with (
        open_context(recipe, str(model.absolute()), guides=False, patience=patience) as context,
        open_sampler(context, Observer()) as sampler,
    ):
        return accuracies(validate(RolloutRunner(sampler, context.envs), observer), recipe)


def own_accuracies(models: Sequence[str]) -> Accuracies:
    """What each specialist's run last measured, so that no episode is played again."""
    found: Accuracies = {}
    for each in map(find_checkpoint, filter(os.path.isdir, models)):
        lines = [line for line in each.run.metrics("eval") if line["step"] == each.step] if each.run else []
        if each.recipe and lines:
            found |= accuracies(Evaluation.from_json(lines[-1]), load_recipe(each.recipe, check_files=False))
    return found


def warn_of_lost_skills(merged: Accuracies, specialists: Accuracies, observer: Observer) -> None:
    for name, own in specialists.items():
        if name in merged and merged[name].high < own.low:
            figures = f"it scores {merged[name].mean:.0%}, and its specialist {own.mean:.0%}"
            observer.warn(f"The merge has lost some or all of the skill `{name}`: {figures}.")


def choose_scale(
    write: Callable[[float, Path], object], usual: float, models: int, recipe: Recipe, beside: Path, observer: Observer
) -> tuple[float, Accuracies]:
    """The best on validation, from `usual`, which gives the updates' mean, to at least their sum."""
    steps = (n / (_SCALES_TRIED - 1) for n in range(_SCALES_TRIED))
    found: dict[float, Accuracies] = {}
    beside.parent.mkdir(parents=True, exist_ok=True)
    for scale in dict.fromkeys(float(f"{usual * max(3, models) ** step:.3g}") for step in steps):
        with tempfile.TemporaryDirectory(prefix=PARTIAL, dir=beside.parent) as folder:
            write(scale, Path(folder, "merge"))
            found[scale] = validated(Path(folder, "merge"), recipe, observer)
        figures = ", ".join(f"{name} {each.mean:.0%}" for name, each in found[scale].items())
        observer.note(f"Scale {scale:g}, on validation", figures)
    return max(found.items(), key=lambda pair: mean_accuracy(pair[1]))
