"""Skills that a run has lost since its first validation. A skill is an environment, or a tool that tasks expect."""

import math
import statistics
from collections import defaultdict

from toolrl.episode import Episode

_FEWEST_TASKS = 5
_NOTABLE_FALL = 0.05
_STANDARD_ERRORS = 2.0


def _skills(episodes: list[Episode]) -> dict[str, set[str]]:
    """Each one's tasks. A group that holds all of them is no skill among others."""
    found: dict[str, set[str]] = defaultdict(set)
    for episode in episodes:
        found[f"the environment {episode.env}"].add(episode.key)
        for call in episode.task.expected_calls or ():
            found[f"the tool {call.name}"].add(episode.key)
    total = len({episode.key for episode in episodes})
    return {name: tasks for name, tasks in found.items() if _FEWEST_TASKS <= len(tasks) < total}


def lost_skills(episodes: list[Episode], before: dict[str, float], now: dict[str, float]) -> dict[str, float]:
    """How far each has clearly fallen. `before` and `now` are the accuracy by task."""
    lost = {}
    for name, tasks in _skills(episodes).items():
        falls = [before[task] - now[task] for task in sorted(tasks) if task in before and task in now]
        if len(falls) >= _FEWEST_TASKS:
            fall = statistics.fmean(falls)
            # As for a sign test: the error is that of flips which could have gone either way.
            error = math.sqrt(sum(each**2 for each in falls)) / len(falls)
            if fall >= max(_NOTABLE_FALL, _STANDARD_ERRORS * error):
                lost[name] = fall
    return lost
