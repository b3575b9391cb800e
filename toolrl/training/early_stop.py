"""When a run that states no length has nothing left to gain."""

import statistics

from toolrl.runs.best import Line, score

# Of validation's tasks, and of the recent episodes too. Pooling the two ends runs that still gain on new wordings.
_RIGHT = 0.95
_RECENT_STEPS = 8
_FLAT_GROUPS = 0.75  # With fewer, some reward still tells right episodes apart, and so has more to teach.
_FEWEST_TASKS = 40  # Fewer validation tasks can't tell 95% from 80%.


def _may_stop(steps: list[Line], validations: list[Line]) -> bool:
    """Whether training looks solved, and validation has enough tasks to confirm that."""
    recent = steps[-_RECENT_STEPS:]
    if len(recent) < _RECENT_STEPS or not validations or validations[-1]["tasks"] < _FEWEST_TASKS:
        return False
    accuracy = statistics.fmean(line.get("accuracy") or 0.0 for line in recent)
    flat_share = statistics.fmean(line["flat_share"] for line in recent)
    return accuracy >= _RIGHT and flat_share >= _FLAT_GROUPS


def is_worth_validating(steps: list[Line], validations: list[Line]) -> bool:
    """Whether a validation ahead of its schedule is likely to end the run. Both lists are the run's metrics so far."""
    return _may_stop(steps, validations) and steps[-1]["step"] - validations[-1]["step"] >= _RECENT_STEPS


def is_finished(steps: list[Line], validations: list[Line]) -> bool:
    """Whether the last step's model was validated, and found right on almost every task."""
    if not _may_stop(steps, validations):
        return False
    latest = validations[-1]
    return latest["step"] == steps[-1]["step"] and score(latest) >= _RIGHT
