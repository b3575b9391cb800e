"""A model at an OpenAI-compatible URL: a judge, a teacher, a played user or a baseline."""

import asyncio
import json
from collections.abc import Callable
from typing import Any, TypeVar

from pydantic import Field

from toolrl.errors import ToolError, describe
from toolrl.runtime.http import WORTH_RETRYING, WebClient
from toolrl.runtime.resources import Resources
from toolrl.settings import Section

T = TypeVar("T")
_FIRST_BACKOFF = 0.25
# What to send instead, or nothing, to a server that says it doesn't support one of these.
_OTHER_NAMES = {"max_tokens": "max_completion_tokens", "top_p": None, "seed": None}
_JUNK = (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError)


class Endpoint(Section):
    """A model at an OpenAI-compatible URL."""

    shorthand = "url"

    url: str
    """Such as `http://localhost:8000/v1`."""
    model: str | None = None
    """The model to ask for. It can be left out if the server has only one."""
    api_key: str | None = None
    """A `${VARIABLE}` that holds the server's key."""
    timeout: float = Field(120.0, gt=0)
    """Seconds that one attempt may take."""
    retries: int = Field(4, ge=0, le=20)
    """Further attempts after a time-out, a busy or failing server, or a reply that can't be read."""
    concurrency: int = Field(16, ge=1)
    """The most requests at once."""


class Refused(ToolError):
    """The server won't take this request, so sending it again is no use."""


class OpenAIClient:
    """Asks one endpoint for chat completions."""

    def __init__(self, endpoint: Endpoint, web: WebClient, url: str, headers: dict[str, str]) -> None:
        self._endpoint, self._web, self._url, self._headers = endpoint, web, url, headers
        self._model = endpoint.model
        self._names: dict[str, str | None] = {}
        self._places, self._asking_name = asyncio.Semaphore(endpoint.concurrency), asyncio.Lock()

    @classmethod
    async def open(cls, endpoint: Endpoint, resources: Resources) -> "OpenAIClient":
        fill = resources.secrets.fill
        url = fill(endpoint.url).rstrip("/").removesuffix("/chat/completions")
        headers = {"Authorization": f"Bearer {fill(endpoint.api_key)}"} if endpoint.api_key else {}
        return cls(endpoint, await WebClient.open(resources, url, endpoint.timeout, retries=0), url, headers)

    async def model(self) -> str:
        async with self._asking_name:
            if self._model is None:
                names = await self._request("models", None, lambda reply: [str(each["id"]) for each in reply["data"]])
                if len(names) != 1:
                    raise Refused(f"name the model, as the server has {len(names)}: {', '.join(names[:5])}")
                self._model = names[0]
        return self._model

    async def ask(self, body: dict[str, Any], read: Callable[[dict[str, Any]], T]) -> T:
        """`read` takes the server's reply. If it raises, the reply is junk and another is asked for."""
        while True:
            sent = {name: value for key, value in body.items() if (name := self._names.get(key, key))}
            try:
                return await self._request("chat/completions", {"model": await self.model(), **sent}, read)
            except Refused as error:
                named = [key for key in _OTHER_NAMES if key in sent and key in str(error)]
                if not (named and "support" in str(error).lower()):
                    raise
                self._names[named[0]] = _OTHER_NAMES[named[0]]

    async def _request(self, route: str, body: Any, read: Callable[[dict[str, Any]], T]) -> T:
        method = "GET" if body is None else "POST"
        async with self._places:
            for attempt in range(self._endpoint.retries + 1):
                await asyncio.sleep(attempt and _FIRST_BACKOFF * 2 ** min(attempt - 1, 6))
                try:
                    reply = await self._web.send(method, f"{self._url}/{route}", self._headers, body, repeatable=True)
                except ToolError as error:
                    problem = str(error)
                    continue
                problem = self._web.summary(reply)
                if reply.status < 300:
                    try:
                        return read(json.loads(reply.text))
                    except _JUNK as error:
                        problem = f"its reply can't be read ({describe(error)[:200]})"
                elif reply.status not in WORTH_RETRYING:
                    raise Refused(problem)
        raise ToolError(problem)


def reply_text(reply: dict[str, Any]) -> str:
    return reply["choices"][0]["message"]["content"].strip()
