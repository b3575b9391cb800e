"""Tells a backend that is down from a model that calls it badly, waits for it, and plays again what it spoiled.

Examples, references, training, search, validation and evaluation all go through `play_through_outages`.
"""

import asyncio
import json
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

from toolrl.envs.environment import Environment
from toolrl.envs.session import Session
from toolrl.episode import Episode, Fault, Task, ToolCall, Turn
from toolrl.errors import OutageError
from toolrl.runtime.faults import Patience

T = TypeVar("T")
_FIRST_WAIT = 0.1
_LONGEST_WAIT = 10.0
_WORTH_A_WARNING = 1.0  # seconds
_LEAST_CALLS = 2  # that must all fail before a tool is doubted whatever its errors
_MOST_REPLAYS = 2  # of episodes that are still lost while everything else works
_MOST_WHOLE_REPLAYS = 4  # after which a flaky tool costs only the episodes that it spoils
_IF_IT_HAS_STATE = " (if a call to it can't work twice, give it `side_effects: true`)"


class Waiting:
    """Ever longer pauses, up to the patience."""

    def __init__(self, patience: Patience) -> None:
        self._patience = patience
        self._waited = 0.0

    async def pause(self, cause: str | None) -> None:
        """Raises `OutageError` when the patience has run out."""
        left = self._patience.seconds - self._waited
        if left <= 0:
            raise OutageError(
                f"After {self._waited:.0f} s (`train.patience`), {cause}\n"
                "Nothing was learned or measured from that. When it is back, run this again, with --resume to train."
            )
        seconds = min(max(self._waited, _FIRST_WAIT), _LONGEST_WAIT, left)
        if self._waited < _WORTH_A_WARNING <= self._waited + seconds:
            self._patience.warn(f"Waiting for up to {self._patience.seconds:g} s, as {cause}")
        await asyncio.sleep(seconds)
        self._waited += seconds


async def play_through_outages(
    items: Sequence[T],
    play: Callable[[list[T]], Awaitable[list[Episode]]],
    envs: list[Environment],
    together: bool = False,
) -> list[Episode]:
    """An episode for each item. One is left unscored only if it can't be played again, or fails while others work.

    With `together`, all are played again, since a sampler rounds by its batch and a seeded run should not change.
    """
    episodes = await play(list(items))
    if (patience := envs[0].resources.patience) is None:
        return episodes
    named = {env.name: env for env in envs}
    waiting = Waiting(patience)
    fruitless = 0
    whole_replays = 0
    await _blame(episodes, named)
    while fruitless < _MOST_REPLAYS:
        repeatable = [n for n, each in enumerate(episodes) if _may_replay(each, named[each.env])]
        if not (lost := [n for n in repeatable if episodes[n].outage]):
            break
        await waiting.pause(episodes[lost[0]].unscored)
        tools_are_up = await _tools_are_up([episodes[n] for n in lost], named)
        if tools_are_up is False:
            continue
        sound = [n for n, each in enumerate(episodes) if each.unscored is None and (each.tool_calls or each.correct)]
        # With no call to test, as for a judge or an agent, an episode that went well shows whether it is back.
        witness = [n for n in sound if n in repeatable][: tools_are_up is None]
        again = repeatable if together else lost + witness
        replayed = dict(zip(again, await play([items[n] for n in again]), strict=True))
        await _blame(list(replayed.values()), named)
        is_up = tools_are_up or (not replayed[witness[0]].outage if witness else len(sound) >= len(lost))
        has_gained = any(not replayed[n].outage for n in lost)
        is_whole = not any(each.outage for each in replayed.values())
        fruitless = 0 if has_gained else fruitless + is_up
        whole_replays += is_up
        together &= is_whole or whole_replays < _MOST_WHOLE_REPLAYS
        if is_whole or not together or not has_gained:  # or else a new outage has spoiled other episodes
            for n in again if together and is_whole else lost:
                episodes[n] = replayed[n]
    return episodes


def _may_replay(episode: Episode, env: Environment) -> bool:
    """Not if that would repeat a write that went through."""
    return all(env.may_repeat(call.name) for call in episode.tool_calls if call.succeeded and (call.ran or env.agent))


