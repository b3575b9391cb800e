"""Reads an OpenAPI file, follows its references, and turns its schemas into JSON Schema."""

import functools
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit

import jsonschema
import referencing
from referencing.exceptions import NoSuchResource, Unresolvable

from toolrl.errors import InputError, describe
from toolrl.settings import is_url
from toolrl.tasks.readers.text import local_copy, read_text
from toolrl.yaml_document import Document

_HOPS = 32
_SCHEMA_LISTS = ("allOf", "anyOf", "oneOf", "prefixItems")
_SCHEMA_MAPS = ("properties", "patternProperties")
_SUBSCHEMAS = ("items", "additionalProperties", "not", "if", "then", "else", "contains", "propertyNames")
_KEPT = {
    *("type", "description", "enum", "const", "default", "examples", "format", "pattern", "required", "multipleOf"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minLength", "maxLength", "minItems", "maxItems"),
    *("uniqueItems", "minProperties", "maxProperties", "dependentRequired"),
}
_FREE = {"description", "default", "examples", "const", "format", "required"}


class Unusable(Exception):
    """Why one operation can't be a tool."""


def _parsed(path: Path) -> Any:
    text = read_text(path)
    if not text.lstrip().startswith("{"):
        return Document.parse(text, path.name).value
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path.name} is not valid JSON: {describe(error)}") from None


@dataclass(frozen=True)
class Node:
    """A part of the description, with the resolver for the references inside it."""

    value: Any
    resolver: Any

    def __getitem__(self, key: str | int) -> "Node":
        return Node(self.value[key], self.resolver)

    def followed(self) -> "Node":
        """What it refers to, or itself."""
        node = self
        for _ in range(_HOPS):
            if not (isinstance(node.value, dict) and "$ref" in node.value):
                return node
            try:
                found = node.resolver.lookup(str(node.value["$ref"]))
            except Unresolvable:
                ref = str(node.value["$ref"])[:100]
                raise Unusable(f"its reference `{ref}` is to nothing in the file or in its folder") from None
            node = Node(found.contents, found.resolver)
        raise Unusable("its references go round in a circle")


def read_description(location: str) -> Node:
    """A reference may name a file in the description's own folder. No URL is fetched for one."""
    path = local_copy(location, refresh=True).resolve()
    content = _parsed(path)
    if isinstance(content, dict) and "swagger" in content:
        remedy = "Convert it to OpenAPI 3, as with: npx swagger2openapi"
        raise InputError(f"{path.name} is Swagger 2.0. {remedy} {path.name} --outfile openapi.json")
    if not (isinstance(content, dict) and str(content.get("openapi")).startswith("3.")):
        raise InputError(f"{path.name} is not an OpenAPI file: it has no `openapi: 3.0` or `3.1`.")
    if not isinstance(content.get("paths"), dict):
        raise InputError(f"{path.name} has no `paths`, so there is nothing to call.")

    @functools.cache
    def retrieve(uri: str) -> Any:
        other = Path(unquote(urlsplit(uri).path)).resolve()
        if is_url(location) or not (uri.startswith("file:") and other.is_relative_to(path.parent)):
            raise NoSuchResource(ref=uri)  # type: ignore[call-arg]
        return referencing.Resource.opaque(_parsed(other))

    registry: Any = referencing.Registry(retrieve=retrieve)  # type: ignore[call-arg]
    return Node(
        content, registry.with_resource(path.as_uri(), referencing.Resource.opaque(content)).resolver(path.as_uri())
    )


def server_of(owner: dict[str, Any], location: str) -> str | None:
    """The first that it lists. A relative one, as FastAPI's is, goes by where the description came from."""
    servers = owner.get("servers")
    first = servers[0] if isinstance(servers, list) and servers and isinstance(servers[0], dict) else {}
    url = str(first.get("url") or "/")
    for name, variable in first["variables"].items() if isinstance(first.get("variables"), dict) else ():
        url = url.replace(f"{{{name}}}", str(variable.get("default", "")) if isinstance(variable, dict) else "")
    url = urljoin(location, url) if is_url(location) else url
    return url.rstrip("/") if is_url(url) else None


@dataclass
class Schemas:
    """Converts one tool's schemas. What they refer to goes in `definitions`, once, so a recursive one stays finite."""

    definitions: dict[str, Any] = field(default_factory=dict)
    _names: dict[int, str] = field(default_factory=dict)

    def convert(self, node: Node) -> Any:
        given = node.value
        if not isinstance(given, dict):
            return given if isinstance(given, bool) else {}
        schema = {key: value for key, value in given.items() if key in _KEPT}
        if "$ref" in given:
            target = node.followed()
            is_plain = not (isinstance(target.value, dict) and target.value.keys() & _NESTING)
            plain = self.convert(target) if is_plain else {"$ref": self._define(str(given["$ref"]), target)}
            schema = plain | schema if isinstance(plain, dict) else schema
        for key in given.keys() & _SUBSCHEMAS:
            schema[key] = self.convert(node[key])
        for key in (key for key in _SCHEMA_LISTS if isinstance(given.get(key), list)):
            schema[key] = [self.convert(node[key][n]) for n in range(len(given[key]))]
        for key in (key for key in _SCHEMA_MAPS if isinstance(given.get(key), dict)):
            schema[key] = {
                name: self.convert(node[key][name]) for name in given[key] if not _is_read_only(node[key][name])
            }
            hidden = given[key].keys() - schema[key].keys()
            if hidden and isinstance(schema.get("required"), list):
                schema["required"] = [name for name in schema["required"] if name not in hidden]
        # In the file's order, which a set's would not be in every process.
        schema = _from_3_0(dict(sorted(schema.items(), key=lambda pair: _place(pair[0], given))), given)
        _require_valid(json.dumps({key: schema[key] for key in sorted(schema.keys() & _KEPT - _FREE)}))
        return schema

    def _define(self, ref: str, target: Node) -> str:
        if id(target.value) not in self._names:
            name = re.sub(r"[^\w.-]", "_", ref.rpartition("/")[2])
            while name in self.definitions:
                name += "_"
            self._names[id(target.value)], self.definitions[name] = name, {}
            self.definitions[name] = self.convert(target)
        return f"#/$defs/{self._names[id(target.value)]}"

    def members(self, node: Node, depth: int = 0) -> tuple[dict[str, Any], list[str]] | None:
        """An object's properties and the required ones, with `allOf` joined. None for any other schema."""
        given = (node := node.followed()).value
        if depth > _HOPS or not isinstance(given, dict) or given.keys() & {"anyOf", "oneOf", "items"}:
            return None
        if given.get("type", "object") != "object" or given.get("additionalProperties") not in (None, False):
            return None
        own = self.convert(Node({key: given[key] for key in ("properties", "required") if key in given}, node.resolver))
        properties, required = dict[str, Any](), [*own.get("required", ())]
        for number in range(len(given.get("allOf") or ())):
            if (part := self.members(node["allOf"][number], depth + 1)) is None:
                return None
            properties, required = properties | part[0], required + part[1]
        return properties | own.get("properties", {}), required


_NESTING = {*_SCHEMA_LISTS, *_SCHEMA_MAPS, *_SUBSCHEMAS}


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
        re.compile(str(schema.get("pattern", "")))
    except re.error:  # JavaScript's \p{L}, say. The server will check it.
        del schema["pattern"]
    if given.get("nullable") is True and isinstance(schema.get("type"), str):
        return schema | {"type": [schema["type"], "null"]}
    if given.get("nullable") is True:
        return {"anyOf": [schema, {"type": "null"}]} if schema.keys() - {"description", "default"} else {"type": "null"}
    return schema
