"""Reads a logged conversation's messages, in any client's shape, as turns with their calls and results."""

import contextlib
import json
import re
from dataclasses import dataclass, field
from typing import Any

from toolrl.episode import Message, ToolCall, Turn
from toolrl.runtime.workers.jobs import as_text
from toolrl.tasks.function_calls import arguments_of
from toolrl.tasks.python_calls import CALLS_START, read_calls, read_literal

_ROLES = {"developer": "system", "human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
_ROLES |= dict.fromkeys(("function", "observation", "function_response", "tool_response"), "tool")
_CALL_ROLES = ("function_call", "tool_call")
_OTHER_CALL = re.compile(r"<functioncall>|<function=|\[TOOL_CALLS]|<\|python_tag\|>")
_NOT_SAID = ("thinking", "redacted_thinking", "reasoning", "tool_use", "tool_call", "tool_result")


class Unusable(Exception):
    """Its message is the reason, in the same words for every row that has it."""


@dataclass
class Conversation:
    """What has been said so far. Calls wait for their results, which clients log in any order."""

    said: list[Message | Turn] = field(default_factory=list)
    context: set[int] = field(default_factory=set)
    """The ids of turns that are not to be imitated."""
    _waiting: list[tuple[Any, ToolCall]] = field(default_factory=list)

    def speak(self, role: str, text: str) -> None:
        if self._waiting:
            raise Unusable("a call has no result, yet the conversation goes on")
        if text.strip():
            self.said.append({"role": role, "content": text.strip()})

    def act(self, text: str, calls: list[tuple[Any, ToolCall]], is_target: bool = True) -> None:
        if not (text.strip() or calls):
            return
        last = self.said[-1] if self.said else None
        if not isinstance(last, Turn) or any(call.result is not None for call in last.calls):
            self.speak("assistant", "")
            self.said.append(last := Turn(""))
        last.content = f"{last.content}\n{text.strip()}".strip()  # some clients log a turn as several messages
        last.calls += [call for _, call in calls]
        self._waiting += calls
        self.context |= set() if is_target else {id(last)}

    def answer_all(self, text: str) -> bool:
        """One message may hold the results of several calls, as a list of `{name, results}`."""
        with contextlib.suppress(Unusable):
            results = decoded(text, "") if len(self._waiting) > 1 and text.lstrip()[:1] == "[" else ()
            if [isinstance(each, dict) and each.get("name") for each in results] == [c.name for _, c in self._waiting]:
                for each in results:
                    self.answer(None, each["name"], as_text(each.get("results", each)))
                return bool(results)
        return False

    def answer(self, call_id: Any, name: Any, text: str) -> None:
        by_id = [n for n, (own, _) in enumerate(self._waiting) if own == call_id is not None]
        loose = [n for n, (own, _) in enumerate(self._waiting) if own is None or call_id is None]
        if not (places := by_id or [n for n in loose if self._waiting[n][1].name == name] or loose):
            raise Unusable("a tool result answers no call")
        self._waiting.pop(places[0])[1].result = text


def decoded(value: Any, problem: str) -> Any:
    """What a client logged as JSON, or as a Python literal, inside JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        with contextlib.suppress(ValueError):
            return read_literal(value)
        raise Unusable(problem) from None


def _part_text(part: dict[str, Any]) -> Any:
    return part.get("text", part.get("value") if part.get("type") == "text" else part.get("refusal"))


def text_of(content: Any) -> str:
    if not isinstance(content, list):
        return "" if content is None else as_text(content)
    texts = []
    for part in content:
        if isinstance(part, dict) and part.get("type") in _NOT_SAID:
            continue
        if isinstance(text := _part_text(part) if isinstance(part, dict) else part, str):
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
    arguments = decoded(arguments_of(function) or {}, "a call's arguments are not valid JSON")
    if not isinstance(arguments, dict):
        raise Unusable("a call's arguments are not an object")
    return value.get("call_id", value.get("id")), ToolCall(function["name"], arguments)


def tagged(tag: str, text: str) -> tuple[str, list[str]]:
    """The text outside a tag, and each one's inside."""
    outside, *pieces = text.split(f"<{tag}>")
    parts = [piece.partition(f"</{tag}>") for piece in pieces]
    return outside + "".join(after for _, _, after in parts), [inside.strip() for inside, _, _ in parts]


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _read_assistant(reader: Conversation, message: dict[str, Any], content: Any) -> None:
    problem = "a call is not valid JSON"
    said = text_of(content) or text_of(message.get("refusal"))
    text, written = tagged("tool_call", said.split("</think>", 1)[-1])
    if _OTHER_CALL.search(text):
        raise Unusable("a call is written in a format that can't be read")
    parts = [
        part for part in listed(content) if isinstance(part, dict) and part.get("type") in ("tool_use", "tool_call")
    ]
    written += [part.get("value", part) for part in parts]
    stated = listed(decoded(message.get("tool_calls") or message.get("function_call") or None, problem))
    calls = [_call(each) for each in (*stated, *(call for each in written for call in listed(decoded(each, problem))))]
    if CALLS_START.match(bare := re.sub(r"<\|tool_call_(?:start|end)\|>", "", text)):
        try:
            text, calls = "", calls + [(None, ToolCall(*each)) for each in read_calls(bare)]
        except ValueError:
            raise Unusable("a call in brackets, as in [name(a=1)], can't be read") from None
    reader.act(text, calls, _is_target(message))


def _is_target(message: dict[str, Any]) -> bool:
    """A fine-tuning file marks mistakes with `weight: 0`, and a reply that was cut off is no example either."""
    is_cut = message.get("finish_reason") == "length" or message.get("stop_reason") == "max_tokens"
    return not (is_cut or message.get("status") == "incomplete" or 0 in (message.get("weight"), message.get("train")))


def _read_item(reader: Conversation, item: dict[str, Any]) -> None:
    """What the Responses API has in the place of messages with calls and results."""
    if item["type"] == "function_call":
        reader.act("", [_call(item)], _is_target(item))
    elif item["type"] == "function_call_output":
        reader.answer(item.get("call_id"), None, text_of(item.get("output")))
    elif item["type"] != "reasoning":
        raise Unusable(f"it holds a `{item['type'][:30]}`, which is not a function's call or result")


def _read_message(reader: Conversation, message: Any) -> None:
    if isinstance(message, dict) and isinstance(message.get("type"), str) and not message.keys() & {"role", "from"}:
        return _read_item(reader, message)
    if not isinstance(message, dict) or not isinstance(role := message.get("role", message.get("from")), str):
        raise Unusable("a message has no role")
    role, content = _ROLES.get(role.lower(), role.lower()), message.get("content", message.get("value"))
    if role == "assistant":
        _read_assistant(reader, message, content)
    elif role in _CALL_ROLES:
        reader.act(
            "", [_call(each) for each in listed(decoded(content, "a call is not valid JSON"))], _is_target(message)
        )
    elif role == "tool":
        if reader.answer_all(text := text_of(content)):
            return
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


def read_conversation(messages: Any) -> Conversation:
    """System and user messages, and the assistant's turns with each call's result. The last calls may lack theirs."""
    messages, reader = decoded(messages, "the messages are not valid JSON"), Conversation()
    if not isinstance(messages, list):
        raise Unusable("the messages are not a list")
    for message in messages:
        _read_message(reader, message)
    return reader
