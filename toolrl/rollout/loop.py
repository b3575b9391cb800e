"""Plays episodes. Each advances on its own: sample a turn, let the environment answer, and go on."""

import asyncio
import hashlib
import time
from collections import Counter
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

from toolrl.chat.transcript import Transcript
from toolrl.engines.base import Engine, Hints, Request
from toolrl.engines.scripted import ScriptEnded
from toolrl.envs.environment import Environment
from toolrl.envs.session import Session
from toolrl.episode import Episode, StopReason, Task, Turn
from toolrl.rollout.guidance import guided_transcript, written_turns
from toolrl.rollout.setup import Setup
from toolrl.rollout.thinking import closing_ids, thinking_tokens


def seed_of(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())


@dataclass(frozen=True)
class Job:
    """An episode to play."""

    env: Environment
    task: Task
    seed: int = 0
    temperature: float = 0.0
    guided: bool = False
    rewards: bool = True
    """Score the training rewards, and not only the check."""


class Player:
    def __init__(self, setup: Setup, engine: Engine) -> None:
        self.setup = setup
        self.engine = engine
        self._generation = setup.recipe.generation
        self._examples = {env.name: [written_turns(setup, env, each) for each in env.examples] for env in setup.envs}

    def play(self, jobs: list[Job], on_episode: Callable[[Episode], None] = lambda episode: None) -> list[Episode]:
        """The finished, scored episodes, in the order of their jobs."""
        episodes: dict[int, Episode] = {}
        waiting = dict(enumerate(jobs))
        running: Counter[str] = Counter()

        def has_room(env: Environment) -> bool:
            return env.world is None or running[env.name] < env.world.capacity

        async def lane() -> None:
            while (number := next((n for n, job in waiting.items() if has_room(job.env)), None)) is not None:
                job = waiting.pop(number)
                running[job.env.name] += 1
                with self.engine.episode(number):
                    episodes[number] = await self._episode(number, job)
                running[job.env.name] -= 1
                on_episode(episodes[number])

        async def lanes() -> None:
            await asyncio.gather(*(lane() for _ in range(self._generation.max_batch or self.engine.max_batch)))

        run_to_end(lanes())
        return [episodes[number] for number in range(len(jobs))]

    async def _episode(self, number: int, job: Job) -> Episode:
        session, elsewhere = Session(job.env, job.task), job.env.background.run
        try:
            reason = await elsewhere(session.start()) or await self._turns(number, job, session)
            await elsewhere(session.finish(reason, job.rewards))
        except Exception:
            await elsewhere(session.close())
            raise
        return session.episode

    async def _turns(self, number: int, job: Job, session: Session) -> StopReason:
        env, episode = job.env, session.episode
        deadline = time.monotonic() + env.spec.max_seconds
        context = plain = self.setup.transcript(env, job.task, episode.opening)
        if job.guided:
            guided = guided_transcript(self.setup, env, episode)
            episode.guided = len(guided.ids) + self._generation.max_new_tokens <= self.setup.context
            context = guided if episode.guided else plain
        while True:
            try:
                turn = await self.sample_turn(number, job, context, len(episode.turns))
            except ScriptEnded:
                return StopReason.SCRIPT_ENDED
            if turn is None:
                return StopReason.CONTEXT_FULL
            turn.unguided_prompt_ids = plain.ids if episode.guided else None
            if reason := await env.background.run(session.respond(turn)):
                filled = turn.cut_off and len(turn.prompt_ids) + len(turn.output_ids) >= self.setup.context
                return StopReason.CONTEXT_FULL if filled else reason
            if len(episode.turns) == env.spec.max_turns:
                return StopReason.MAX_TURNS
            if time.monotonic() > deadline:
                return StopReason.TIMEOUT
            for transcript in {context, plain}:
                self.extend(transcript, turn)

    def extend(self, transcript: Transcript, turn: Turn) -> None:
        transcript.add(turn)
        if self._generation.when_full == "shorten":
            transcript.shorten(self.setup.context - self._generation.max_new_tokens)

    async def sample_turn(self, number: int, job: Job, context: Transcript, position: int) -> Turn | None:
        """None if the context is full."""
        chat, tools, prompt = self.setup.chat, job.env.schemas(job.task), context.ids
        cap = min(self._generation.max_new_tokens, self.setup.context - len(prompt))
        if cap <= 0:
            return None
        budget = min(self._generation.max_thinking_tokens or cap, cap)
        seed, hints = seed_of(job.seed, position), self._hints(job.env, position)
        request = Request(number, prompt, budget, chat.stop_ids, job.temperature, seed, hints)
        sample = await self.engine.generate(request)
        ids, logprobs = list(sample.ids), list[float | None](sample.logprobs)
        if not sample.finished and budget < cap:
            forced = closing_ids(chat, ids, tools, job.env.has_scratchpad)[
                : self.setup.context - len(prompt) - len(ids)
            ]
            ids, logprobs = ids + forced, logprobs + [None] * len(forced)
            if ids[-1] not in chat.stop_ids and len(ids) < cap:
                rest = replace(request, prompt_ids=prompt + ids, max_tokens=cap - len(ids), seed=seed_of(seed))
                sample = await self.engine.generate(rest)
                ids, logprobs = ids + sample.ids, [*logprobs, *sample.logprobs]
        turn = chat.read(ids, ids[-1] in chat.stop_ids, tools)
        turn.prompt_ids, turn.output_ids, turn.logprobs = prompt, ids, logprobs
        turn.policy_version = sample.policy_version
        turn.thinking_tokens = thinking_tokens(chat, turn, job.env.has_scratchpad)
        return turn

    def _hints(self, env: Environment, position: int) -> Hints:
        return tuple(tuple(turns[position]) for turns in self._examples[env.name] if position < len(turns))


def run_to_end(work: Coroutine[Any, Any, Any]) -> Any:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:  # a notebook has a loop of its own on this thread
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(asyncio.run, work).result()
    return asyncio.run(work)
