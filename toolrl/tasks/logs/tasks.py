"""Logged conversations as tasks: one for each thing that the user said, which expects the calls that followed."""

import contextlib
import hashlib
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from toolrl.episode import ExpectedCall, Message, Task, ToolCall, ToolSchema, Turn, tool_message
from toolrl.errors import InputError
from toolrl.tasks.function_calls import declared_only, read_tools
from toolrl.tasks.logs.conversation import read_conversation
from toolrl.tasks.logs.envelopes import model_calls, open_envelope
from toolrl.tasks.logs.messages import Said, read_message
from toolrl.tasks.logs.values import Unusable, decoded, listed, tagged
from toolrl.tasks.records import MISSING, LeftOut, Record, plain_words
from toolrl.tasks.schemas import in_schema_order
from toolrl.tasks.spec import TasksSpec

_JSON_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
_COMMON_OPENING = 0.2


@dataclass(frozen=True)
class _Log:
    """One conversation, in toolrl's own shape."""

    row: Record
    said: list[Message | Turn]
    tools: list[ToolSchema] | None
    context: set[int]

    @property
    def calls(self) -> list[ToolCall]:
        return [call for turn in self.said if isinstance(turn, Turn) for call in turn.calls]

    def opening(self, count: int) -> str:
        asked = [each["content"] for each in self.said if isinstance(each, dict) and each["role"] == "user"]
        return "\n".join(map(plain_words, asked[:count]))


def _schemas_in(system: str) -> list[Any]:
    """Between `<tools>` tags, as a list or one on each line, or else as a bare list."""
    if "<tools>" not in system and (start := re.search(r'\[\s*\{\s*"(?:name|type)"', system)):
        with contextlib.suppress(ValueError, RecursionError, AttributeError):
            found = json.JSONDecoder().raw_decode(system, start.start())[0]
            return found if all({"name", "parameters"} <= each.get("function", each).keys() for each in found) else []
    for block in tagged("tools", system)[1]:
        for parts in ([block], block.splitlines()):
            with contextlib.suppress(Unusable):
                found = [each for part in parts if part.strip() for each in listed(decoded(part, ""))]
                if found and all(isinstance(each, dict) for each in found):
                    return found
    return []


def _tools_of(row: Record, stated: Any, messages: list[Said]) -> list[ToolSchema] | None:
    """A system prompt that lists them is cut, as it describes another model's call format."""
    first = next((said for said in messages if said.text.strip()), Said("user"))
    prompt = first.text if first.role == "system" else ""
    if ("<tools>" in prompt or stated is None) and (described := _schemas_in(prompt)):
        first.text = prompt.partition("# Tools")[0] if "# Tools" in prompt else ""
        stated = stated or described
    try:
        return None if stated is None else read_tools(stated, row)
    except InputError as error:
        raise Unusable(str(error).removeprefix(f"{row.origin}: ").partition(":")[0].rstrip(".")) from None


def _read(row: Record, column: str, tools_column: str | None) -> _Log:
    envelope = open_envelope(row, column, tools_column)
    if envelope.unread_reply:
        raise Unusable(f"its `{envelope.unread_reply}` can't be read as a reply")
    messages = [said for message in envelope.messages for said in read_message(message)]
    tools = _tools_of(row, envelope.tools, messages)
    conversation = read_conversation(messages, tools)
    log = _Log(row, conversation.said, tools, conversation.context)
    if log.tools is not None and {call.name for call in log.calls} - {tool["function"]["name"] for tool in log.tools}:
        raise Unusable("it calls a tool that is not among its tools")
    for call in log.calls:
        call.arguments = declared_only(call.name, call.arguments, log.tools)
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


def _order_arguments(calls: list[ToolCall], tools: list[ToolSchema]) -> None:
    """As the model is taught to write them, so that a call has the same tokens once it is history."""
    schemas = {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools}
    for call in calls:
        call.arguments = in_schema_order(call.arguments, schemas.get(call.name))


def _exchanges(log: _Log) -> Iterator[tuple[list[Message], list[Turn]]]:
    """Each run of the assistant's turns that follows the user, with all that came before."""
    history: list[Message] = []
    for is_target, run in itertools.groupby(
        log.said, lambda each: isinstance(each, Turn) and id(each) not in log.context
    ):
        said = list(run)
        if is_target and any(message["role"] == "user" for message in history):
            yield list(history), [each for each in said if isinstance(each, Turn)]
        for turn in said:
            if not isinstance(turn, Turn):
                history.append(turn)
                continue
            if all(call.result is not None for call in turn.calls):
                turn.observations = [tool_message(n, call.name, call.result or "") for n, call in enumerate(turn.calls)]
            history += [turn.to_message(), *turn.observations]


def _logs_in(row: Record, spec: TasksSpec, left_out: LeftOut) -> Iterator[_Log]:
    try:
        asked = list(model_calls(row, spec.conversations or ""))
    except Unusable as reason:
        left_out.add(str(reason), row.origin)
        return
    for record, column in asked:
        try:
            yield _read(record, column, spec.tools)
        except Unusable as reason:
            left_out.add(str(reason), record.origin)
        except RecursionError:
            left_out.add("it is nested too deeply", record.origin)


def conversation_tasks(rows: Iterable[Record], spec: TasksSpec, left_out: LeftOut) -> Iterator[Task]:
    logs = [log for row in rows for log in _logs_in(row, spec, left_out)]
    inferred = _inferred_tools(call for log in logs if log.tools is None for call in log.calls)
    # Logs often hold one conversation at several lengths, so it is known by how it opens.
    openings = Counter(log.opening(1) for log in logs)
    fullest: dict[str, tuple[tuple[int, int], Task]] = {}
    for log in logs:
        _order_arguments(log.calls, inferred if log.tools is None else log.tools)
        is_greeting = openings[log.opening(1)] > max(10, _COMMON_OPENING * len(logs))
        if not (exchanges := list(_exchanges(log))):
            why = (
                "its only reply is cut off, or has `weight: 0` as a served model's own do"
                if log.context
                else "the assistant never answers a user"
            )
            left_out.add(why, log.row.origin)
        so_far, seen = hashlib.sha256(json.dumps(log.tools, default=str).encode()), 0
        conversation = log.opening(2 if is_greeting else 1)
        for position, (history, turns) in enumerate(exchanges, 1):
            for message in history[seen:]:
                so_far.update(json.dumps(message, default=str).encode())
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
                conversation=conversation,
            )
            # A client that logs every request repeats each exchange, at first unfinished.
            asked, seen, extent = so_far.hexdigest(), len(history), (len(turns), len(log.said))
            if asked not in fullest or extent > fullest[asked][0]:
                fullest[asked] = extent, task
    return (replace(task, index=number) for number, (_, task) in enumerate(fullest.values()))
