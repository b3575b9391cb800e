"""What tools, rewards and worlds share while a command runs: workers, connections and secrets."""

import json
import os
import re
from contextlib import AsyncExitStack
from typing import Any, ClassVar
from urllib.parse import quote, quote_plus

from toolrl.errors import InputError
from toolrl.runtime.workers.pool import LOAD_SECONDS, JobError, WorkerPool

VARIABLE = re.compile(r"\$\{([A-Za-z_]\w*)\}")
# Striking out a value such as "1" would garble every result, and hide nothing worth hiding.
_SHORTEST_SECRET = 4


class Secrets:
    """`${VARIABLE}`s, which are filled in at the last moment and struck from results."""

    _names: ClassVar[dict[str, str]] = {}  # shared, so that the debug log hides what any command has filled in

    def fill(self, text: str) -> str:
        return VARIABLE.sub(lambda match: self._value(match[1]), text)

    def fill_values(self, value: Any) -> Any:
        """Fill in every text inside a mapping or a list."""
        if isinstance(value, dict):
            return {key: self.fill_values(member) for key, member in value.items()}
        if isinstance(value, list):
            return [self.fill_values(member) for member in value]
        return self.fill(value) if isinstance(value, str) else value

    def _value(self, name: str) -> str:
        value = os.environ.get(name)
        if not value:
            raise InputError(f"The recipe uses ${{{name}}}, which is not set. Run: export {name}=...")
        if len(value) >= _SHORTEST_SECRET:
            spellings = (value, quote(value, safe=""), quote(value), quote_plus(value), json.dumps(value)[1:-1])
            self._names.update(dict.fromkeys((*spellings, repr(value)[1:-1]), name))
        return value

    def hide(self, text: str) -> str:
        for spelling in sorted(self._names, key=len, reverse=True):
            text = text.replace(spelling, f"${{{self._names[spelling]}}}")
        return text


DEFAULT_WORKERS = 32


class Resources:
    """Owns what must be closed when the command ends."""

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
