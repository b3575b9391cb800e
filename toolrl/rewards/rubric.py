"""An environment's rewards, rules and check, applied to finished episodes."""

import math
from dataclasses import dataclass, replace

from toolrl.episode import Episode, StopReason, Turn
from toolrl.errors import ToolError, describe
from toolrl.rewards.base import Grader, GroupGrader, RewardSpec
from toolrl.runtime.faults import is_outage
from toolrl.runtime.resources import Resources
from toolrl.runtime.secrets import Secrets
from toolrl.runtime.workers.pool import JobError

_ROUNDING = 1e-9


@dataclass(frozen=True)
class _Reward:
    """A reward's settings, and the function that computes it."""

    spec: RewardSpec
    grader: Grader


@dataclass(frozen=True)
class Rubric:
    """Scores an episode: whether it is correct, which rules it kept, and what each turn and the outcome earn."""

    turn: list[_Reward]
    outcome: list[_Reward]
    of_groups: list[tuple[RewardSpec, GroupGrader]]
    check: _Reward
    secrets: Secrets

    @classmethod
    async def open(
        cls, turn: list[RewardSpec], outcome: list[RewardSpec], check: RewardSpec, resources: Resources
    ) -> "Rubric":
        """Starts each reward's grader. A check that is also a reward is computed once."""

        async def opened(specs: list[RewardSpec]) -> list[_Reward]:
            return [_Reward(spec, await spec.open(resources)) for spec in specs if not spec.compares_group]

        outcomes = await opened(outcome)
        of_groups = [(spec, await spec.open_for_groups(resources)) for spec in outcome if spec.compares_group]
        check = check.as_check()
        same = next((reward for reward in outcomes if reward.spec == check), None)
        return cls(await opened(turn), outcomes, of_groups, same or (await opened([check]))[0], resources.secrets)

    def local_part(self) -> "Rubric":
        """Without the rewards that need a server or a group."""
        turn = [reward for reward in self.turn if reward.spec.is_local]
        outcome = [reward for reward in self.outcome if reward.spec.is_local]
        return replace(self, turn=turn, outcome=outcome, of_groups=[])

    @property
    def _rules(self) -> list[RewardSpec]:
        """The most important first."""
        specs = [reward.spec for reward in (*self.turn, *self.outcome)]
        return [spec for role in ("gate", "constraint") for spec in specs if spec.role == role]

    async def score(self, episode: Episode, rewards: bool = True) -> None:
        """Fill in `correct`, the rules kept and, unless only those are wanted, the weighted rewards."""
        checked = await self._value(self.check, episode)
        episode.correct = None if checked is None else checked >= 1 - _ROUNDING
        values: dict[str, list[float | None]] = {}
        for reward in (each for each in self.outcome if rewards or each.spec.role != "score"):
            value = checked if reward is self.check else await self._value(reward, episode)
            values[reward.spec.label] = [value]
            episode.rewards[reward.spec.label] = _weighted(value, reward.spec)
        for reward in (each for each in self.turn if rewards or each.spec.role != "score"):
            by_turn = values[reward.spec.label] = []
            for turn in episode.turns:
                by_turn.append(0.0 if reward.spec.once and any(by_turn) else await self._value(reward, episode, turn))
                turn.rewards[reward.spec.label] = _weighted(by_turn[-1], reward.spec)
        judging = [reward.spec.label for reward in self.turn if not reward.spec.is_penalty]
        for turn in episode.turns:
            turn.is_faulted = sum(turn.rewards.get(label) or 0.0 for label in judging) < 0
        if episode.unscored is None:
            episode.rules = {spec.label: _is_kept(spec, values[spec.label]) for spec in self._rules}
            self._close_gates(episode)

    async def score_group(self, episodes: list[Episode]) -> None:
        """Add the rewards that compare a task's episodes with each other."""
        for spec, grader in self.of_groups:
            scored = [episode for episode in episodes if episode.unscored is None]
            try:
                values: list[float | None] = [*await grader(scored)] if scored else []
            except Exception as error:
                values = [self._fail(episode, spec, _cause(error), is_outage(error)) for episode in scored]
            for episode, value in zip(scored, values, strict=True):
                episode.rewards[spec.label] = _weighted(value, spec)
                self._close_gates(episode)

    def _close_gates(self, episode: Episode) -> None:
        if any(spec.role == "gate" and spec.label in episode.broken_rules for spec in self._rules):
            for paid in (episode.rewards, *(turn.rewards for turn in episode.turns)):
                paid |= {name: min(value, 0.0) for name, value in paid.items() if value and name not in episode.rules}

    async def _value(self, reward: _Reward, episode: Episode, turn: Turn | None = None) -> float | None:
        if episode.stop_reason == StopReason.ENV_CRASHED and not reward.spec.is_penalty:
            return 0.0  # it is wrong, and a grader might fail for want of the world's state
        try:
            value = await reward.grader(episode, turn)
        except Exception as error:
            if episode.failure and not is_outage(error):  # the model left its agent with no state to grade
                return 0.0
            return self._fail(episode, reward.spec, _cause(error), is_outage(error))
        if value is None and episode.failure:
            return 0.0
        if value is None and reward.spec.type == "env_score" and any(turn.request for turn in episode.turns):
            return self._fail(
                episode, reward.spec, "the agent gave no `score`. Return {answer, score}, or set `env.check`"
            )
        if value is None or not math.isfinite(value):
            return self._fail(episode, reward.spec, f"returned {value}")
        return value

    def _fail(self, episode: Episode, spec: RewardSpec, cause: str, outage: bool = False) -> float | None:
        was_correct = episode.correct  # a training reward's failure takes nothing from the check
        episode.leave_unscored(self.secrets.hide(f"{spec.label}: {cause}"), outage)
        episode.correct = was_correct
        return None


def _cause(error: Exception) -> str:
    return str(error) if isinstance(error, JobError | ToolError) else describe(error)


def _is_kept(rule: RewardSpec, values: list[float | None]) -> bool:
    """A turn reward that is paid once is judged by that turn, and any other by its worst."""
    scores = [value or 0.0 for value in values]
    return (sum(scores) if rule.once else min(scores, default=math.inf)) >= rule.pass_mark - _ROUNDING


def _weighted(value: float | None, spec: RewardSpec) -> float | None:
    return None if value is None else value * spec.weight + 0.0  # adding 0.0 turns -0.0 into 0.0
