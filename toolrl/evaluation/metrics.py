"""What is measured of an episode, in training and evaluation alike, and the 95% intervals of the means.

An interval's unit is the task: samples of one task are averaged first, as they are not independent.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from dataclasses import astuple, dataclass

from toolrl.episode import Episode
from toolrl.runs.best import part_weights

_Z = statistics.NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class Estimate:
    """A mean, and its 95% interval."""

    mean: float
    low: float
    high: float


def share_interval(values: Sequence[float]) -> Estimate:
    """Agresti and Coull's, which holds near 0 and 1. For values between the two it errs on the wide side."""
    count = len(values) + _Z**2
    centre = (math.fsum(values) + _Z**2 / 2) / count
    half = _Z * math.sqrt(centre * (1 - centre) / count)
    return Estimate(statistics.fmean(values), max(0.0, centre - half), min(1.0, centre + half))


def mean_interval(values: Sequence[float], floor: float = -math.inf) -> Estimate:
    """Student's. A single value gives no spread to go by, so its interval is a point."""
    from scipy.special import stdtrit

    mean = statistics.fmean(values)
    if len(values) < 2:
        return Estimate(mean, mean, mean)
    half = float(stdtrit(len(values) - 1, 0.975)) * statistics.stdev(values) / math.sqrt(len(values))
    return Estimate(mean, max(floor, mean - half), mean + half)


def difference_interval(differences: Sequence[float]) -> Estimate:
    """For paired shares. As Bonett and Price do, it adds one flip each way, so that it holds when few tasks flip."""
    padded = [*differences, 1.0, -1.0]
    centre = statistics.fmean(padded)
    half = _Z * statistics.pstdev(padded) / math.sqrt(len(padded))
    mean = statistics.fmean(differences)
    return Estimate(mean, max(-1.0, min(mean, centre - half)), min(1.0, max(mean, centre + half)))


@dataclass(frozen=True)
class Metric:
    """A number that each episode has, and how it is shown."""

    label: str
    of: Callable[[Episode], float | None]  # None leaves the episode out.
    is_share: bool = True
    only_if_seen: bool = False  # Left out of a result in which it is always 0.


def _has_tool_error(episode: Episode) -> bool | None:
    return None if episode.task.logged else any(call.error for call in episode.tool_calls)


def _accuracy_where(calls_are_expected: bool) -> Callable[[Episode], float | None]:
    def accuracy(episode: Episode) -> float | None:
        expected = episode.task.expected_calls
        return episode.correct if expected is not None and bool(expected) == calls_are_expected else None

    return accuracy


METRICS = {
    "score": Metric("Score, the mean of the three parts", lambda episode: None),  # `_score_on_logs` has it
    "accuracy": Metric("Correct", lambda episode: episode.correct),
    "accuracy_call_expected": Metric("  where a call is right", _accuracy_where(True)),
    "accuracy_no_call_expected": Metric("  where no call is right", _accuracy_where(False)),
    "reply_score": Metric("Replies' score", lambda episode: episode.reply.value if episode.reply else None),
    "call_rate": Metric("Calls a tool", lambda episode: bool(episode.tool_calls)),
    "malformed_rate": Metric("Malformed call", lambda episode: any(turn.malformed for turn in episode.turns)),
    "tool_error_rate": Metric("Tool error", _has_tool_error),
    "wrong_call_rate": Metric("Call not in the log", lambda each: each.stop_reason == "wrong_call", only_if_seen=True),
    "cut_off_rate": Metric("Cut off", lambda episode: any(turn.cut_off for turn in episode.turns)),
    "unscored_rate": Metric("Unscored", lambda episode: episode.unscored is not None, only_if_seen=True),
    "out_of_turns_rate": Metric("Out of turns", lambda episode: episode.stop_reason == "max_turns", only_if_seen=True),
    "broken_rule_rate": Metric("Breaks a rule", lambda episode: bool(episode.broken_rules) if episode.rules else None),
    "think_rate": Metric("Thinks", lambda episode: any(t.thinking_tokens for t in episode.turns), only_if_seen=True),
    "turns": Metric("Turns", lambda episode: len(episode.turns), is_share=False),
    "calls": Metric("Calls", lambda episode: len(episode.tool_calls), is_share=False),
    "tokens": Metric("Tokens written", lambda episode: sum(t.sampled_tokens for t in episode.turns), is_share=False),
    "thinking_tokens": Metric(
        "  of thinking",
        lambda episode: sum(t.thinking_tokens for t in episode.turns),
        is_share=False,
        only_if_seen=True,
    ),
}


