"""A Python function's signature and docstring as a tool schema, and JSON arguments as the types it asks for."""

import functools
import inspect
import typing
from collections.abc import Callable
from typing import Any

TASK_PARAMETER = "task"
_JSON_TYPES = (str, bool, list, dict, Any)


@functools.lru_cache(maxsize=256)
def _hints(function: Callable[..., Any]) -> dict[str, Any]:
    return typing.get_type_hints(function, include_extras=True)


def takes_task(function: Callable[..., Any]) -> bool:
    """A `task` parameter that is a dict, or untyped, gets the task's columns and is hidden from the model."""
    if TASK_PARAMETER not in inspect.signature(function).parameters:
        return False
    hint = _hints(function).get(TASK_PARAMETER, dict)
    return (typing.get_origin(hint) or hint) is dict


def without_titles(schema: Any) -> Any:
    """Pydantic's titles only repeat the names, and every prompt would pay for them."""
    if isinstance(schema, list):
        return [without_titles(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    return {
        key: value if key in ("default", "const", "enum") else _without_titles_inside(key, value)
        for key, value in schema.items()
        if key != "title"
    }


def _without_titles_inside(key: str, value: Any) -> Any:
    if key in ("properties", "$defs"):
        return {name: without_titles(member) for name, member in value.items()}
    return without_titles(value)


def describe_function(function: Callable[..., Any]) -> dict[str, Any]:
    import docstring_parser
    from pydantic import Field, create_model

    if not inspect.isroutine(function):
        raise TypeError(f"expected a function, got {type(function).__name__}")
    docstring = docstring_parser.parse(inspect.getdoc(function) or "")
    notes = {parameter.arg_name: parameter.description for parameter in docstring.params}
    fields: dict[str, Any] = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        if name == TASK_PARAMETER and takes_task(function):
            continue
        if name not in _hints(function):
            raise TypeError(f"`{name}` of {function.__name__}() needs a type, as in `{name}: str`")
        default = ... if parameter.default is parameter.empty else parameter.default
        note: dict[str, Any] = {"description": notes[name]} if notes.get(name) else {}
        # The alias lets an argument be called `schema` or `json`, which BaseModel has taken.
        fields[f"field_{len(fields)}"] = (_hints(function)[name], Field(default, alias=name, **note))
    schema = without_titles(create_model("Arguments", **fields).model_json_schema())
    return {
        "name": function.__name__,
        "description": (docstring.description or "").strip(),
        "parameters": {"type": "object", **schema},
    }


def convert_arguments(function: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    converted = {}
    for name, value in arguments.items():
        hint = _hints(function).get(name, Any)
        if hint in (int, float):
            value = hint(value)  # JSON Schema counts 3.0 as an integer
        elif hint not in _JSON_TYPES:
            from pydantic import TypeAdapter

            value = TypeAdapter(hint).validate_python(value)
        converted[name] = value
    return converted
