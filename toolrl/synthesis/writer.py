"""The model that words requests and checks them. A local one is served on loopback, so both kinds are asked alike."""

import contextlib
import json
import os
import re
import secrets
from collections.abc import Iterator
from typing import Any

from toolrl.episode import Message, ToolCall, Turn
from toolrl.errors import ToolError, WorkError
from toolrl.rollout.served import read_turn, wire_names, with_names
from toolrl.runs.observer import Observer
from toolrl.runtime.openai_client import Endpoint, OpenAIClient, require_words
from toolrl.runtime.resources import Resources
from toolrl.tools.base import Tool

DEFAULT_WRITER = "ibm-granite/granite-4.0-350m"
NO_TOOL = "none"
AT_ONCE = 64
_LONGEST_DESCRIPTION = 2000
_KEY_VARIABLE = "TOOLRL_WRITER_KEY"
_WORDING = (
    "You write what a user says to an assistant. Given an action and its details, reply with one natural request for "
    "it, and nothing else. Use every detail, word for word. Add no other details."
)
# A small model follows examples far better than instructions. These are of no tool that a user is likely to have.
_WORDED: tuple[tuple[str, dict[str, str], str, str], ...] = (
    ("Water a plant.", {"plant": "fern", "litres": "2"}, "a command", "Give the fern 2 litres of water."),
    (
        "Look up a ferry, bus or train timetable.",
        {"vehicle": "ferry", "port": "hirtshals", "day": "next monday"},
        "a question",
        "When does the ferry leave hirtshals next monday?",
    ),
    (
        "Order a frame.",
        {"size": "A3", "colour": "dark green", "count": "five"},
        "a wish",
        "I'd like five dark green frames in A3.",
    ),
    ("List the beehives.", {}, "a polite request", "Could you show me all the beehives, please?"),
    (
        "Tune an instrument.",
        {"owner": "my", "pitch": "440", "unit": "hertz", "instrument": "cello"},
        "a short command",
        "tune my cello to 440 hertz",
    ),
)
STYLES = ("a command", "a short command", "a question", "a wish", "a polite request")
_AS_THE_ASSISTANT = re.compile(r"\b((would|do) you (like|want|prefer)|(help|assist) you)\b", re.IGNORECASE)
_TOPICS = "history, cooking, sport, science, travel, health, money, grammar, animals, gardening, art, computers, sleep"
TOPICS = _TOPICS.split(", ")


def _user(text: str) -> Message:
    return {"role": "user", "content": text}


def about(tool: Tool) -> str:
    return tool.description.strip().partition("\n")[0][:300] or tool.name.replace("_", " ")


def _brief(action: str, details: list[tuple[str, str]], style: str) -> Message:
    lines = "".join(f"{name}: {value}\n" for name, value in details)
    wanted = " that contains " + " and ".join(f'"{value}"' for _, value in details) if details else ""
    return _user(f"Action: {action}\n{lines}Write {style}{wanted}.")


@contextlib.contextmanager
def writer_endpoint(writer: str | Endpoint, trust: bool, observer: Observer) -> Iterator[Endpoint]:
    if isinstance(writer, Endpoint):
        yield writer
        return
    from toolrl.serving.server import serve_model

    key = os.environ.setdefault(_KEY_VARIABLE, secrets.token_hex())
    with serve_model(writer, key=key, trust=trust, observer=observer) as url:
        yield Endpoint(url=url, model=writer, api_key=f"${{{_KEY_VARIABLE}}}", timeout=3600.0, concurrency=AT_ONCE)


