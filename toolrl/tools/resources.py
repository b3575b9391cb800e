"""What tools, rewards and worlds share while a command runs, and give back when it ends."""

from contextlib import AsyncExitStack
from typing import Any

from toolrl.errors import InputError
from toolrl.tools.secrets import Secrets
from toolrl.workers.pool import LOAD_SECONDS, JobError, WorkerPool

DEFAULT_WORKERS = 32


class Resources:
    def __init__(self) -> None:
        self.stack = AsyncExitStack()
        self.secrets = Secrets()

    def workers(self, ref: str, size: int = DEFAULT_WORKERS) -> WorkerPool:
        pool = WorkerPool(ref, size)
        self.stack.push_async_callback(pool.close)
        return pool


async def inspect_ref(pool: WorkerPool, job: str) -> Any:
    """Ask a worker about the user's code at start-up, when a failure is the recipe's fault."""
    try:
        return await pool.run(job, LOAD_SECONDS)
    except JobError as error:
        raise InputError(f"{pool.ref} can't be used: {error}") from None
