"""The Chat Completions API: its request, its response and its stream."""

import json
import time
import uuid
from collections.abc import Iterator
from typing import Any, ClassVar

from pydantic import Field

from toolrl.endpoint.exchange import ApiError, Reply
from toolrl.endpoint.parameters import Parameters

Event = dict[str, Any]


class _Parameters(Parameters):
    only_as: ClassVar[dict[str, Any]] = {"n": 1, "logprobs": False, "top_logprobs": 0, "modalities": ["text"]}

    messages: list[dict[str, Any]]
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stop: str | list[str] = Field(default_factory=list)
    response_format: dict[str, Any] | None = None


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


def _usage(reply: Reply) -> dict[str, Any]:
    prompt, completion = len(reply.turn.prompt_ids), len(reply.turn.logprobs)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": reply.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": reply.turn.thinking_tokens},
    }


class ChatCompletion:
    """One request to `/v1/chat/completions`."""

    def __init__(self, body: Any, stored: dict[str, Any]) -> None:
        sent = self._sent = _Parameters.read(body)
        stop = tuple(filter(None, [sent.stop] if isinstance(sent.stop, str) else sent.stop))
        self.request = sent.request(
            sent.messages, sent.response_format, sent.max_completion_tokens or sent.max_tokens, stop
        )
        self.is_streamed, self._said = sent.stream, ""
        self._head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": sent.model}

    def whole(self, reply: Reply) -> dict[str, Any]:
        turn = reply.turn
        message: dict[str, Any] = {"role": "assistant", "content": turn.content or (None if turn.calls else "")}
        message |= {"reasoning_content": turn.reasoning} if turn.reasoning else {}
        message |= {"tool_calls": _calls(reply)} if turn.calls else {}
        choice = {"index": 0, "message": message, "finish_reason": _finish_reason(reply), "logprobs": None}
        return self._head | {"object": "chat.completion", "choices": [choice], "usage": _usage(reply)}

    def _chunk(self, delta: dict[str, Any], finish_reason: str | None = None) -> Event:
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason, "logprobs": None}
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
        yield from self.say(reply.turn.content[len(self._said) :])
        if not (self._said or reply.turn.calls):
            yield self._chunk({"content": ""})
        for index, call in enumerate(_calls(reply)):
            yield self._chunk({"tool_calls": [call | {"index": index}]})

    def end(self, reply: Reply) -> Iterator[Event]:
        yield self._chunk({}, _finish_reason(reply))
        if self._sent.stream_options.get("include_usage"):
            yield self._chunk({}) | {"choices": [], "usage": _usage(reply)}

    def fail(self, error: ApiError) -> Iterator[Event]:
        yield {"error": error.to_json()}

    def frame(self, event: Event) -> str:
        return f"data: {json.dumps(event)}\n\n"

    last_frame = "data: [DONE]\n\n"
