"""The Responses API: its request, its response and its stream."""

import itertools
import json
import time
import uuid
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar, Literal

from pydantic import Field

from toolrl.endpoint.exchange import ApiError, Reply
from toolrl.endpoint.parameters import Parameters, plain_messages, unsupported
from toolrl.episode import Message

Item = dict[str, Any]
Event = dict[str, Any]
_MOST_STORED = 2000


class _Parameters(Parameters):
    only_as: ClassVar[dict[str, Any]] = {"background": False}

    input: str | list[dict[str, Any]] = Field(default_factory=list)
    instructions: str = ""
    max_output_tokens: int | None = Field(None, ge=1)
    previous_response_id: str | None = None
    text: dict[str, Any] = Field(default_factory=dict)
    truncation: Literal["auto", "disabled"] = "disabled"
    max_tool_calls: int | None = Field(None, ge=1)  # It counts only built-in tools, and there are none.
    include: list[str] = Field(default_factory=list)


def _recall(stored: dict[str, Any], name: Any, kind: type, param: str) -> Any:
    if not isinstance(found := stored.get(str(name)), kind):
        raise ApiError(f"`{str(name)[:80]}` is not stored here.", param, "previous_response_not_found")
    return found


def _as_messages(items: list[Item]) -> list[Message]:
    """An assistant's turn is several items: its reasoning, its text and each call."""
    messages: list[Message] = []

    def own_turn(*lacking: str) -> Message:
        if not messages or messages[-1]["role"] != "assistant" or any(map(messages[-1].get, lacking)):
            messages.append({"role": "assistant"})
        return messages[-1]

    for item in items:
        kind = item.get("type") or "message"
        if kind == "message" and item.get("role") == "assistant":
            own_turn("content")["content"] = item.get("content")
        elif kind == "message" and item.get("role") != "tool":
            messages.append({"role": item.get("role"), "content": item.get("content")})
        elif kind == "function_call":
            own_turn().setdefault("tool_calls", []).append({"id": item.get("call_id"), "function": item})
        elif kind == "function_call_output":
            messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": item.get("output")})
        elif kind == "reasoning":
            parts = item["content"] if isinstance(item.get("content"), list) else []
            thought = "\n".join(str(part.get("text")) for part in parts if isinstance(part, dict))
            own_turn("content", "tool_calls")["reasoning_content"] = thought
        else:
            raise unsupported("input", f"It holds a `{str(kind)[:40]}`, which is not text, a call or its result.")
    return messages


def _text_part(text: str, logprobs: Any = None) -> dict[str, Any]:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs or []}


def _without_id(item: Item) -> Item:
    return {key: value for key, value in item.items() if key != "id"}


