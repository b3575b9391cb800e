"""Judges a result: against another, task by task, or against the figures of `--min` and `--max`."""

import math
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from toolrl.errors import InputError, suggest
from toolrl.evaluation.evaluate import ABLATIONS, Evaluation
from toolrl.evaluation.metrics import METRICS, Estimate, difference_interval

_MUST_MATCH = ("tasks", "check")
_SHOULD_MATCH = ("tools", "template", "sampling")


@dataclass(frozen=True)
class Flip:
    """A task on which two models differ."""

    task: str  # `environment/row`.
    prompt: str | None
    accuracy: float
    against: float


@dataclass(frozen=True)
class Comparison:
    """Two results on the same tasks."""

    result: Evaluation
    against: Evaluation
    difference: Estimate
    """In accuracy, paired by task."""
    gained: list[Flip]
    lost: list[Flip]
    unlike: list[str]
    """What differs between the two, apart from the model."""

    def to_json(self) -> dict[str, Any]:
        return self.result.to_json() | {
            "against": self.against.to_json(),
            "difference": asdict(self.difference),
            "flipped": {"gained": [asdict(each) for each in self.gained], "lost": [asdict(each) for each in self.lost]},
            "unlike": self.unlike,
        }


def compare_results(result: Evaluation, against: Evaluation) -> Comparison:
    ours = result.provenance
    theirs = against.provenance
    if not (ours and theirs):
        raise InputError("One of the results doesn't record what it was measured on. Evaluate that model again.")
    if differing := [key for key in _MUST_MATCH if ours.get(key) != theirs.get(key)]:
        raise InputError(
            f"The results differ in their {' and '.join(differing)}, so a difference would say nothing of the models. "
            "Name the two models instead, and they are both evaluated on one recipe."
        )
    prompts = {each.key: each.task.prompt for each in (*against.episodes, *result.episodes)}
    both = [
        Flip(task, prompts.get(task), value, against.by_task[task])
        for task, value in result.by_task.items()
        if task in against.by_task
    ]
    if not both:
        raise InputError("No task was scored for both models.")
    return Comparison(
        result,
        against,
        difference_interval([each.accuracy - each.against for each in both]),
        [each for each in both if each.accuracy > each.against],
        [each for each in both if each.accuracy < each.against],
        [key for key in _SHOULD_MATCH if ours.get(key) != theirs.get(key)]
        + ["number of tasks"] * (result.tasks != against.tasks),
    )


# Accuracy leaves unscored episodes out, so without this a broken grader could pass.
_MOST_UNSCORED = 0.05


@dataclass(frozen=True)
class Bound:
    """A figure that a result must reach, or stay under."""

    metric: str
    end: str  # `mean`, or the interval's `low` or `high`.
    value: float
    is_minimum: bool

    @classmethod
    def parse(cls, text: str, is_minimum: bool) -> "Bound":
        flag = f"--{'min' if is_minimum else 'max'} {text}"
        match = re.fullmatch(r"\s*([\w@^]+)(?:\.(mean|low|high))?\s*=\s*(-?\d*\.?\d+)(%?)\s*", text)
        if not match:
            raise InputError(f"{flag}: expected a metric and a number, as in accuracy=0.9 or accuracy.low=0.8")
        name = match[1]
        value = float(match[3]) / (100 if match[4] else 1)
        known = [*METRICS, *ABLATIONS.values(), "difference"]
        if name not in known and not re.fullmatch(r"pass[@^]\d+", name):
            raise InputError(f"{flag}: there is no metric `{name}`. {suggest(name, known)}")
        if value > 1 and (name not in METRICS or METRICS[name].is_share):
            raise InputError(f"{flag}: `{name}` is a share, from 0 to 1.")
        return cls(name, match[2] or "mean", value, is_minimum)

    def missed(self, metrics: dict[str, Estimate]) -> str | None:
        if self.metric not in metrics and not (self.metric in METRICS and METRICS[self.metric].only_if_seen):
            return f"{self.metric} was not measured"
        found = getattr(metrics[self.metric], self.end) if self.metric in metrics else 0.0
        if math.isclose(found, self.value) or (found > self.value) == self.is_minimum:
            return None
        name = self.metric if self.end == "mean" else f"{self.metric}.{self.end}"
        return f"{name} is {found:.4g}, {'under' if self.is_minimum else 'over'} {self.value:g}"


def read_bounds(minimums: Sequence[str], maximums: Sequence[str]) -> list[Bound]:
    bounds = [*(Bound.parse(text, True) for text in minimums), *(Bound.parse(text, False) for text in maximums)]
    if bounds and not any(bound.metric == "unscored_rate" for bound in bounds):
        bounds.append(Bound("unscored_rate", "mean", _MOST_UNSCORED, False))
    return bounds


@dataclass(frozen=True)
class TrainResult:
    """A run's folder, and its evaluations."""

    run: Path
    before: Evaluation
    after: Evaluation
    seconds: float
    best_step: int | None = None
    """The step of the run's best model on validation, which `after` is of. 0 is the warm start, or no training."""
    warm_start: Evaluation | None = None
    """With `warm_start`: the evaluation between the two stages."""
    is_untrained: bool = False
    """No trained model matched the untrained one on validation, so the run stands for that."""
