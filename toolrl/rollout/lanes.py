"""Runs many episodes side by side, whatever writes their turns."""

import asyncio
import contextlib
import hashlib
import itertools
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from toolrl.envs.environment import Environment
from toolrl.envs.session import Session
from toolrl.episode import Episode, StopReason, Task
from toolrl.recipe.schema import Recipe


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
    """Score the training rewards, and not only the check and the rules."""


class Lanes(ABC):
    def __init__(self, recipe: Recipe, envs: list[Environment], in_flight: int) -> None:
        self.recipe, self.envs = recipe, envs
        self._in_flight = recipe.generation.max_batch or in_flight
        self._numbers = itertools.count()
        # An asynchronous run has many calls of `playing` at once, and they share the limits.
        self._places = asyncio.Semaphore(self._in_flight)
        self._instances = {env.name: asyncio.Semaphore(env.world.capacity) for env in envs if env.world}

    @abstractmethod
    async def _turns(self, number: int, job: Job, session: Session) -> StopReason: ...

    def _holding(self, number: int) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def _run(self, work: Coroutine[Any, Any, list[Episode]]) -> list[Episode]:
        return run_to_end(work)

    def play(self, jobs: list[Job], on_episode: Callable[[Episode], None] = lambda episode: None) -> list[Episode]:
        """The finished, scored episodes, in the order of their jobs."""
        return self._run(self.playing(jobs, on_episode))

    async def playing(
        self, jobs: list[Job], on_episode: Callable[[Episode], None] = lambda episode: None
    ) -> list[Episode]:
        episodes: dict[int, Episode] = {}
        numbers = [next(self._numbers) for _ in jobs]
        waiting = dict(zip(numbers, jobs, strict=True))
        running: Counter[str] = Counter()

        def has_room(env: Environment) -> bool:
            return env.world is None or running[env.name] < env.world.capacity

        async def lane() -> None:
            while (number := next((n for n, job in waiting.items() if has_room(job.env)), None)) is not None:
                job = waiting.pop(number)
                running[job.env.name] += 1
                async with self._instances.get(job.env.name, contextlib.nullcontext()), self._places:
                    with self._holding(number):
                        episodes[number] = await self._episode(number, job)
                running[job.env.name] -= 1
                on_episode(episodes[number])

        await asyncio.gather(*(lane() for _ in range(min(self._in_flight, len(jobs)))))
        return [episodes[number] for number in numbers]

    async def _episode(self, number: int, job: Job) -> Episode:
        session, elsewhere = Session(job.env, job.task), job.env.background.run
        try:
            reason = await elsewhere(session.start()) or await self._turns(number, job, session)
            await elsewhere(session.finish(reason, job.rewards))
        except Exception:
            await elsewhere(session.close())
            raise
        return session.episode


def limit_reached(env: Environment, episode: Episode, started: float) -> StopReason | None:
    if len(episode.turns) == env.spec.max_turns:
        return StopReason.MAX_TURNS
    return StopReason.TIMEOUT if time.monotonic() > started + env.spec.max_seconds else None


def run_to_end(work: Coroutine[Any, Any, Any]) -> Any:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:  # a notebook has a loop of its own on this thread
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(asyncio.run, work).result()
    return asyncio.run(work)