class Response:
    """One request to `/v1/responses`."""

    path = "/responses"
    logprobs_parameter = "include"

    def __init__(self, body: Any, stored: dict[str, Any]) -> None:
        sent = self._sent = _Parameters.read(body)
        items = [{"role": "user", "content": sent.input}] if isinstance(sent.input, str) else sent.input
        earlier = sent.previous_response_id and _recall(stored, sent.previous_response_id, list, "previous_response_id")
        self._items: list[Item] = [
            *(earlier or ()),
            *(_recall(stored, i.get("id"), dict, "input") if i.get("type") == "item_reference" else i for i in items),
        ]
        messages = [{"role": "system", "content": sent.instructions}, *_as_messages(self._items)]
        request = sent.request(messages, sent.text.get("format"), sent.max_output_tokens)
        wants_logprobs = "message.output_text.logprobs" in sent.include or sent.top_logprobs
        top_logprobs = sent.top_logprobs if wants_logprobs else None
        self.request = replace(request, truncates=sent.truncation == "auto", top_logprobs=top_logprobs)
        self.is_streamed = sent.stream
        self._stored = stored
        self._said = ""
        self._name = uuid.uuid4().hex
        self._created = int(time.time())
        self._numbers = itertools.count()

    def _message(self, text: str, status: str = "completed", logprobs: Any = None) -> Item:
        head = {"type": "message", "id": f"msg_{self._name}", "role": "assistant"}
        return head | {"status": status, "content": [_text_part(text, logprobs)]}

    def _output(self, reply: Reply) -> list[Item]:
        turn = reply.turn
        items: list[Item] = []
        if turn.content or not turn.calls:
            items.append(self._message(turn.content, "incomplete" if turn.cut_off else "completed", reply.logprobs))
        if turn.reasoning:  # a stream keeps the place that it has given to the text
            content = [{"type": "reasoning_text", "text": turn.reasoning}]
            thought = {"type": "reasoning", "id": f"rs_{self._name}", "summary": [], "content": content}
            items.insert(bool(self._said), thought)
        for n, call in enumerate(turn.calls):
            head = {"type": "function_call", "id": f"fc_{self._name}{n}", "call_id": reply.call_id(n)}
            arguments = json.dumps(call.arguments, ensure_ascii=False)
            items.append(head | {"name": call.name, "arguments": arguments, "status": "completed"})
        return items

    def _response(self, status: str) -> dict[str, Any]:
        echoed = {"model", "tool_choice", "parallel_tool_calls", "temperature", "top_p", "max_output_tokens"}
        functions = [tool["function"] for tool in self.request.tools]
        return self._sent.model_dump(include={*echoed, "previous_response_id", "truncation", "max_tool_calls"}) | {
            "id": f"resp_{self._name}",
            "object": "response",
            "created_at": self._created,
            "status": status,
            "instructions": self._sent.instructions or None,
            "tools": [
                {"type": "function", "strict": each["name"] in self.request.strict, **each} for each in functions
            ],
            "text": {"format": {"type": "text"}} | self._sent.text,
            "output": [],
            **dict.fromkeys(("error", "incomplete_details", "usage")),
        }

    def _store(self, name: str, output: list[Item]) -> None:
        if self._sent.store:
            self._stored |= {item["id"]: item for item in output if "id" in item} | {name: [*self._items, *output]}
            for oldest in list(self._stored)[:-_MOST_STORED]:
                del self._stored[oldest]

    def whole(self, reply: Reply) -> dict[str, Any]:
        turn = reply.turn
        output = self._output(reply)
        self._store(f"resp_{self._name}", output)
        usage = {
            "input_tokens": len(turn.prompt_ids),
            "output_tokens": len(turn.logprobs),
            "total_tokens": len(turn.prompt_ids) + len(turn.logprobs),
            "input_tokens_details": {"cached_tokens": reply.cached_tokens, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": turn.thinking_tokens},
        }
        found = self._response("incomplete" if turn.cut_off else "completed") | {"output": output, "usage": usage}
        return found | ({"incomplete_details": {"reason": "max_output_tokens"}} if turn.cut_off else {})

    def _of_the_text(self, kind: str, index: int, **fields: Any) -> Event:
        place = {"item_id": f"msg_{self._name}", "output_index": index, "content_index": 0}
        return {"type": f"response.{kind}", **place, **fields}

    def _text(self, text: str, index: int, opens: bool, logprobs: Any = None) -> Iterator[Event]:
        if opens:
            item: Item = self._message("", "in_progress") | {"content": []}
            yield {"type": "response.output_item.added", "output_index": index, "item": item}
            yield self._of_the_text("content_part.added", index, part=_text_part(""))
        if text:
            yield self._of_the_text("output_text.delta", index, delta=text, logprobs=logprobs or [])

    def begin(self) -> Iterator[Event]:
        for kind in ("created", "in_progress"):
            yield {"type": f"response.{kind}", "response": self._response("in_progress")}

    def say(self, text: str) -> Iterator[Event]:
        if text:
            yield from self._text(text, 0, opens=not self._said)
        self._said += text

    def rest(self, reply: Reply) -> Iterator[Event]:
        for index, item in enumerate(self._output(reply)):
            added = {"type": "response.output_item.added", "output_index": index}
            if item["type"] == "message":
                yield from self._text(reply.turn.content[len(self._said) :], index, not self._said, reply.logprobs)
                yield self._of_the_text(
                    "output_text.done", index, text=reply.turn.content, logprobs=reply.logprobs or []
                )
                yield self._of_the_text("content_part.done", index, part=item["content"][0])
            elif item["type"] == "function_call":
                place = {"item_id": item["id"], "output_index": index}
                yield added | {"item": item | {"arguments": "", "status": "in_progress"}}
                yield {"type": "response.function_call_arguments.delta", **place, "delta": item["arguments"]}
                done = {"name": item["name"], "arguments": item["arguments"]}
                yield {"type": "response.function_call_arguments.done", **place, **done}
            else:
                place = {"item_id": item["id"], "output_index": index, "content_index": 0}
                yield added | {"item": item | {"content": []}}
                yield {"type": "response.reasoning_text.delta", **place, "delta": reply.turn.reasoning}
                yield {"type": "response.reasoning_text.done", **place, "text": reply.turn.reasoning}
            yield {"type": "response.output_item.done", "output_index": index, "item": item}

    def end(self, reply: Reply) -> Iterator[Event]:
        response = self.whole(reply)
        yield {"type": f"response.{response['status']}", "response": response}

    def fail(self, error: ApiError) -> Iterator[Event]:
        """Clients raise on the `error` member, and the flat ones are the documented event."""
        yield error.to_json() | {"type": "error", "error": error.to_json()}

    def frame(self, event: Event) -> str:
        return f"event: {event['type']}\ndata: {json.dumps(event | {'sequence_number': next(self._numbers)})}\n\n"

    last_frame = ""

    # For the fallback.

    @staticmethod
    def for_fallback(body: dict[str, Any], stored: dict[str, Any]) -> dict[str, Any]:
        """It has never heard of the model's own responses, so what a request refers to here is written out."""
        sent = body.get("input") or []
        items = [{"role": "user", "content": sent}] if isinstance(sent, str) else sent
        if not (isinstance(items, list) and all(isinstance(item, dict) for item in items)):
            return {}
        earlier = stored.get(str(body.get("previous_response_id")))
        referred = [stored.get(str(item.get("id"))) if item.get("type") == "item_reference" else None for item in items]
        if not isinstance(earlier, list) and not any(referred):
            return {}
        own = [_without_id(found) if found else item for item, found in zip(items, referred, strict=True)]
        if not isinstance(earlier, list):
            return {"input": own}
        recalled = [_without_id(item) for item in earlier if item.get("type") != "reasoning"]
        return {"previous_response_id": None, "input": [*recalled, *own]}

    @staticmethod
    def is_last(event: Event) -> bool:
        return event.get("type") in ("response.completed", "response.incomplete", "response.failed")

    @staticmethod
    def error_frame(error: ApiError) -> str:
        event = error.to_json() | {"type": "error", "error": error.to_json()}
        return f"event: error\ndata: {json.dumps(event)}\n\n"

    def read_answer(self, parts: list[Event]) -> tuple[Message, bool]:
        """The fallback's message, and whether that was cut off. It is stored, so that the model may go on from it."""
        response = next((event["response"] for event in parts if self.is_last(event)), parts[0])
        messages = plain_messages(_as_messages(response["output"]))
        self._store(response["id"], response["output"])
        return messages[-1], response.get("status", "completed") != "completed"
