"""The Python API, which the commands also use. Heavy libraries load only when a call needs them."""

import functools
from collections.abc import Sequence
from pathlib import Path

from toolrl.algorithms.advantages import assign_advantages
from toolrl.checks.dry_run import DryRun, check_recipe
from toolrl.episode import Episode, Group
from toolrl.errors import InputError
from toolrl.evaluation.calibrate import stored_calibration
from toolrl.evaluation.compare import Comparison, TrainResult, compare_results
from toolrl.evaluation.diagnosis import diagnose
from toolrl.evaluation.evaluate import Evaluation
from toolrl.evaluation.subjects import RecipeLike, Subject, choose_recipe, measure, open_sampler
from toolrl.guidance.explore import Explorer
from toolrl.guidance.imitation import mark_imitated
from toolrl.launch import launch
from toolrl.recipe.load import load_recipe
from toolrl.recipe.schema import Recipe
from toolrl.rollout.context import open_context
from toolrl.rollout.runner import RolloutRunner
from toolrl.rollout.script import play_script, read_script
from toolrl.runs.folder import default_run_folder
from toolrl.runs.names import find_checkpoint
from toolrl.runs.observer import Observer
from toolrl.runtime.openai_client import Endpoint
from toolrl.settings import is_url
from toolrl.synthesis import command as synthesis
from toolrl.synthesis.task_file import Written
from toolrl.synthesis.writer import DEFAULT_WRITER
from toolrl.training.rollouts import SyncRollouts, add_group_rewards
from toolrl.weights.export.export import Export, export_model
from toolrl.weights.merge.method import Merge, Method, Scale

_SILENT = Observer()


def _loaded(recipe: RecipeLike) -> Recipe:
    return recipe if isinstance(recipe, Recipe) else load_recipe(recipe)


def train(
    recipe: RecipeLike, out: str | Path | None = None, *, resume: bool = False, observer: Observer = _SILENT
) -> TrainResult:
    """Train, and evaluate before and after. `out` defaults to a new folder under `runs/`."""
    name = "run" if isinstance(recipe, Recipe) else Path(recipe).stem
    return launch(_loaded(recipe), Path(out) if out else default_run_folder(name, resume), resume, observer)


def evaluate(
    checkpoint: str | Path | Endpoint,
    recipe: RecipeLike | None = None,
    *,
    overrides: Sequence[str] = (),
    observer: Observer = _SILENT,
    reliance: bool = False,
    trust: bool = False,
    precision: float | None = None,
) -> Evaluation:
    """Measure a run, a checkpoint, a model folder, a hub id or a served model on the held-out tasks.

    With a `precision`, a run's confidence is calibrated if need be, and `trade` says what it would keep.
    """
    subject = Subject.find(checkpoint, observer)
    if precision is not None and recipe is not None and not stored_calibration(subject.weights or ""):
        raise InputError("A confidence is calibrated on the run's own recipe. Use --precision once without --recipe.")
    return subject.saved or measure(
        subject, choose_recipe(subject.recipe, recipe, overrides, trust), observer, reliance, overrides, precision
    )


def compare(
    checkpoint: str | Path | Endpoint,
    against: str | Path | Endpoint,
    recipe: RecipeLike | None = None,
    *,
    overrides: Sequence[str] = (),
    observer: Observer = _SILENT,
    reliance: bool = False,
    trust: bool = False,
) -> Comparison:
    """Measure two models on one recipe, which by default is the first one's, and pair their results by task."""
    subjects = Subject.find(checkpoint, observer), Subject.find(against, observer)
    own = [subject.recipe for subject in subjects if subject.recipe]
    if recipe is None and len({repr(load_recipe(each, check_files=False).environments) for each in own}) > 1:
        observer.warn(f"The two were trained in different environments. Both are measured on that of {checkpoint}.")
    chosen = functools.cache(lambda: choose_recipe(own[0] if own else None, recipe, overrides, trust))
    found = compare_results(
        *(each.saved or measure(each, chosen(), observer, reliance, overrides, timed=True) for each in subjects)
    )
    if found.unlike:
        observer.warn(f"The two differ in their {' and '.join(found.unlike)} too, which may explain a difference.")
    return found


