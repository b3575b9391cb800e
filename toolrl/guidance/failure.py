"""What a kind of help is given: a task that the model failed, and what is known about how."""

import random
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from toolrl.envs.environment import Environment
from toolrl.episode import Episode, Group, Origin, StopReason, Task, Turn
from toolrl.guidance.evidence import Evidence
from toolrl.guidance.search.conversation import ConversationSearch
from toolrl.guidance.search.search import Search
from toolrl.rollout.context import RolloutContext
from toolrl.rollout.policies import Start
from toolrl.runtime.seeds import seed_of


def has_failed(turn: Turn) -> bool:
    return turn.malformed or turn.cut_off or any(call.error for call in turn.calls)


def has_answered(episode: Episode) -> bool:
    """Whether it has the form of a solution, right or not: a call that ran, and then an end."""
    if episode.stop_reason == StopReason.WRONG_CALL:
        return any(call.error is None for call in episode.tool_calls)
    has_ended = episode.stop_reason in (StopReason.CALLED, StopReason.ENV_DONE) or bool(episode.answer)
    return has_ended and any(call.succeeded for call in episode.tool_calls)


def slips(episode: Episode) -> list[int]:
    """The turns of a conversation that failed, or that a reward found fault with. A success's calls were needed."""

    def is_slip(turn: Turn) -> bool:
        return has_failed(turn) or (turn.is_faulted and not (episode.correct and turn.tool_calls))

    return [n for n, turn in enumerate(episode.turns) if is_slip(turn)] if episode.has_user else []


def sound_pay(episode: Episode) -> list[float]:
    """What each turn earned, up to any slip. Penalties don't count: a failure that costs less is no progress."""
    turns = episode.turns[: min(slips(episode), default=None)]
    return [sum(max(value or 0.0, 0.0) for value in turn.rewards.values()) for turn in turns]


@dataclass
class Failure:
    """One task of a step. Its `group` grows by the episodes of each help that is tried."""

    context: RolloutContext
    env: Environment
    group: Group
    evidence: Evidence
    search: Search | ConversationSearch | None  # None where search is off.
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
    def furthest(self) -> Episode:
        """The conversation that earned most before its first slip. Of equals, the one that went on longest."""

        def reach(episode: Episode) -> tuple[float, int]:
            sound = sound_pay(episode)
            return round(sum(sound), 6), len(sound)

        return max(reversed(self.episodes), key=reach)

    @property
    def room_to_sample(self) -> int:
        """One episode is kept for search to go on from the samples."""
        return max(1, self.room - (self.search is not None))

    @property
    def knows_the_form(self) -> bool:
        """Whether the model gets as far as a wrong solution by itself."""
        return any(map(has_answered, self.group.of(Origin.POLICY))) or self.is_under_way

    @property
    def is_under_way(self) -> bool:
        """Whether it is a conversation that a warm start has shown the model how to hold."""
        return self.env.user is not None and self.context.recipe.warm_start is not None


Help = Callable[[Failure], Awaitable[list[Start]]]
"""Says how each of a task's further episodes starts. It gives none where it doesn't suit the failure."""
