"""One message of a log, in any client's shape, as a `Said`.

The shapes are those of OpenAI's two APIs, Anthropic, Gemini, Bedrock, ShareGPT, OpenTelemetry, LangChain, LlamaIndex,
Pydantic AI and Vercel's SDK. Whatever else might be a call makes the conversation unusable.
"""

import re
from dataclasses import dataclass, field
from typing import Any

from toolrl.episode import ToolCall
from toolrl.runtime.workers.jobs import as_text
from toolrl.tasks.function_calls import arguments_of
from toolrl.tasks.logs.values import Unusable, decoded, first_of, listed

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "request"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "ai", "chatbot", "response"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "tool_response", "ipython"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
}
# A part's kind is its type, or the one key that it has, without case or separators.
_TEXTS = ("text", "inputtext", "outputtext", "refusal", "userprompt")
_CALLS = ("tooluse", "toolcall", "functioncall")
_RESULTS = ("toolresult", "toolreturn", "toolcallresponse", "functionresponse", "functioncalloutput")
_NOT_SAID = ("thinking", "redactedthinking", "reasoning", "reasoningcontent", "stepstart", "cachepoint")
_IDS = ("call_id", "tool_call_id", "tool_use_id", "toolUseId", "toolCallId", "id")
_NAMES = ("name", "tool_name", "toolName")
_CALL_KEYS = ("tool_calls", "toolCalls", "function_call")
_MAY_HOLD_CALLS = re.compile(r"(?:calls?|invocations?|tool_?uses?|actions?)$", re.IGNORECASE)
_CUT_OFF = ("length", "max_tokens", "incomplete")
_BAD_CALL = "a call is not valid JSON"


@dataclass(frozen=True)
class Result:
    """What a tool said. It is matched to its call by `id`, or else by `name` and order."""

    id: Any
    name: Any
    text: str


@dataclass
class Said:
    """One message, in the form that all sources are brought to."""

    role: str  # system, user, assistant or tool
    text: str = ""
    calls: list[tuple[Any, ToolCall]] = field(default_factory=list)
    """Each with its id, if it has one."""
    results: list[Result] = field(default_factory=list)
    is_target: bool = True
    """Whether it may be imitated."""


def _plain(name: Any) -> str:
    return re.sub(r"[_-]", "", name.lower()) if isinstance(name, str) else ""