def sample(
    recipe: RecipeLike,
    *,
    tasks: int = 1,
    checkpoint: str | Path | None = None,
    guided: bool = True,
    observer: Observer = _SILENT,
) -> list[Group]:
    """Roll out a group for each of the first training tasks, as the first step of training would."""
    loaded = _loaded(recipe)
    with open_context(loaded, find_checkpoint(checkpoint, observer).model if checkpoint else None) as context:
        with open_sampler(context, observer) as sampler:
            runner = RolloutRunner(sampler, context.envs)
            groups = SyncRollouts(runner, sampler.engine, {}).sample_groups(tasks, step=1)
            Explorer(context, runner, loaded.train.guidance if guided else None, {}).explore(groups, step=1)
        for group in groups:
            assign_advantages(group, loaded.train)
        mark_imitated(groups, lambda rivals: [0.0] * len(rivals))  # there is no learner, so the first is taken
        observer.diagnosed(diagnose(groups, context))
        return groups


def play(recipe: RecipeLike, script: str | Path, *, observer: Observer = _SILENT) -> list[Episode]:
    """Play a script's written replies through the real tools, rewards and advantages, without weights."""
    with open_context(_loaded(recipe)) as context:
        episodes = play_script(context, read_script(Path(script), context.envs))
        groups: dict[str, Group] = {}
        for episode in episodes:
            groups.setdefault(episode.key, Group([])).episodes.append(episode)
        context.envs[0].event_loop.wait_for(add_group_rewards(context.envs, list(groups.values())))
        for group in groups.values():
            assign_advantages(group, context.recipe.train)
        observer.diagnosed(diagnose(list(groups.values()), context))
        return episodes


def dry_run(recipe: RecipeLike) -> DryRun:
    """Check a recipe, its data and its examples, without weights."""
    with open_context(_loaded(recipe)) as context:
        return check_recipe(context)


def export(
    checkpoint: str | Path,
    out: str | Path,
    recipe: str | Path | None = None,
    *,
    format: str = "transformers",
    adapter_only: bool = False,
    dtype: str | None = None,
    trust: bool = False,
    quantize: str | None = None,
    evaluate: bool = True,
    observer: Observer = _SILENT,
) -> Export:
    """Write a stand-alone model. The format `ollama` adds a Modelfile, and `gguf` is one file for llama.cpp.

    That file is checked in `llama-server` if it is installed, and with `evaluate` also measured there.
    """
    how = format, adapter_only, dtype, trust, quantize, evaluate
    return export_model(checkpoint, Path(out), recipe, *how, observer)


def write_tasks(
    recipe: RecipeLike,
    out: str | Path | None = None,
    *,
    count: int | None = None,
    writer: str | Endpoint | None = None,
    values: str | Path | None = None,
    requests: str | Path | None = None,
    env: str | None = None,
    trust: bool = False,
    observer: Observer = _SILENT,
) -> Written:
    """Have a model write tasks from the recipe's tools, or label `requests`. A second call goes on with the file."""
    loaded = recipe if isinstance(recipe, Recipe) else load_recipe(recipe, check_files=False)
    target, listed, asked = (Path(each) if each else None for each in (out, values, requests))
    chosen = Endpoint(url=writer) if isinstance(writer, str) and is_url(writer) else writer or DEFAULT_WRITER
    return synthesis.write_tasks(loaded, env, target, count, chosen, listed, asked, trust, observer)


def merge(
    models: Sequence[str | Path],
    out: str | Path,
    method: str = "average",
    *,
    weights: Sequence[float] | None = None,
    base: str | None = None,
    density: float = 0.5,
    scale: Scale = 1.0,
    recipe: str | None = None,
    overrides: Sequence[str] = (),
    trust: bool = False,
    observer: Observer = _SILENT,
) -> Merge:
    """Merge runs, model folders and adapters, by `average`, `task_arithmetic`, `ties`, `dare` or `distill`.

    `distill` and the scale `auto` play episodes, of the runs' own recipes or of `recipe`.
    """
    from toolrl.experiments.merging import merge_models

    how = Method(method, density), scale, weights, base
    return merge_models(models, Path(out), *how, observer, recipe, overrides, trust)
