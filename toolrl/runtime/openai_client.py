"""A model at an OpenAI-compatible URL: a judge, a teacher, a played user or a baseline."""

import asyncio
import json
from collections.abc import Callable
from typing import Any, TypeVar

import tenacity
from pydantic import Field

from toolrl.errors import ToolError, describe
from toolrl.runtime.faults import Unavailable
from toolrl.runtime.http import checked_url, require_same_host
from toolrl.runtime.resources import Resources
from toolrl.settings import Section

T = TypeVar("T")
_HEADERS_SENT = {"host", "accept", "accept-encoding", "content-type", "content-length", "user-agent"}
# What to send instead, or nothing, to a server whose refusal names one of these.
_OTHER_NAMES = {"max_tokens": "max_completion_tokens", "top_p": None, "seed": None, "temperature": None}
# The error's code at OpenAI, its type in llama.cpp, and its parameter in vLLM.
_TOO_LONG = {"context_length_exceeded", "exceed_context_size_error", "input_tokens", "input_text"}
_ROOM_TO_REASON = 8192
_JUNK = (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError)
_ON_JUNK = tenacity.retry_if_exception_type(_JUNK)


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

    def __init__(self, message: str, status: int | None = None, is_too_long: bool = False) -> None:
        super().__init__(message)
        self.status = status
        self.is_too_long = is_too_long


class ServerError(Unavailable):
    """A 500, which this one request may have caused."""


class OutOfTokens(ToolError):
    """The model reasoned until its cap, and wrote nothing."""


class OpenAIClient:
    """Asks one endpoint for chat completions."""

    def __init__(self, endpoint: Endpoint, resources: Resources) -> None:
        import openai

        self._endpoint, self._secrets, self._model = endpoint, resources.secrets, endpoint.model
        url = self._secrets.fill(endpoint.url).rstrip("/").removesuffix("/chat/completions")
        home, key = checked_url(url, resources), self._secrets.fill(endpoint.api_key or "")

        async def restrict(request: Any) -> None:
            """The library would follow any redirect, and send what OPENAI_* variables hold to any server."""
            require_same_host(request.url, home)
            for name in request.headers.keys() - _HEADERS_SENT:
                del request.headers[name]
            request.headers.update({"Authorization": f"Bearer {key}"} if key else {})

        http = openai.DefaultAsyncHttpxClient(event_hooks={"request": [restrict]})
        self._client = openai.AsyncOpenAI(
            base_url=url, api_key="unused", timeout=endpoint.timeout, max_retries=endpoint.retries, http_client=http
        )
        resources.stack.push_async_callback(self._client.close)
        self._names: dict[str, str | None] = {}
        self._least_tokens = 0
        self._places, self._asking_name = asyncio.Semaphore(endpoint.concurrency), asyncio.Lock()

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
        names = dict(self._names)
        while True:
            body = body | {"max_tokens": max(body["max_tokens"], self._least_tokens)}
            sent = {name: value for key, value in body.items() if (name := names.get(key, key))}
            try:
                reply = await self._request("chat/completions", {"model": await self.model(), **sent}, read)
            except OutOfTokens:
                if (cap := body["max_tokens"]) >= _ROOM_TO_REASON:
                    raise ToolError(f"it spent all {cap:,} of its tokens reasoning. Raise its `max_tokens`") from None
                self._least_tokens = _ROOM_TO_REASON
            except Refused as error:
                named = [key for key in _OTHER_NAMES if key in sent and key in str(error)]
                if error.status not in (400, 422) or error.is_too_long or not named:
                    raise
                names[named[0]] = _OTHER_NAMES[named[0]]
            else:
                self._names |= names  # only now is it known that they were the trouble
                return reply

    async def _request(self, route: str, body: Any, read: Callable[[dict[str, Any]], T]) -> T:
        """The library retries what is busy, slow or unreachable. Junk is asked for again here."""
        import openai

        async def attempt() -> T:
            sent = self._client.post(route, cast_to=str, body=body) if body else self._client.get(route, cast_to=str)
            return read(json.loads(await sent))

        stop = tenacity.stop_after_attempt(self._endpoint.retries + 1)
        try:
            async with self._places:
                return await tenacity.AsyncRetrying(stop=stop, retry=_ON_JUNK, reraise=True)(attempt)
        except openai.APIStatusError as error:
            # Secrets go before the text is cut, as half of one would not be known.
            problem = f"HTTP {error.status_code}: {self._secrets.hide(error.response.text)[:300]}"
            if error.status_code in (408, 409, 429) or error.status_code >= 500:
                raise (ServerError if error.status_code == 500 else Unavailable)(problem) from None
            is_too_long = error.status_code == 413 or bool(
                {*map(str, (error.type, error.code, error.param))} & _TOO_LONG
            )
            raise Refused(problem, error.status_code, is_too_long) from None
        except openai.APITimeoutError:
            raise Unavailable(f"timed out after {self._endpoint.timeout:g} s") from None
        except openai.APIConnectionError as error:
            kind = Refused if isinstance(error.__cause__, ToolError) else Unavailable  # the first is a redirect
            raise kind(f"the request failed: {describe(error.__cause__ or error)}") from None
        except _JUNK as error:
            raise ToolError(f"its reply can't be read ({describe(error)[:200]})") from None


def require_words(reply: dict[str, Any]) -> None:
    choice = reply["choices"][0]
    said = (choice["message"].get("content") or "").rpartition("</think>")[2].partition("<think>")[0]
    if choice.get("finish_reason") == "length" and not (said.strip() or choice["message"].get("tool_calls")):
        raise OutOfTokens


def reply_text(reply: dict[str, Any]) -> str:
    """What it said, less any reasoning."""
    require_words(reply)
    if not (text := reply["choices"][0]["message"]["content"].rpartition("</think>")[2].strip()):
        raise ValueError("it is empty")
    return text
