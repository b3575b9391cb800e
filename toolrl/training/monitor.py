"""Watches a run from step to step: logs its metrics, validates it, knows its best step, and raises alarms."""

import statistics
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from toolrl.distributed.process_group import ProcessGroup
from toolrl.episode import Episode, Group, Origin, StopReason
from toolrl.evaluation.metrics import means
from toolrl.findings import Finding
from toolrl.recipe.schema import NO_LIMIT
from toolrl.rollout.context import RolloutContext
from toolrl.runs.best import Choice
from toolrl.runs.folder import RunFolder
from toolrl.runs.observer import Observer
from toolrl.training.alarms import History, agreement_metrics, new_alarms
from toolrl.training.budget import Budget
from toolrl.training.early_stop import is_finished, is_worth_validating
from toolrl.training.sampler_check import SamplerCheck
from toolrl.training.validation import Validator

# Alarms read only the first steps and the latest, so memory need not grow with the run.
_FIRST_KEPT = 10
_LATEST_KEPT = 200
Sync = Callable[[], None]


class Monitor:
    """Logs each update. That is all the warm start needs, whose updates all belong to step 0."""

    stopped_by: Finding | None = None  # An alarm that `train.stop_on` names.

    def __init__(self, run: RunFolder, observer: Observer, budget: Budget | None) -> None:
        self._run = run
        self._observer = observer
        self._budget = budget
        self.last_step = 0  # As far as is known.

    @property
    def best(self) -> Choice | None:
        return None

    def has_nothing_to_gain(self) -> bool:
        """Whether the run ends with the step that was logged last, though it may take more."""
        return False

    def _time(self) -> dict[str, float]:
        expected = {"last_step": self.last_step} if self.last_step < NO_LIMIT else {}
        return self._budget.metrics() | expected if self._budget else {}

    def log_step(self, step: int, groups: list[Group], metrics: dict[str, Any]) -> dict[str, Any]:
        """Returns the metrics, with its own added."""
        line = {"kind": "warm_start", "step": 0, "update": step, **metrics, **self._time()}
        self._run.log(line)
        self._observer.warm_start_step(line)
        return metrics

    def check(self, step: int, groups: list[Group]) -> dict[str, float]:
        """Returns any further metrics."""
        return {}


class RLMonitor(Monitor):
    """Logs RL's steps with their episodes, validates when that is due, and raises alarms."""

    def __init__(
        self,
        context: RolloutContext,
        ranks: ProcessGroup,
        validator: Validator,
        sync: Sync,
        run: RunFolder,
        observer: Observer,
        budget: Budget | None,
        sampler_check: SamplerCheck | None,
    ) -> None:
        """`sync` gives the sampler the learner's newest weights."""
        super().__init__(run, observer, budget)
        self.last_step = context.recipe.train.most_steps
        self._context = context
        self._stops_early = context.recipe.train.stops_early
        self._validator = validator
        self._sync = sync
        self._steps, findings = ranks.broadcast(lambda: (run.metrics("train"), run.findings()))
        self._raised = {finding["code"] for finding in findings if finding["step"]}
        self._warned_of_unscored = self._warned_of_crash = False
        self._sampler_check = sampler_check

    def log_step(self, step: int, groups: list[Group], metrics: dict[str, Any]) -> dict[str, Any]:
        """Saves the step's episodes and metrics. Returns the metrics, with those of the episodes added."""
        episodes = [episode for group in groups for episode in group.episodes]
        self._run.save_episodes(f"step-{step}", episodes)
        sampled = [group for group in groups if group.of(Origin.POLICY)]
        metrics = step_metrics(sampled, by_env=len(self._context.envs) > 1) | metrics
        metrics["searched_tasks"] = len(groups) - len(sampled)
        self._steps.append({"kind": "train", "step": step, **metrics, **self._time()})
        del self._steps[_FIRST_KEPT:-_LATEST_KEPT]
        self._run.log(self._steps[-1])
        self._observer.step(self._steps[-1], episodes)
        return metrics

    def check(self, step: int, groups: list[Group]) -> dict[str, float]:
        """Validates if that is due, and raises any new alarm. Returns the validation's metrics."""
        if self._sampler_check:
            self._sampler_check.after_update(self._steps[-1]["update_kl"])
        metrics = self.validate_if_due(step)
        for finding in new_alarms(History(self._context, self._steps, self._validator.lines, groups), self._raised):
            self._raised.add(finding.code)
            self._run.add_finding(step, finding)
            self._observer.found(finding)
            if finding.code in self._context.recipe.train.stop_on:
                self.stopped_by = finding
        cause = next((each.unscored for group in groups for each in group.episodes if each.unscored), None)
        if cause and not self._warned_of_unscored:
            self._warned_of_unscored = True
            self._observer.warn(f"An episode is unscored and left out: {cause}. `unscored_rate` counts these.")
        crashed = (each for group in groups for each in group.episodes if each.stop_reason == StopReason.ENV_CRASHED)
        if (cause := next((each.failure for each in crashed), None)) and not self._warned_of_crash:
            self._warned_of_crash = True
            self._observer.warn(f"An episode counts as wrong, as after the model's turn {cause}")
        return metrics

    @property
    def best(self) -> Choice | None:
        return self._validator.best

    def has_nothing_to_gain(self) -> bool:
        return self._stops_early and is_finished(self._steps, self._validator.lines)

    def validate_if_due(self, step: int) -> dict[str, float]:
        """Returns the validation's metrics, or none."""
        may_end_the_run = self._stops_early and is_worth_validating(self._steps, self._validator.lines)
        if not (may_end_the_run or self._validator.is_due(step, self.last_step)):
            return {}
        self._sync()
        metrics = self._validator.validate(Choice(step))
        if self.has_nothing_to_gain() and step < self.last_step:
            self._observer.note("Stopping", "as validation has nothing left to gain. `train.steps` sets a length.")
        return metrics