class Writer:
    """Each method is one question to the model."""

    def __init__(self, endpoint: Endpoint, resources: Resources, tools: list[Tool], system: str) -> None:
        self._client, self._tools, self._system = OpenAIClient(endpoint, resources), tools, system
        self._url, self._secrets = endpoint.url, resources.secrets

    async def name(self) -> str:
        with self._failing():
            name = await self._client.model()
        return os.path.basename(name) if os.path.isabs(name) else name

    @contextlib.contextmanager
    def _failing(self) -> Iterator[None]:
        try:
            yield
        except ToolError as error:
            raise WorkError(
                self._secrets.hide(f"The writer at {self._url} failed: {error}. Run it again to go on.")
            ) from None

    async def _ask(self, messages: list[Message], most: int, temperature: float, seed: int, **others: Any) -> Turn:
        def read(reply: dict[str, Any]) -> Turn:
            require_words(reply)
            return read_turn(reply)

        body = {"messages": messages, "max_tokens": most, "temperature": temperature, "seed": seed % 2**31, **others}
        with self._failing():
            return await self._client.ask(body, read)

    async def _sentence(self, messages: list[Message], room: int, temperature: float, seed: int) -> str | None:
        turn = await self._ask(messages, room, temperature, seed)
        text = " ".join(turn.content.split())
        text = text[1:-1] if text[:1] == text[-1:] == '"' and text.count('"') == 2 else text
        return None if turn.cut_off or turn.calls or turn.malformed else text or None

    async def _json(self, question: str, schema: dict[str, Any], most: int, temperature: float, seed: int) -> Any:
        whole = {
            "type": "object",
            "properties": {"answer": schema},
            "required": ["answer"],
            "additionalProperties": False,
        }
        shape = {"type": "json_schema", "json_schema": {"name": "answer", "schema": whole}}
        turn = await self._ask([_user(question)], most, temperature, seed, response_format=shape)
        try:
            return json.loads(turn.content)["answer"]
        except (ValueError, LookupError, TypeError, RecursionError):
            return None

    async def request(self, action: str, details: list[tuple[str, str]], style: str, seed: int) -> str | None:
        messages: list[Message] = [{"role": "system", "content": _WORDING}]
        for shown, its_details, its_style, said in _WORDED:
            messages += [_brief(shown, [*its_details.items()], its_style), {"role": "assistant", "content": said}]
        room = 32 + sum(len(value) for _, value in details)
        text = await self._sentence([*messages, _brief(action, details, style)], room, 0.7, seed)
        return None if text and _AS_THE_ASSISTANT.search(text) else text

    async def other_request(self, topic: str, seed: int) -> str | None:
        question = f"Write one short question that a person might ask about {topic}. Reply with the question alone."
        return await self._sentence([_user(question)], 40, 1.0, seed)

    async def question_for(self, tool: Tool, code: str, seed: int) -> str | None:
        question = (
            f"A tool is described as: {tool.description[:_LONGEST_DESCRIPTION]}\nIt is given this:\n{code}\n\n"
            "Write the question, in plain words and with no code, that this answers. Reply with the question alone."
        )
        return await self._sentence([_user(question)], 64, 0.7, seed)

    async def ideas(self, tool: Tool, name: str, schema: dict[str, Any], seed: int) -> list[str]:
        question = (
            f"A tool is described as: {tool.description[:_LONGEST_DESCRIPTION] or tool.name}\n"
            f"Give 6 varied, realistic values for its argument `{name}`. {str(schema.get('description', ''))[:300]}"
        )
        shape = {"type": "array", "items": {"type": "string"}, "minItems": 6, "maxItems": 6}
        found = await self._json(question, shape, 256, 0.9, seed)
        return (
            [each.strip() for each in found if isinstance(each, str) and each.strip()]
            if isinstance(found, list)
            else []
        )

    async def tool_for(self, request: str) -> str | None:
        """The name of the tool that it would use, or `NO_TOOL`."""
        listed = "\n".join(f"{tool.name}: {about(tool)}" for tool in self._tools)
        question = (
            f"Tools:\n{listed}\n{NO_TOOL}: Anything else.\n\nWhich tool does this request need?\nRequest: {request}"
        )
        found = await self._json(
            question, {"type": "string", "enum": [*(t.name for t in self._tools), NO_TOOL]}, 48, 0.0, 0
        )
        return found if isinstance(found, str) else None

    async def calls_for(self, request: str, temperature: float = 0.0, seed: int = 0) -> list[ToolCall] | None:
        """What it would call, without the arguments that are their defaults. None if its reply is broken."""
        schemas = [tool.schema for tool in self._tools]
        names, messages = wire_names(schemas), [{"role": "system", "content": self._system}] * bool(self._system)
        tools = [with_names(schema, names) for schema in schemas]
        turn = await self._ask([*messages, _user(request)], 192, temperature, seed, tools=tools)
        known = {names.get(tool.name, tool.name): tool for tool in self._tools}
        if turn.malformed or turn.cut_off or any(call.name not in known for call in turn.calls):
            return None
        return [_without_defaults(call, known[call.name]) for call in turn.calls]


def _without_defaults(call: ToolCall, tool: Tool) -> ToolCall:
    def is_stated(name: str, value: Any) -> bool:
        schema = tool.parameters.get("properties", {}).get(name)
        default = schema.get("default") if isinstance(schema, dict) else None
        return name in tool.parameters.get("required", ()) or value not in (None, default)

    return ToolCall(tool.name, {name: value for name, value in call.arguments.items() if is_stated(name, value)})
