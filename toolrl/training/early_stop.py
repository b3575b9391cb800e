"""When a run that states no length has nothing left to gain."""

import statistics

from toolrl.runs.best import Line, score

_RECENT_STEPS = 4
_RIGHT_IN_TRAINING = 0.9  # Sampled episodes, which do a little worse than greedy ones.
_FLAT_GROUPS = 0.75  # With fewer, some reward still tells right episodes apart, and so has more to teach.
_RIGHT_ON_VALIDATION = 0.98
_FEWEST_TASKS = 40  # A model that is 90% right gets so many all right about once in 70 tries.


def _seems_solved(steps: list[Line]) -> bool:
    recent = steps[-_RECENT_STEPS:]
    if len(recent) < _RECENT_STEPS:
        return False
    accuracy = statistics.fmean(line.get("accuracy") or 0.0 for line in recent)
    flat_share = statistics.fmean(line["flat_share"] for line in recent)
    return accuracy >= _RIGHT_IN_TRAINING and flat_share >= _FLAT_GROUPS


def is_worth_validating(steps: list[Line], validations: list[Line]) -> bool:
    """Whether a validation ahead of its schedule is likely to end the run. Both lists are the run's metrics so far."""
    if not (validations and _seems_solved(steps)):
        return False
    latest = validations[-1]
    return latest["tasks"] >= _FEWEST_TASKS and steps[-1]["step"] - latest["step"] >= _RECENT_STEPS


def is_finished(steps: list[Line], validations: list[Line]) -> bool:
    """Whether the last step's model was validated, and found right on almost every task."""
    if not (validations and _seems_solved(steps)):
        return False
    latest = validations[-1]
    is_current = latest["step"] == steps[-1]["step"]
    return is_current and latest["tasks"] >= _FEWEST_TASKS and score(latest) >= _RIGHT_ON_VALIDATION
