"""Distils specialists into their weight merge. It is an ordinary run, in which each environment has a teacher."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from toolrl.distributed.process_group import ProcessGroup
from toolrl.envs.spec import TeacherModel
from toolrl.errors import InputError
from toolrl.experiments.validation import Accuracies, accuracies
from toolrl.launch import launch
from toolrl.recipe.schema import Recipe
from toolrl.runs.folder import RunFolder
from toolrl.runs.names import find_checkpoint
from toolrl.runs.observer import Observer
from toolrl.runtime.files import read_json
from toolrl.weights.merge.merge import MERGE_FILE, Parent, write_merge
from toolrl.weights.merge.method import Merge, Method
from toolrl.weights.merge.saved import SavedModel

_STEPS_TO_DISTIL = 0.25  # of the specialists' steps together


def student_recipe(recipe: Recipe, teachers: dict[str, str], start: Path, steps: int) -> Recipe:
    """`teachers` are by environment. One that has none keeps its rewards alone."""
    if recipe.model.lora and recipe.generation.engine == "server":
        raise InputError("A server gets only the adapter, and lacks the merge that it belongs on. Use another engine.")
    envs = [
        env.model_copy(update={"teacher": TeacherModel(name=teachers[env.name])} if env.name in teachers else {})
        for env in recipe.environments
    ]
    train = {"steps": max(1, math.ceil(_STEPS_TO_DISTIL * steps)), "minutes": None}
    changes = {
        "model": recipe.model.model_copy(update={"name": str(start.absolute()), "revision": None}),
        "train": recipe.train.model_copy(
            update=train | {"seed": (recipe.train.seed + 1000) % 2**32, "keep_checkpoints": 1}
        ),
        "eval": recipe.eval.model_copy(update={"every": None, "set_aside": bool(recipe.validation_tasks)}),
    }
    return recipe.model_copy(update=changes | {"env": None, "envs": envs, "warm_start": None})


def steps_taken(models: Sequence[str]) -> int:
    """Or their worth: a warm start's update samples nothing, and costs about an eighth of one."""
    runs = (each.run for each in map(find_checkpoint, models) if each.run)
    return math.ceil(sum(len(run.metrics("train")) + len(run.metrics("warm_start")) / 8 for run in runs))


def distil(student: Recipe, work: Path, out: Path, recipe: Recipe, observer: Observer) -> tuple[Merge, Accuracies]:
    """Trains the weight merge in `work/start`, as the run `work/run`. Every rank calls this."""
    run = RunFolder(work / "run")
    result = launch(student, run.path, run.exists, observer)
    record = replace(Merge(**read_json(work / "start" / MERGE_FILE)), path=out, method="distill")
    trained = {"": Parent(SavedModel(str(run.final.absolute())), None, 1.0)}
    ProcessGroup.join().broadcast(lambda: write_merge(trained, None, Method(), out, recipe, observer, record=record))
    return record, accuracies(result.after, student)
