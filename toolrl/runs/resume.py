"""Whether a recipe may go on with a run."""

from collections.abc import Iterator
from typing import Any

from toolrl.errors import InputError
from toolrl.recipe.document import Document
from toolrl.recipe.schema import Recipe
from toolrl.runs.folder import RECIPE_FILE, RunFolder
from toolrl.tasks.files import read_text

# These change how long a run goes on or how it uses the machine, and not what it learns from.
_FREE = (
    *("train.steps", "train.save_every", "train.keep_checkpoints", "train.micro_batch_tokens"),
    *("train.gradient_checkpointing", "train.max_logprob_gap", "train.learning_rate"),
    *("generation.engine", "generation.max_batch", "generation.vllm", "model.dtype"),
)


def _changes(old: Any, new: Any, place: str = "") -> Iterator[str]:
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if place in _FREE:
        return
    if isinstance(old, dict) and isinstance(new, dict):
        for key in {**old, **new}:
            yield from _changes(old.get(key), new.get(key), f"{place}.{key}".lstrip("."))
    elif old != new:
        yield f"  {place}: was {old!r:.80}, is {new!r:.80}"


def check_resume(run: RunFolder, recipe: Recipe) -> None:
    run.check_version()
    path = run.path / RECIPE_FILE
    if not path.exists():  # it was stopped while starting
        return
    # Validated, so that a key which this version added counts with its default.
    saved = Recipe.model_validate(Document.parse(read_text(path), str(path)).value, context={"check_files": False})
    if changes := list(_changes(saved.model_dump(mode="json"), recipe.model_dump(mode="json"))):
        lines = "\n".join(changes[:10])
        raise InputError(f"The recipe differs from the run's:\n{lines}\nResume with: toolrl train {run.path} --resume")
    if (done := max(run.checkpoints(), default=0)) > recipe.train.steps:
        raise InputError(f"{run.path} is at step {done}, past `train.steps` ({recipe.train.steps}).")
