"""The batching of engines that run in this process, one step at a time."""

import asyncio
import contextlib
import time
from abc import abstractmethod
from collections.abc import Iterator

from toolrl.engines.base import Engine, Request, Sample
from toolrl.workers.pool import WorkerPool

GRACE_SECONDS = 0.25
_TICKS = 25


class SteppedEngine(Engine):
    """Before each step it waits briefly for episodes that are with their tools, and admits them in a fixed order.

    Batches, and so rounding, are then the same in every run. Once a tool overruns the wait, it waits no more until
    the next sync, so that a slow tool holds up only its own episode.
    """

    def __init__(self) -> None:
        self.version = 0
        self._patient = True
        self._away: set[int] = set()
        self._waiting: dict[int, Request] = {}
        self._replies: dict[int, asyncio.Future[Sample]] = {}
        self._pump: asyncio.Task[None] | None = None
        self._someone_back: asyncio.Event | None = None

    @abstractmethod
    def _admit(self, request: Request) -> None: ...

    @abstractmethod
    def _step(self) -> dict[int, Sample]:
        """Advance every admitted request, and return those that ended, by episode."""

    @abstractmethod
    def _forget(self, episode: int) -> None:
        """Drop an episode's cache, and its request if it has one."""

    def _start_version(self, version: int) -> None:
        self.version, self._patient = version, True

    @contextlib.contextmanager
    def episode(self, number: int) -> Iterator[None]:
        self._away.add(number)
        try:
            yield
        finally:
            self._waiting.pop(number, None)
            self._replies.pop(number, None)
            self._forget(number)
            self._came_back(number)

    def _came_back(self, episode: int) -> None:
        self._away.discard(episode)
        if self._someone_back is not None:
            self._someone_back.set()

    async def generate(self, request: Request) -> Sample:
        reply = self._replies[request.episode] = asyncio.get_running_loop().create_future()
        self._waiting[request.episode] = request
        self._came_back(request.episode)
        if self._pump is None or self._pump.done():
            self._pump = asyncio.create_task(self._run())
        return await reply

    async def _run(self) -> None:
        try:
            while self._replies:
                await self._wait_for_tools()
                for episode in sorted(self._waiting):
                    self._admit(self._waiting.pop(episode))
                started = time.perf_counter()
                ended = self._step() if self._replies else {}
                self.busy_seconds += time.perf_counter() - started
                for episode, sample in ended.items():
                    self._away.add(episode)
                    if not (reply := self._replies.pop(episode)).done():
                        reply.set_result(sample)
        except Exception as error:
            for reply in self._replies.values():
                if not reply.done():
                    reply.set_exception(error)
        finally:
            self._someone_back = None

    async def _wait_for_tools(self) -> None:
        """The wait is counted in ticks, so that a pause of the whole process or a worker's start can't use it up."""
        await asyncio.sleep(0)
        self._someone_back, ticks = asyncio.Event(), 0
        while self._patient and self._away:
            self._someone_back.clear()
            try:
                async with asyncio.timeout(GRACE_SECONDS / _TICKS):
                    await self._someone_back.wait()
            except TimeoutError:
                ticks += not WorkerPool.starting
                self._patient = ticks < _TICKS
