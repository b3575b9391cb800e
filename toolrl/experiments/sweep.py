"""Trains every combination of some settings, with several seeds. Each is an ordinary run, so a sweep resumes."""

import functools
import hashlib
import itertools
import re
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, cast

import yaml

from toolrl.errors import InputError, WorkError
from toolrl.evaluation.evaluate import Evaluation
from toolrl.evaluation.metrics import Estimate, mean_interval
from toolrl.launch import check_inputs, describe_inputs, launch
from toolrl.recipe.load import RECIPE_FILE, load_recipe
from toolrl.recipe.schema import Recipe
from toolrl.rollout.context import open_context
from toolrl.runs.folder import RunFolder
from toolrl.runs.migrate import last_step_of
from toolrl.runs.observer import Observer
from toolrl.runs.resume import check_resume, with_saved_settings
from toolrl.settings import Section
from toolrl.yaml_document import Document

_STEPS_AVERAGED = 5


def steps_to(threshold: float, lines: list[dict[str, Any]]) -> int | None:
    """The first step that ends five whose unguided training episodes average this accuracy."""
    accuracies = [line.get("accuracy", 0.0) for line in lines]
    ends = range(min(_STEPS_AVERAGED, len(lines)) or 1, len(lines) + 1)
    return next((end for end in ends if statistics.fmean(accuracies[:end][-_STEPS_AVERAGED:]) >= threshold), None)


@dataclass(frozen=True)
class Variant:
    """What a sweep found for one combination of settings, over its seeds."""

    settings: dict[str, str]
    runs: list[Path]
    results: list[Evaluation | None]  # For each seed; None if its run failed.
    steps_to_threshold: list[int | None]  # For each seed; None if it never got there.
    failures: dict[str, str]  # Why, by the run's folder.

    def estimate(self, metric: str) -> Estimate | None:
        """Over the seeds that finished. They share their tasks, so seeds that agree leave the doubt over tasks."""
        own = [result.metrics[metric] for result in self.results if result]
        if not own:
            return None
        seeds = mean_interval([each.mean for each in own], floor=0.0)
        low, high = statistics.fmean(each.low for each in own), statistics.fmean(each.high for each in own)
        return Estimate(seeds.mean, min(seeds.low, low), min(max(seeds.high, high), 1.0))

    def to_json(self) -> dict[str, Any]:
        estimates = {name: self.estimate(name) for name in ("accuracy", "call_rate")}
        return {
            "settings": self.settings,
            "runs": [str(run) for run in self.runs],
            "metrics": {name: each and asdict(each) for name, each in estimates.items()},
            "accuracy_by_seed": [result and result.metrics["accuracy"].mean for result in self.results],
            "steps_to_threshold": self.steps_to_threshold,
            "failures": self.failures,
        }


@dataclass(frozen=True)
class _Trial:
    """One run of a sweep."""

    recipe: Recipe
    run: RunFolder

    @property
    def start(self) -> str:
        """Runs that differ only in training have the same tasks and the same "before"."""
        return self.recipe.model_dump_json(exclude={"train", "warm_start"}) + str(self.recipe.validation_tasks)

    def evaluation(self, phase: str, step: int | None) -> Evaluation | None:
        lines = [line for line in self.run.metrics("eval") if (line["phase"], line["step"]) == (phase, step)]
        return Evaluation.from_json(lines[-1]) if lines else None

    def alarm(self) -> str | None:
        """One that has stopped the run. Resuming would go on past it."""
        raised = (finding["code"] for finding in self.run.findings() if finding["step"])
        return next((code for code in raised if code in self.recipe.train.stop_on), None)

    def result(self) -> Evaluation | None:
        train = self.recipe.train
        has_open_end = train.minutes or train.stops_early
        if has_open_end and self.run.final.exists():
            saved = load_recipe(self.run.path, check_files=False).train
            if (saved.minutes, saved.steps) != (train.minutes, train.steps):  # it is to be made longer
                return None
        closing = [line for line in self.run.metrics("eval") if line["phase"] == "after"]
        is_finished = closing and (has_open_end or last_step_of(closing[-1]) == train.steps)
        return Evaluation.from_json(closing[-1]) if is_finished else None


