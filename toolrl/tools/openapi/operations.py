"""One operation as a tool: its arguments, and the place in the request that each goes to."""

import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote, unquote, urlencode

import uritemplate

from toolrl.runtime.faults import Rejected
from toolrl.tools.http import spelled
from toolrl.tools.openapi.document import Node, Unusable
from toolrl.tools.openapi.schemas import Schemas

METHODS = ("get", "head", "options", "post", "put", "patch", "delete")
READS = ("GET", "HEAD", "OPTIONS")
# OpenAPI's styles are RFC 6570's operators, and a few separators of its own.
_OPERATORS = {"simple": "", "label": ".", "matrix": ";", "form": "?"}
_SEPARATORS = {"spaceDelimited": "%20", "pipeDelimited": "%7C"}
# Those of RFC 3986 that can stand in a query as they are. The others would end the value, or add a parameter.
_RESERVED = re.compile("|".join(quote(character, safe="") for character in ":/?@!$'()*,;"))
_SET_BY_THE_CLIENT = (
    "accept",
    "content-type",
    "authorization",
    "host",
    "content-length",
    "transfer-encoding",
    "cookie",
)
_FORM, _LONGEST_NAME, _LONGEST_DESCRIPTION = "application/x-www-form-urlencoded", 64, 300


@dataclass(frozen=True)
class Place:
    """Where an argument goes: `path`, `query`, `header`, `cookie`, a `member` of the body, or the whole `body`."""

    kind: str
    name: str
    style: str = "form"
    explode: bool = True
    allows_reserved: bool = False

    def expand(self, value: Any) -> str:
        text = self._escaped(value)
        return _RESERVED.sub(lambda found: unquote(found[0]), text) if self.allows_reserved else text

    def _escaped(self, value: Any) -> str:
        if self.style == "deepObject":
            return urlencode(list(_in_brackets(self.name, value)), quote_via=quote)
        value = json.dumps(value) if self.style == "json" else _texts(value)
        name = quote(self.name, safe="")
        if self.style in _SEPARATORS and isinstance(value, list) and not self.explode:
            return f"{name}={_SEPARATORS[self.style].join(quote(each, safe='') for each in value)}"
        operator = _OPERATORS.get(self.style, "?" if self.kind in ("query", "cookie") else "")
        # The variable has a name of its own, as RFC 6570 allows fewer letters in one than OpenAPI does.
        text = uritemplate.expand(f"{{{operator}zQ7{'*' * self.explode}}}", {"zQ7": value}).removeprefix("?")
        return re.sub(r"(^|[&;])zQ7(?=[=;]|$)", lambda found: found[1] + name, text) if operator in ("?", ";") else text


def _in_brackets(name: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict | list):
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _in_brackets(f"{name}[{key}]", member)
    elif value is not None:
        yield name, spelled(value)


def _texts(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: spelled(each) for key, each in value.items() if each is not None}
    return [spelled(each) for each in value] if isinstance(value, list) else spelled(value)


@dataclass
class Request:
    """What an operation adds to its server's URL and headers."""

    path: str
    query: list[str] = field(default_factory=list)
    headers: dict[str, str] = field(default_factory=dict)
    cookies: list[str] = field(default_factory=list)
    body: bytes | None = None


