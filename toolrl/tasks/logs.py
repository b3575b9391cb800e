"""Logged conversations, as OpenAI, Anthropic or ShareGPT would have them, as tasks.

There is one for each thing that the user said, which expects the calls that followed.
"""

import contextlib
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from toolrl.episode import ExpectedCall, Message, Task, ToolCall, ToolSchema, Turn, tool_message
from toolrl.errors import InputError
from toolrl.runtime.workers.jobs import as_text
from toolrl.tasks.function_calls import read_tools
from toolrl.tasks.records import MISSING, LeftOut, Record, plain_words
from toolrl.tasks.spec import TasksSpec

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


_JSON_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
_COMMON_OPENING = 0.2


@dataclass(frozen=True)
class _Log:
    """One conversation, in toolrl's own shape."""

    row: Record
    said: list[Message | Turn]
    tools: list[ToolSchema] | None

    @property
    def calls(self) -> list[ToolCall]:
        return [call for turn in self.said if isinstance(turn, Turn) for call in turn.calls]

    def opening(self, count: int) -> str:
        asked = [each["content"] for each in self.said if isinstance(each, dict) and each["role"] == "user"]
        return "\n".join(map(plain_words, asked[:count]))


def _beside(row: Record, column: str, *names: str) -> Any:
    """The first of these that is there, next to the messages or at the top of the row."""
    parent = column.rpartition(".")[0]
    found = (row.find(f"{place}.{name}".lstrip(".")) for name in names for place in (parent, ""))
    return next((value for value in found if value is not MISSING and value), None)


def _reply(response: Any) -> Any:
    """The assistant's message in a response that was logged beside its request."""
    if isinstance(response, str) and response.lstrip().startswith("{"):
        response = decoded(response, "the response is not valid JSON")
    if not isinstance(response, dict):
        return None
    choice = Record(response, "").find("choices.0.message")
    return choice if choice is not MISSING else response if response.get("role") == "assistant" else None


def _schemas_in(system: str) -> list[Any]:
    """Between `<tools>` tags: a list, or one on each line."""
    for block in tagged("tools", system)[1]:
        for parts in ([block], block.splitlines()):
            with contextlib.suppress(Unusable):
                found = [each for part in parts if part.strip() for each in listed(decoded(part, ""))]
                if found and all(isinstance(each, dict) for each in found):
                    return found
    return []


def _read(row: Record, spec: TasksSpec) -> _Log:
    column = spec.conversations or ""
    if (messages := row.find(column)) is MISSING:
        raise Unusable(f"there is no column `{column}`, only {', '.join(sorted(map(str, row.values)))[:80]}")
    messages = decoded(messages, "the messages are not valid JSON")
    if isinstance(messages, list):
        reply = _reply(_beside(row, column, "response"))
        system = {"role": "system", "content": text_of(_beside(row, column, "system"))}
        messages = [system, *messages, *filter(None, [reply])]
    said = read_conversation(messages)
    tools = _beside(row, column, *([spec.tools] if spec.tools else ["tools", "functions"]))
    prompt = first["content"] if said and isinstance(first := said[0], dict) and first["role"] == "system" else ""
    if described := _schemas_in(prompt):
        # That prompt describes another model's call format, and the template will describe this one's.
        own = prompt.partition("# Tools")[0].strip() if "# Tools" in prompt else ""
        tools, said[:1] = tools or described, [{"role": "system", "content": own}] * bool(own)
    try:
        log = _Log(row, said, None if tools is None else read_tools(tools, row))
    except InputError as error:
        raise Unusable(str(error).removeprefix(f"{row.origin}: ").partition(":")[0].rstrip(".")) from None
    if log.tools is not None and {call.name for call in log.calls} - {tool["function"]["name"] for tool in log.tools}:
        raise Unusable("it calls a tool that is not among its tools")
    return log


def _inferred_tools(calls: Iterable[ToolCall]) -> list[ToolSchema]:
    """For logs that kept no schemas: what the calls show of them."""
    tools: dict[str, dict[str, Any]] = {}
    for call in calls:
        schema = tools.setdefault(call.name, {"type": "object", "properties": {}, "required": list(call.arguments)})
        schema["required"] = [name for name in schema["required"] if name in call.arguments]
        for name, value in call.arguments.items():
            kind = {"type": _JSON_TYPES[type(value)]} if type(value) in _JSON_TYPES else {}
            schema["properties"][name] = kind if schema["properties"].get(name, kind) == kind else {}
    return read_tools([{"name": name, "parameters": schema} for name, schema in tools.items()], Record({}, ""))


def _exchanges(log: _Log) -> Iterator[tuple[list[Message], list[Turn]]]:
    """Each run of the assistant's turns that follows the user, with all that came before."""
    history: list[Message] = []
    for by_assistant, run in itertools.groupby(log.said, lambda each: isinstance(each, Turn)):
        turns = [each for each in run if isinstance(each, Turn)] if by_assistant else []
        if not by_assistant:
            history += [each for each in run if isinstance(each, dict)]
        elif any(message["role"] == "user" for message in history):
            yield list(history), turns
        for turn in turns:
            if all(call.result is not None for call in turn.calls):
                turn.observations = [tool_message(n, call.name, call.result or "") for n, call in enumerate(turn.calls)]
            history += [turn.to_message(), *turn.observations]


def conversation_tasks(rows: Iterable[Record], spec: TasksSpec, left_out: LeftOut) -> Iterator[Task]:
    logs = []
    for row in rows:
        try:
            logs.append(_read(row, spec))
        except Unusable as reason:
            left_out.add(str(reason), row.origin)
    inferred = _inferred_tools(call for log in logs if log.tools is None for call in log.calls)
    # Logs often hold one conversation at several lengths, so it is known by how it opens.
    openings = Counter(log.opening(1) for log in logs)
    fullest: dict[str, tuple[tuple[int, int], Task]] = {}
    for log in logs:
        is_greeting = openings[log.opening(1)] > max(10, _COMMON_OPENING * len(logs))
        if not (exchanges := list(_exchanges(log))):
            left_out.add("the assistant never answers a user", log.row.origin)
        for position, (history, turns) in enumerate(exchanges, 1):
            calls = [call for turn in turns for call in turn.calls]
            stated = log.row.find(spec.answer) if spec.answer and position == len(exchanges) else MISSING
            task = Task(
                index=0,
                messages=history,
                answer=stated if stated is not MISSING else None if turns[-1].calls else turns[-1].content,
                columns=log.row.values,
                origin=log.row.origin + (f", exchange {position}" if len(exchanges) > 1 else ""),
                tools=inferred if log.tools is None else log.tools,
                expected_calls=[ExpectedCall.of(call) for call in calls],
                logged=turns,
                conversation=log.opening(2 if is_greeting else 1),
            )
            # A client that logs every request repeats each exchange, at first unfinished.
            asked, extent = json.dumps([history, log.tools], default=str), (len(turns), len(log.said))
            if asked not in fullest or extent > fullest[asked][0]:
                fullest[asked] = extent, task
    return (replace(task, index=number) for number, (_, task) in enumerate(fullest.values()))
