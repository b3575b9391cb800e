"""One episode as its environment sees it: turns come in, and tools or the user answer."""

import functools
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING, Any

from toolrl.envs.handicaps import corrupted
from toolrl.envs.replay import Replay
from toolrl.envs.worlds import Instance
from toolrl.episode import Episode, Message, StopReason, Task, ToolCall, Turn, tool_message
from toolrl.errors import describe
from toolrl.tools.base import Tool, ToolError
from toolrl.tools.executor import Executor, argument_problems, unknown_tool
from toolrl.workers.pool import JobError

if TYPE_CHECKING:
    from toolrl.envs.environment import Environment


class Session:
    def __init__(self, env: "Environment", task: Task, with_user: bool = True) -> None:
        self.episode = Episode(task, env.name)
        self._env = env
        self._user = env.user if with_user else None
        self._executors = dict(env.executors)
        self._instance: Instance | None = None
        self._stack = AsyncExitStack()
        self._replay = Replay(task) if task.logged else None
        self._dialogue: list[Message] = []

    async def start(self) -> StopReason | None:
        env = self._env
        if env.world is not None and env.spec.world is not None:
            try:
                self._instance = await self._stack.enter_async_context(env.world.start(self.episode.task))
            except Exception as error:
                return self.fail("the environment failed to start", error)
            for described in env.world.tools:
                tool = Tool(**described, run=functools.partial(self._call_world, described["name"]), keeps_time=True)
                self._executors[tool.name] = Executor(tool, env.spec.world, env.secrets)
        told = self._instance.opening if self._instance else None
        self.episode.opening = env.opening(self.episode.task, told and env.secrets.hide(told))
        return None

    async def _call_world(self, name: str, arguments: dict[str, Any], task: Task) -> str:
        assert self._instance is not None
        if self._instance.done:
            raise ToolError("the episode is over")
        return await self._instance.call(name, arguments)

    async def respond(self, turn: Turn) -> StopReason | None:
        """Add a turn to the episode and answer it. A stop reason means that the episode is over."""
        self.episode.turns.append(turn)
        for call in turn.calls:
            call.is_thought = self._env.is_scratchpad(call.name)
        if turn.cut_off:
            return StopReason.MAX_TOKENS
        if not turn.calls and not turn.malformed:
            return await self._pass_to_user(turn)
        if self.episode.task.expected_calls is not None and not self._replay and (turn.tool_calls or turn.malformed):
            for call in turn.tool_calls:
                self._check_only(call)
            return StopReason.CALLED
        for position, call in enumerate(turn.calls):  # in order, because a call may rely on the one before
            await self._execute(call)
            content = f"Error: {call.error}" if call.error is not None else call.result or ""
            turn.observations.append(tool_message(position, call.name, content))
        if turn.malformed:
            turn.observations.append(tool_message(len(turn.calls), "error", f"Error: {turn.problem}"))
        if self._replay and self._replay.has_ended and (turn.tool_calls or turn.malformed):
            return StopReason.CALLED
        return StopReason.ENV_DONE if self._instance and self._instance.done else None

    async def _execute(self, call: ToolCall) -> None:
        executor = self._executors.get(call.name)
        if self._env.handicap == "no_tools":
            call.error = unknown_tool(call.name, [])
        elif self._replay and not call.is_thought:
            self._check_only(call)
            self._replay.answer(call)
        elif executor:
            await executor.execute(call, self.episode.task)
        else:
            self._check_only(call)
        if self._env.handicap == "corrupted_results" and call.result and not call.is_thought:
            call.result = corrupted(call.result)

    def _check_only(self, call: ToolCall) -> None:
        """A task's own tools are only schemas, with nothing behind them to run."""
        known = {tool["function"]["name"]: tool["function"] for tool in self._env.schemas(self.episode.task)}
        if call.name not in known:
            call.error = unknown_tool(call.name, list(known))
            return
        try:
            call.error = argument_problems(known[call.name]["parameters"], call.arguments)
        except Exception as error:  # data sets hold schemas that are not valid JSON Schema
            call.error = f"the arguments could not be checked: {describe(error)[:200]}"
        call.result = None if call.error else "Done."

    async def _pass_to_user(self, turn: Turn) -> StopReason | None:
        if self._user is not None:
            self._dialogue.append({"role": "assistant", "content": turn.content})
            try:
                reply = await self._user(self.episode.task, self._dialogue)
            except Exception as error:
                return self.fail("the user failed to reply", error)
            if reply is not None:
                turn.observations.append({"role": "user", "content": reply})
                self._dialogue.append(turn.observations[-1])
                return None
        self.episode.answer = turn.content
        return StopReason.ANSWERED

    async def finish(self, reason: StopReason, rewards: bool = True) -> None:
        episode = self.episode
        episode.stop_reason = reason
        try:
            if self._instance is not None:
                episode.env_score, episode.state = await self._instance.finish(episode.answer)
        except Exception as error:
            if self._env.world and self._env.world.scores:
                self.fail("the environment failed to score", error)
        await self.close()
        if episode.unscored is None:
            await self._env.rubric.score(episode, rewards)

    async def close(self) -> None:
        await self._stack.aclose()

    def fail(self, what: str, error: Exception) -> StopReason:
        cause = str(error) if isinstance(error, JobError | ToolError) else describe(error)
        self.episode.unscored = self.episode.unscored or self._env.secrets.hide(f"{what}: {cause}")
        return StopReason.ENV_FAILED