def _kind_and_body(part: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    if kind := _plain(first_of(part, "type", "part_kind", "block_type")):
        return kind, part["value"] if kind in _CALLS and isinstance(part.get("value"), dict) else part
    for key, value in part.items():
        if _plain(key) in (*_CALLS, *_RESULTS, *_NOT_SAID) and isinstance(value, dict):
            return _plain(key), value
    return ("thinking" if part.get("thought") else "text" if isinstance(part.get("text"), str) else ""), part


def read_call(value: Any) -> tuple[Any, ToolCall]:
    value = decoded(value, _BAD_CALL)
    function = value.get("function", value) if isinstance(value, dict) else None
    if not isinstance(function, dict) or not isinstance(name := first_of(function, *_NAMES), str) or not name:
        raise Unusable("a call has no name")
    arguments = decoded(arguments_of(function) or {}, "a call's arguments are not valid JSON")
    if not isinstance(arguments, dict):
        raise Unusable("a call's arguments are not an object")
    return first_of(value, *_IDS), ToolCall(name, arguments)


def text_of(content: Any) -> str:
    """Of a result or a system prompt, which may be a list of text parts, or any JSON."""
    if isinstance(content, dict) and isinstance(content.get("parts"), list):
        content = content["parts"]
    if not isinstance(content, list):
        return "" if content is None else as_text(content)
    texts = []
    for part in content:
        kind = _kind_and_body(part)[0] if isinstance(part, dict) else "text" if isinstance(part, str) else ""
        if kind in ("image", "imageurl", "inputimage", "document", "inputfile", "audio"):
            raise Unusable("a message holds an image or something else that is not text")
        if isinstance(part, dict) and part.keys() == {"json"}:
            texts.append(as_text(part["json"]))
        elif kind in _TEXTS:
            texts.append(part if isinstance(part, str) else text_of(first_of(part, "text", "value", "content")))
        else:
            return as_text(content)
    return "\n".join(texts)


def _result(body: dict[str, Any]) -> Result:
    content = first_of(body, "content", "output", "response", "result")
    if isinstance(content, dict) and content.keys() == {"type", "value"}:
        content = content["value"]
    return Result(first_of(body, *_IDS), first_of(body, *_NAMES), text_of(content))


def _add_parts(said: Said, parts: list[Any]) -> None:
    texts = []
    for part in parts:
        kind, body = _kind_and_body(part) if isinstance(part, dict) else ("text", {"text": part})
        if kind in _TEXTS:
            texts.append(text_of(first_of(body, "text", "value", "content", "refusal")))
        elif kind in _CALLS:
            said.calls += map(read_call, listed(decoded(body.get("value", body), _BAD_CALL)))
        elif kind in _RESULTS or (kind == "retryprompt" and body.get("tool_name")):
            said.results.append(_result(body))
        elif kind not in _NOT_SAID:
            raise Unusable("a message holds an image or something else that is not text")
    said.text = "\n".join(texts)


def _unwrapped(message: dict[str, Any]) -> dict[str, Any]:
    """LangChain stores a message inside another object, and keeps the provider's own fields apart."""
    if isinstance(message.get("kwargs"), dict) and "lc" in message:
        message = {"type": listed(message.get("id") or "")[-1]} | message["kwargs"]
    elif isinstance(message.get("data"), dict) and message.keys() <= {"type", "data"}:
        message = {"type": message.get("type")} | message["data"]
    apart = [message.get(key) for key in ("response_metadata", "additional_kwargs")]
    inherited = {key: value for each in apart if isinstance(each, dict) for key, value in each.items()}
    return inherited | {key: value for key, value in message.items() if value not in (None, [])}


def _role_of(message: dict[str, Any]) -> str | None:
    """None for an item of the Responses API, which is a part by itself."""
    if isinstance(stated := first_of(message, "role", "from", "kind"), str):
        if (role := _ROLES.get(stated.lower().removeprefix("messagerole."))) is None:
            raise Unusable(f"a message has the unknown role `{stated[:30]}`")
        return role
    if not isinstance(kind := message.get("type"), str):
        raise Unusable("a message has no role")
    if _plain(kind) in (*_CALLS, *_RESULTS, *_NOT_SAID):
        return None
    if (role := _ROLES.get(re.sub("message(chunk)?$", "", kind.lower()))) is None:
        raise Unusable(f"it holds a `{kind[:30]}`, which is not a function's call or result")
    return role


def _is_target(message: dict[str, Any]) -> bool:
    """A fine-tuning file marks mistakes with `weight: 0`, and a reply that was cut off is no example either."""
    ends = (message.get(key) for key in ("finish_reason", "finishReason", "stop_reason", "stopReason", "status"))
    is_cut = any(str(end).lower() in _CUT_OFF for end in ends)
    return not (is_cut or 0 in [message.get(key) for key in ("weight", "train", "loss")])


def _add_stated_calls(said: Said, message: dict[str, Any]) -> None:
    """A call may be both a part and stated, under one id."""
    if message.get("invalid_tool_calls"):
        raise Unusable("a call's arguments are not valid JSON")
    stated = listed(decoded(next(filter(None, map(message.get, _CALL_KEYS)), None), _BAD_CALL))
    known = [call_id for call_id, _ in said.calls if call_id is not None]
    said.calls = [each for each in map(read_call, stated) if each[0] not in known] + said.calls
    unread = (key for key, value in message.items() if value and isinstance(value, dict | list))
    if not said.calls and (key := next(filter(_MAY_HOLD_CALLS.search, unread), None)):
        raise Unusable(f"a message has `{key[:30]}`, which may hold a call and can't be read")


def read_message(message: Any) -> list[Said]:
    if not isinstance(message, dict):
        raise Unusable("a message has no role")
    message = _unwrapped(message)
    role = _role_of(message)
    content = first_of(message, "content", "value", "parts", "blocks", "text", "refusal")
    said = Said("assistant" if role in (None, "call") else role or "", is_target=_is_target(message))
    parts = [message] if role is None else listed(content)
    kinds = [_kind_and_body(part)[0] if isinstance(part, dict) else "" for part in parts]
    if role == "call":
        said.calls = [read_call(each) for each in listed(decoded(content, _BAD_CALL))]
    elif role == "tool" and not any(kind in _RESULTS for kind in kinds):
        said.results = [Result(first_of(message, *_IDS[:-1]), first_of(message, *_NAMES), text_of(content))]
    elif isinstance(content, dict) and not kinds[0]:
        said.text = as_text(content)
    else:
        _add_parts(said, [part for part, kind in zip(parts, kinds, strict=True) if kind != "systemprompt"])
    if role == "assistant":
        said.text = said.text or text_of(message.get("refusal"))
        _add_stated_calls(said, message)
    prompts = [part for part, kind in zip(parts, kinds, strict=True) if kind == "systemprompt"]
    return [*(Said("system", text_of(part.get("content"))) for part in prompts), said]
