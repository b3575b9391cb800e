"""A person talking to the model, with its tools."""

from collections.abc import Callable
from dataclasses import replace

from toolrl.envs.environment import Environment
from toolrl.envs.session import Session
from toolrl.episode import StopReason, Task, Turn
from toolrl.errors import WorkError
from toolrl.rollout.policies import RolloutRequest, Sampler
from toolrl.rollout.runner import run_episode
from toolrl.runtime.event_loop import run_to_end
from toolrl.runtime.seeds import seed_of


class _ChatSession(Session):
    """Outlasts the model's answer: it is run again for each message, in the same world, and never scored."""

    on_turn: Callable[[Turn], None]

    async def start(self) -> StopReason | None:
        self._reset_limits()
        return None if self.episode.turns else await super().start()

    async def respond(self, turn: Turn) -> StopReason | None:
        stop = await super().respond(turn)
        self.on_turn(turn)
        return stop

    async def finish(self, reason: StopReason, rewards: bool = True) -> None:
        self.episode.stop_reason = reason


class Conversation:
    """One chat. `task` lends its columns to the tools and the world, and its own tools if it has any."""

    def __init__(self, sampler: Sampler, env: Environment, task: Task) -> None:
        self._sampler, self._env, self._task = sampler, env, task
        self._session: _ChatSession | None = None

    def say(self, text: str, on_turn: Callable[[Turn], None]) -> StopReason:
        """Passes on the model's turns, up to its answer, and returns why it stopped."""
        message = {"role": "user", "content": text}
        if self._session is None or not self._session.episode.turns:
            self.forget()
            task = replace(self._task, messages=[message], expected_calls=None, logged=None)
            self._session = _ChatSession(self._env, task, with_user=False)
        else:
            self._session.episode.turns[-1].observations.append(message)
        episode, self._session.on_turn = self._session.episode, on_turn
        seed, temperature = seed_of(text, len(episode.turns)), self._sampler.recipe.eval.temperature
        with self._sampler.policy(0, RolloutRequest(self._env, episode.task, seed, temperature)) as policy:
            run_to_end(run_episode(policy, self._session))
        if episode.unscored:
            raise WorkError(episode.unscored)
        return episode.stop_reason

    def forget(self) -> None:
        if self._session is not None:
            self._env.event_loop.wait_for(self._session.close())
        self._session = None
