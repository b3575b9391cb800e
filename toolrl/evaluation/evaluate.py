"""Plays the held-out tasks, with no guidance and no training rewards."""

import statistics
import time
from collections import Counter
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from toolrl.envs.environment import Ablation, Environment
from toolrl.episode import BY_A_PERSON, LABELLED_BY, WRITTEN_BY, Episode
from toolrl.errors import InputError, WorkError
from toolrl.evaluation.failures import group_failures
from toolrl.evaluation.metrics import Estimate, estimates, verdicts
from toolrl.evaluation.trade import trade_curve
from toolrl.rollout.policies import RolloutRequest
from toolrl.rollout.runner import RolloutRunner
from toolrl.runs.observer import Observer
from toolrl.runtime.seeds import seed_of

ABLATIONS: dict[Ablation, str] = {
    "no_tools": "accuracy_without_tools",
    "corrupted_results": "accuracy_with_corrupted_results",
}
_TIMED = 5
NONE_HELD_OUT = "There is one distinct task, so none is held out. Add `env.eval_tasks`."


@dataclass(frozen=True)
class Evaluation:
    """A model's metrics on some tasks, with their intervals."""

    tasks: int
    metrics: dict[str, Estimate]
    stop_reasons: dict[str, int]
    envs: dict[str, "Evaluation"] = field(default_factory=dict)
    """The same for each environment, where there are several."""
    episodes: list[Episode] = field(default_factory=list, repr=False, compare=False)
    by_task: dict[str, float] = field(default_factory=dict, repr=False)
    """The accuracy on each task that was scored, by `environment/row`."""
    provenance: dict[str, Any] = field(default_factory=dict)
    """Hashes of the model, tasks, template, check and tools, and the sampling settings."""
    sampled_from: int | None = None
    """How many held-out tasks there are, if only a sample of them was played."""
    failures: list[dict[str, Any]] | None = field(default=None, repr=False)
    """The wrong episodes, grouped by their mistake. None where they were not grouped."""
    model_made: str | None = None
    """What to bear in mind, if a model wrote or labelled any of the tasks."""
    trade: dict[str, Any] = field(default_factory=dict, repr=False)
    """The `accuracy` of what is kept at each share `handed_over`, and with a calibrated confidence its `threshold`."""
    latency: float | None = field(default=None, compare=False)
    """In a comparison: the median seconds of a few episodes, each played alone."""

    @classmethod
    def of(cls, episodes: list[Episode]) -> "Evaluation":
        names = dict.fromkeys(episode.env for episode in episodes)
        parts = {name: [episode for episode in episodes if episode.env == name] for name in names}
        return cls(
            tasks=len({episode.key for episode in episodes}),
            metrics=estimates(episodes),
            stop_reasons=dict(Counter(episode.stop_reason.value for episode in episodes).most_common()),
            envs={name: replace(cls.of(part), by_task={}) for name, part in parts.items()} if len(parts) > 1 else {},
            episodes=episodes,
            by_task={task: statistics.fmean(each) for task, each in verdicts(episodes).items()},
        )

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> "Evaluation":
        metrics = {
            name: Estimate(*(float(estimate[end]) for end in ("mean", "low", "high")))
            for name, estimate in record["metrics"].items()
        }
        envs = {name: cls.from_json(part) for name, part in record.get("envs", {}).items()}
        by_task = {task: float(value) for task, value in record.get("by_task", {}).items()}
        about = (
            {**record.get("provenance", {})},
            record.get("sampled_from"),
            record.get("failures"),
            record.get("model_made"),
            {**record.get("trade", {})},
            record.get("latency"),
        )
        return cls(record["tasks"], metrics, record["stop_reasons"], envs, [], by_task, *about)

    def to_json(self) -> dict[str, Any]:
        metrics = {name: asdict(estimate) for name, estimate in self.metrics.items()}
        envs = {name: part.to_json() for name, part in self.envs.items()}
        optional = {
            "envs": envs,
            "provenance": self.provenance,
            "by_task": self.by_task,
            "sampled_from": self.sampled_from,
            "model_made": self.model_made,
            "trade": self.trade,
            "latency": self.latency,
        }
        record = {"tasks": self.tasks, "metrics": metrics, "stop_reasons": self.stop_reasons}
        record |= {} if self.failures is None else {"failures": self.failures}
        return record | {key: value for key, value in optional.items() if value}


