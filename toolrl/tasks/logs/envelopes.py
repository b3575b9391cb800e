"""Finds what a row holds around its messages: the system prompt, the tools, and a reply that was logged apart."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from toolrl.tasks.logs.messages import text_of
from toolrl.tasks.logs.values import Unusable, decoded, first_of, listed, unpacked
from toolrl.tasks.records import MISSING, Record

_REPLY_COLUMNS = ("response", "output", "outputs", "completion")
_SYSTEM_COLUMNS = ("system", "instructions", "system_instruction", "systemInstruction", "config.system_instruction")
_TOOL_COLUMNS = ("tools", "functions", "config.tools", "toolConfig.tools")
_ENDS = ("finish_reason", "finishReason", "stopReason", "status")


@dataclass(frozen=True)
class Envelope:
    """A conversation's messages and tools, each as its source wrote it."""

    messages: list[Any]
    tools: Any
    unread_reply: str | None  # The column of a reply whose form is unknown.


def model_calls(row: Record, column: str) -> Iterator[tuple[Record, str]]:
    """A row and its column of messages. A Langfuse trace gives one for each time that it asked a model."""
    observations = row.values.get("observations")
    if not isinstance(observations, list) or not (column == "observations" or row.find(column) is MISSING):
        yield row, column
        return
    generations = [each for each in observations if isinstance(each, dict) and each.get("type") == "GENERATION"]
    if not generations:
        raise Unusable("the trace has no generation")
    for number, generation in enumerate(sorted(generations, key=lambda each: str(each.get("startTime"))), 1):
        yield Record(generation, f"{row.origin}, generation {number}", padded=row.padded), "input"


def _replies(response: Any) -> list[Any] | None:
    """Each with why it ended. None if the response has no known form."""
    if isinstance(response, list):
        found = [_replies(each) for each in response]
        return None if None in found else [reply for each in found for reply in each or ()]
    if not isinstance(response, dict):
        return None
    if response.keys() & {"role", "lc"} or (isinstance(response.get("type"), str) and "message" not in response):
        return [response]
    end = {key: response[key] for key in _ENDS if response.get(key)}
    for key in ("choices", "candidates", "generations", "output", "message", "content"):
        inner = response.get(key)
        if isinstance(inner, dict | list) and inner:
            replies = _replies(inner[0] if isinstance(inner, list) and key.endswith("s") else inner)
            if replies is not None:
                return [end | each for each in replies]
    return [{"role": "assistant"} | response] if response.keys() & {"content", "tool_calls", "parts"} else None


def _is_a_definition(message: Any) -> bool:
    """Langfuse's handler for LangChain logs each tool as a message."""
    content = message.get("content") if isinstance(message, dict) and message.get("role") == "tool" else None
    return isinstance(content, dict) and bool(content.keys() & {"function", "input_schema"}) and len(message) == 2


def _traced_tools(row: Record) -> Any:
    """Among a span's attributes, as OpenTelemetry and OpenInference name them."""
    metadata = unpacked(row.values.get("metadata"))
    attributes = metadata.get("attributes") if isinstance(metadata, dict) else row.values.get("attributes")
    if not isinstance(attributes, dict):
        return None
    each_apart = [value for key, value in attributes.items() if key.endswith(".tool.json_schema")]
    return attributes.get("gen_ai.tool.definitions") or each_apart or None


def _find(places: list[Any], names: tuple[str, ...]) -> tuple[str | None, Any]:
    """The first of these names that any of the places has, and its value."""
    found = ((name, Record(place, "").find(name)) for name in names for place in places if isinstance(place, dict))
    return next(((name, value) for name, value in found if value is not MISSING and value), (None, None))


def _is_the_assistants(message: Any) -> bool:
    return isinstance(message, dict) and first_of(message, "role", "from") in ("assistant", "gpt", "model")


def open_envelope(row: Record, column: str, tools_column: str | None) -> Envelope:
    if (messages := row.find(column)) is MISSING:
        raise Unusable(f"there is no column `{column}`, only {', '.join(sorted(map(str, row.values)))[:80]}")
    messages = unpacked(row.unpadded(messages))
    places = [messages, row.find(column.rpartition(".")[0]), row.values]
    reply_column, response = _find(places[1:], _REPLY_COLUMNS)
    response = unpacked(row.unpadded(response))
    if isinstance(messages, dict):  # a whole request
        messages = unpacked(first_of(messages, "messages", "contents", "input"))
    if isinstance(messages, str) and response and not messages.lstrip().startswith("["):
        messages = [{"role": "user", "content": messages}]
    if not isinstance(messages := decoded(messages, "the messages are not valid JSON"), list):
        raise Unusable("the messages are not a list")
    messages = messages[0] if len(messages) == 1 and isinstance(messages[0], list) else messages  # a batch of one
    definitions = [each["content"] for each in messages if _is_a_definition(each)]
    messages = [each for each in messages if not _is_a_definition(each)]

    is_answered = bool(messages) and _is_the_assistants(messages[-1])
    replies: list[Any] | None
    if isinstance(response, str):
        replies = [] if is_answered else [{"role": "assistant", "content": response}]
    else:
        replies = _replies({"output": response, "status": row.values.get("status")}) if response else []
    if is_answered and listed(_replies(response))[-1:] == messages[-1:]:  # it is logged in both places
        replies = []
    system = text_of(_find([*places, response], _SYSTEM_COLUMNS)[1])
    tools = _find([*places, response], (tools_column,) if tools_column else _TOOL_COLUMNS)[1]
    return Envelope(
        [{"role": "system", "content": system}, *messages, *(replies or ())],
        tools or definitions or _traced_tools(row),
        reply_column if replies is None and not is_answered else None,
    )
