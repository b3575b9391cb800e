"""Whether a recipe may go on with a run, and from which checkpoint."""

import json
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from toolrl.errors import InputError, WorkError, describe
from toolrl.recipe.load import RECIPE_FILE, load_recipe
from toolrl.recipe.schema import Recipe
from toolrl.runs.folder import PROGRESS_FILE, RunFolder
from toolrl.runs.observer import Observer
from toolrl.settings import Section

_UPKEEP = (
    "train.save_every",
    "train.save_minutes",
    "train.patience",
    "train.keep_checkpoints",
    "train.audit",
    "train.stop_on",
)
_LENGTH = ("train.steps", "train.minutes", *_UPKEEP)
# What it may take to get a run past the fault that stopped it.
_MEANS = (
    *("train.learning_rate", "warm_start.learning_rate", "train.max_logprob_gap", "train.guidance"),
    *("train.micro_batch_tokens", "train.gradient_checkpointing"),
    *("generation.engine", "generation.max_batch", "generation.vllm", "generation.server"),
    *("model.device", "model.dtype", "train.sharding", "train.max_staleness"),
)
_PATIENCE = {"timeout", "retries", "concurrency", "rate_limit", "workers", "sessions", "max_seconds"}
_USERS_OWN = {"arguments", "columns", "options", "body", "query", "examples"}  # where such a name is data


def _changes(old: Any, new: Any, free: tuple[str, ...], place: str = "") -> Iterator[str]:
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if place in free or (place.rpartition(".")[2] in _PATIENCE and not _USERS_OWN & {*place.split(".")}):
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
    if (recipe.train.minutes is None) != (load_recipe(path, check_files=False).train.minutes is None):
        raise InputError(f"`train.minutes` can be changed for {run.path}, but not added or removed.")
    if lines := recipe_changes(path, recipe, _LENGTH if comparable else _LENGTH + _MEANS):
        remedy = "Choose another --out." if comparable else f"Resume with: toolrl train {run.path} --resume"
        raise InputError(f"The recipe differs from that of {run.path}:\n{lines}\n{remedy}")
    if (done := max(run.checkpoints(), default=0)) > recipe.train.most_steps:
        raise InputError(f"{run.path} is at step {done}, past `train.steps` ({recipe.train.most_steps}).")
    return recipe


def last_whole_checkpoint(run: RunFolder, observer: Observer) -> tuple[int, Path | None]:
    """Damaged ones after it are renamed, never removed."""
    damaged: dict[Path, str] = {}
    for step, folder in reversed(run.checkpoints().items()):
        if (problem := find_damage(folder)) is None:
            for path, why in damaged.items():
                copies = len(list(path.parent.glob(f"damaged-*{path.name}")))
                aside = path.rename(path.with_name(f"damaged-{copies or ''}{path.name}"))
                observer.warn(f"{path} is damaged: {why}. It is now {aside.name}. The run goes on from step {step}.")
            return step, folder
        damaged[folder] = problem
    for path, why in damaged.items():
        remedy = "Restore it, or start again with another --out."
        raise WorkError(f"{path} is damaged: {why}. No earlier checkpoint is whole. {remedy}")
    if kept := next((path for path in (run.final, run.best, run.last) if _would_be_lost(run, path)), None):
        raise InputError(
            f"{run.path} has no checkpoint to go on from, and starting again would replace {kept}. "
            f"To train on from those weights, choose another --out and add: --set model={kept}"
        )
    if lost := len(run.metrics("train")):
        observer.warn(f"{run.path} was stopped before its first checkpoint, so its {lost} steps are done again.")
    return 0, None


def _would_be_lost(run: RunFolder, model: Path) -> bool:
    held = run.choice_in(model)
    is_elsewhere = held is not None and (held.is_untrained or (not held.step and run.warm_start.exists()))
    return model.exists() and not is_elsewhere


def last_warm_checkpoint(run: RunFolder, observer: Observer) -> tuple[int, Path | None]:
    """Of a warm start that was stopped part of the way."""
    for update, folder in [] if run.warm_start.exists() else reversed(run.checkpoints("warm").items()):
        if (problem := find_damage(folder)) is None:
            return update, folder
        observer.warn(f"{folder} is damaged: {problem}. The warm start does those updates again.")
    run.prune(0, kind="warm")
    return 0, None


_BLOCK = 2**22
_NEEDED = ("optimizer.pt", "scheduler.pt", "trainer_state.json")


def _checksum(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while block := file.read(_BLOCK):
            value = zlib.crc32(block, value)
    return value


def write_checksums(folder: Path, progress: dict[str, Any]) -> None:
    checksums = {path.name: _checksum(path) for path in sorted(folder.iterdir()) if path.is_file()}
    (folder / PROGRESS_FILE).write_text(json.dumps(progress | {"checksums": checksums}), encoding="utf-8")


def read_progress(folder: Path) -> dict[str, Any]:
    return json.loads((folder / PROGRESS_FILE).read_text(encoding="utf-8"))


def find_damage(folder: Path) -> str | None:
    try:
        checksums = read_progress(folder).get("checksums", {})  # the first runs of format 1 have none
        if missing := next((name for name in (*_NEEDED, *checksums) if not (folder / name).is_file()), None):
            return f"{missing} is missing"
        changed = [name for name, value in checksums.items() if _checksum(folder / name) != value]
        changed += [path.name for path in folder.glob("*.pt") if not zipfile.is_zipfile(path)]
    except (OSError, ValueError, AttributeError) as error:
        return f"{PROGRESS_FILE} can't be read ({describe(error)})"
    return f"{changed[0]} is not what was written" if changed else None
