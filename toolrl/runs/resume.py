"""Whether a recipe may go on with a run."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from toolrl.errors import InputError
from toolrl.recipe.load import RECIPE_FILE, load_recipe
from toolrl.recipe.schema import Recipe
from toolrl.runs.folder import RunFolder
from toolrl.settings import Section

_UPKEEP = ("train.save_every", "train.keep_checkpoints", "train.audit", "train.stop_on")
_LENGTH = ("train.steps", *_UPKEEP)
# What it may take to get a run past the fault that stopped it.
_MEANS = (
    *("train.learning_rate", "warm_start.learning_rate", "train.max_logprob_gap"),
    *("train.micro_batch_tokens", "train.gradient_checkpointing"),
    *("generation.engine", "generation.max_batch", "generation.vllm", "generation.server"),
    *("model.dtype", "train.sharding", "train.max_staleness"),
)


def _changes(old: Any, new: Any, free: tuple[str, ...], place: str = "") -> Iterator[str]:
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if place in free:
        return
    if isinstance(old, dict) and isinstance(new, dict):
        for key in {**old, **new}:
            yield from _changes(old.get(key), new.get(key), free, f"{place}.{key}".lstrip("."))
    elif old != new:
        yield f"  {place}: was {old!r:.80}, is {new!r:.80}"


def _inherit(new: Any, old: Any) -> Any:
    if isinstance(new, list) and isinstance(old, list) and len(new) == len(old):
        return list(map(_inherit, new, old))
    if not isinstance(new, Section) or type(new) is not type(old):
        return new
    stated = {key: _inherit(getattr(new, key), getattr(old, key)) for key in new.model_fields_set}
    return old.model_copy(update=stated)


def with_saved_settings(recipe: Recipe, saved: Path) -> Recipe:
    """A key that the recipe doesn't state takes its value from the `saved` one, so a new default changes no run."""
    return _inherit(recipe, load_recipe(saved, check_files=False)) if saved.exists() else recipe


def recipe_changes(path: Path, recipe: Recipe, free: tuple[str, ...] = _UPKEEP + _MEANS) -> str:
    """How a recipe differs from a saved one, a line for each key. Empty if it doesn't."""
    saved = load_recipe(path, check_files=False)  # so that a key which this version added counts with its default
    return "\n".join(list(_changes(saved.model_dump(mode="json"), recipe.model_dump(mode="json"), free))[:10])


def check_resume(run: RunFolder, recipe: Recipe, comparable: bool = False) -> Recipe:
    """Returns the recipe to go on with. A run that is `comparable` with others may only get longer."""
    run.check_version()
    path = run.path / RECIPE_FILE
    if not path.exists():  # it was stopped while starting
        return recipe
    recipe = with_saved_settings(recipe, path)
    if lines := recipe_changes(path, recipe, _LENGTH if comparable else _LENGTH + _MEANS):
        remedy = "Choose another --out." if comparable else f"Resume with: toolrl train {run.path} --resume"
        raise InputError(f"The recipe differs from that of {run.path}:\n{lines}\n{remedy}")
    if (done := max(run.checkpoints(), default=0)) > recipe.train.steps:
        raise InputError(f"{run.path} is at step {done}, past `train.steps` ({recipe.train.steps}).")
    return recipe