def _choices(vary: str) -> tuple[str, list[str]]:
    """The values are a YAML list without its brackets, so a comma inside `{}` or quotes stays."""
    key, _, values = vary.partition("=")
    try:
        nodes = getattr(yaml.compose(text := f"[{values}]"), "value", [])
    except yaml.YAMLError:
        nodes = []
    choices = [text[node.start_mark.index : node.end_mark.index] for node in nodes]
    if not choices or len(set(choices)) < len(choices):
        raise InputError(f"--vary {vary}: expected a key and distinct values, as in train.advantage=mt_grpo,rloo")
    if key.strip() == "train.seed":
        raise InputError("--vary train.seed: use --seeds instead.")
    return key.strip(), choices


def _folder_name(settings: dict[str, str]) -> str:
    name = ",".join(f"{key.rpartition('.')[2]}={value}" for key, value in settings.items()) or "base"
    plain = re.sub(r"[^\w=,.-]+", "_", name)[:80]
    return name if plain == name else f"{plain}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"


def _changes(base: Recipe, settings: dict[str, str]) -> Iterator[str]:
    """As `--set` would make them, but a section that is only named or switched on keeps the recipe's other keys."""
    for key, text in settings.items():
        value = Document.parse(text, f"--vary {key}").value
        section = functools.reduce(lambda outer, name: getattr(outer, name, None), key.split("."), cast(Any, base))
        if key == "model" and isinstance(value, str):
            yield f"model.name={text}"
        elif not (value is True and isinstance(section, Section)):
            yield f"{key}={text}"


def _check_begun(trials: list[_Trial], observer: Observer) -> None:
    """New runs would be pooled with these, so they need the same data."""
    inputs: dict[str, dict[str, Any]] = {}
    for trial in (each for each in trials if each.run.exists):
        if trial.start not in inputs:
            with open_context(trial.recipe) as context:
                inputs[trial.start] = describe_inputs(context)
        check_inputs(trial.run, inputs[trial.start], observer, remedy="Restore it, or choose another --out.")


def _train(trial: _Trial, trials: list[_Trial], observer: Observer) -> str | None:
    """Returns why it failed, which leaves the other runs worth having."""
    problem = None
    if not trial.alarm():
        known = (other.evaluation("before", 0) for other in trials if other.start == trial.start)
        try:
            launch(trial.recipe, trial.run.path, trial.run.exists, observer, next(filter(None, known), None))
            return None
        except WorkError as error:
            problem = str(error)
    alarm = trial.alarm()
    return f"The alarm `{alarm}` has stopped it. To go on past it, add --set 'train.stop_on=[]'" if alarm else problem


def run_sweep(
    recipe: str | Path,
    vary: Sequence[str],
    seeds: int,
    out: Path,
    overrides: Sequence[str],
    threshold: float,
    observer: Observer,
) -> list[Variant]:
    choices, base = dict(map(_choices, vary)), load_recipe(recipe, overrides)
    combinations = [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]

    def make_trial(settings: dict[str, str], seed: int) -> _Trial:
        """New runs are pooled with the earlier seeds, so they get the defaults that those had."""
        loaded = load_recipe(recipe, [*overrides, *_changes(base, settings), f"train.seed={seed}"])
        run = RunFolder(out / _folder_name(settings) / f"seed-{seed}")
        earlier = run.path / RECIPE_FILE if run.exists else min(run.path.parent.glob(f"*/{RECIPE_FILE}"), default=None)
        return _Trial(with_saved_settings(loaded, earlier) if earlier else loaded, run)

    # Seed by seed, so that a sweep which is stopped early has compared something.
    trials = [make_trial(each, base.train.seed + n) for n in range(seeds) for each in combinations]
    for trial in (each for each in trials if each.run.exists):
        check_resume(trial.run, trial.recipe, comparable=True)
    if not all(trial.result() for trial in trials):
        _check_begun(trials, observer)

    failures: dict[Path, str] = {}
    for number, trial in enumerate(trials, 1):
        if not trial.result():
            observer.note(f"Run {number} of {len(trials)}", str(trial.run.path.relative_to(out)))
            if reason := _train(trial, trials, observer):
                failures[trial.run.path] = reason
                observer.warn(f"The sweep goes on without {trial.run.path}. {reason}")

    def variant(settings: dict[str, str], own: list[_Trial]) -> Variant:
        runs = [trial.run.path for trial in own]
        reached = [steps_to(threshold, trial.run.metrics("train")[: trial.recipe.train.steps]) for trial in own]
        failed = {str(run): failures[run] for run in runs if run in failures}
        return Variant(settings, runs, [trial.result() for trial in own], reached, failed)

    return [variant(settings, trials[n :: len(combinations)]) for n, settings in enumerate(combinations)]
