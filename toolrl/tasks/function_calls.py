"""Reads function-calling tasks: their schemas and expected calls."""

import contextlib
import json
import re
from typing import Any

from toolrl.episode import ExpectedCall, ToolCall, ToolSchema, Turn, tool_message
from toolrl.tasks.python_calls import CALLS_START, read_calls, read_literal
from toolrl.tasks.records import Record

ARGUMENT_KEYS = ("arguments", "input", "parameters", "args")
RETURNS = "returns"
_PYTHON_TYPES = {"dict": "object", "float": "number", "tuple": "array", "list": "array", "int": "integer"}
_PYTHON_TYPES |= {"str": "string", "bool": "boolean"}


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
    return not tool.keys() & {"function", "input_schema", *ARGUMENT_KEYS}


def arguments_of(function: dict[str, Any]) -> Any:
    return next((function[key] for key in ARGUMENT_KEYS if function.get(key) is not None), None)


def declared_only(name: str, arguments: dict[str, Any], tools: list[ToolSchema] | None) -> dict[str, Any]:
    """Without the nulls that a table left for other tools' arguments, and which outlive an export to JSON."""
    own = next((tool["function"] for tool in tools or () if tool["function"]["name"] == name), None)
    declared = own["parameters"].get("properties", arguments) if own else arguments
    return {key: value for key, value in arguments.items() if value is not None or key in declared}


def _functions(value: Any, row: Record, what: str) -> list[dict[str, Any]]:
    """A list of `{name, ...}`, with or without OpenAI's `function` wrapper."""
    value = decoded(row.unpadded(value), row, what) or []
    items = [item for item in (value if isinstance(value, list) else [value]) if not _is_built_in(item)]
    functions = [item.get("function", item) if isinstance(item, dict) else None for item in items]
    if not all(isinstance(function, dict) and isinstance(function.get("name"), str) for function in functions):
        raise row.error(f"{what} must be a list of objects, each with a `name`.")
    return functions  # type: ignore[return-value]


def _json_schema(schema: Any) -> Any:
    """Data sets often use Python's type names where JSON Schema has its own."""
    if not isinstance(schema, dict):
        return schema
    schema = {key: value for key, value in schema.items() if value is not None or key in ("default", "const")}
    if schema.get("type") == "any":
        del schema["type"]
    elif isinstance(schema.get("type"), str):
        schema["type"] = _PYTHON_TYPES.get(schema["type"], schema["type"])
    if isinstance(schema.get("properties"), dict):
        members = schema["properties"].items()
        schema["properties"] = {name: _json_schema(member) for name, member in members if member is not None}
    if "items" in schema:
        schema["items"] = _json_schema(schema["items"])
    return schema


def _parameters(value: Any, row: Record) -> dict[str, Any]:
    schema = decoded(value, row, "a tool's parameters") or {"type": "object", "properties": {}}
    if not isinstance(schema, dict) or not isinstance(schema.get("properties", {}), dict):
        raise row.error("a tool's `parameters` must be a JSON Schema object.")
    return _json_schema(schema)


def read_tools(value: Any, row: Record) -> list[ToolSchema]:
    schemas = []
    for function in _functions(value, row, "the tools"):
        described = {"name": function["name"], "description": str(function.get("description") or "")}
        parameters = _parameters(function.get("parameters") or function.get("input_schema"), row)
        schemas.append({"type": "function", "function": described | {"parameters": parameters}})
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
