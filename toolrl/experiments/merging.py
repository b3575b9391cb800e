"""`toolrl merge`: a merge of the weights, with any episodes that it takes to choose a scale or to distil."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from toolrl.errors import InputError
from toolrl.evaluation.hashes import digest, files_digest
from toolrl.evaluation.subjects import choose_recipe
from toolrl.experiments.distill import distil, steps_taken, student_recipe
from toolrl.experiments.validation import Accuracies, choose_scale, own_accuracies, warn_of_lost_skills
from toolrl.modeling.source import weight_files
from toolrl.recipe.load import load_recipe, overridden_keys
from toolrl.recipe.schema import DEFAULT_STEPS, Recipe
from toolrl.runs.names import find_checkpoint
from toolrl.runs.observer import Observer
from toolrl.runtime.files import read_json, require_free, write_atomically
from toolrl.weights.merge.merge import MERGE_FILE, joint_recipe, open_parents, write_merge
from toolrl.weights.merge.method import Merge, Method, Scale

_INPUTS_FILE = "specialists.json"


def merge_models(
    names: Sequence[str | Path],
    out: Path,
    method: Method,
    scale: Scale,
    weights: Sequence[float] | None,
    base_name: str | None,
    observer: Observer,
    given: str | None = None,
    overrides: Sequence[str] = (),
    trust: bool = False,
) -> Merge:
    """`given` is a recipe to play, in the place of the runs' own."""
    require_free(out)
    method = replace(method, scale=2.0 if scale == "auto" else scale)  # any but 1, so that it needs its base
    parents, base = open_parents(names, method, weights, base_name, observer)
    models, own = [parent.model.name for parent in parents.values()], [find_checkpoint(name).recipe for name in names]
    saved = joint_recipe([load_recipe(each, check_files=False) for each in own if each], base)
    by_weights = replace(method, name="average") if method.name == "distill" else method

    def write(factor: float, folder: Path) -> Merge:
        return write_merge(parents, base, replace(by_weights, scale=factor), folder, saved, observer)

    if scale != "auto" and method.name != "distill":
        if warning := (made := write(scale, out)).warning:
            observer.warn(warning)
        return made
    played, teachers = _played(own, models, given, overrides, trust, method.name == "distill")
    if method.name == "distill" and (idle := [model for model in models if model not in teachers.values()]):
        raise InputError(f"{idle[0]} has no environment of its own to teach. Merge models of one skill by `average`.")
    specialists: Accuracies = {}
    for env, model in teachers.items():
        own_figures = own_accuracies([model])
        if figure := own_figures.get(env) or (len(own_figures) == 1 and next(iter(own_figures.values()))):
            specialists[env] = figure
    work = _work_folder(out, models) if method.name == "distill" else out
    start = work / "start" if method.name == "distill" else out
    if start.exists() and start != out:
        begun = read_json(start / MERGE_FILE)
        now: dict[str, object] = {"models": dict(zip(parents, models, strict=True)), "base": base and base.name}
        now |= {"weights": [parent.weight for parent in parents.values()]} | (
            {} if scale == "auto" else {"scale": scale}
        )
        if other := next((key for key in now if begun.get(key) != now[key]), None):
            raise InputError(
                f"{work} holds a distillation that differs in its {other}. Remove it, or choose another --out."
            )
    else:
        if scale == "auto":
            total = sum(abs(parent.weight) for parent in parents.values()) or 1.0
            usual = {"average": 1.0, "ties": len(parents) / total / 2}.get(by_weights.name, 1 / total)
            scale, found = choose_scale(write, usual, len(parents), played, out, observer)
        made = write(scale, start)
    if method.name == "distill":
        student = student_recipe(
            played, teachers, start, steps_taken(models) or 4 * (played.train.steps or DEFAULT_STEPS)
        )
        made, found = distil(_with_stated(student, played, overrides), work, out, saved or played, observer)
        observer.note("The distillation's run", str(work / "run"))
    warn_of_lost_skills(found, specialists, observer)
    return made


def _work_folder(out: Path, models: list[str]) -> Path:
    """A distillation goes on only from the same weights. One that began from others is left as it is."""
    inputs = {model: files_digest(weight_files(model)) for model in models}
    work = out.with_name(f"{out.name}-distill")
    begun = read_json(work / _INPUTS_FILE) if work.exists() else inputs
    if not begun or any(begun.get(model, own) != own for model, own in inputs.items()):
        work = out.with_name(f"{work.name}-{digest(inputs)[:8]}")
    if not (work / _INPUTS_FILE).exists():
        work.mkdir(parents=True, exist_ok=True)
        write_atomically(work / _INPUTS_FILE, json.dumps(inputs, indent=2))
    return work


def _with_stated(student: Recipe, played: Recipe, overrides: Sequence[str]) -> Recipe:
    """`--set train.steps` is the user's word on how long to distil."""
    keys = overridden_keys(overrides, "train") & {"steps", "minutes", "seed"}
    stated = {key: getattr(played.train, key) for key in keys}
    stated = {"steps": None} | stated if stated.get("minutes") else stated
    validating = {"eval": played.eval} if "every" in overridden_keys(overrides, "eval") else {}
    return student.model_copy(update={"train": student.train.model_copy(update=stated)} | validating)


def _played(
    own: list[Path | None], models: list[str], given: str | None, overrides: Sequence[str], trust: bool, teaches: bool
) -> tuple[Recipe, dict[str, str]]:
    """One recipe of all the environments, and the model that knows each."""
    recipes = {
        m: choose_recipe(each, None, overrides, trust)
        for m, each in zip(models, own, strict=True)
        if each and not given
    }
    if given:
        played = load_recipe(given, overrides)
        named = [(m, load_recipe(each, check_files=False)) for m, each in zip(models, own, strict=True) if each]
        known = {env.name: model for model, recipe in named for env in recipe.environments}
        names = [env.name for env in played.environments]
        in_order = dict(zip(names, models, strict=True)) if len(names) == len(models) else {}
        teachers = {name: known[name] for name in names} if known.keys() >= {*names} else in_order
        if teaches and not teachers:
            raise InputError(f"{given} must have one environment for each model, in the same order.")
        return played, teachers
    if missing := [model for model in models if model not in recipes and (teaches or not recipes)]:
        raise InputError(f"{missing[0]} is not a run, so its tasks are unknown. Name a recipe with --recipe.")
    joint = joint_recipe(list(recipes.values()), None)
    assert joint is not None
    first = {repr(env): model for model, recipe in reversed(recipes.items()) for env in recipe.environments}
    in_turn = dict.fromkeys(repr(env) for recipe in recipes.values() for env in recipe.environments)
    return joint, {env.name: first[key] for env, key in zip(joint.environments, in_turn, strict=True)}
