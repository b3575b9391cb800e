"""Plays many written lists of calls on one task, in batches and without tokens.

This only screens them. What search finds is played again as an ordinary episode, which alone decides what is learned.
"""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace

from toolrl.envs.environment import Environment
from toolrl.episode import Episode, StopReason, Task, ToolCall, ToolSchema, Turn, tool_message
from toolrl.guidance.spans import Context
from toolrl.rollout.outages import play_through_outages
from toolrl.runtime.workers.batching import batched_jobs
from toolrl.tools.executor import ArgumentCheck, unknown_tool

Play = tuple[tuple[ToolCall, ...], ...]
"""The calls of each turn."""
_SLOWEST_TRY = 0.005  # seconds


def key_of(play: Play) -> str:
    return json.dumps([[(call.name, call.arguments) for call in calls] for calls in play], sort_keys=True, default=str)


def context_at(episode: Episode, turn: int) -> Context:
    return Context([*episode.opening, *(said for earlier in episode.turns[:turn] for said in earlier.observations)])


def editable_tools(env: Environment, task: Task) -> list[ToolSchema]:
    denied = {name for name, executor in env.executors.items() if executor.mode == "deny"}
    tools = {tool["function"]["name"]: tool for tool in env.schemas(task)}
    return [tool for name, tool in tools.items() if name not in denied and not env.is_scratchpad(name)]


def why_no_search(env: Environment) -> str | None:
    """Search makes thousands of calls, so everything that a try runs must be safe, and on this machine."""
    if env.agent:
        return "an agent runs its own tools"
    if any(task.logged for task in env.train_tasks):
        return "its tasks are logs"
    if not env.rubric.check.spec.is_local:
        return f"its check, `{env.rubric.check.spec.label}`, may call a server"
    if env.spec.tasks.expects_calls:  # nothing runs
        return None
    if env.world and env.spec.world and (env.world.try_plays is None or env.spec.world.side_effects):
        return "its world has side effects" if env.spec.world.side_effects else "its world is no Python class"
    if env.spec.world and (env.spec.world.mode or env.spec.world.modes):
        return "its world's calls have modes"
    live = {name: executor for name, executor in env.executors.items() if executor.mode == "live"}
    if served := [name for name, executor in live.items() if not executor.is_local]:
        return f"these may call a server: {', '.join(served)}"
    if unsafe := [name for name, executor in live.items() if not executor.is_safe]:
        return f"these may have side effects: {', '.join(unsafe)}. If they have none, give them `side_effects: false`"
    return None


