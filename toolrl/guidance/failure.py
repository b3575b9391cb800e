"""What a kind of help is given: a task that the model failed, and what is known about how."""

import random
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from toolrl.envs.environment import Environment
from toolrl.episode import Episode, Group, Origin, StopReason, Task
from toolrl.guidance.evidence import Evidence
from toolrl.guidance.search.search import Search
from toolrl.rollout.context import RolloutContext
from toolrl.rollout.policies import Start
from toolrl.runtime.seeds import seed_of


def has_answered(episode: Episode) -> bool:
    """Whether it has the form of a solution, right or not: a call that ran, and then an end."""
    if episode.stop_reason == StopReason.WRONG_CALL:
        return any(call.error is None for call in episode.tool_calls)
    has_ended = episode.stop_reason in (StopReason.CALLED, StopReason.ENV_DONE) or bool(episode.answer)
    return has_ended and any(call.succeeded for call in episode.tool_calls)


@dataclass
class Failure:
    """One task of a step. Its `group` grows by the episodes of each help that is tried."""

    context: RolloutContext
    env: Environment
    group: Group
    evidence: Evidence
    search: Search | None  # None where search is off.
    seed: int
    room: int = 0  # How many more guided episodes it may have.
    _draws: int = 0

    def draw(self) -> float:
        """A uniform number, the same on every rank."""
        self._draws += 1
        return random.Random(seed_of(self.seed, self._draws)).random()

    @property
    def task(self) -> Task:
        return self.group.episodes[0].task

    @property
    def episodes(self) -> list[Episode]:
        """Those that could be scored, with help or without."""
        return [episode for episode in self.group.episodes if episode.unscored is None]

    @property
    def room_to_sample(self) -> int:
        """One episode is kept for search to go on from the samples."""
        return max(1, self.room - (self.search is not None))

    @property
    def knows_the_form(self) -> bool:
        """Whether the model gets as far as a wrong solution by itself."""
        return any(map(has_answered, self.group.of(Origin.POLICY)))


Help = Callable[[Failure], Awaitable[list[Start]]]
"""Says how each of a task's further episodes starts. It gives none where it doesn't suit the failure."""
