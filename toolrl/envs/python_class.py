"""The user's Python class as a world. An episode keeps one worker, which holds its instance."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from pydantic import Field

from toolrl.envs.worlds import Instance, World, WorldSpec
from toolrl.episode import Task
from toolrl.errors import InputError
from toolrl.settings import Ref
from toolrl.tools.resources import DEFAULT_WORKERS, Resources, inspect_ref
from toolrl.workers.pool import Worker


class _WorkerInstance:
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
                opening = await worker.run("start_episode", self.timeout, ref=self.ref, columns=task.columns)
                yield _WorkerInstance(worker, self.timeout, opening)

        return World(described["tools"], start, self.workers, described["scores"])
