"""Which of a run's models is its best on validation. The untrained model and the warm start count."""

import math
import statistics
from dataclasses import dataclass
from typing import Any

Line = dict[str, Any]
"""A validation, as `metrics.jsonl` has it."""
_ROUNDING = 1e-9
_FULL_PART = 5  # tasks


@dataclass(frozen=True)
class Choice:
    """One model of a run. Step 0 is the warm start, unless it is untrained."""

    step: int
    is_untrained: bool = False

    @classmethod
    def of(cls, line: Line) -> "Choice":
        return cls(line["step"], line.get("phase") == "before")

    def __str__(self) -> str:
        return f"step {self.step}" if self.step else "the untrained model" if self.is_untrained else "the warm start"


def _parts(line: Line) -> list[dict[str, float]]:
    """Values by task, in groups that count alike. On logs, never calling would otherwise score as most turns do."""
    without_calls = set(line.get("turns_without_calls", ()))
    by_task = line.get("by_task", {})
    with_calls = {task: value for task, value in by_task.items() if task not in without_calls}
    silent = {task: value for task, value in by_task.items() if task in without_calls}
    return [with_calls, silent, line.get("replies", {})]


def part_weights(sizes: list[int]) -> list[float]:
    """Parts count alike, except that a stray turn or two among many others decide nothing."""
    enough = min(_FULL_PART, max(sizes) / 10)
    return [min(1.0, size / enough) for size in sizes]


def score(line: Line) -> float:
    """The worst fall of any skill is taken off in full, so that a gain elsewhere doesn't hide it."""
    parts = [part for part in _parts(line) if part]
    means = [statistics.fmean(part.values()) for part in parts]
    accuracy = (
        statistics.fmean(means, part_weights(list(map(len, parts)))) if parts else line["metrics"]["accuracy"]["mean"]
    )
    return accuracy - max(line.get("lost_skills", {}).values(), default=0.0)


def standard_error(line: Line, other: Line) -> float:
    """Of the difference of their scores, paired by task."""
    pairs = [(ours, theirs) for ours, theirs in zip(_parts(line), _parts(other), strict=True) if ours]
    gaps = [[ours[task] - theirs[task] for task in ours if task in theirs] for ours, theirs in pairs]
    variance = sum(statistics.pvariance(part) / len(part) for part in gaps if part)
    return math.sqrt(variance) / max(len(gaps), 1)


def highest(validations: list[Line]) -> Line:
    """Of equals, the latest."""
    return max(reversed(validations), key=score)


def best_validation(validations: list[Line]) -> Line | None:
    """The latest that is no worse than the untrained model, and within one standard error of the highest.

    A model that has lost this place never regains it, so only one set of weights need be kept.
    """
    if not validations:
        return None
    top = highest(validations)
    floor = max((score(line) for line in validations if Choice.of(line).is_untrained), default=-math.inf)
    return next(
        line
        for line in reversed(validations)
        if score(line) + _ROUNDING >= max(floor, score(top) - standard_error(line, top))
    )
