"""An HTTP endpoint, declared in the recipe, as a tool."""

import json
import re
from typing import Any, Literal, Self
from urllib.parse import quote, urlencode

from pydantic import Field, model_validator

from toolrl.episode import Task
from toolrl.errors import ToolError, suggest
from toolrl.runtime.faults import Rejected, error_for_status
from toolrl.runtime.http import Reply, WebClient
from toolrl.runtime.resources import Resources
from toolrl.runtime.workers.jobs import as_text
from toolrl.settings import Section, refuse
from toolrl.tasks.records import MISSING, Record
from toolrl.tools.base import Tool, ToolSpec

_PLACEHOLDER = re.compile(r"(?<!\$)\{([^{}]*)\}")
_ABOVE_THE_PATH = re.compile(r"(?:\w+://)?[^/?#]*")
_SAFE_METHODS = ("GET", "HEAD")


class Argument(Section):
    """One argument of an HTTP tool."""

    shorthand = "type"

    type: Literal["string", "integer", "number", "boolean", "array", "object"] = "string"
    description: str | None = None
    enum: list[Any] | None = None
    items: dict[str, Any] | None = None
    """The JSON Schema of an array's members."""
    required: bool = True
    place: Literal["query", "body"] | None = None
    """Where it goes if the URL doesn't name it. The default is the body for POST, PUT and PATCH, else the query."""


def spelled(value: Any) -> str:
    return as_text(int(value) if isinstance(value, float) and value.is_integer() else value)


def _in_url(name: str, value: Any) -> str:
    if (text := spelled(value)) in ("", ".", ".."):
        raise Rejected(f"`{name}` can't be {text!r}")
    return quote(text, safe="")


class Http(ToolSpec):
    """Calls an HTTP API."""

    url: str
    """With `{argument}` where one goes in the path, as in `https://example.com/orders/{id}`."""
    method: Literal["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE"] = "GET"
    arguments: dict[str, Argument] = Field(default_factory=dict)
    """What the model fills in, each with a type or with its settings."""
    headers: dict[str, str] = Field(default_factory=dict)
    query: dict[str, str] = Field(default_factory=dict)
    """Fixed query parameters."""
    body: dict[str, Any] = Field(default_factory=dict)
    """Fixed members of the JSON body."""
    select: str | None = None
    """The part of a JSON reply that the model gets, such as `data.items.0`."""
    rate_limit: float | None = Field(None, gt=0)
    """The most requests a second."""
    retries: int = Field(2, ge=0, le=10)
    """For GET and HEAD. Other methods are tried again only if no connection was made."""

    @model_validator(mode="after")
    def _model_stays_in_its_place(self) -> Self:
        if self.name is None:
            refuse("name", "an `http` tool needs the name that the model will call it by")
        if _PLACEHOLDER.search(_ABOVE_THE_PATH.match(self.url)[0]):  # type: ignore[index]
            refuse("url", "an argument can't be part of the host. Put a `/` before it")
        for name in _PLACEHOLDER.findall(self.url):
            if name not in self.arguments or not self.arguments[name].required:
                refuse("url", f"`{name}` must be one of the required `arguments`. {suggest(name, self.arguments)}")
        if fixed := next((name for name in self.arguments if name in self.query or name in self.body), None):
            refuse(("arguments", fixed), "this is also a fixed value, under `query` or `body`")
        return self

    def _goes_in_body(self, name: str) -> bool:
        return (self.arguments[name].place or ("body" if self.method[0] == "P" else "query")) == "body"

    knows_its_writes = True

    @property
    def needs_mode(self) -> bool:
        return True

    @property
    def is_of_one_tool(self) -> bool:
        return True

    async def open(self, resources: Resources) -> list[Tool]:
        # Secrets are filled in now, so that a `${VARIABLE}` which the model writes stays text.
        parts = _PLACEHOLDER.split(self.url.partition("#")[0])
        texts, names = [resources.secrets.fill(text) for text in parts[::2]], parts[1::2]
        headers, fixed_query, fixed_body = map(resources.secrets.fill_values, (self.headers, self.query, self.body))
        client = WebClient(resources, texts[0], self.timeout, self.retries, self.rate_limit)

        async def run(arguments: dict[str, Any], task: Task) -> str:
            url = texts[0] + "".join(_in_url(n, arguments[n]) + text for n, text in zip(names, texts[1:], strict=True))
            query, body = list(fixed_query.items()), dict(fixed_body)
            for name, value in arguments.items():
                if name not in names and self._goes_in_body(name):
                    body[name] = value
                elif name not in names:
                    query += [(name, spelled(each)) for each in (value if isinstance(value, list) else [value])]
            url += ("&" if "?" in url else "?") + urlencode(query) if query else ""
            sent = body if body or self.method[0] == "P" else None
            reply = await client.send(self.method, url, headers, sent, repeatable=self.method in _SAFE_METHODS)
            return result_of(reply, self.select)

        properties = {
            name: argument.model_dump(exclude={"required", "place"}, exclude_none=True)
            for name, argument in self.arguments.items()
        }
        required = [name for name, argument in self.arguments.items() if argument.required]
        parameters = {"type": "object", "properties": properties, "required": required}
        writes = self.method not in _SAFE_METHODS
        described = self.name or "", self.description or "", parameters
        return [Tool(*described, run, keeps_time=True, side_effects=writes, remote=True)]


def result_of(reply: Reply, select: str | None = None) -> str:
    if reply.status >= 300:
        raise error_for_status(reply.status)(f"HTTP {reply.status}: {reply.text}".removesuffix(": "))
    return _shown(reply.text, select) or f"HTTP {reply.status}"


def _shown(text: str, select: str | None) -> str:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        if select:
            raise ToolError(f"the reply is not JSON: {text}") from None
        return text
    if select and (value := Record({"reply": value}, "").find(f"reply.{select}")) is MISSING:
        raise ToolError(f"the reply has no `{select}`: {text}")
    return as_text(value) if select or isinstance(value, dict | list) else text
