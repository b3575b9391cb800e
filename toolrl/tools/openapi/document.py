"""Reads an OpenAPI file, and follows its references."""

import functools
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit

import referencing
from referencing.exceptions import NoSuchResource, Unresolvable

from toolrl.errors import InputError, describe
from toolrl.settings import is_url
from toolrl.tasks.readers.text import local_copy, read_text
from toolrl.yaml_document import Document

_HOPS = 32
_TIMES_A_RECIPE = 10  # how large a YAML file may be


class Unusable(Exception):
    """Why one operation can't be a tool."""


def _parsed(path: Path) -> Any:
    text = read_text(path)
    if not text.lstrip().startswith("{"):
        return Document.parse(text, path.name, _TIMES_A_RECIPE).value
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


def server_of(owner: dict[str, Any], location: str, stated: str | None = None) -> str | None:
    """The first that it lists, unless the recipe has `stated` one.

    A relative one, as FastAPI's is, goes on the stated host, or else on the one that the description came from.
    """
    servers = owner.get("servers")
    first = servers[0] if isinstance(servers, list) and servers and isinstance(servers[0], dict) else {}
    url = str(first.get("url") or "/")
    for name, variable in first["variables"].items() if isinstance(first.get("variables"), dict) else ():
        url = url.replace(f"{{{name}}}", str(variable.get("default", "")) if isinstance(variable, dict) else "")
    if stated:
        is_bare_host = not urlsplit(stated).path.strip("/")
        return (urljoin(stated, url) if is_bare_host and not urlsplit(url).netloc else stated).rstrip("/")
    url = urljoin(location, url) if is_url(location) else url
    return url.rstrip("/") if is_url(url) else None
