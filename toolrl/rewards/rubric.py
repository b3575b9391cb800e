"""An environment's rewards and check, applied to a finished episode."""

import math
from dataclasses import dataclass

from toolrl.episode import Episode, Turn
from toolrl.errors import describe
from toolrl.rewards.base import Grader, RewardSpec
from toolrl.tools.resources import Resources
from toolrl.tools.secrets import Secrets
from toolrl.workers.pool import JobError

_FULL_MARKS = 1 - 1e-9


class _GraderError(Exception):
    pass


@dataclass(frozen=True)
class _Reward:
    spec: RewardSpec
    grader: Grader

    async def value(self, episode: Episode, turn: Turn | None = None) -> float:
        try:
            value = await self.grader(episode, turn)
        except Exception as error:
            cause = str(error) if isinstance(error, JobError) else describe(error)
            raise _GraderError(f"{self.spec.label}: {cause}") from error
        if value is None or not math.isfinite(value):
            raise _GraderError(f"{self.spec.label}: returned {value}")
        return value


@dataclass(frozen=True)
class Rubric:
    turn: list[_Reward]
    outcome: list[_Reward]
    check: _Reward
    secrets: Secrets

    @classmethod
    async def open(
        cls, turn: list[RewardSpec], outcome: list[RewardSpec], check: RewardSpec, resources: Resources
    ) -> "Rubric":
        async def opened(specs: list[RewardSpec]) -> list[_Reward]:
            return [_Reward(spec, await spec.open(resources)) for spec in specs]

        outcomes = await opened(outcome)
        check = check.as_check()
        same = next((reward for reward in outcomes if reward.spec == check), None)
        return cls(await opened(turn), outcomes, same or (await opened([check]))[0], resources.secrets)

    async def score(self, episode: Episode, rewards: bool = True) -> None:
        """Fill in `correct` and, unless only that is wanted, the weighted rewards."""
        checked = await self._value(self.check, episode)
        episode.correct = None if checked is None else checked >= _FULL_MARKS
        if not rewards:
            return
        for reward in self.outcome:
            value = checked if reward is self.check else await self._value(reward, episode)
            episode.rewards[reward.spec.label] = _weighted(value, reward)
        for reward in self.turn:
            paid = False
            for turn in episode.turns:
                value = 0.0 if paid and reward.spec.once else await self._value(reward, episode, turn)
                paid = paid or bool(value)
                turn.rewards[reward.spec.label] = _weighted(value, reward)

    async def _value(self, reward: _Reward, episode: Episode, turn: Turn | None = None) -> float | None:
        try:
            return await reward.value(episode, turn)
        except _GraderError as error:
            episode.unscored = episode.unscored or self.secrets.hide(str(error))
            return None


def _weighted(value: float | None, reward: _Reward) -> float | None:
    return None if value is None else value * reward.spec.weight + 0.0  # adding 0.0 turns -0.0 into 0.0
