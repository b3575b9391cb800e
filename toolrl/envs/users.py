"""A user who answers the model's replies: from a script, or played by another model."""

from collections.abc import Awaitable, Callable
from typing import Self

from pydantic import Field, model_validator

from toolrl.episode import Message, Task
from toolrl.runtime.resources import Resources
from toolrl.settings import Section, refuse
from toolrl.tasks.records import Record

User = Callable[[Task, list[Message]], Awaitable[str | None]]
"""Given what has been said since the task's prompt, the user's next words, or None when they are finished."""

_ROLE = (
    "You play a user who is talking to an assistant. Write only the user's next message. "
    "When the conversation is over, write {stop} and nothing else."
)


class UserSpec(Section):
    """Where the user's later messages come from."""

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
        self.require_one_of("script", "url")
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
        return await self._played(resources) if self.url else self._scripted

    async def _scripted(self, task: Task, said: list[Message]) -> str | None:
        remaining = self.lines(task)[_messages_sent(said) :]
        return remaining[0] if remaining else None

    async def _played(self, resources: Resources) -> User:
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
