"""A tool's parameters, in whatever dialect a data set or a provider writes them, as JSON Schema."""

import re
from typing import Any
from urllib.parse import unquote

_TYPES = {
    **dict.fromkeys(("string", "str"), "string"),
    **dict.fromkeys(("integer", "int", "long"), "integer"),
    **dict.fromkeys(("number", "float", "double"), "number"),
    **dict.fromkeys(("boolean", "bool"), "boolean"),
    **dict.fromkeys(("array", "list", "tuple", "set"), "array"),
    **dict.fromkeys(("object", "dict"), "object"),
    **dict.fromkeys(("null", "none"), "null"),
}
_KEYWORDS_WITH_OBJECTS = {"properties", "$defs", "definitions", "additionalProperties", "patternProperties"}
_DEEPEST_REFERENCE = 4
DEEPEST_SCHEMA = 128


def _of_type_name(name: str) -> dict[str, Any]:
    """Such as `STRING`, `List[int]` or `str, optional`. One that JSON lacks takes any value."""
    outer, inner = re.match(r"\s*(\w*)(?:\[(.*)\])?", name.lower()).groups()  # type: ignore[union-attr]
    if outer == "optional" and inner:
        return _of_type_name(inner)
    if (kind := _TYPES.get(outer)) is None:
        return {}
    items = _of_type_name(inner) if inner and outer in ("list", "set", "array") else {}
    return {"type": kind} | ({"items": items} if items else {})


def json_schema(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return schema
    schema = {key: value for key, value in schema.items() if value is not None or key in ("default", "const")}
    if isinstance(name := schema.get("type"), str):
        implied = _of_type_name(name)
        schema = {key: value for key, value in schema.items() if key != "type" or implied}
        schema |= {key: value for key, value in implied.items() if key == "type" or key not in schema}
    for key in ("properties", "$defs"):
        if isinstance(schema.get(key), dict):
            schema[key] = {name: json_schema(member) for name, member in schema[key].items() if member is not None}
    for key in ("anyOf", "oneOf", "allOf"):
        if isinstance(schema.get(key), list):
            schema[key] = list(map(json_schema, schema[key]))
    if "items" in schema:
        schema["items"] = json_schema(schema["items"])
    for name, member in schema["properties"].items() if isinstance(schema.get("properties"), dict) else ():
        is_marked = isinstance(member, dict) and isinstance(member.get("required"), bool)
        if is_marked and member.pop("required") and isinstance(schema.setdefault("required", []), list):
            schema["required"] = list(dict.fromkeys([*schema["required"], name]))
    return schema


def _is_flat(parameters: dict[str, Any]) -> bool:
    """xLAM and Cohere map names straight to their descriptions. An argument may be called `type` or `properties`."""
    if not all(isinstance(value, dict) for value in parameters.values()):
        return False
    describes_one = isinstance(parameters.get("properties", {}).get("type"), str)
    return describes_one or bool(parameters.keys() - _KEYWORDS_WITH_OBJECTS)


def _is_required(member: dict[str, Any]) -> bool:
    is_optional = "default" in member or "optional" in str(member.get("type")).lower()
    return member.get("required", not is_optional) is True


def parameters_schema(parameters: Any, required: Any = None) -> dict[str, Any] | None:
    """`required` is what stands beside them, where a data set puts it there. None if they have no known form."""
    if isinstance(parameters, list) and all(isinstance(each, dict) and "name" in each for each in parameters):
        parameters = {str(each["name"]): {key: each[key] for key in each if key != "name"} for each in parameters}
    if isinstance(parameters, dict) and parameters.keys() == {"json"}:  # Bedrock's wrapper
        parameters = parameters["json"]
    if not isinstance(parameters, dict):
        return None
    parameters = {key: value for key, value in parameters.items() if value is not None}
    if _is_flat(parameters):
        needed = [name for name, member in parameters.items() if _is_required(member)]
        parameters = {"type": "object", "properties": parameters} | ({} if required else {"required": needed})
    if not isinstance(parameters.get("properties", {}), dict):
        return None
    if required and isinstance(required, list):
        parameters.setdefault("required", required)
    return json_schema(parameters or {"type": "object", "properties": {}})


def alternatives(schema: Any, root: dict[str, Any], depth: int = 0) -> list[dict[str, Any]]:
    """A schema, what it refers to, and those that it is made of."""
    if not isinstance(schema, dict) or depth > _DEEPEST_REFERENCE:
        return []
    definitions = root.get("$defs") or root.get("definitions") or {}
    others = [definitions.get(str(schema.get("$ref")).rpartition("/")[2])]
    others += [each for key in ("anyOf", "oneOf", "allOf") if isinstance(schema.get(key), list) for each in schema[key]]
    return [schema, *(option for other in others for option in alternatives(other, root, depth + 1))]


def types_of(schema: Any, root: dict[str, Any]) -> set[str]:
    """The JSON types that it names. A choice among texts is a text."""
    kinds: set[str] = set()
    for option in alternatives(schema, root):
        stated = option.get("type")
        kinds.update(each for each in (stated if isinstance(stated, list) else [stated]) if isinstance(each, str))
        choices = option["enum"] if isinstance(option.get("enum"), list) else [option.get("const")]
        kinds.update("string" for each in choices if isinstance(each, str))
    return kinds


def is_too_deep(schema: dict[str, Any]) -> bool:
    """Counting through its references. llguidance follows those by recursion, and would overflow its stack."""
    heights: dict[int, int] = {}

    def target(ref: Any) -> Any:
        found: Any = schema if isinstance(ref, str) else None
        for key in unquote(str(ref)).split("/")[1:]:
            found = found.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(found, dict) else None
        return found

    def height(value: Any, depth: int) -> int:
        if not isinstance(value, dict | list) or depth > DEEPEST_SCHEMA:
            return 0
        if id(value) not in heights:
            heights[id(value)] = 0  # for a reference back to it
            members = [*value.values(), target(value.get("$ref"))] if isinstance(value, dict) else value
            heights[id(value)] = 1 + max([height(member, depth + 1) for member in members], default=0)
        return heights[id(value)]

    return height(schema, 0) > DEEPEST_SCHEMA


def in_schema_order(value: Any, schema: Any, root: Any = None) -> Any:
    """Required members first, and then the others, each as the schema lists them.

    llama.cpp holds a call to a grammar in that order, and a model that has learned another loses arguments there.
    """
    if not isinstance(schema, dict) or not isinstance(value, dict | list):
        return value
    root = root or schema
    options: list[Any] = [schema, *(each for each in schema.get("anyOf") or () if isinstance(each, dict))]
    options += [(root.get("$defs") or {}).get(str(each.get("$ref")).rpartition("/")[2]) for each in options]
    key = "items" if isinstance(value, list) else "properties"
    own = next((each for each in options if isinstance(each, dict) and isinstance(each.get(key), dict)), None)
    if own is None:
        return value
    if isinstance(value, list):
        return [in_schema_order(item, own[key], root) for item in value]
    required = own["required"] if isinstance(own.get("required"), list) else []
    names = [*sorted(own[key], key=lambda name: name not in required), *value]
    return {name: in_schema_order(value[name], own[key].get(name), root) for name in names if name in value}
