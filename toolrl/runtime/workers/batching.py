"""Sends the jobs that are asked of a pool at one moment to a single worker, in one message.

A quick job spends most of its time on the way there and back. Batches are for search, so a worker refuses one once
its code has opened a connection or started a program.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator
from contextvars import ContextVar
from typing import Any

Job = tuple[str, dict[str, Any]]
"""A method of `Jobs`, and its arguments."""
Send = Callable[[list[Job], float], Awaitable[list[Any] | None]]
"""Runs jobs within some seconds. Gives each one's value or exception, or None if the worker refused them."""


class ReachedOut(Exception):
    """The user's code has opened a connection or started a program, so a call to it may cost money."""


class Batches:
    """The jobs that wait to be sent, by pool."""

    def __init__(self) -> None:
        self._waiting: dict[object, list[tuple[Job, asyncio.Future[Any]]]] = {}
        self._reached_out = False
        self.lost_a_worker = False

    async def run(self, pool: object, send: Send, job: Job, seconds: float) -> Any:
        """The first job to come sends the batch, once the other tasks have had their turn."""
        reply = asyncio.get_running_loop().create_future()
        batch = self._waiting.setdefault(pool, [])
        batch.append((job, reply))
        if len(batch) == 1:
            await asyncio.sleep(0)
            await self._send(send, self._waiting.pop(pool), seconds)
        if isinstance(outcome := await reply, Exception):
            raise outcome
        return outcome

    async def _send(self, send: Send, batch: list[tuple[Job, asyncio.Future[Any]]], seconds: float) -> None:
        try:
            outcomes = None if self._reached_out else await send([job for job, _ in batch], seconds)
        except Exception as error:
            outcomes = [error] * len(batch)
            self.lost_a_worker = True
        self._reached_out |= outcomes is None
        for (_, reply), outcome in zip(batch, outcomes or [ReachedOut()] * len(batch), strict=True):
            reply.set_result(outcome)

    def raise_if_reached_out(self) -> None:
        """Tools and rewards keep their errors to themselves, so the caller has to ask."""
        if self._reached_out:
            raise ReachedOut


current_batches: ContextVar[Batches | None] = ContextVar("current_batches", default=None)


@contextlib.contextmanager
def batched_jobs() -> Iterator[Batches]:
    """Inside this, `WorkerPool.run` batches its jobs."""
    token = current_batches.set(batches := Batches())
    try:
        yield batches
    finally:
        current_batches.reset(token)
