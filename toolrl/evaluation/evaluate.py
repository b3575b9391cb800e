"""Plays the held-out tasks, with no guidance and no training rewards."""

from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any

from toolrl.episode import Episode
from toolrl.errors import InputError, WorkError
from toolrl.evaluation.intervals import Estimate
from toolrl.evaluation.metrics import estimates
from toolrl.rollout.loop import Job, Player, seed_of
from toolrl.runs.events import Observer


@dataclass(frozen=True)
class Evaluation:
    tasks: int
    metrics: dict[str, Estimate]
    stop_reasons: dict[str, int]
    envs: dict[str, "Evaluation"] = field(default_factory=dict)
    """The same for each environment, where there are several."""
    episodes: list[Episode] = field(default_factory=list, repr=False, compare=False)

    @classmethod
    def of(cls, episodes: list[Episode]) -> "Evaluation":
        names = dict.fromkeys(episode.env for episode in episodes)
        parts = {name: [episode for episode in episodes if episode.env == name] for name in names}
        return cls(
            tasks=len({(episode.env, episode.task.index) for episode in episodes}),
            metrics=estimates(episodes),
            stop_reasons=dict(Counter(episode.stop_reason.value for episode in episodes).most_common()),
            envs={name: cls.of(part) for name, part in parts.items()} if len(parts) > 1 else {},
            episodes=episodes,
        )

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> "Evaluation":
        metrics = {name: Estimate(**estimate) for name, estimate in record["metrics"].items()}
        envs = {name: cls.from_json(part) for name, part in record.get("envs", {}).items()}
        return cls(record["tasks"], metrics, record["stop_reasons"], envs)

    def to_json(self) -> dict[str, Any]:
        metrics = {name: asdict(estimate) for name, estimate in self.metrics.items()}
        envs = {"envs": {name: part.to_json() for name, part in self.envs.items()}} if self.envs else {}
        return {"tasks": self.tasks, "metrics": metrics, "stop_reasons": self.stop_reasons, **envs}


def evaluate_with(player: Player, observer: Observer, phase: str = "Evaluating") -> Evaluation:
    settings = player.setup.recipe.eval
    jobs = [
        Job(env, task, seed_of("eval", env.name, task.index, sample), settings.temperature, rewards=False)
        for env in player.setup.envs
        for task in env.eval_tasks[: settings.tasks]
        for sample in range(settings.samples)
    ]
    if not jobs:
        raise InputError("There is one distinct task, so none is held out. Add `env.eval_tasks`.")
    observer.begin(phase, len(jobs))
    episodes = player.play(jobs, lambda episode: observer.advance())
    if failures := [episode.unscored for episode in episodes if episode.correct is None]:
        if len(failures) == len(episodes):
            raise WorkError(f"No episode could be scored. The first: {failures[0]}")
        observer.warn(f"{len(failures)} episodes could not be scored, and are left out. The first: {failures[0]}")
    result = Evaluation.of(episodes)
    observer.evaluated(phase, result.to_json())
    return result
