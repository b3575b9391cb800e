"""Trains every combination of some settings, with several seeds. Each is an ordinary run, so a sweep resumes."""

import hashlib
import itertools
import re
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import yaml

from toolrl.errors import InputError
from toolrl.evaluation.evaluate import Evaluation
from toolrl.evaluation.intervals import Estimate, mean_interval
from toolrl.recipe.load import load_recipe
from toolrl.recipe.schema import Recipe
from toolrl.runs.events import Observer
from toolrl.runs.folder import RunFolder
from toolrl.runs.resume import check_resume
from toolrl.training.launch import launch

_STEPS_AVERAGED = 5


@dataclass(frozen=True)
class Variant:
    settings: dict[str, str]
    runs: list[Path]
    results: list[Evaluation]
    steps_to_threshold: list[int | None]
    """For each seed; None if it never got there."""

    def estimate(self, metric: str) -> Estimate:
        """The interval is over seeds, or over tasks if there is one seed."""
        if len(self.results) == 1:
            return self.results[0].metrics[metric]
        found = mean_interval([result.metrics[metric].mean for result in self.results], floor=0.0)
        return Estimate(found.mean, found.low, min(found.high, 1.0))

    def to_json(self) -> dict[str, Any]:
        return {
            "settings": self.settings,
            "runs": [str(run) for run in self.runs],
            "metrics": {name: asdict(self.estimate(name)) for name in ("accuracy", "call_rate")},
            "accuracy_by_seed": [result.metrics["accuracy"].mean for result in self.results],
            "steps_to_threshold": self.steps_to_threshold,
        }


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


def steps_to(threshold: float, lines: list[dict[str, Any]]) -> int | None:
    """The first step that ends five whose unguided training episodes average this accuracy."""
    accuracies = [line.get("accuracy", 0.0) for line in lines]
    ends = range(min(_STEPS_AVERAGED, len(lines)), len(lines) + 1)
    return next((end for end in ends if statistics.fmean(accuracies[:end][-_STEPS_AVERAGED:]) >= threshold), None)


def run_sweep(
    recipe: str | Path,
    vary: Sequence[str],
    seeds: int,
    out: Path,
    overrides: Sequence[str],
    threshold: float,
    observer: Observer,
) -> list[Variant]:
    choices = dict(map(_choices, vary))
    combinations = [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]
    first_seed = load_recipe(recipe, overrides).train.seed
    plan: dict[tuple[int, int], tuple[Recipe, RunFolder]] = {}
    for seed, (n, settings) in itertools.product(range(first_seed, first_seed + seeds), enumerate(combinations)):
        changes = [*overrides, *(f"{key}={value}" for key, value in settings.items()), f"train.seed={seed}"]
        loaded, run = plan[n, seed] = (
            load_recipe(recipe, changes),
            RunFolder(out / _folder_name(settings) / f"seed-{seed}"),
        )
        if run.exists:
            check_resume(run, loaded, comparable=True)

    untrained: dict[str, Evaluation] = {}
    results: dict[tuple[int, int], Evaluation] = {}
    for number, (place, (loaded, run)) in enumerate(plan.items(), 1):
        lines = [line for line in run.metrics("eval") if line["phase"] != "warm_start"]
        evaluations = {line["step"]: Evaluation.from_json(line) for line in lines}
        start = loaded.model_dump_json(
            exclude={"train", "warm_start"}
        )  # runs that differ only in training share their "before"
        if loaded.train.steps in evaluations:
            untrained[start], results[place] = evaluations[0], evaluations[loaded.train.steps]
        else:
            observer.note(f"Run {number} of {len(plan)}", str(run.path.relative_to(out)))
            result = launch(loaded, run.path, run.exists, observer, untrained.get(start))
            untrained[start], results[place] = result.before, result.after

    variants = []
    for n, settings in enumerate(combinations):
        runs = {place: run for place, (_, run) in plan.items() if place[0] == n}
        reached = [steps_to(threshold, run.metrics("train")) for run in runs.values()]
        variants.append(Variant(settings, [run.path for run in runs.values()], [results[p] for p in runs], reached))
    return variants
