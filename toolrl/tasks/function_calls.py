"""Reads function-calling tasks: their schemas and expected calls, and the single-turn files of BFCL."""

import itertools
import json
from collections.abc import Iterator
from typing import Any

from toolrl.episode import ExpectedCall, Task, ToolSchema
from toolrl.errors import InputError
from toolrl.tasks.readers.files import read_rows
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
    schemas = []
    for function in _functions(value, row, "the tools"):
        described = {"name": function["name"], "description": str(function.get("description") or "")}
        parameters = _parameters(function.get("parameters") or function.get("input_schema"), row)
        schemas.append({"type": "function", "function": described | {"parameters": parameters}})
    return schemas


def read_expected_calls(value: Any, row: Record) -> list[ExpectedCall]:
    calls = []
    for function in _functions(value, row, "the expected calls"):
        arguments = _decoded(function.get("arguments"), row, "a call's arguments") or {}
        if not isinstance(arguments, dict):
            raise row.error("a call's `arguments` must be an object.")
        calls.append(ExpectedCall(function["name"], {name: [value] for name, value in arguments.items()}))
    return calls


_OPTIONAL = ""
_MOST_SPELLINGS = 256


def bfcl_tasks(locations: list[str]) -> Iterator[Task]:
    index = itertools.count()
    for location in locations:
        folder, _, name = location.rpartition("/")
        no_call_is_right = "irrelevance" in name
        answers = {} if no_call_is_right else _answers(f"{folder}/possible_answer/{name}")
        for row in read_rows(location):
            turns = row.get("question")
            if not isinstance(turns, list) or len(turns) != 1 or not isinstance(turns[0], list):
                raise row.error("only BFCL's single-turn categories are supported.")
            if not no_call_is_right and row.get("id") not in answers:
                raise row.error(f"possible_answer/{name} has no answer for {row.get('id')}.")
            yield Task(
                index=next(index),
                messages=turns[0],
                columns=row.values | {"category": str(row.get("id")).rpartition("_")[0]},
                origin=row.origin,
                tools=read_tools(row.get("function"), row),
                expected_calls=[] if no_call_is_right else answers[row.get("id")],
            )


def _answers(location: str) -> dict[str, list[ExpectedCall]]:
    try:
        return {row.get("id"): _expected(row) for row in read_rows(location)}
    except InputError as error:
        raise InputError(f"{error}\nBFCL keeps a file's answers under the same name in possible_answer/.") from error


def _expected(row: Record) -> list[ExpectedCall]:
    try:
        return [
            ExpectedCall(
                name,
                accepted={key: _all_spellings(values) for key, values in arguments.items()},
                optional=frozenset(key for key, values in arguments.items() if _OPTIONAL in values),
                loose=True,
            )
            for call in row.get("ground_truth")
            for name, arguments in call.items()
        ]
    except (AttributeError, TypeError):
        raise row.error("`ground_truth` must be a list of {function: {argument: [accepted values]}}.") from None


def _all_spellings(values: Any) -> list[Any]:
    values = values if isinstance(values, list) else [values]
    return [spelling for value in values for spelling in _spellings(value)]


def _spellings(value: Any) -> list[Any]:
    """Inside an object, BFCL again lists the accepted values of each key."""
    if isinstance(value, dict):
        choices = itertools.product(*(_all_spellings(values) for values in value.values()))
        return [
            {key: member for key, member in zip(value, choice, strict=True) if member != _OPTIONAL}
            for choice in itertools.islice(choices, _MOST_SPELLINGS)
        ]
    if isinstance(value, list):
        return [list(items) for items in itertools.islice(itertools.product(*map(_spellings, value)), _MOST_SPELLINGS)]
    return [value]
