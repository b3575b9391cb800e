"""What tools, rewards and worlds share while a command runs: workers, connections and secrets."""

import functools
from contextlib import AsyncExitStack
from typing import Any

from toolrl.errors import InputError
from toolrl.runtime.faults import Patience
from toolrl.runtime.reaper import reaping
from toolrl.runtime.secrets import Secrets
from toolrl.runtime.workers.pool import LOAD_SECONDS, JobError, WorkerPool

DEFAULT_WORKERS = 32


class Resources:
    """Owns what must be closed when the command ends."""

    def __init__(self, patience: Patience | None = None) -> None:
        """Without `patience`, as in a dry run, nothing is waited for or tried again."""
        self.patience = patience
        self.stack = AsyncExitStack()
        self.secrets = Secrets()
        self.secrets.add_environment()
        self.notes: list[str] = []  # What was left out as the tools were opened.
        self._by_file: dict[tuple[str, int], WorkerPool] = {}

    @functools.cached_property
    def child_variables(self) -> dict[str, str]:
        """A process with these in its environment ends when toolrl does, however that happens."""
        return self.stack.enter_context(reaping())

    def workers(self, ref: str, size: int = DEFAULT_WORKERS) -> WorkerPool:
        pool = WorkerPool(ref, size, self.child_variables)
        self.stack.push_async_callback(pool.close)
        return pool

    def shared_workers(self, ref: str, size: int) -> WorkerPool:
        """One pool serves all the functions of a file."""
        if (key := (ref.rpartition(":")[0], size)) not in self._by_file:
            self._by_file[key] = self.workers(ref, size)
        return self._by_file[key].for_ref(ref)


async def inspect_ref(pool: WorkerPool, job: str) -> Any:
    """Ask a worker about the user's code at start-up, when a failure is the recipe's fault."""
    try:
        return await pool.run(job, LOAD_SECONDS)
    except JobError as error:
        raise InputError(Secrets().hide(f"{pool.ref.removesuffix(':')} can't be used: {error}")) from None