@dataclass
class Operation:
    """One method of one path. `problem` says why it can't be a tool."""

    name: str
    method: str
    path: str
    details: dict[str, Any]
    problem: str | None = None
    parameters: dict[str, Any] = field(default_factory=dict)
    places: dict[str, Place] = field(default_factory=dict)
    media_type: str | None = None
    encodings: dict[str, Any] = field(default_factory=dict)
    needs_body: bool = False

    @property
    def description(self) -> str:
        parts = (" ".join(str(self.details.get(key) or "").strip().partition("\n\n")[0].split()) for key in _ABOUT)
        summary, longer = parts
        # FastAPI makes a summary of the function's name, which says nothing new.
        says_more = summary.lower().replace(" ", "_") != self.name.lower() and summary.lower() not in longer.lower()
        text = f"{summary.rstrip('.')}. {longer}" if summary and longer and says_more else longer or summary
        return text[:_LONGEST_DESCRIPTION]

    def request(self, arguments: dict[str, Any]) -> Request:
        request, body = Request(self.path), dict[str, Any]() if self.needs_body else None
        for argument, value in arguments.items():
            place = self.places[argument]
            if place.kind == "body":
                body = value
            elif place.kind == "member":
                body = (body or {}) | {place.name: value}
            elif place.kind == "path":
                if (text := place.expand(value)) in ("", ".", ".."):
                    raise Rejected(f"`{argument}` can't be {text!r}")
                request.path = request.path.replace(f"{{{place.name}}}", text)
            elif place.kind == "header" and value is not None:
                text = (
                    spelled(value)
                    if place.style == "json" or not isinstance(value, dict | list)
                    else place.expand(value)
                )
                if not (text.isascii() and text.isprintable()):
                    raise Rejected(f"`{argument}` goes in a header, which takes only printable ASCII")
                request.headers[place.name] = text.strip()
            elif value is not None and (text := place.expand(value)):
                (request.query if place.kind == "query" else request.cookies).append(text)
        if body is not None and self.media_type:
            request.headers["Content-Type"], request.body = (
                self.media_type,
                self._encoded(body).encode(errors="replace"),
            )
        return request

    def _field(self, name: str, value: Any) -> str:
        """Of a form. Brackets are the only way to keep a nested value's name."""
        stated = self.encodings.get(name) or {}
        is_nested = isinstance(value, dict) or (
            isinstance(value, list) and any(isinstance(each, dict | list) for each in value)
        )
        style = stated.get("style") or ("deepObject" if is_nested else "form")
        return Place(
            "query", name, style, bool(stated.get("explode", True)), stated.get("allowReserved") is True
        ).expand(value)

    def _encoded(self, body: Any) -> str:
        if _FORM in (self.media_type or "").lower() and isinstance(body, dict):
            return "&".join(filter(None, (self._field(name, each) for name, each in body.items() if each is not None)))
        return json.dumps(body) if "json" in (self.media_type or "") else spelled(body)


_ABOUT = ("summary", "description")


def _name(method: str, path: str, details: dict[str, Any], taken: Collection[str]) -> str:
    by_path = re.sub(r"\W", "_", path)
    # FastAPI adds the path and the method to a function's name.
    given = str(details.get("operationId") or "").removesuffix(f"{by_path}_{method}")
    name = re.sub(r"[^A-Za-z0-9_-]+", "_", given).strip("_") or re.sub("[^A-Za-z0-9]+", "_", f"{method} {path}").strip(
        "_"
    )
    names = (name[:_LONGEST_NAME], *(f"{name[: _LONGEST_NAME - 6]}_{n}" for n in range(2, len(taken) + 3)))
    return next(each for each in names if each not in taken)


def _declared(item: Node, details: Node) -> Iterator[Node]:
    """An operation's parameter takes the place of its path's of the same name."""
    listed = [
        owner["parameters"][n].followed()
        for owner in (item, details)
        for n, _ in enumerate(owner.value.get("parameters") or ())
    ]
    yield from {(each.value["in"], each.value["name"]): each for each in listed}.values()