def _requests(runner: RolloutRunner, envs: list[Environment], validation: bool = False) -> list[RolloutRequest]:
    settings = runner.recipe.eval
    return [
        RolloutRequest(env, task, seed_of("eval", env.name, task.index, sample), settings.temperature, rewards=False)
        for env in envs
        for task in (env.validation_tasks if validation else env.evaluated(env.eval_tasks, settings.tasks))
        for sample in range(settings.samples)
    ]


def _scored(episodes: list[Episode], observer: Observer) -> Evaluation:
    if failures := [episode.unscored for episode in episodes if episode.correct is None]:
        if len(failures) == len(episodes):
            raise WorkError(f"No episode could be scored. The first: {failures[0]}")
        observer.warn(f"{len(failures)} episodes could not be scored, and are left out. The first: {failures[0]}")
    return Evaluation.of(episodes)


def _measure(
    runner: RolloutRunner, envs: list[Environment], observer: Observer, phase: str, timed: bool = False
) -> Evaluation:
    if not (requests := _requests(runner, envs)):
        raise InputError(NONE_HELD_OUT)
    observer.begin(phase, len(requests))
    episodes = []
    seconds = []
    for request in requests[: _TIMED * timed]:
        started = time.perf_counter()
        episodes += runner.run([request], lambda episode: observer.advance())
        seconds.append(time.perf_counter() - started)
    episodes += runner.run(requests[len(episodes) :], lambda episode: observer.advance())
    return replace(_scored(episodes, observer), latency=statistics.median(seconds) if seconds else None)


def _model_made(result: Evaluation) -> str | None:
    tasks = {episode.key: episode.task.columns for episode in result.episodes}.values()
    said = []
    for column, kind in ((WRITTEN_BY, "model-written"), (LABELLED_BY, "model-labelled")):
        if by := [str(own[column])[:80] for own in tasks if own.get(column) not in (None, "", BY_A_PERSON)]:
            said.append(f"{len(by):,} of these {len(tasks):,} tasks are {kind}, by {', '.join(sorted({*by})[:3])}.")
    return " ".join([*said, "People's requests may score lower: give some as `env.eval_tasks`."]) if said else None


def evaluate_with(
    runner: RolloutRunner,
    observer: Observer,
    provenance: dict[str, Any],
    phase: str = "Evaluating",
    reliance: bool = False,
    timed: bool = False,
) -> Evaluation:
    if runner.recipe.eval.samples > 1 and not runner.recipe.eval.temperature:
        observer.warn("At `eval.temperature` 0 a task's samples are all the same. Raise it for pass@k.")
    result = _measure(runner, runner.envs, observer, phase, timed)
    result = replace(
        result, provenance=provenance, failures=group_failures(result.episodes), model_made=_model_made(result)
    )
    result = replace(result, trade=trade_curve(result.episodes))
    if (held_out := sum(len(env.eval_tasks) for env in runner.envs)) > result.tasks:
        result = replace(result, sampled_from=held_out)
    if reliance and any(env.rubric.check.spec.type == "call_match" for env in runner.envs):
        observer.warn("Reliance is not measured: `call_match` looks only at the calls, and never at their results.")
        reliance = False
    for ablation, metric in ABLATIONS.items() if reliance else ():
        envs = [replace(env, ablation=ablation) for env in runner.envs]
        other = _measure(runner, envs, observer, f"Evaluating with {ablation.replace('_', ' ')}")
        for ours, theirs in [(result, other), *((result.envs[name], other.envs[name]) for name in result.envs)]:
            ours.metrics.update({metric: theirs.metrics["accuracy"]} if "accuracy" in theirs.metrics else {})
    observer.evaluated(phase, result.to_json())
    return result


def validate(runner: RolloutRunner, observer: Observer) -> Evaluation:
    """On the tasks set aside from training, so that choosing a checkpoint never sees the reported ones."""
    return _scored(runner.run(_requests(runner, runner.envs, validation=True)), observer)
