"""Starts workers as they are needed, lends them out, and kills those that overrun."""

import asyncio
import contextlib
import copy
import json
import logging
import os
import pickle
import signal
import subprocess
import sys
import weakref
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

from toolrl.runtime.faults import Lost, Rejected, Unavailable
from toolrl.runtime.secrets import Secrets
from toolrl.runtime.workers.batching import Job, current_batches
from toolrl.runtime.workers.process import LENGTH

LOAD_SECONDS = 120.0
# A quick job frees its worker sooner than a new one could start.
_WAIT_BEFORE_GROWING = 0.03
_PACKAGE_PARENT = str(Path(__file__).parents[3])
_BOOT = f"import sys; sys.path.append({_PACKAGE_PARENT!r}); from toolrl.runtime.workers.process import main; main()"
# Another Python must find toolrl, but none of the packages that are installed beside it.
_BOOT_ELSEWHERE = _BOOT.replace("; main()", "; sys.path.pop(); main()")


class JobError(Exception):
    """User code raised, overran or took its process down."""


class JobLost(JobError, Lost):
    """Its worker is gone."""


class JobUnavailable(JobError, Unavailable):
    """The user's code could not reach something that it needs."""


class JobRejected(JobError, Rejected):
    """The user's code raised what Python raises for a bad argument."""


def _error_of(reply: dict[str, Any]) -> JobError:
    return (JobUnavailable if reply["outage"] else JobRejected if reply["bad_input"] else JobError)(reply["error"])


class Worker:
    """One process, and the pipes to it."""

    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self._process = process
        self.alive = True
        self.own_variables: dict[str, str] = {}

    @classmethod
    async def start(cls, variables: dict[str, str], python: str | None = None, cwd: str | None = None) -> "Worker":
        process = await asyncio.create_subprocess_exec(
            *(python or sys.executable, "-P", "-c", _BOOT_ELSEWHERE if python else _BOOT, str(os.getpid())),
            cwd=cwd,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=None if os.environ.get("TOOLRL_WORKER_OUTPUT") else subprocess.DEVNULL,
            env=os.environ | variables,
            start_new_session=True,  # so that Ctrl-C passes it by, and its own children die with it
        )
        return cls(process)

    async def run(self, job: str, seconds: float | None, /, **arguments: Any) -> Any:
        if not self.alive:
            raise JobLost("its process has stopped")
        try:
            async with asyncio.timeout(seconds):
                reply = await self._exchange(pickle.dumps((job, arguments)))
        except TimeoutError:
            await self.kill()
            raise JobLost(f"timed out after {seconds:g} s") from None
        except (asyncio.IncompleteReadError, ConnectionError):
            await self.kill()
            raise JobLost("its process died") from None
        except asyncio.CancelledError:  # its reply would be read as the next job's
            await self.kill()
            raise
        for value, name in reply.get("secrets", {}).items():
            Secrets().add(value, name)
        if "error" in reply:
            logging.getLogger(__name__).debug("A worker's %s failed\n%s", job, reply["traceback"])
            raise _error_of(reply)
        return reply["value"]

    async def _exchange(self, request: bytes) -> dict[str, Any]:
        assert self._process.stdin and self._process.stdout
        self._process.stdin.write(LENGTH.pack(len(request)) + request)
        await self._process.stdin.drain()
        (size,) = LENGTH.unpack(await self._process.stdout.readexactly(LENGTH.size))
        return json.loads(await self._process.stdout.readexactly(size))

    async def kill(self) -> None:
        if self.alive:
            self.alive = False
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        with contextlib.suppress(TimeoutError):  # a grandchild that left the group may hold the pipes open
            await asyncio.wait_for(self._process.wait(), 2)


class WorkerPool:
    """Up to `size` workers that have loaded one ref. Time spent waiting for one is not held against a job."""

    starting = 0
    """How many workers, of all pools, are being started."""

    def __init__(
        self,
        ref: str,
        size: int,
        variables: dict[str, str],
        own_variables: Callable[[], dict[str, str]] = dict,
        python: str | None = None,
        cwd: str | None = None,
    ) -> None:
        """`own_variables` is called for each worker."""
        self.ref, self._variables, self._own_variables, self._where = ref, variables, own_variables, (python, cwd)
        # Heavy imports, all at once, would each overrun the time for loading.
        self._launches = asyncio.Semaphore(4 * (os.cpu_count() or 1))
        self._places = asyncio.Semaphore(size)
        self._idle: asyncio.LifoQueue[Worker] = asyncio.LifoQueue()
        self._started: set[Worker] = set()
        self._warm: weakref.WeakSet[Worker] = weakref.WeakSet()

    @contextlib.asynccontextmanager
    async def lease(self) -> AsyncIterator[Worker]:
        async with self._places:
            worker = await self._take()
            try:
                yield worker
            finally:
                if worker.alive:
                    self._idle.put_nowait(worker)
                else:
                    self._started.discard(worker)

    async def _take(self) -> Worker:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_WAIT_BEFORE_GROWING):
                return await self._idle.get()
        WorkerPool.starting += 1
        try:
            async with self._launches:
                return await self._start() if self._idle.empty() else self._idle.get_nowait()
        finally:
            WorkerPool.starting -= 1

    async def _start(self) -> Worker:
        own = self._own_variables()
        worker = await Worker.start(self._variables | own, *self._where)
        worker.own_variables = own
        self._started.add(worker)
        try:
            await worker.run("load", LOAD_SECONDS, ref=self.ref)
        except JobError:
            await worker.kill()
            self._started.discard(worker)
            raise
        return worker

    async def set_up(self, worker: Worker, job: str, seconds: float, /, **arguments: Any) -> Any:
        """For a job that may import more the first time. That counts as loading: in turn, and with its time."""
        if worker in self._warm:
            return await worker.run(job, seconds, ref=self.ref, **arguments)
        self._warm.add(worker)
        async with self._launches:
            return await worker.run(job, max(seconds, LOAD_SECONDS), ref=self.ref, **arguments)

    async def run(self, job: str, seconds: float, /, **arguments: Any) -> Any:
        if batches := current_batches.get():
            return await batches.run(self._idle, self.run_batch, (job, arguments | {"ref": self.ref}), seconds)
        async with self.lease() as worker:
            return await worker.run(job, seconds, ref=self.ref, **arguments)

    async def run_batch(self, jobs: list[Job], seconds: float) -> list[Any] | None:
        """Each job's value or `JobError`. None if the worker's code has reached beyond its process."""
        async with self.lease() as worker:
            replies = await worker.run("batch", seconds, jobs=jobs)
        return replies and [_error_of(each) if "error" in each else each["value"] for each in replies]

    def for_ref(self, ref: str) -> "WorkerPool":
        """The same workers, for another name in the same file."""
        other = copy.copy(self)
        other.ref = ref
        return other

    async def close(self) -> None:
        await asyncio.gather(*(worker.kill() for worker in self._started))