def _add_arguments(operation: Operation, item: Node, details: Node, fixed: Collection[str]) -> None:
    schemas, properties, required = Schemas(), dict[str, Any](), list[str]()

    together: dict[str, list[str]] = {}  # what an optional body needs, once it is sent

    def add(place: Place, schema: Any, is_required: bool) -> None:
        name = place.name
        while name in properties:
            name = f"{'body' if place.kind == 'member' else place.kind}_{name}"
        operation.places[name], properties[name] = place, schema
        required.extend([name] * is_required)

    for node in _declared(item, details):
        given, kind, name = node.value, node.value["in"], str(node.value["name"])
        if kind not in ("path", "query", "header", "cookie"):
            raise Unusable(f"its parameter `{name}` is in `{kind}`, which OpenAPI 3.0 and 3.1 don't have")
        if f"{kind}:{name.lower()}" in fixed or (kind == "header" and name.lower() in _SET_BY_THE_CLIENT):
            continue
        style, owner = given.get("style") or ("form" if kind in ("query", "cookie") else "simple"), node
        if given.get("content"):
            style, owner = "json", node["content"][next(iter(given["content"]))]
        schema = schemas.convert(owner["schema"]) if isinstance(owner.value.get("schema"), dict) else {}
        schema |= {"description": given["description"]} if given.get("description") else {}
        schema |= {"examples": [given["example"]]} if "example" in given else {}
        allows_reserved = kind == "query" and given.get("allowReserved") is True
        place = Place(kind, name, style, bool(given.get("explode", style == "form")), allows_reserved)
        add(place, schema, kind == "path" or given.get("required") is True)
    for name in re.findall(r"\{([^{}]+)\}", operation.path):
        if not any((place.kind, place.name) == ("path", name) for place in operation.places.values()):
            add(Place("path", name, "simple", False), {"type": "string"}, True)

    if details.value.get("requestBody") and (
        content := (body := details["requestBody"].followed()).value.get("content")
    ):
        usable = [kind for wanted in ("json", _FORM, "*/*", "text/") for kind in content if wanted in kind]
        if not usable:
            raise Unusable(f"its body is {' or '.join(content)}, which a model can't write")
        operation.media_type = "application/json" if "*" in usable[0] else usable[0]
        schema_node = Node((content[usable[0]] or {}).get("schema") or {}, body.resolver)
        operation.encodings = {**((content[usable[0]] or {}).get("encoding") or {})}
        is_required = body.value.get("required") is True
        if (members := schemas.members(schema_node)) and members[0]:
            operation.needs_body = is_required
            for name, schema in members[0].items():
                add(Place("member", name), schema, is_required and name in members[1])
            in_body = {argument: place.name for argument, place in operation.places.items() if place.kind == "member"}
            if not is_required and (needed := [argument for argument, name in in_body.items() if name in members[1]]):
                together = {
                    argument: others for argument in in_body if (others := [n for n in needed if n != argument])
                }
        elif members and schema_node.followed().value.get("additionalProperties") is False:  # it can only be empty
            operation.needs_body = is_required
        else:
            add(Place("body", "body"), schemas.convert(schema_node), is_required)
    operation.parameters = {"type": "object", "properties": properties, "required": required}
    operation.parameters |= {"dependentRequired": together} if together else {}
    operation.parameters |= {"$defs": defined} if (defined := schemas.definitions()) else {}


def read_operations(description: Node, fixed: Collection[str]) -> list[Operation]:
    """`fixed` names the parameters that the recipe sets, and the model therefore doesn't see, as `header:x-team`."""
    operations: dict[str, Operation] = {}
    for path in (path for path in description.value["paths"] if not path.startswith("x-")):
        try:
            item = description["paths"][path].followed()
        except Unusable as error:
            operations[path] = Operation(path, "", path, {}, str(error))
            continue
        for method in (
            each for each in METHODS if isinstance(item.value, dict) and isinstance(item.value.get(each), dict)
        ):
            details = {"servers": item.value.get("servers")} | item.value[method]
            name = _name(method, path, details, operations)
            operation = operations[name] = Operation(name, method.upper(), path, details)
            try:
                if not path.startswith("/"):
                    raise Unusable("its path doesn't start with `/`")
                _add_arguments(operation, item, item[method], fixed)
            except Unusable as error:
                operation.problem = str(error)
            except (LookupError, TypeError, AttributeError, RecursionError) as error:
                operation.problem = f"its description is malformed ({type(error).__name__}: {str(error)[:80]})"
    return list(operations.values())
