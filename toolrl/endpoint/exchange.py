"""What passes between the HTTP side of the endpoint and whatever answers it."""

import asyncio
import base64
import hashlib
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from toolrl.episode import ChatRequest, Message, Turn

URL_VARIABLES = ("OPENAI_BASE_URL", "OPENAI_API_BASE")
"""Where agents look for the endpoint. LlamaIndex and LiteLLM read the second."""
ANSWERED_BY = "x-toolrl-answered-by"
CONFIDENCE = "x-toolrl-confidence"


class ApiError(Exception):
    """A refusal, which the client gets in OpenAI's form."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.param = param
        self.code = code
        self.status = status

    def to_json(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"message": str(self), "type": kind, "param": self.param, "code": self.code}


@dataclass(frozen=True)
class Reply:
    """A turn on its way to the client."""

    turn: Turn
    name: str
    """What its calls' ids are made from. Some agents quote those, so a seeded run must give the same ones."""
    cached_tokens: int = 0
    logprobs: list[dict[str, Any]] | None = None
    """For each token, as both APIs write it."""
    confidence: float | None = None

    def call_id(self, position: int) -> str:
        return "call_" + base64.b32encode(hashlib.sha256(f"{self.name} {position}".encode()).digest())[:12].decode()


@dataclass(frozen=True)
class Answered:
    """A request that has had its answer. After an error, or a request that toolrl can't read, only `by` is known."""

    by: Literal["model", "fallback"]
    request: ChatRequest | None = None
    message: Message | None = None
    is_cut_off: bool = False
    confidence: float | None = None


@dataclass
class Exchange:
    """One request, from its arrival until the client has the reply or has gone."""

    request: ChatRequest
    is_retry: bool = False  # The client says that an earlier attempt failed.
    events: asyncio.Queue[str | Reply | ApiError] = field(default_factory=asyncio.Queue)
    """Any pieces of the reply's text, and then the reply or a refusal. The first event starts the response."""
    received: asyncio.Future[bool] = field(default_factory=asyncio.Future)
    """Whether the client was still there at the end of the reply."""


class Backend(Protocol):
    """Answers the requests of one key."""

    stored: dict[str, Any]
    """What the Responses API lets a later request refer to, by id."""
    linger: float
    """Seconds to hold back the end of a stream, so that a client that has dropped it is noticed."""
    why_no_logprobs: str | None

    def submit(self, exchange: Exchange) -> None: ...

    def refused(self, error: ApiError) -> None:
        """A request could not be read."""