async def _works(env: Environment, task: Task, calls: list[ToolCall]) -> bool:
    """Whether the last of these calls succeeds, when they are made anew."""
    session = Session(env.uncached(), task, with_user=False, with_limits=False, scored=False)
    fresh = [ToolCall(call.name, call.arguments) for call in calls]

    async def play() -> None:
        try:
            stop = await session.start()
            for call in fresh:
                stop = stop or await session.respond(Turn("", calls=[call]))
        finally:
            await session.close()

    await env.event_loop.run(play())
    return fresh[-1].succeeded


async def _still_works(env: Environment, tool: str) -> bool | None:
    """Makes a call that worked before. None if there is none that may be repeated."""
    if tool not in env.worked:
        return None
    task, calls = env.worked[tool]
    return await _works(env, task, calls) if all(env.may_repeat(call.name) for call in calls) else None


async def _tools_are_up(lost: list[Episode], envs: dict[str, Environment]) -> bool | None:
    """Of those that failed these episodes. None if that can't be tested."""
    failed = {(each.env, call.name) for each in lost for call in each.tool_calls if call.fault == Fault.WORLD}
    verdicts = [await _still_works(envs[env], tool) for env, tool in sorted(failed)]
    return False if False in verdicts else True if verdicts and all(verdicts) else None


async def _blame(episodes: list[Episode], envs: dict[str, Environment]) -> None:
    """Settles the calls that are in doubt, and marks as lost the episodes that the world has failed."""
    ran: dict[tuple[str, str], list[tuple[Episode, ToolCall]]] = defaultdict(list)
    for episode in episodes:
        _remember(episode, envs[episode.env])
        for call in (each for each in episode.tool_calls if each.ran):
            ran[episode.env, call.name].append((episode, call))
    for (env, tool), calls in ran.items():
        if envs[env].may_repeat(tool):
            await _settle(envs[env], tool, calls)
        for episode, call in calls:
            if call.fault == Fault.WORLD:
                hint = _IF_IT_HAS_STATE if envs[env].has_side_effects(tool) else ""
                episode.leave_unscored(f"the tool `{tool}` is unavailable: {call.error}{hint}", outage=True)


async def _settle(env: Environment, tool: str, calls: list[tuple[Episode, ToolCall]]) -> None:
    """The known call goes first. If the backend came back just before it, the failed ones then work too."""
    doubtful = [(episode, call) for episode, call in calls if call.fault == Fault.IN_DOUBT]
    all_failed = len(calls) >= _LEAST_CALLS and not any(call.succeeded for _, call in calls)
    if not (doubtful or all_failed):
        return
    if await _still_works(env, tool) is False:
        for _, call in calls if all_failed else doubtful:
            call.fault = Fault.WORLD
        return
    alike: dict[str, list[tuple[Episode, ToolCall]]] = defaultdict(list)
    for episode, call in doubtful:
        alike[json.dumps([episode.key, call.arguments], sort_keys=True, default=str)].append((episode, call))
    retries = (_works(env, episode.task, [call]) for (episode, call), *_ in alike.values())
    works = await asyncio.gather(*retries)
    # A second outage can spoil a retry. The known call shows that, or another's same error that has passed.
    passed = {
        call.error for same, has_worked in zip(alike.values(), works, strict=True) if has_worked for _, call in same
    }
    is_down_again = not all(works) and await _still_works(env, tool) is False
    for _, call in doubtful:
        call.fault = Fault.WORLD if is_down_again or call.error in passed else Fault.MODEL


def _remember(episode: Episode, env: Environment) -> None:
    calls = [call for call in episode.tool_calls if call.succeeded and call.ran]
    for number, call in enumerate(calls):  # a world's call may need those before it
        earlier = [] if call.name in env.executors else calls[:number]
        env.worked[call.name] = episode.task, [*earlier, call]


def known_calls(envs: list[Environment]) -> dict[str, Any]:
    """For a checkpoint, so that a run which resumes during an outage can tell that it is one."""
    return {
        env.name: {
            tool: calls[-1].arguments
            for tool, (_, calls) in env.worked.items()
            if tool in env.executors and not env.executors[tool].tool.reads_task
        }
        for env in envs
    }


def recall_known_calls(envs: list[Environment], saved: dict[str, Any]) -> None:
    for env in envs:
        for tool, arguments in saved.get(env.name, {}).items():
            env.worked.setdefault(tool, (env.train_tasks[0], [ToolCall(tool, arguments)]))