class Tries:
    """Runs the tries of one task."""

    def __init__(self, env: Environment, task: Task) -> None:
        self._env = env
        self._task = task
        self._tools = env.schemas(task)
        self._checks = {t["function"]["name"]: ArgumentCheck(t["function"]["parameters"]) for t in self._tools}
        self._rubric = env.rubric.local_part()
        self._of_world = {tool["name"] for tool in env.world.tools} if env.world else set()
        self.has_hung = False
        """Whether a try has hung or killed its worker. The next would probably cost a time-out too."""

    async def run(self, plays: list[Play]) -> list[Episode]:
        """Scored episodes. Where one needs a reply, its last result stands in.

        Raises `ReachedOut` if the user's code has opened a connection or started a program.
        """
        return await play_through_outages(plays, self._run_once, [self._env])

    async def _run_once(self, plays: list[Play]) -> list[Episode]:
        return await self._scored([self._unplayed(play) for play in plays], self._play_alone)

    async def run_within(self, conversation: Episode, number: int, edits: list[tuple[ToolCall, ...]]) -> list[Episode]:
        """As `run`, for that conversation with each of the edits in the place of one turn's calls."""

        def edited(calls: tuple[ToolCall, ...]) -> Episode:
            turns = [
                replace(turn, calls=self._unmade(calls if n == number else turn.calls), rewards={})
                for n, turn in enumerate(conversation.turns)
            ]
            return replace(conversation, turns=turns, rewards={}, rules={})

        return await play_through_outages(
            edits, lambda some: self._scored(list(map(edited, some)), self._play), [self._env]
        )

    async def _scored(self, episodes: list[Episode], play: Callable[[list[Episode]], Awaitable[None]]) -> list[Episode]:
        with batched_jobs() as batches:
            if self._task.expected_calls is None:
                await play(episodes)
                batches.raise_if_reached_out()
            await asyncio.gather(*(self._rubric.score(each) for each in episodes if each.unscored is None))
            batches.raise_if_reached_out()
        self.has_hung |= batches.lost_a_worker
        for call in (each for episode in episodes for each in episode.tool_calls if batches.lost_a_worker):
            call.ran = False  # one try's hang fails its whole batch, and is not worth waiting for a second time
        return episodes

    async def why_slow(self, plays: list[Play]) -> str | None:
        """The first run starts the workers. The quickest of the others counts, as the machine may be busy."""
        seconds = []
        for some in (plays[:1], plays[:1], plays, plays):
            started = time.perf_counter()
            await self._run_once(some)
            seconds.append((time.perf_counter() - started) / len(some))
            if len(seconds) > 1 and seconds[-1] > 50 * _SLOWEST_TRY:
                break
        quickest = min(seconds[1:])
        return (
            f"a try takes {1000 * quickest:.0f} ms, over {1000 * _SLOWEST_TRY:g}" if quickest > _SLOWEST_TRY else None
        )

    def _unmade(self, calls: Iterable[ToolCall]) -> list[ToolCall]:
        return [ToolCall(each.name, each.arguments, is_thought=self._env.is_scratchpad(each.name)) for each in calls]

    def _unplayed(self, play: Play) -> Episode:
        turns = [Turn("", calls=self._unmade(calls)) for calls in play]
        opening = self._env.opening(self._task)
        return Episode(self._task, self._env.name, opening, turns, StopReason.CALLED, tools=self._tools)

    async def _play_alone(self, episodes: list[Episode]) -> None:
        """With no user."""
        for episode in episodes:
            episode.stop_reason = StopReason.ANSWERED
        await self._play(episodes)
        for episode in episodes:
            self._finish(episode)

    async def _play(self, episodes: list[Episode]) -> None:
        calls = [call for episode in episodes for turn in episode.turns for call in turn.calls]
        executors = self._env.executors
        await asyncio.gather(*(executors[c.name].execute(c, self._task) for c in calls if c.name in executors))
        for call in (each for each in calls if each.name not in executors):
            check = self._checks.get(call.name)
            try:
                call.error = check.problems(call.arguments) if check else unknown_tool(call.name, [])
            except Exception:  # data sets hold schemas that are not valid JSON Schema
                call.error = "the arguments could not be checked"
            call.result = None if call.error else "Done."
        if self._env.world:
            await self._play_in_worlds(episodes)
        for turn in (turn for episode in episodes for turn in episode.turns if turn.calls):
            said = [f"Error: {call.error}" if call.error else call.result or "" for call in turn.calls]
            turn.observations = [tool_message(n, turn.calls[n].name, text) for n, text in enumerate(said)]

    async def _play_in_worlds(self, episodes: list[Episode]) -> None:
        assert self._env.world and self._env.world.try_plays
        by_episode = [[c for c in each.tool_calls if c.name in self._of_world and not c.error] for each in episodes]
        outcomes = await self._env.world.try_plays(self._task, by_episode)
        for episode, calls, outcome in zip(episodes, by_episode, outcomes, strict=True):
            if outcome is None:
                episode.leave_unscored("its world failed")
                continue
            episode.opening = self._env.opening(self._task, self._env.secrets.hide(outcome["opening"] or ""))
            episode.env_score = outcome["score"]
            episode.state = outcome["state"]
            episode.join_states()
            for call, (result, error) in zip(calls, outcome["calls"], strict=False):
                call.result = result and self._env.secrets.hide(result)
                call.error = error and self._env.secrets.hide(error)
            if outcome["done"]:
                episode.stop_reason = StopReason.ENV_DONE
                _end_at(episode, calls[len(outcome["calls"]) - 1] if outcome["calls"] else None)

    def _finish(self, episode: Episode) -> None:
        if episode.stop_reason == StopReason.ENV_DONE:
            return
        if len(episode.turns) >= self._env.spec.max_turns:
            episode.stop_reason = StopReason.MAX_TURNS
        elif episode.tool_calls and (result := episode.tool_calls[-1].result):
            episode.answer = result
            episode.turns.append(Turn(result, content=result))


def _end_at(episode: Episode, last: ToolCall | None) -> None:
    """Drops the calls after the one that ended the world."""
    for number, turn in enumerate(episode.turns):
        for position, call in enumerate(turn.calls):
            if call is last:
                episode.turns[number:] = [replace(turn, calls=turn.calls[: position + 1])]
                return
