"""A user who answers the model's replies: from a script, in Python, or played by another model."""

import functools
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from typing import Any, Self

from pydantic import Field, model_validator

from toolrl.episode import Message, Task
from toolrl.errors import InputError, suggest
from toolrl.runtime.resources import DEFAULT_WORKERS, Resources, inspect_ref
from toolrl.settings import Ref, Section, refuse
from toolrl.tasks.records import Record

Replier = Callable[[Task, list[Message]], Awaitable[str | None]]

_ROLE = (
    "You play a user who is talking to an assistant. Write only the user's next message. "
    "When the conversation is over, write {stop} and nothing else."
)


@dataclass(frozen=True)
class Speaker:
    """The user of one episode."""

    reply: Callable[[list[Message]], Awaitable[str | None]]
    """Given what has been said since the task's prompt, their next words, or None when they are finished."""
    finish: Callable[[], Awaitable[dict[str, Any] | None]] | None = None
    """Gives their public attributes."""


@dataclass(frozen=True)
class User:
    """Starts a speaker for each episode."""

    start: Callable[[Task], AbstractAsyncContextManager[Speaker]]
    capacity: int | None = None
    """How many episodes it can hold at once, if there is a limit."""

    @classmethod
    def without_state(cls, reply: Replier) -> "User":
        @asynccontextmanager
        async def start(task: Task) -> AsyncIterator[Speaker]:
            yield Speaker(functools.partial(reply, task))

        return cls(start)


class UserSpec(Section):
    """Where the user's later messages come from."""

    ref: Ref | None = None
    """Your class, `file.py:Name`, with one instance an episode and a method `reply(message)`."""
    workers: int = Field(DEFAULT_WORKERS, ge=1)
    """The most instances of it that run at once, each in its own process."""
    script: str | list[str] | None = None
    """The column with a task's later messages, or a list of templates over columns."""
    url: str | None = None
    """An OpenAI-compatible server whose model plays the user, such as `http://localhost:8000/v1`."""
    model: str | None = None
    """The model to ask that server for."""
    instructions: str = ""
    """Who the user is and what they want: a template over columns. The trained model never sees it."""
    api_key: str | None = None
    """A `${VARIABLE}` that holds the server's key."""
    stop: str = "[DONE]"
    """What that model writes to end the conversation."""
    max_messages: int = Field(3, ge=1)
    """The most messages that model sends."""
    max_tokens: int = Field(200, ge=1)
    temperature: float = Field(0.0, ge=0)
    timeout: float = Field(60.0, gt=0)
    """Seconds that one attempt at a message may take."""

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        self.require_one_of("script", "url", "ref")
        if self.url and not self.model:
            refuse("model", "name the model that plays the user")
        return self

    def lines(self, task: Task) -> list[str]:
        """What the script, or else the instructions, say for this task."""
        row = Record(task.columns, task.origin)
        if not isinstance(self.script, str):
            return [row.fill(line) for line in self.script or [self.instructions]]
        lines = row.get(self.script)
        return [str(line) for line in (lines if isinstance(lines, list) else [lines]) if line not in (None, "")]

    async def open(self, resources: Resources) -> User:
        if self.ref:
            return await self._in_python(self.ref, resources)
        return User.without_state(await self._played(resources) if self.url else self._scripted)

    async def _in_python(self, ref: str, resources: Resources) -> User:
        pool = resources.workers(ref, self.workers)
        await inspect_ref(pool, "check_user")

        @asynccontextmanager
        async def start(task: Task) -> AsyncIterator[Speaker]:
            async with pool.lease() as worker:
                await pool.set_up(worker, "start_episode", self.timeout, columns=task.columns)

                async def reply(said: list[Message]) -> str | None:
                    text = await worker.run("hear", self.timeout, message=said[-1]["content"])
                    return text and resources.secrets.hide(text)

                async def finish() -> dict[str, Any] | None:
                    return (await worker.run("end_episode", self.timeout, answer=None))["state"]

                yield Speaker(reply, finish)

        return User(start, self.workers)

    async def check_tasks(self, tasks: list[Task], resources: Resources) -> None:
        """Each task must have the columns that a script names, or that the class asks for."""
        required = await inspect_ref(resources.workers(self.ref, 1), "required_parameters") if self.ref else []
        for task in tasks:
            self.lines(task)
            if missing := next((name for name in required if name != "task" and name not in task.columns), None):
                hint = suggest(missing, ["task", *task.columns])
                raise InputError(f"{task.origin}: the user's class asks for `{missing}`, which this task lacks. {hint}")

    async def _scripted(self, task: Task, said: list[Message]) -> str | None:
        remaining = self.lines(task)[_messages_sent(said) :]
        return remaining[0] if remaining else None

    async def _played(self, resources: Resources) -> Replier:
        from toolrl.runtime.openai_client import Endpoint, OpenAIClient, reply_text

        endpoint = Endpoint(url=self.url or "", model=self.model, api_key=self.api_key, timeout=self.timeout, retries=2)
        server = OpenAIClient(endpoint, resources)

        async def reply(task: Task, said: list[Message]) -> str | None:
            if _messages_sent(said) >= self.max_messages:
                return None
            brief = f"{_ROLE.format(stop=self.stop)}\n\n{self.lines(task)[0]}\n\nYou began with: {task.prompt}"
            swapped = {"user": "assistant", "assistant": "user"}
            messages = [{"role": "system", "content": brief}] + [
                {"role": swapped[message["role"]], "content": message["content"]} for message in said
            ]
            body = {"messages": messages, "max_tokens": self.max_tokens, "temperature": self.temperature}
            text = await server.ask(body, reply_text)
            return None if self.stop in text else resources.secrets.hide(text)

        return reply


def _messages_sent(said: list[Message]) -> int:
    return sum(message["role"] == "user" for message in said)
