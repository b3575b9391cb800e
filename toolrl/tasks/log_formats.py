"""Reads a logged conversation, as OpenAI, Anthropic or ShareGPT would have it, into one shape."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from toolrl.episode import Message, ToolCall, Turn
from toolrl.workers.text import as_text

_ROLES = {"developer": "system", "human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
_ROLES |= dict.fromkeys(("function", "observation", "function_response", "tool_response"), "tool")
_CALL_ROLES = ("function_call", "tool_call")
_OTHER_CALL = re.compile(r"<functioncall>|<function=|\[TOOL_CALLS]|<\|python_tag\|>")
_NOT_SAID = ("thinking", "redacted_thinking", "reasoning", "tool_use", "tool_result")


class Unusable(Exception):
    """Its message is the reason, in the same words for every row that has it."""


@dataclass
class _Reader:
    """Calls wait for their results, which clients log in any order."""

    said: list[Message | Turn] = field(default_factory=list)
    _waiting: list[tuple[Any, ToolCall]] = field(default_factory=list)

    def speak(self, role: str, text: str) -> None:
        if self._waiting:
            raise Unusable("a call has no result, yet the conversation goes on")
        if text.strip():
            self.said.append({"role": role, "content": text.strip()})

    def act(self, text: str, calls: list[tuple[Any, ToolCall]]) -> None:
        if not (text.strip() or calls):
            return
        last = self.said[-1] if self.said else None
        if not isinstance(last, Turn) or any(call.result is not None for call in last.calls):
            self.speak("assistant", "")
            self.said.append(last := Turn(""))
        last.content = f"{last.content}\n{text.strip()}".strip()  # some clients log a turn as several messages
        last.calls += [call for _, call in calls]
        self._waiting += calls

    def answer(self, call_id: Any, name: Any, text: str) -> None:
        by_id = [n for n, (own, _) in enumerate(self._waiting) if own == call_id is not None]
        loose = [n for n, (own, _) in enumerate(self._waiting) if own is None or call_id is None]
        if not (places := by_id or [n for n in loose if self._waiting[n][1].name == name] or loose):
            raise Unusable("a tool result answers no call")
        self._waiting.pop(places[0])[1].result = text


def decoded(value: Any, problem: str) -> Any:
    """What a client logged as JSON inside JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise Unusable(problem) from None


def text_of(content: Any) -> str:
    if not isinstance(content, list):
        return "" if content is None else as_text(content)
    texts = []
    for part in content:
        if isinstance(part, dict) and part.get("type") in _NOT_SAID:
            continue
        if isinstance(text := part.get("text", part.get("refusal")) if isinstance(part, dict) else part, str):
            texts.append(text)
        elif not isinstance(part, dict) or "type" not in part:
            return as_text(content)  # a result that is a list
        else:
            raise Unusable("a message holds an image or something else that is not text")
    return "\n".join(texts)


def _call(value: Any) -> tuple[Any, ToolCall]:
    function = value.get("function", value) if isinstance(value, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
        raise Unusable("a call has no name")
    arguments = function.get("arguments", function.get("input", function.get("parameters")))
    arguments = decoded(arguments or {}, "a call's arguments are not valid JSON")
    if not isinstance(arguments, dict):
        raise Unusable("a call's arguments are not an object")
    return value.get("id"), ToolCall(function["name"], arguments)


def tagged(tag: str, text: str) -> tuple[str, list[str]]:
    """The text outside a tag, and each one's inside."""
    outside, *pieces = text.split(f"<{tag}>")
    parts = [piece.partition(f"</{tag}>") for piece in pieces]
    return outside + "".join(after for _, _, after in parts), [inside.strip() for inside, _, _ in parts]


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _read_assistant(reader: _Reader, message: dict[str, Any], content: Any) -> None:
    problem = "a call is not valid JSON"
    text, written = tagged("tool_call", text_of(content).split("</think>", 1)[-1])
    if _OTHER_CALL.search(text):
        raise Unusable("a call is written in a format that can't be read")
    blocks = [part for part in listed(content) if isinstance(part, dict) and part.get("type") == "tool_use"]
    stated = listed(decoded(message.get("tool_calls") or message.get("function_call") or None, problem))
    reader.act(text, [_call(each) for each in (*stated, *blocks, *(decoded(each, problem) for each in written))])


def _read_message(reader: _Reader, message: Any) -> None:
    if not isinstance(message, dict) or not isinstance(role := message.get("role", message.get("from")), str):
        raise Unusable("a message has no role")
    role, content = _ROLES.get(role.lower(), role.lower()), message.get("content", message.get("value"))
    if role == "assistant":
        _read_assistant(reader, message, content)
    elif role in _CALL_ROLES:
        reader.act("", [_call(each) for each in listed(decoded(content, "a call is not valid JSON"))])
    elif role == "tool":
        text = text_of(content)
        for each in tagged("tool_response", text)[1] if text.lstrip().startswith("<tool_response>") else [text]:
            reader.answer(message.get("tool_call_id"), message.get("name"), each)
    elif role in ("system", "user"):
        results = [part for part in listed(content) if isinstance(part, dict) and part.get("type") == "tool_result"]
        for result in results:
            reader.answer(result.get("tool_use_id"), None, text_of(result.get("content")))
        if (text := text_of(content)).strip() or not results:
            reader.speak(role, text)
    else:
        raise Unusable(f"a message has the unknown role `{role[:30]}`")


def read_conversation(messages: Any) -> list[Message | Turn]:
    """System and user messages, and the assistant's turns with each call's result. The last calls may lack theirs."""
    messages, reader = decoded(messages, "the messages are not valid JSON"), _Reader()
    if not isinstance(messages, list):
        raise Unusable("the messages are not a list")
    for message in messages:
        _read_message(reader, message)
    return reader.said
