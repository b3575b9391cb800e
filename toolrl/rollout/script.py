"""Episodes that a person takes part in: written replies played through the real tools and rewards, and a chat."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from toolrl.engines.base import ScriptedEngine
from toolrl.envs.agents.session import AgentSession
from toolrl.envs.environment import Environment
from toolrl.envs.session import Session
from toolrl.episode import Episode, StopReason, Task, ToolCall, Turn
from toolrl.errors import InputError, WorkError, suggest
from toolrl.rollout.context import RolloutContext
from toolrl.rollout.engine_policy import EngineSampler
from toolrl.rollout.policies import RolloutRequest, Sampler
from toolrl.rollout.runner import RolloutRunner, run_episode
from toolrl.runtime.event_loop import run_to_end
from toolrl.runtime.seeds import seed_of
from toolrl.tasks.readers.files import json_rows
from toolrl.tasks.readers.text import read_text
from toolrl.tasks.records import Record

_LONGEST_REPLY = 1_000_000


@dataclass(frozen=True)
class ScriptLine:
    """One episode of a script."""

    env: Environment
    task: Task
    replies: list[str]


def read_script(path: Path, envs: list[Environment]) -> list[ScriptLine]:
    lines = [_line(row, envs) for row in json_rows(read_text(path), path.name)]
    if not lines:
        raise InputError(f'{path} is empty. Each line is an episode: {{"task": 0, "replies": ["..."]}}')
    return lines


def _line(row: Record, envs: list[Environment]) -> ScriptLine:
    by_name = {env.name: env for env in envs}
    name = str(row.values.get("env", envs[0].name))
    if name not in by_name:
        raise row.error(f"there is no environment `{name}`. {suggest(name, by_name)}")
    env = by_name[name]
    index = row.get("task")
    replies = row.get("replies")
    if type(index) is not int or not 0 <= index < len(env.tasks):
        raise row.error(f"`task` must be a row of the tasks, from 0 to {len(env.tasks) - 1}, not {index!r}.")
    if not isinstance(replies, list) or not replies or not all(isinstance(reply, str) for reply in replies):
        raise row.error("`replies` must be a list of texts, one for each turn.")
    if max(map(len, replies)) > _LONGEST_REPLY:
        raise row.error(f"a reply is over {_LONGEST_REPLY:,} characters.")
    return ScriptLine(env, env.tasks[index], replies)


def play_script(context: RolloutContext, lines: list[ScriptLine]) -> list[Episode]:
    def ids(reply: str, line: ScriptLine) -> list[int]:
        """A model's turn ends at its first stop token."""
        written = context.chat.encode(reply.encode(errors="replace").decode())
        stop = next((n for n, token in enumerate(written) if token in context.chat.stop_ids), None)
        if stop is not None:
            return written[: stop + 1]
        turn = context.chat.read([*written, context.chat.end_of_turn], True, line.env.schemas(line.task))
        return [*written, context.chat.stop_for(turn)]

    engine = ScriptedEngine([[ids(reply, line) for reply in line.replies] for line in lines])
    return RolloutRunner(EngineSampler(context, engine), context.envs).run(
        [RolloutRequest(line.env, line.task) for line in lines]
    )


def _awaits_result(call: ToolCall) -> bool:
    return call.result is None and call.error is None


class _ChatSession(Session):
    """Outlasts the model's answer: it is run again for each message, in the same world, and never scored."""

    on_turn: Callable[[Turn], None]

    async def _execute(self, call: ToolCall) -> None:
        """A log's tools are only schemas. Such a call is left without a result, for the person to give."""
        executor = self._executors.get(call.name)
        if not self.env.spec.tasks.conversations or (executor and executor.mode != "record"):
            return await super()._execute(call)
        self._check_only(call)
        call.result = None

    async def start(self) -> StopReason | None:
        self._reset_limits()
        return None if self.episode.turns else await super().start()

    async def respond(self, turn: Turn) -> StopReason | None:
        stop = await super().respond(turn)
        if any(map(_awaits_result, turn.calls)):
            self.on_turn(replace(turn, observations=[each for each in turn.observations if each["content"]]))
            return StopReason.CALLED
        self.on_turn(turn)
        return stop

    async def finish(self, reason: StopReason, rewards: bool = True) -> None:
        self.episode.stop_reason = reason


class Conversation:
    """One chat. `task` lends its columns to the tools and the world, and its own tools if it has any."""

    def __init__(self, sampler: Sampler, env: Environment, task: Task, result_of: Callable[[ToolCall], str]) -> None:
        """`result_of` asks the person for what a tool that can't be run would return."""
        self._result_of = result_of
        self._sampler = sampler
        self._env = env
        self._task = task
        self._session: _ChatSession | None = None

    def say(self, text: str, on_turn: Callable[[Turn], None]) -> StopReason:
        """Passes on the model's turns, up to its answer, and returns why it stopped."""
        message = {"role": "user", "content": text}
        if self._env.agent:
            old = self._task.prompt  # an agent may take its prompt by that column's name
            columns = {name: text if value == old else value for name, value in self._task.columns.items()}
            return self._ask_the_agent(replace(self._task, messages=[message], columns=columns), on_turn)
        if self._session is None or not self._session.episode.turns:
            self.forget()
            system = itertools.takewhile(lambda each: each["role"] == "system", self._task.messages)
            task = replace(self._task, messages=[*system, message], expected_calls=None, logged=None)
            self._session = _ChatSession(self._env, task, with_user=False)
        else:
            self._session.episode.turns[-1].observations.append(message)
        episode = self._session.episode
        self._session.on_turn = on_turn
        seed = seed_of(text, len(episode.turns))
        temperature = self._sampler.recipe.eval.temperature
        with self._sampler.policy(0, RolloutRequest(self._env, episode.task, seed, temperature)) as policy:
            while run_to_end(run_episode(policy, self._session)).stop_reason == StopReason.CALLED:
                self._ask_for_results(episode.turns[-1])
        if episode.unscored:
            raise WorkError(episode.unscored)
        return episode.stop_reason

    def _ask_for_results(self, turn: Turn) -> None:
        for call, message in zip(turn.calls, turn.observations, strict=False):
            if _awaits_result(call):
                call.result = message["content"] = self._result_of(call)

    def _ask_the_agent(self, task: Task, on_turn: Callable[[Turn], None]) -> StopReason:
        request = RolloutRequest(self._env, task, seed_of(task.prompt), self._sampler.recipe.eval.temperature)
        with self._sampler.policy(0, request) as policy:
            episode = run_to_end(run_episode(policy, AgentSession(self._env, task, scored=False)))
        for turn in episode.turns:
            on_turn(turn)
        if episode.unscored:
            raise WorkError(episode.unscored)
        return episode.stop_reason

    def forget(self) -> None:
        if self._session is not None:
            self._env.event_loop.wait_for(self._session.close())
        self._session = None
