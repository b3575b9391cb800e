"""What tools, rewards and worlds share while a command runs: workers, connections and secrets."""

import functools
import html
import os
import re
from contextlib import AsyncExitStack
from typing import Any, ClassVar
from urllib.parse import quote_plus

from toolrl.errors import InputError
from toolrl.runtime.reaper import reaping
from toolrl.runtime.workers.pool import LOAD_SECONDS, JobError, WorkerPool

VARIABLE = re.compile(r"\$\{([A-Za-z_]\w*)\}")
# Striking out a value such as "1" would garble every result, and hide nothing worth hiding.
_SHORTEST_SECRET = 4


@functools.cache
def _spellings(secret: str) -> re.Pattern[str]:
    """Any of its characters may come back escaped, as JSON, Python, a URL or HTML would have it, even twice over."""

    def spelled(character: str) -> str:
        code, units = ord(character), character.encode("utf-16-be", "surrogatepass").hex(" ", 2).split()
        encoded = [
            "".join(rf"%(?:25)?{byte:02x}" for byte in character.encode(errors="surrogateescape")),
            "".join(rf"\\{{1,4}}u{unit}" for unit in units),
            rf"\\{{1,4}}x{code:02x}|&#0*{code};|&#x0*{code:x};",
        ]
        named = {html.escape(character), quote_plus(character), character, repr(character)[1:-1].removeprefix("\\")}
        escapes = "" if character.isalnum() else r"\\{0,7}"
        plain = "|".join(map(re.escape, sorted(named, key=len, reverse=True)))
        return f"(?:(?i:{'|'.join(encoded)})|{escapes}(?:{plain}))"

    return re.compile("".join(map(spelled, secret)))


class Secrets:
    """`${VARIABLE}`s, which are filled in at the last moment and struck from results."""

    _names: ClassVar[dict[str, str]] = {}  # by value. Shared, so that the debug log hides any command's.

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
        self.add(value, name)
        return value

    def add(self, value: str, name: str) -> None:
        if len(value) >= _SHORTEST_SECRET:
            self._names[value] = name

    def hide(self, text: str) -> str:
        for value in sorted(self._names, key=len, reverse=True):
            text = _spellings(value).sub(f"${{{self._names[value]}}}", text)
        return text


DEFAULT_WORKERS = 32


class Resources:
    """Owns what must be closed when the command ends."""

    def __init__(self) -> None:
        self.stack = AsyncExitStack()
        self.secrets = Secrets()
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
        raise InputError(f"{pool.ref.removesuffix(':')} can't be used: {error}") from None
