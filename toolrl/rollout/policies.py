"""What an episode is asked for with, and what writes its turns: a script here, a model in the modules beside it."""

import contextlib
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from toolrl.envs.environment import Environment
from toolrl.episode import ANSWER_TOOLS, ChatRequest, Episode, StopReason, Task, ToolCall, ToolSchema, Turn
from toolrl.recipe.schema import Recipe
from toolrl.runtime.event_loop import EventLoopThread


@dataclass(frozen=True)
class Start:
    """The help that an episode gets. Every kind of help ends in one, so the policies know of no other."""

    examples: bool = False
    """Put the worked examples before the task."""
    forced: tuple[list[int], ...] = ()
    """The first tokens of each of its first turns. The model goes on from any that lack a stop token."""
    banned: int | None = None
    """A token that may not follow the last forced ones."""
    grammar: tuple[ToolSchema, ...] = ()
    """The turn after the forced ones must be a call that fits one of these."""


@dataclass(frozen=True)
class RolloutRequest:
    """An episode to run."""

    env: Environment
    task: Task
    seed: int = 0
    temperature: float = 0.0
    rewards: bool = True  # Score the training rewards, and not only the check and the rules.
    start: Start | None = None  # With one, the episode is guided.


class Policy(ABC):
    """Writes the turns of one episode."""

    @abstractmethod
    async def next_turn(self, episode: Episode) -> Turn | StopReason:
        """The turn that follows the episode so far, or the reason that there is none."""

    def explain(self, stop: StopReason, episode: Episode) -> StopReason:
        """A more exact reason, if the policy knows one."""
        return stop


class Sampler(ABC):
    """A model that many episodes share. It gives each a policy."""

    recipe: Recipe
    max_batch: int
    """How many episodes are worth having in flight."""
    event_loop: EventLoopThread | None = None
    """The loop that its episodes must run on, if it has one of its own."""

    @abstractmethod
    def policy(self, number: int, request: RolloutRequest) -> contextlib.AbstractContextManager[Policy]: ...

    def start_afresh(self) -> None:  # noqa: B027
        """See `Engine.start_afresh`."""


class ScriptedPolicy(Policy):
    """Plays turns that are already written, as the worked examples and the audit's strategies are."""

    def __init__(self, turns: Iterable[Turn]) -> None:
        self._turns = iter(turns)

    async def next_turn(self, episode: Episode) -> Turn | StopReason:
        turn = next(self._turns, StopReason.SCRIPT_ENDED)
        return _as_the_agent_wants(turn, episode.pending) if episode.pending and isinstance(turn, Turn) else turn

    def explain(self, stop: StopReason, episode: Episode) -> StopReason:
        """A script that ends with a reply has the last word, though its user would go on."""
        last = episode.turns[-1] if episode.turns else None
        if stop != StopReason.SCRIPT_ENDED or last is None or last.calls or last.malformed or last.request:
            return stop
        last.observations = []
        episode.answer = last.content
        return StopReason.ANSWERED


def _as_the_agent_wants(turn: Turn, request: ChatRequest) -> Turn:
    """An example gives its answer as text, and some agents take one only through a tool."""
    function = next((t["function"] for t in request.tools if t["function"]["name"] in ANSWER_TOOLS), None)
    if function is None or not request.required or turn.calls or turn.malformed or turn.cut_off:
        return turn
    fields = function["parameters"].get("properties", {})
    value = turn.content
    if [field.get("type") for field in fields.values()] != ["string"]:
        with contextlib.suppress(ValueError):
            value = json.loads(value)
    is_whole = isinstance(value, dict) and value.keys() <= fields.keys()
    arguments: Any = value if is_whole else dict.fromkeys([*fields][:1], value)
    return replace(turn, content="", calls=[ToolCall(function["name"], arguments)])
