"""The Chat Completions API: its request, its response and its stream."""

import json
import time
import uuid
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar

from pydantic import Field

from toolrl.endpoint.exchange import ApiError, Reply
from toolrl.endpoint.parameters import Parameters, plain_messages
from toolrl.episode import Message

Event = dict[str, Any]


class _Parameters(Parameters):
    only_as: ClassVar[dict[str, Any]] = {"n": 1, "modalities": ["text"]}

    messages: list[dict[str, Any]]
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stop: str | list[str] = Field(default_factory=list)
    response_format: dict[str, Any] | None = None
    logprobs: bool = False


def _calls(reply: Reply) -> list[dict[str, Any]]:
    return [
        {
            "id": reply.call_id(position),
            "type": "function",
            "function": {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)},
        }
        for position, call in enumerate(reply.turn.calls)
    ]


def _finish_reason(reply: Reply) -> str:
    return "length" if reply.turn.cut_off else "tool_calls" if reply.turn.calls else "stop"


def _logprobs(reply: Reply) -> dict[str, Any] | None:
    return None if reply.logprobs is None else {"content": reply.logprobs, "refusal": None}


def _joined(events: list[Event]) -> tuple[Message, str | None]:
    """A stream's first choice, and its finish reason."""
    choices = [choice for event in events for choice in event.get("choices") or () if not choice.get("index")]
    deltas = [choice.get("delta") or {} for choice in choices]
    calls: dict[int, dict[str, str]] = defaultdict(lambda: {"name": "", "arguments": ""})
    for piece in (piece for delta in deltas for piece in delta.get("tool_calls") or ()):
        for key, so_far in calls[piece.get("index", 0)].items():
            calls[piece.get("index", 0)][key] = so_far + ((piece.get("function") or {}).get(key) or "")
    message = {
        "role": "assistant",
        "content": "".join(delta.get("content") or delta.get("refusal") or "" for delta in deltas),
        "tool_calls": [{"function": function} for function in calls.values()],
    }
    return message, next(filter(None, (choice.get("finish_reason") for choice in choices)), None)


def _usage(reply: Reply) -> dict[str, Any]:
    prompt = len(reply.turn.prompt_ids)
    completion = len(reply.turn.logprobs)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": reply.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": reply.turn.thinking_tokens},
    }


class ChatCompletion:
    """One request to `/v1/chat/completions`."""

    path = "/chat/completions"
    logprobs_parameter = "logprobs"

    def __init__(self, body: Any, stored: dict[str, Any]) -> None:
        sent = self._sent = _Parameters.read(body)
        stop = tuple(filter(None, [sent.stop] if isinstance(sent.stop, str) else sent.stop))
        if sent.top_logprobs and not sent.logprobs:
            raise ApiError("`top_logprobs` needs `logprobs: true`.", "top_logprobs")
        request = sent.request(sent.messages, sent.response_format, sent.max_completion_tokens or sent.max_tokens, stop)
        self.request = replace(request, top_logprobs=sent.top_logprobs if sent.logprobs else None)
        self.is_streamed = sent.stream
        self._said = ""
        self._head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": sent.model}

    def whole(self, reply: Reply) -> dict[str, Any]:
        turn = reply.turn
        message: dict[str, Any] = {"role": "assistant", "content": turn.content or (None if turn.calls else "")}
        message |= {"reasoning_content": turn.reasoning} if turn.reasoning else {}
        message |= {"tool_calls": _calls(reply)} if turn.calls else {}
        choice = {"index": 0, "message": message, "finish_reason": _finish_reason(reply), "logprobs": _logprobs(reply)}
        return self._head | {"object": "chat.completion", "choices": [choice], "usage": _usage(reply)}

    def _chunk(self, delta: dict[str, Any], finish_reason: str | None = None, logprobs: Any = None) -> Event:
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason, "logprobs": logprobs}
        return self._head | {"object": "chat.completion.chunk", "choices": [choice]}

    def begin(self) -> Iterator[Event]:
        yield self._chunk({"role": "assistant"})

    def say(self, text: str) -> Iterator[Event]:
        self._said += text
        if text:
            yield self._chunk({"content": text})

    def rest(self, reply: Reply) -> Iterator[Event]:
        if reply.turn.reasoning:
            yield self._chunk({"reasoning_content": reply.turn.reasoning})
        text = reply.turn.content[len(self._said) :]
        deltas: list[Event] = [{"content": text}] if text or not (self._said or reply.turn.calls) else []
        deltas += [{"tool_calls": [call | {"index": index}]} for index, call in enumerate(_calls(reply))]
        for number, delta in enumerate(deltas):  # with log-probabilities, nothing has been said before
            yield self._chunk(delta, logprobs=None if number else _logprobs(reply))

    def end(self, reply: Reply) -> Iterator[Event]:
        yield self._chunk({}, _finish_reason(reply))
        if self._sent.stream_options.get("include_usage"):
            yield self._chunk({}) | {"choices": [], "usage": _usage(reply)}

    def fail(self, error: ApiError) -> Iterator[Event]:
        yield {"error": error.to_json()}

    def frame(self, event: Event) -> str:
        return f"data: {json.dumps(event)}\n\n"

    last_frame = "data: [DONE]\n\n"

    # For the fallback.

    @staticmethod
    def for_fallback(body: dict[str, Any], stored: dict[str, Any]) -> dict[str, Any]:
        return {}

    @staticmethod
    def is_last(event: Event) -> bool:
        return any(isinstance(choice, dict) and choice.get("finish_reason") for choice in event.get("choices") or ())

    @staticmethod
    def error_frame(error: ApiError) -> str:
        return f"data: {json.dumps({'error': error.to_json()})}\n\n"

    def read_answer(self, parts: list[Event]) -> tuple[Message, bool]:
        """The fallback's message, from its body or its events, and whether that was cut off."""
        first = (parts[0].get("choices") or [{}])[0]
        message, reason = (first["message"], first.get("finish_reason")) if "message" in first else _joined(parts)
        message = message | {"content": message.get("content") or message.get("refusal")}
        return plain_messages([message])[0], reason in ("length", "content_filter")
