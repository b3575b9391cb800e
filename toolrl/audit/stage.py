"""Plays scripted episodes through an environment's real tools and rewards, short of those with side effects."""

import asyncio
from collections.abc import Callable, Iterator
from dataclasses import replace

from toolrl.audit.probes import Play
from toolrl.envs.environment import Environment
from toolrl.envs.session import Session
from toolrl.episode import Episode, Group, StopReason, Task, ToolCall, Turn
from toolrl.rollout.setup import Setup

Advantages = Callable[[Group], None]
"""Gives a group's turns their advantages, as training would."""

_AT_ONCE = 8


class Stage:
    def __init__(self, setup: Setup, env: Environment, assign: Advantages) -> None:
        known = [call for example in env.examples for call in example.tool_calls]
        self.spared = [name for name, executor in env.executors.items() if executor.has_side_effects]
        stand_ins = {name: env.executors[name].rehearsed(known) for name in self.spared}
        self.env = replace(env, executors=env.executors | stand_ins)
        self._chat, self._assign = setup.chat, assign
        self._places = asyncio.Semaphore(min(_AT_ONCE, env.world.capacity if env.world else _AT_ONCE))

    def _turns(self, task: Task, play: Play) -> Iterator[Turn]:
        for calls in play.calls:
            turn = Turn("", calls=[ToolCall(call.name, call.arguments) for call in calls])
            single = [Turn("", calls=[call]).to_message() for call in turn.calls]  # some templates take only one
            turn.text = "\n".join(self._chat.write(message, self.env.schemas(task)) for message in single)
            half = turn.text[: len(turn.text) * 3 // 4]
            yield Turn(half, content=half, problem="the call is not complete") if play.broken else turn
        yield Turn(play.reply, content=play.reply, cut_off=play.cut_off)

    async def play(self, task: Task, play: Play, rewards: bool = True) -> Episode:
        session = Session(self.env, task, with_user=False)
        async with self._places:
            try:
                reason = await session.start()
                for turn in list(self._turns(task, play))[: self.env.spec.max_turns]:
                    turn.output_ids = self._chat.encode(turn.text.encode(errors="replace").decode())
                    turn.logprobs = [0.0] * len(turn.output_ids)
                    reason = reason or await session.respond(turn)
                await session.finish(reason or StopReason.MAX_TURNS, rewards)
            finally:
                await session.close()
        return session.episode

    async def play_all(self, task: Task, plays: list[Play]) -> list[Episode]:
        """Those that could be scored."""
        episodes = await asyncio.gather(*(self.play(task, play) for play in plays))
        return [episode for episode in episodes if episode.unscored is None]

    def edge(self, episode: Episode, rival: Episode) -> float:
        """How far the estimator favours an episode over a rival, at the turn where the two part ways."""
        pair = [replace(each, turns=[replace(turn) for turn in each.turns]) for each in (episode, rival)]
        self._assign(Group(pair))
        turns = list(zip(pair[0].turns, pair[1].turns, strict=False))
        ours, theirs = next((both for both in turns if both[0].text != both[1].text), turns[-1])
        return ours.advantage - theirs.advantage