def _reward_means(episodes: list[Episode]) -> dict[str, float]:
    values: dict[str, list[float]] = defaultdict(list)
    for episode in (episode for episode in episodes if episode.unscored is None):
        values["reward"].append(episode.total_reward)
        for name, total in episode.paid.items():
            values[f"reward/{name}"].append(total)
    return {name: statistics.fmean(each) for name, each in values.items()}


def step_metrics(groups: list[Group], by_env: bool) -> dict[str, float]:
    """Guided episodes have had help, so they count only where the name says so."""
    episodes = [episode for group in groups for episode in group.episodes]
    unguided = [episode for episode in episodes if not episode.guided]
    metrics = means(unguided) | _reward_means(unguided) | _guidance_metrics(groups)
    for name in dict.fromkeys(episode.env for episode in unguided) if by_env else ():
        own = [episode for episode in unguided if episode.env == name]
        metrics |= {f"env/{name}/{key}": value for key, value in (means(own) | _reward_means(own)).items()}
    logprobs = [value for episode in unguided for turn in episode.turns for value in turn.logprobs if value is not None]
    metrics |= agreement_metrics(groups)
    turns = [turn for episode in episodes for turn in episode.turns]
    return metrics | {
        "sampled_entropy": -statistics.fmean(logprobs or [0.0]),
        "groups": len(groups),
        "flat_share": statistics.fmean(group.flat for group in groups),
        "mixed_groups": sum(group.is_mixed for group in groups),
        "unscored": sum(episode.unscored is not None for episode in episodes),
        "tokens_sampled": sum(turn.sampled_tokens - turn.forced_tokens for turn in turns),
    }


def _guidance_metrics(groups: list[Group]) -> dict[str, float]:
    """Of the step's tasks: those that had a success without help, those that had one only with it, and by which."""
    alone = [any(each.is_success for each in group.of(Origin.POLICY)) for group in groups]
    helps = [next((each.help for each in group.of(Origin.GUIDED) if each.is_success), None) for group in groups]
    guided = [episode for group in groups for episode in group.of(Origin.GUIDED)]
    metrics = {
        "solved_alone_share": statistics.fmean(alone),
        "solved_with_help_share": statistics.fmean(map(bool, helps)),
        "imitated_share": statistics.fmean(group.is_imitated for group in groups),
        "guided_share": len(guided) / sum(len(group.episodes) for group in groups),
    }
    metrics |= {f"solved_by/{name}": helps.count(name) for name in dict.fromkeys(each.help for each in guided)}
    if verdicts := [each.correct for each in guided if each.correct is not None]:
        metrics["guided_accuracy"] = statistics.fmean(verdicts)
    return metrics
