"""Reads the tool schemas and expected calls that a function-calling task brings."""

import json
from typing import Any

from toolrl.episode import ExpectedCall, ToolSchema
from toolrl.tasks.records import Record

_PYTHON_TYPES = {"dict": "object", "float": "number", "tuple": "array", "list": "array", "int": "integer"}
_PYTHON_TYPES |= {"str": "string", "bool": "boolean"}


def _decoded(value: Any, row: Record, what: str) -> Any:
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.strip() else None
    except (ValueError, RecursionError) as error:
        raise row.error(f"{what} are not valid JSON: {error}") from None


def _functions(value: Any, row: Record, what: str) -> list[dict[str, Any]]:
    """A list of `{name, ...}`, with or without OpenAI's `function` wrapper."""
    value = _decoded(value, row, what) or []
    items = value if isinstance(value, list) else [value]
    functions = [item.get("function", item) if isinstance(item, dict) else None for item in items]
    if not all(isinstance(function, dict) and isinstance(function.get("name"), str) for function in functions):
        raise row.error(f"{what} must be a list of objects, each with a `name`.")
    return functions  # type: ignore[return-value]


def _json_schema(schema: Any) -> Any:
    """Data sets often use Python's type names where JSON Schema has its own."""
    if not isinstance(schema, dict):
        return schema
    schema = dict(schema)
    if schema.get("type") == "any":
        del schema["type"]
    elif isinstance(schema.get("type"), str):
        schema["type"] = _PYTHON_TYPES.get(schema["type"], schema["type"])
    if isinstance(schema.get("properties"), dict):
        schema["properties"] = {name: _json_schema(member) for name, member in schema["properties"].items()}
    if "items" in schema:
        schema["items"] = _json_schema(schema["items"])
    return schema


def _parameters(value: Any, row: Record) -> dict[str, Any]:
    schema = _decoded(value, row, "a tool's parameters") or {"type": "object", "properties": {}}
    if not isinstance(schema, dict) or not isinstance(schema.get("properties", {}), dict):
        raise row.error("a tool's `parameters` must be a JSON Schema object.")
    return _json_schema(schema)


def read_tools(value: Any, row: Record) -> list[ToolSchema]:
    return [
        {
            "type": "function",
            "function": {
                "name": function["name"],
                "description": str(function.get("description") or ""),
                "parameters": _parameters(function.get("parameters") or function.get("input_schema"), row),
            },
        }
        for function in _functions(value, row, "the tools")
    ]


def read_expected_calls(value: Any, row: Record) -> list[ExpectedCall]:
    calls = []
    for function in _functions(value, row, "the expected calls"):
        arguments = _decoded(function.get("arguments"), row, "a call's arguments") or {}
        if not isinstance(arguments, dict):
            raise row.error("a call's `arguments` must be an object.")
        calls.append(ExpectedCall(function["name"], {name: [value] for name, value in arguments.items()}))
    return calls
