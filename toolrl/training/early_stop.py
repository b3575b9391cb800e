"""When a run that states no length has nothing left to gain."""

import statistics

from toolrl.runs.best import Line, score

_RIGHT = 0.95
_RECENT_STEPS = 8
_FLAT_GROUPS = 0.75  # With fewer, some reward still tells right episodes apart, and so has more to teach.
_FEWEST_TASKS = 40  # Fewer validation tasks can't tell 95% from 80%.


def _may_stop(steps: list[Line], validations: list[Line]) -> bool:
    """Whether the rewards have little left to teach, and validation has enough tasks to confirm that."""
    if len(steps) < _RECENT_STEPS or not validations or validations[-1]["tasks"] < _FEWEST_TASKS:
        return False
    return statistics.fmean(line["flat_share"] for line in steps[-_RECENT_STEPS:]) >= _FLAT_GROUPS


def _recent_results(steps: list[Line]) -> list[tuple[float, int]]:
    return [(line.get("accuracy") or 0.0, line["groups"]) for line in steps[-_RECENT_STEPS:]]


def _is_solved(results: list[tuple[float, int]]) -> bool:
    """Each result is an accuracy and its number of tasks."""
    accuracies, tasks = zip(*results, strict=True)
    return statistics.fmean(accuracies, tasks) >= _RIGHT


def is_worth_validating(steps: list[Line], validations: list[Line]) -> bool:
    """Whether a validation ahead of its schedule is likely to end the run. Both lists are the run's metrics so far."""
    if not _may_stop(steps, validations) or steps[-1]["step"] - validations[-1]["step"] < _RECENT_STEPS:
        return False
    return _is_solved(_recent_results(steps))


def is_finished(steps: list[Line], validations: list[Line]) -> bool:
    """Whether the last step's model was validated, and found right on almost every task."""
    if not _may_stop(steps, validations):
        return False
    latest = validations[-1]
    if latest["step"] != steps[-1]["step"] or score(latest) < _RIGHT:
        return False
    # A few tasks can pass by luck, so the recent steps' count too. They were sampled, from older models, and err low.
    return _is_solved([*_recent_results(steps), (score(latest), latest["tasks"])])
