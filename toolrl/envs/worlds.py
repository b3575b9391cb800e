"""A world is the stateful part of an environment: each episode gets its own instance of it."""

import asyncio
import pickle
from abc import abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from typing import Any, Protocol

from pydantic import Field

from toolrl.episode import Task, ToolCall
from toolrl.errors import InputError
from toolrl.runtime.resources import DEFAULT_WORKERS, Resources, inspect_ref
from toolrl.runtime.workers.pool import Worker
from toolrl.settings import Ref, Registry
from toolrl.tools.base import CallPolicy


class Instance(Protocol):
    """One episode's own copy of a world."""

    opening: str | None
    """What the model is told first, after the task's prompt."""
    done: bool
    """The world has ended the episode."""

    async def call(self, name: str, arguments: dict[str, Any]) -> str:
        """Run a tool within the `timeout`. Raise ToolError for anything that the model should read."""

    async def finish(self, answer: str | None) -> tuple[float | None, Any]:
        """The episode's score and final state."""


@dataclass(frozen=True)
class World:
    """A stateful environment, which starts an instance for each episode."""

    tools: list[dict[str, Any]]
    """Each tool's `name`, `description` and `parameters`."""
    start: Callable[[Task], AbstractAsyncContextManager[Instance]]
    capacity: int
    """How many episodes it can hold at once."""
    scores: bool = True
    try_plays: Callable[[Task, list[list[ToolCall]]], Awaitable[list[dict[str, Any] | None]]] | None = None
    """For search, inside `batched_jobs`: what `Jobs.try_play` gives for each list of calls, or None if it failed."""


class WorldSpec(CallPolicy):
    """The recipe's `env.world`."""

    type: str

    @abstractmethod
    async def open(self, resources: Resources) -> World: ...


WORLDS = Registry(
    "environment",
    WorldSpec,  # type: ignore[type-abstract]
    {"class": "toolrl.envs.worlds:PythonClass", "openenv": "toolrl.envs.openenv:OpenEnv"},
)


class _WorkerInstance:
    """An instance of the user's class, in a worker of its own."""

    def __init__(self, worker: Worker, seconds: float, opening: str | None) -> None:
        self._worker = worker
        self._seconds = seconds
        self.opening = opening
        self.done = False

    async def call(self, name: str, arguments: dict[str, Any]) -> str:
        reply = await self._worker.run("call_method", self._seconds, name=name, arguments=arguments)
        self.done = reply["done"]
        return reply["result"]

    async def finish(self, answer: str | None) -> tuple[float | None, Any]:
        reply = await self._worker.run("end_episode", self._seconds, answer=answer)
        return reply["score"], reply["state"]


class PythonClass(WorldSpec):
    """Your Python class, with one instance an episode. Its public methods are the tools."""

    ref: Ref
    """`file.py:Name` or `package.module:Name`."""
    workers: int = Field(DEFAULT_WORKERS, ge=1)
    """The most episodes that run at once, each in its own process."""

    async def open(self, resources: Resources) -> World:
        pool = resources.workers(self.ref, self.workers)
        described = await inspect_ref(pool, "describe_class")
        if not described["tools"]:
            raise InputError(f"{self.ref} has no public methods, so the model would have nothing to call.")

        @asynccontextmanager
        async def start(task: Task) -> AsyncIterator[Instance]:
            async with pool.lease() as worker:
                opening = await pool.set_up(worker, "start_episode", self.timeout, columns=task.columns)
                yield _WorkerInstance(worker, self.timeout, opening)

        async def try_plays(task: Task, plays: list[list[ToolCall]]) -> list[dict[str, Any] | None]:
            columns = pickle.dumps(task.columns)
            jobs = (
                pool.run("try_play", self.timeout, columns=columns, calls=[(c.name, c.arguments) for c in calls])
                for calls in plays
            )
            outcomes = await asyncio.gather(*jobs, return_exceptions=True)
            return [each if isinstance(each, dict) else None for each in outcomes]

        return World(described["tools"], start, self.workers, described["scores"], try_plays)