def _by_task(episodes: list[Episode]) -> dict[str, list[float]]:
    """For each metric, its mean on each task."""
    found = {}
    for name, metric in METRICS.items():
        tasks: dict[str, list[float]] = defaultdict(list)
        for episode in episodes:
            if (value := metric.of(episode)) is not None:
                tasks[episode.key].append(float(value))
        values = [statistics.fmean(samples) for samples in tasks.values()]
        if any(values) or (values and not metric.only_if_seen):
            found[name] = values
    return found


def means(episodes: list[Episode]) -> dict[str, float]:
    return {name: statistics.fmean(values) for name, values in _by_task(episodes).items()}


def verdicts(episodes: list[Episode]) -> dict[str, list[bool]]:
    found: dict[str, list[bool]] = defaultdict(list)
    for episode in episodes:
        if episode.correct is not None:
            found[episode.key].append(episode.correct)
    return found


def _passes(episodes: list[Episode]) -> dict[str, Estimate]:
    """The chance that any of k samples is right (pass@k), and that all are (pass^k). Neither estimate is biased."""
    counts = [(len(each), sum(each)) for each in verdicts(episodes).values()]
    most = max((samples for samples, _ in counts), default=0)
    any_right = {}
    all_right = {}
    for k in sorted({most, *(2**power for power in range(most.bit_length()))}) if most > 1 else ():
        enough = [(samples, right, math.comb(samples, k)) for samples, right in counts if samples >= k]
        any_right[f"pass@{k}"] = share_interval([1 - math.comb(n - right, k) / draws for n, right, draws in enough])
        all_right[f"pass^{k}"] = share_interval([math.comb(right, k) / draws for _, right, draws in enough])
    return any_right | all_right


def reply_scores(episodes: list[Episode]) -> dict[str, float]:
    """By task, for those from logs."""
    found: dict[str, list[float]] = defaultdict(list)
    for episode in episodes:
        if episode.task.logged and episode.reply:
            found[episode.key].append(episode.reply.value)
    return {task: statistics.fmean(values) for task, values in found.items()}


def silent_tasks(episodes: list[Episode]) -> list[str]:
    """The turns of logs that expect no call."""
    return sorted({each.key for each in episodes if each.task.logged and not each.task.expected_calls})


def _score_on_logs(episodes: list[Episode]) -> dict[str, Estimate]:
    """Turns that expect a call, turns that expect none, and the replies count alike.

    Accuracy alone would rise as a model stops calling. The parts' errors are added, as they share their tasks.
    """
    silent = set(silent_tasks(episodes))
    by_task = {task: statistics.fmean(each) for task, each in verdicts(episodes).items()}
    parts = [[value for task, value in by_task.items() if (task in silent) == wanted] for wanted in (False, True)]
    replies = list(reply_scores(episodes).values())
    if not (silent or replies) or not by_task:
        return {}
    parts = [part for part in (*parts, replies) if part]
    weights = part_weights(list(map(len, parts)))
    intervals = [astuple(share_interval(part)) for part in parts]
    return {"score": Estimate(*(statistics.fmean(ends, weights) for ends in zip(*intervals, strict=True)))}


def headline(metrics: Container[str]) -> str:
    """The metric that a result is judged by."""
    return "score" if "score" in metrics else "accuracy"


def label_of(name: str, metrics: Container[str]) -> str:
    return "Calls match" if name == "accuracy" and "score" in metrics else METRICS[name].label


def estimates(episodes: list[Episode]) -> dict[str, Estimate]:
    return (
        _score_on_logs(episodes)
        | {
            name: share_interval(values) if METRICS[name].is_share else mean_interval(values, floor=0.0)
            for name, values in _by_task(episodes).items()
        }
        | _passes(episodes)
    )
