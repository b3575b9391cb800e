"""Turns an OpenAPI file's schemas into the JSON Schema of what a request may hold."""

import functools
import json
import re
from collections import deque
from collections.abc import Iterator
from typing import Any

import jsonschema
import regex

from toolrl.tools.openapi.document import Node, Unusable

_SCHEMA_LISTS = ("allOf", "anyOf", "oneOf", "prefixItems")
_SCHEMA_MAPS = ("properties", "patternProperties")
_SUBSCHEMAS = ("items", "additionalProperties", "not", "if", "then", "else", "contains", "propertyNames")
_KEPT = {
    *("type", "description", "enum", "const", "default", "examples", "format", "pattern", "required", "multipleOf"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minLength", "maxLength", "minItems", "maxItems"),
    *("uniqueItems", "minProperties", "maxProperties", "dependentRequired"),
}
_FREE = {"description", "default", "examples", "const", "format", "required"}
_NESTING = {*_SCHEMA_LISTS, *_SCHEMA_MAPS, *_SUBSCHEMAS}
_CHOOSING = {"discriminator", "oneOf", "anyOf"}


class Schemas:
    """Converts one tool's schemas. What they refer to is defined once, so a recursive one stays finite."""

    def __init__(self) -> None:
        self._definitions: dict[str, Any] = {}
        self._names: dict[int, str] = {}
        self._waiting: deque[tuple[str, Node]] = deque()

    def definitions(self) -> dict[str, Any]:
        """Converted in turn, as a long chain of references would be too deep for recursion."""
        while self._waiting:
            name, target = self._waiting.popleft()
            self._definitions[name] = self.convert(target)
        return self._definitions

    def convert(self, node: Node, hidden: frozenset[str] = frozenset()) -> Any:
        """`hidden` are the read-only properties of the `allOf` that this is a part of."""
        given = node.value
        if not isinstance(given, dict):
            return given if isinstance(given, bool) else {}
        hidden |= _read_only(node) if "$ref" not in given or given.keys() & _NESTING else frozenset()
        schema = {key: value for key, value in given.items() if key in _KEPT}
        if "$ref" in given:
            target = node.followed()
            is_plain = not (isinstance(target.value, dict) and target.value.keys() & _NESTING)
            plain = self.convert(target, hidden) if is_plain else {"$ref": self._define(str(given["$ref"]), target)}
            schema = plain | schema if isinstance(plain, dict) else schema
        for key in given.keys() & _SUBSCHEMAS:
            schema[key] = self.convert(node[key])
        for key in (key for key in _SCHEMA_LISTS if isinstance(given.get(key), list)):
            parts = [node[key][n] for n in range(len(given[key]))]
            schema[key] = [self._part(each, hidden) if key == "allOf" else self.convert(each) for each in parts]
        for key in (key for key in _SCHEMA_MAPS if isinstance(given.get(key), dict)):
            schema[key] = {name: self.convert(node[key][name]) for name in given[key] if name not in hidden}
        if isinstance(schema.get("required"), list):
            schema["required"] = [name for name in schema["required"] if name not in hidden]
        if choices := self._choices(node):
            schema = {key: value for key, value in schema.items() if key != "oneOf"} | {"anyOf": choices}
        # In the file's order, which a set's would not be in every process.
        schema = _from_3_0(dict(sorted(schema.items(), key=lambda pair: _place(pair[0], given))), given)
        checked = schema.keys() & _KEPT - _FREE - {"pattern"}  # jsonschema would compile that with `re`
        _require_valid(json.dumps({key: schema[key] for key in sorted(checked)}))
        return schema

    def _part(self, part: Node, hidden: frozenset[str]) -> Any:
        """One of an `allOf`. It is written out where the whole changes what it means."""
        target = part.followed()
        if isinstance(target.value, dict) and "discriminator" in target.value:  # a parent, which would choose again
            return self.convert(_without_choice(target), hidden)
        needed = {name for each in _whole(target) for name in _required(each)}
        return self.convert(target, hidden) if (hidden - _read_only(target)) & needed else self.convert(part, hidden)

    def _choices(self, node: Node) -> list[Any]:
        """With a `discriminator`, a property's value picks the schema, even if the others would fit too."""
        stated = node.value.get("discriminator")
        if not isinstance(stated, dict) or not isinstance(key := stated.get("propertyName"), str):
            return []
        mapping = {
            value: ref if "/" in ref or "#" in ref else f"#/components/schemas/{ref}"
            for value, ref in (stated.get("mapping") or {}).items()
        }
        listed = (
            node.value.get("oneOf")
            or node.value.get("anyOf")
            or [{"$ref": ref} for ref in dict.fromkeys(mapping.values())]
        )
        choices = []
        for option in (Node(each, node.resolver) for each in listed):
            is_itself = option.followed().value is node.value
            schema = self.convert(_without_choice(node) if is_itself else option)
            if ref := option.value.get("$ref"):
                values = [value for value, target in mapping.items() if target == ref]
                values = values or _own_values(option, key) or [ref.rpartition("/")[2]]
                schema = {"allOf": [schema, {"properties": {key: {"enum": values}}, "required": [key]}]}
            choices.append(schema)
        return choices

    def _define(self, ref: str, target: Node) -> str:
        if id(target.value) not in self._names:
            name = re.sub(r"[^\w.-]", "_", ref.rpartition("/")[2])
            while name in self._definitions:
                name += "_"
            self._names[id(target.value)] = name
            self._definitions[name] = {}
            self._waiting.append((name, target))
        return f"#/$defs/{self._names[id(target.value)]}"

    def members(self, node: Node) -> tuple[dict[str, Any], list[str]] | None:
        """An object's properties and the required ones, with `allOf` joined. None for any other schema."""
        parts = list(_whole(node))
        if not parts or any(not _is_a_closed_object(part.value, is_whole=part is parts[-1]) for part in parts):
            return None
        hidden, properties = _read_only(node), dict[str, Any]()
        for part in parts:
            for name in (name for name in part.value.get("properties") or () if name not in hidden):
                schema = self.convert(part["properties"][name])
                properties[name] = schema if properties.get(name, schema) == schema else _both(properties[name], schema)
        return properties, [name for part in parts for name in _required(part)]


def _is_a_closed_object(given: dict[str, Any], is_whole: bool) -> bool:
    """A parent's choice is already made where it is only a part."""
    chooses = given.keys() & _CHOOSING and (is_whole or "discriminator" not in given)
    is_object = given.get("type", "object") == "object" and "items" not in given
    return is_object and not chooses and given.get("additionalProperties") in (None, False)


def _both(first: Any, second: Any) -> Any:
    is_plain = (
        isinstance(first, dict)
        and isinstance(second, dict)
        and not (first.keys() | second.keys()) & {"$ref", *_NESTING}
    )
    if is_plain and all(first[key] == second[key] for key in (first.keys() & second.keys()) - {"description"}):
        return first | second
    return {"allOf": [first, second]}


def _whole(node: Node, seen: set[int] | None = None) -> Iterator[Node]:
    """The parts of its `allOf`, and of theirs, and then itself."""
    node, seen = node.followed(), set() if seen is None else seen
    if isinstance(node.value, dict) and id(node.value) not in seen:
        seen.add(id(node.value))
        for number in range(len(node.value.get("allOf") or ())):
            yield from _whole(node["allOf"][number], seen)
        yield node


def _required(node: Node) -> list[str]:
    return node.value["required"] if isinstance(node.value.get("required"), list) else []


def _properties(node: Node) -> Iterator[tuple[str, Node]]:
    for part in (each for each in _whole(node) if isinstance(each.value.get("properties"), dict)):
        yield from ((name, part["properties"][name]) for name in part.value["properties"])


def _read_only(node: Node) -> frozenset[str]:
    return frozenset(name for name, member in _properties(node) if _is_read_only(member))


def _own_values(node: Node, key: str) -> list[Any]:
    """Those to which a schema itself holds a property."""
    own = [member.followed().value for name, member in _properties(node) if name == key][-1:]
    return [value for each in own for value in each.get("enum") or ([each["const"]] if "const" in each else [])]


def _without_choice(node: Node) -> Node:
    return Node({key: value for key, value in node.value.items() if key not in _CHOOSING}, node.resolver)


@functools.cache
def _require_valid(keywords: str) -> None:
    """One schema's own keywords at a time, as most repeat, and checking a large file whole takes many seconds."""
    try:
        jsonschema.Draft202012Validator.check_schema(json.loads(keywords))
    except jsonschema.SchemaError as error:
        raise Unusable(f"one of its schemas has a bad `{error.absolute_path[0]}`, {str(error.instance)[:60]}") from None


def _place(key: str, given: dict[str, Any]) -> int:
    return [*given].index(key) if key in given else -1


def _is_read_only(node: Node) -> bool:
    return any(isinstance(each.value, dict) and each.value.get("readOnly") is True for each in (node, node.followed()))


def _from_3_0(schema: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """OpenAPI 3.0 has its own words for a few things, and any file may hold what no validator takes."""
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
            schema[exclusive] = schema.pop(bound)
    if "example" in given:
        schema["examples"] = [given["example"]]
    for key in ("required", "examples"):
        if not isinstance(schema.get(key, []), list):
            del schema[key]
    try:
        regex.compile(str(schema.get("pattern", "")))
    except regex.error:  # the server will check it
        del schema["pattern"]
    if given.get("nullable") is True and isinstance(schema.get("type"), str):
        return schema | {"type": [schema["type"], "null"]}
    if given.get("nullable") is True and schema.keys() - _FREE:
        return {"anyOf": [schema, {"type": "null"}]}
    return schema
