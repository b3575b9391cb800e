"""The model that a name on the command line stands for: a run, one of its folders, another folder or a hub id."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from toolrl.errors import InputError
from toolrl.modeling.source import load_failure, model_folder
from toolrl.recipe.load import RECIPE_FILE, load_recipe
from toolrl.runs.folder import RunFolder
from toolrl.runs.observer import Observer


@dataclass(frozen=True)
class Checkpoint:
    """A model, and where it came from."""

    model: str  # A folder with weights, or a hub id.
    recipe: Path | None
    run: RunFolder | None = None
    step: int | None = None
    is_untrained: bool = False  # It is a run's base model.


def enclosing_run(folder: Path) -> RunFolder | None:
    """The run that this folder is, or of which it is a model."""
    return next((run for run in map(RunFolder, (folder, *folder.parents[:2])) if run.exists), None)


def find_checkpoint(name: str | Path, observer: Observer | None = None) -> Checkpoint:
    """A run means its best model on validation. The observer hears if that is the untrained one."""
    path = Path(os.path.abspath(os.path.expanduser(name)))
    run = enclosing_run(path)
    if run and (path.is_dir() or path in (run.last, run.best)):
        return _of_a_run(run, path, observer or Observer())
    if path.is_dir():
        return Checkpoint(str(path), _recipe_in(path))
    if path.exists():
        raise InputError(f"{name} is a file. Name a run folder, a checkpoint, a model folder or a hub id.")
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", str(name)) or path.parent.is_dir():
        raise InputError(f"There is no folder called {name}. Name a run, a checkpoint, a model or a hub id.")
    return Checkpoint(str(name), None)


def _recipe_in(folder: Path) -> Path | None:
    return folder / RECIPE_FILE if (folder / RECIPE_FILE).is_file() else None


def _of_a_run(run: RunFolder, named: Path, observer: Observer) -> Checkpoint:
    run.check_version()
    best = run.best_choice()
    recipe = _recipe_in(named) or _recipe_in(run.path)
    means_best = named in (run.path, run.best)
    if means_best and run.best.is_dir():
        folder = run.best
    elif not (means_best or named == run.last):
        folder = named
    elif (newest := run.newest_model()) is None:
        raise InputError(f"The run {run.path} has no checkpoint yet.")
    elif means_best and best and best.is_untrained and recipe:  # an unfinished run has no copy of it
        observer.warn(_untrained_notice(run))
        return Checkpoint(_base_folder(recipe), recipe, run, 0, is_untrained=True)
    else:
        folder = newest
    held = run.choice_in(folder)
    if held and held.is_untrained:
        observer.warn(_untrained_notice(run))
    elif best and best.is_untrained and (means_best or named == run.final):
        observer.warn(f"On validation, the untrained model scored higher than any that {run.path} trained.")
    return Checkpoint(str(folder), recipe, run, held.step if held else None, bool(held and held.is_untrained))


def _untrained_notice(run: RunFolder) -> str:
    return (
        f"This is the untrained model: none that {run.path} trained has matched it on validation. "
        f"The last of those is {run.last}."
    )


def _base_folder(recipe: Path) -> str:
    model = load_recipe(recipe, check_files=False).model
    if model.revision is None:
        return model.name
    try:
        return str(model_folder(model.name, model.revision))
    except Exception as error:  # the hub and the network each have their own
        raise load_failure(model.name, error) from error
