"""Reads function-calling tasks: their schemas and expected calls."""

import contextlib
import json
import re
from typing import Any

from toolrl.episode import ExpectedCall, ToolCall, ToolSchema, Turn, tool_message
from toolrl.tasks.python_calls import CALLS_START, read_calls, read_literal
from toolrl.tasks.records import Record
from toolrl.tasks.schemas import parameters_schema

ARGUMENT_KEYS = ("arguments", "input", "parameters", "args", "tool_kwargs")
RETURNS = "returns"
_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema", "parametersJsonSchema", "parameter_definitions")
_NO_CALLS = ("none", "no call", "no calls", "no tool", "n/a", "-")


def decoded(value: Any, row: Record, what: str) -> Any:
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.strip() else None
    except (ValueError, RecursionError) as error:
        with contextlib.suppress(ValueError):
            if calls := next(filter(CALLS_START.match, (value, f"[{value}]")), None):
                return [{"name": name, "arguments": arguments} for name, arguments in read_calls(calls)]
            return read_literal(value)
        if re.match(r"[\s\[]*[A-Za-z_][\w.]*\(", value):
            form = 'name every argument, give it a plain value, and put commas between calls: f(x=1), g(y="a")'
            raise row.error(f"{what} can't be read as Python. To write them so, {form}") from None
        raise row.error(f"{what} are not valid JSON: {error}") from None


def _is_built_in(tool: Any) -> bool:
    """Such as `{"type": "web_search"}`, which the provider ran, and which has no schema."""
    if not isinstance(tool, dict) or tool.get("type") in (None, "function", "custom"):
        return False
    return not tool.keys() & {"function", *_SCHEMA_KEYS, *ARGUMENT_KEYS}


def arguments_of(function: dict[str, Any]) -> Any:
    return next((function[key] for key in ARGUMENT_KEYS if function.get(key) is not None), None)


def declared_only(name: str, arguments: dict[str, Any], tools: list[ToolSchema] | None) -> dict[str, Any]:
    """Without the nulls that a table left for other tools' arguments, and which outlive an export to JSON."""
    own = next((tool["function"] for tool in tools or () if tool["function"]["name"] == name), None)
    declared = own["parameters"].get("properties", arguments) if own else arguments
    return {key: value for key, value in arguments.items() if value is not None or key in declared}


def looks_like_call(text: str, tools: list[str]) -> bool:
    """Whether a text tries to call one of these tools, in some form that no parser took."""
    name = "(?:" + ("|".join(map(re.escape, tools)) or "(?!)") + ")"
    as_json = rf"""["'](?:name|tool|tool_name|function|action)["']\s*:\s*["']{name}["']"""
    return bool(
        re.search(rf"""{as_json}|(?<![\w.]){name}\(\s*(?:\w+\s*=|["'{{])|^Action: *{name}|<{name}[ >]""", text, re.M)
    )


def _unwrapped(item: Any, row: Record, what: str) -> list[Any]:
    """A tool may be JSON text, be inside OpenAI's or Bedrock's wrapper, or be one of Gemini's list."""
    if not isinstance(item := decoded(item, row, what), dict):
        return item if isinstance(item, list) and item else [item]
    several = item.get("function_declarations") or item.get("functionDeclarations")
    return several if isinstance(several, list) else [item.get("function") or item.get("toolSpec") or item]


def _functions(value: Any, row: Record, what: str) -> list[dict[str, Any]]:
    """A list of `{name, ...}`."""
    is_none = isinstance(value, str) and value.strip().casefold() in _NO_CALLS
    value = [] if is_none else decoded(row.unpadded(value), row, what) or []
    items = [item for item in (value if isinstance(value, list) else [value]) if not _is_built_in(item)]
    functions = [function for item in items for function in _unwrapped(item, row, what)]
    if not all(isinstance(function, dict) and isinstance(function.get("name"), str) for function in functions):
        raise row.error(f"{what} must be a list of objects, each with a `name`.")
    return functions


def _parameters(function: dict[str, Any], row: Record) -> dict[str, Any]:
    """Under a known key, or else under any that holds a schema and doesn't speak of the result."""
    others = (key for key, value in function.items() if isinstance(value, dict) and "properties" in value)
    keys = [*_SCHEMA_KEYS, *(key for key in others if not re.search("output|re(turn|sponse|sult)", key, re.I))]
    stated = decoded(next(filter(None, map(function.get, keys)), None), row, "a tool's parameters")
    if (schema := parameters_schema(stated or {}, function.get("required"))) is None:
        raise row.error("a tool's `parameters` must be a JSON Schema object.")
    return schema


def read_tools(value: Any, row: Record) -> list[ToolSchema]:
    schemas = []
    for function in _functions(value, row, "the tools"):
        described = {"name": function["name"], "description": str(function.get("description") or "")}
        schemas.append({"type": "function", "function": described | {"parameters": _parameters(function, row)}})
    return schemas


def read_expected_calls(value: Any, row: Record, tools: list[ToolSchema] | None = None) -> list[ExpectedCall]:
    calls = []
    for function in _functions(value, row, "the expected calls"):
        arguments = decoded(arguments_of(function), row, "a call's arguments") or {}
        if not isinstance(arguments, dict):
            raise row.error("a call's `arguments` must be an object.")
        calls.append(ExpectedCall.of(ToolCall(function["name"], declared_only(function["name"], arguments, tools))))
    return calls


def read_chain(value: Any, row: Record, expected: list[ExpectedCall]) -> list[Turn] | None:
    """Where each expected call but the last says what it `returns`, they come one a turn, and get that back."""
    results = [function.get(RETURNS) for function in _functions(value, row, "the expected calls")[:-1]]
    if not results or None in results:
        return None
    turns = [Turn("", calls=[each.as_call()]) for each in expected]
    for turn, result in zip(turns, results, strict=False):
        turn.calls[0].result = text = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)
        turn.observations = [tool_message(0, turn.calls[0].name, text)]
    return turns
