"""One episode as its environment sees it: turns come in, and tools or the user answer."""

import functools
import random
import re
import string
import time
from contextlib import AsyncExitStack
from typing import Any

from toolrl.envs.environment import Environment
from toolrl.envs.replay import Replay
from toolrl.envs.users import Speaker
from toolrl.envs.worlds import Instance
from toolrl.episode import Episode, Fault, Message, StopReason, Task, ToolCall, Turn, tool_message
from toolrl.errors import ToolError, describe
from toolrl.rewards.replies.score import score_replies
from toolrl.runtime.faults import Lost, is_outage
from toolrl.runtime.workers.pool import JobError
from toolrl.tools.base import Tool
from toolrl.tools.executor import Executor, argument_problems, unknown_tool


class Session:
    """The environment's side of one episode: its own world, the tools' results, its limits and its score."""

    def __init__(
        self, env: Environment, task: Task, with_user: bool = True, with_limits: bool = True, scored: bool = True
    ) -> None:
        self.episode = Episode(task, env.name, tools=None if task.expected_calls is None else env.schemas(task))
        self.env = env
        self._scored = scored
        self._world_lost = False
        self._user = env.user if with_user else None
        self.episode.has_user = self._user is not None
        self._speaker: Speaker | None = None
        self._executors = dict(env.executors)
        self._instance: Instance | None = None
        self._stack = AsyncExitStack()
        self._replay = Replay(task, env.schemas(task)) if task.logged else None
        self._dialogue: list[Message] = []
        self._with_limits = with_limits
        self._turns_left = 0
        self._deadline = 0.0

    async def start(self) -> StopReason | None:
        """Starts the world and the user, and writes the opening. A stop reason means that one of them failed."""
        env = self.env
        if env.world is not None and env.spec.world is not None:
            try:
                self._instance = await self._stack.enter_async_context(env.world.start(self.episode.task))
            except Exception as error:
                return self._fail("the environment failed to start", error)
            for described in env.world.tools:
                tool = Tool(**described, run=functools.partial(self._call_world, described["name"]), keeps_time=True)
                self._executors[tool.name] = Executor(tool, env.spec.world, env.secrets)
        if self._user is not None:
            try:
                self._speaker = await self._stack.enter_async_context(self._user.start(self.episode.task))
            except Exception as error:
                return self._fail("the user failed to start", error)
        told = self._instance.opening if self._instance else None
        self.episode.opening = env.opening(self.episode.task, told and env.secrets.hide(told))
        self._reset_limits()
        return None

    def _reset_limits(self) -> None:
        self._turns_left = self.env.spec.max_turns
        self._deadline = time.monotonic() + self.env.spec.max_seconds

    async def _call_world(self, name: str, arguments: dict[str, Any], task: Task) -> str:
        assert self._instance is not None
        if self._instance.done:
            raise ToolError("the episode is over")
        return await self._instance.call(name, arguments)

    async def respond(self, turn: Turn) -> StopReason | None:
        """Add a turn to the episode and answer it. A stop reason means that the episode is over."""
        self.episode.turns.append(turn)
        self._turns_left -= 1
        if (stop := await self._answer(turn)) or not self._with_limits:
            return stop
        if not self._turns_left:
            return StopReason.MAX_TURNS
        return StopReason.TIMEOUT if time.monotonic() > self._deadline else None

    async def _answer(self, turn: Turn) -> StopReason | None:
        for call in turn.calls:
            call.is_thought = self.env.is_scratchpad(call.name)
        if turn.cut_off:
            return StopReason.MAX_TOKENS
        if not turn.calls and not turn.malformed:
            return await self._end_or_ask_user(turn)
        if self.episode.task.expected_calls is not None and not self._replay and (turn.tool_calls or turn.malformed):
            for call in turn.tool_calls:
                self._check_only(call)
            return StopReason.CALLED
        if self._replay and not self._is_in_the_log(turn):
            return StopReason.WRONG_CALL
        for position, call in enumerate(turn.calls):  # in order, because a call may rely on the one before
            await self._execute(call)
            content = f"Error: {call.error}" if call.error is not None else call.result or ""
            turn.observations.append(tool_message(position, call.name, content))
            if self._world_lost:
                return await self._after_losing_the_world(call)
        if turn.malformed:
            turn.observations.append(tool_message(len(turn.calls), "error", f"Error: {turn.problem}"))
        if self._replay and self._replay.has_ended and turn.tool_calls:
            return StopReason.CALLED
        return StopReason.ENV_DONE if self._instance and self._instance.done else None

    def _is_in_the_log(self, turn: Turn) -> bool:
        """A log can't say what any other call would return, so there is nothing to go on from."""
        assert self._replay is not None
        if not turn.malformed and all(map(self._replay.holds, turn.tool_calls)):
            return True
        for call in turn.tool_calls:
            self._check_only(call)
            call.result = None
        return False

    async def _execute(self, call: ToolCall) -> None:
        executor = self._executors.get(call.name)
        if self.env.ablation == "no_tools":
            call.error = unknown_tool(call.name, [])
        elif self._replay and not call.is_thought:
            self._replay.answer(call)
        elif executor:
            error = await executor.execute(call, self.episode.task)
            if call.fault == Fault.WORLD:  # the model reads the error either way
                self.episode.leave_unscored(f"the tool `{call.name}` is unavailable: {call.error}", outage=True)
            self._world_lost = isinstance(error, Lost) and call.name not in self.env.executors
        else:
            self._check_only(call)
        if self.env.ablation == "corrupted_results" and call.result and not call.is_thought:
            call.result = corrupted(call.result)

    async def _after_losing_the_world(self, call: ToolCall) -> StopReason:
        """If another instance starts, the world is well, and it was this call that killed its own."""
        self._instance = None
        await self._finish_user()
        self._speaker = None
        await self.close()
        assert self.env.world is not None
        try:
            async with self.env.world.start(self.episode.task):
                return StopReason.ENV_CRASHED
        except Exception as error:
            return self._fail(f"the environment was lost in a call to `{call.name}`, and won't start again", error)

    def _check_only(self, call: ToolCall) -> None:
        """A task's own tools are only schemas, with nothing behind them to run."""
        known = {tool["function"]["name"]: tool["function"] for tool in self.env.schemas(self.episode.task)}
        if call.name not in known:
            call.error = unknown_tool(call.name, list(known))
            return
        try:
            call.error = argument_problems(known[call.name]["parameters"], call.arguments)
        except Exception as error:  # data sets hold schemas that are not valid JSON Schema
            call.error = f"the arguments could not be checked: {describe(error)[:200]}"
        call.result = None if call.error else "Done."

    async def _end_or_ask_user(self, turn: Turn) -> StopReason | None:
        """A worked dialogue's turn comes with the user's answer, which then takes the place of the speaker's."""
        if self._speaker is not None:
            self._dialogue.append({"role": "assistant", "content": turn.content})
            try:
                reply = await self._speaker.reply(self._dialogue)
            except Exception as error:
                self._speaker = None
                return self._fail("the user failed to reply", error)
            if reply is not None and not turn.observations:
                turn.observations.append({"role": "user", "content": reply})
        if turn.observations:
            self._dialogue.append(turn.observations[-1])
            return None
        self.episode.answer = turn.content
        return StopReason.ANSWERED

    async def finish(self, reason: StopReason, rewards: bool = True) -> None:
        """Collects the final state, frees the workers, and scores the episode."""
        episode = self.episode
        episode.stop_reason = reason
        try:
            if self._instance is not None:
                episode.env_score, episode.state = await self._instance.finish(episode.answer)
        except Exception as error:
            if self.env.world and self.env.world.scores:
                self._fail("the environment failed to score", error)
        await self._finish_user()
        await self.close()
        if episode.unscored is None and self._scored:
            episode.reply = score_replies(episode)
            await self.env.rubric.score(episode, rewards)

    async def _finish_user(self) -> None:
        episode = self.episode
        if self._speaker is None or self._speaker.finish is None:
            return
        try:
            episode.user_state = await self._speaker.finish()
        except Exception as error:
            self._fail("the user failed to finish", error)
        episode.join_states()

    async def close(self) -> None:
        """Frees the episode's world and user. It may be called twice."""
        await self._stack.aclose()

    def _fail(self, what: str, error: Exception) -> StopReason:
        cause = str(error) if isinstance(error, JobError | ToolError) else describe(error)
        self.episode.leave_unscored(self.env.secrets.hide(f"{what}: {cause}"), is_outage(error))
        return StopReason.ENV_FAILED


def corrupted(result: str) -> str:
    """The same shape with other content: every digit and letter changes, apart from a JSON object's keys."""
    rng = random.Random(result.encode(errors="replace"))

    def other(match: re.Match[str]) -> str:
        if len(character := match[0]) > 1:
            return character
        kind = "123456789" if character.isdigit() else string.ascii_lowercase
        changed = rng.choice(kind.replace(character.lower(), ""))
        return changed.upper() if character.isupper() else changed

    return re.sub(r'"\w{1,100}"\s?:|[^\W_]', other, result)
