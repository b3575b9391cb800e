"""Recognises a request that goes on from an earlier reply, so that its prompt can keep that reply's very tokens."""

import hashlib
import json
from typing import Any, Generic, TypeVar

from toolrl.episode import ChatRequest, Message, Turn

T = TypeVar("T")


def gist(message: Message) -> str:
    """What a client must keep of a message. It may drop reasoning, reorder keys, or write 1.0 as JavaScript does."""
    calls = [call["function"] for call in message.get("tool_calls", ())]
    alike = json.loads(json.dumps(calls, default=str), parse_float=lambda text: _whole(float(text)))
    text = message["content"].strip() if message["role"] == "assistant" else message["content"]
    return json.dumps([message["role"], text, message.get("tool_call_id"), alike], sort_keys=True)


def _whole(number: float) -> int | float:
    return int(number) if number.is_integer() else number


def _key(request: ChatRequest, messages: list[Message]) -> bytes:
    parts: list[Any] = [request.tools, request.schema, *map(gist, messages)]
    return hashlib.sha256(json.dumps(parts).encode()).digest()


class Histories(Generic[T]):
    """A value for each of the latest `most` conversations that end in a reply of ours."""

    def __init__(self, most: int = 1000) -> None:
        self._values: dict[bytes, T] = {}
        self._most = most

    def remember(self, request: ChatRequest, reply: Turn, value: T) -> None:
        key = _key(request, [*request.messages, reply.to_message()])
        self._values.pop(key, None)
        self._values[key] = value
        if len(self._values) > self._most:
            del self._values[next(iter(self._values))]

    def find(self, request: ChatRequest) -> tuple[T, list[Message]] | None:
        """The value for the request's history, and the results and user's messages that it adds to that."""
        messages = request.messages
        end = max((n + 1 for n, each in enumerate(messages) if each["role"] in ("assistant", "system")), default=0)
        key = _key(request, messages[:end])
        return (self._values[key], messages[end:]) if key in self._values and messages[end:] else None
