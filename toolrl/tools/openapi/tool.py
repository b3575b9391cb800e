"""The recipe's `openapi` entry: chooses the operations, and sends their requests with the credentials."""

import base64
import functools
from typing import Any
from urllib.parse import quote, urlencode

from pydantic import Field

from toolrl.episode import Task
from toolrl.errors import InputError, suggest
from toolrl.runtime.http import WebClient
from toolrl.runtime.resources import Resources
from toolrl.runtime.secrets import Secrets
from toolrl.settings import FilePath
from toolrl.tools.base import Tool, ToolSpec
from toolrl.tools.http import result_of
from toolrl.tools.openapi.document import Node, Unusable, read_description, server_of
from toolrl.tools.openapi.operations import READS, Operation, Request, read_operations


def security_schemes(description: Node) -> dict[str, dict[str, Any]]:
    try:
        listed = description["components"]["securitySchemes"]
        return {name: {**listed[name].followed().value} for name in listed.value}
    except (LookupError, TypeError, Unusable):
        return {}


def security_of(operation: Operation, description: Node) -> list[list[str]]:
    """Its alternatives, each of schemes that are needed together. An empty one means that none is."""
    listed = operation.details.get("security", description.value.get("security"))
    return [[*each] for each in listed if isinstance(each, dict)] if isinstance(listed, list) else []


def _authenticate(request: Request, scheme: dict[str, Any], secret: str, secrets: Secrets) -> None:
    name, place = str(scheme.get("name")), scheme.get("in") if scheme.get("type") == "apiKey" else None
    if place == "header":
        request.headers[name] = secret
    elif place == "query":
        request.query.append(f"{quote(name)}={quote(secret, safe='')}")
    elif place:  # a cookie is sent as its server gave it
        request.cookies.append(f"{name}={secret}")
    elif str(scheme.get("scheme")).lower() == "basic":
        secrets.add(encoded := base64.b64encode(secret.encode()).decode(), "auth")
        request.headers["Authorization"] = f"Basic {encoded}"
    else:
        request.headers["Authorization"] = f"Bearer {secret}"


class OpenApi(ToolSpec):
    """Brings the operations of an OpenAPI 3.0 or 3.1 file. Those that aren't reads are recorded, and not run."""

    path: FilePath
    """The file, in JSON or YAML, or its URL."""
    url: str | None = None
    """The server. The default is the first that the file lists."""
    operations: list[str] | None = Field(None, min_length=1)
    """Those that the model gets, by name or `operationId`. The default is all, unless `tags` is given."""
    tags: list[str] | None = Field(None, min_length=1)
    """The model also gets the operations that have any of these."""
    auth: dict[str, str] = Field(default_factory=dict)
    """A `${VARIABLE}` for each of the file's security schemes, by name: a key, a token, or `user:password`."""
    headers: dict[str, str] = Field(default_factory=dict)
    query: dict[str, str] = Field(default_factory=dict)
    """Fixed query parameters. The model doesn't see these, or the fixed `headers`."""
    rate_limit: float | None = Field(None, gt=0)
    """The most requests a second."""
    retries: int = Field(2, ge=0, le=10)
    """For reads. A write is tried again only if no connection was made."""

    def chosen(self, description: Node) -> list[Operation]:
        fixed = [f"header:{name}" for name in self.headers] + [f"query:{name}" for name in self.query]
        fixed += [f"{each.get('in')}:{each.get('name')}" for each in security_schemes(description).values()]
        found = read_operations(description, [each.lower() for each in fixed])
        names = {str(each.details.get("operationId")): each for each in found} | {each.name: each for each in found}
        tags = {each.name: [*map(str, each.details.get("tags") or ())] for each in found}
        for name in self.operations or ():
            if name not in names:
                raise InputError(f"`operations` names `{name}`, which {self.path} lacks. {suggest(name, tags)}")
            if problem := names[name].problem:
                raise InputError(f"The operation `{name}` can't be a tool: {problem}.")
        known = dict.fromkeys(tag for own in tags.values() for tag in own)
        if unknown := next((tag for tag in self.tags or () if tag not in known), None):
            raise InputError(f"No operation of {self.path} has the tag `{unknown}`. {suggest(unknown, known)}")
        wanted = {names[name].name for name in self.operations or ()}
        wanted |= {name for name, own in tags.items() if {*own} & {*(self.tags or ())}}
        return [each for each in found if each.name in wanted or not wanted]

    knows_its_writes = True

    @property
    def is_of_one_tool(self) -> bool:
        return len(self.operations or ()) == 1 and not self.tags

    async def open(self, resources: Resources) -> list[Tool]:
        description, fill = read_description(self.path), resources.secrets.fill_values
        schemes, auth, headers = security_schemes(description), fill(self.auth), fill(self.headers)
        if unknown := next((name for name in auth if name not in schemes), None):
            raise InputError(
                f"`auth` names `{unknown}`, which is no security scheme of the file. {suggest(unknown, schemes)}"
            )
        fixed_query = [urlencode(fill(self.query), quote_via=quote)] * bool(self.query)

        @functools.cache
        def client_for(server: str) -> WebClient:
            return WebClient(resources, server, self.timeout, self.retries, self.rate_limit)

        async def run(operation: Operation, server: str, arguments: dict[str, Any], task: Task) -> str:
            request, options = operation.request(arguments), security_of(operation, description)
            # A file that declares schemes and asks for none of them has most likely forgotten to.
            usable = [each for each in options if each and auth.keys() >= {*each}] or [[*auth] * (not options)]
            for name in [] if operation.details.get("security") == [] else usable[0]:
                _authenticate(request, schemes[name], auth[name], resources.secrets)
            url = f"{server}{request.path}?{'&'.join([*fixed_query, *request.query])}".removesuffix("?")
            sent = request.headers | headers | ({"Cookie": "; ".join(request.cookies)} if request.cookies else {})
            reply = await client_for(server).send(operation.method, url, sent, request.body, operation.method in READS)
            return result_of(reply)

        tools = []
        for operation in self.chosen(description):
            if operation.problem:
                resources.notes.append(f"The operation `{operation.name}` is left out: {operation.problem}.")
                continue
            owner = operation.details if operation.details.get("servers") else description.value
            if not (server := server_of(owner, self.path, fill(self.url))):
                raise InputError(f"{self.path} names no server. Give its tool a `url`, such as http://localhost:8000.")
            client_for(server)
            writes, call = operation.method not in READS, functools.partial(run, operation, server)
            marked: dict[str, Any] = {"side_effects": writes, "default_mode": "record" if writes else "live"}
            described = operation.name, operation.description, operation.parameters
            tools.append(Tool(*described, call, keeps_time=True, remote=True, **marked))
        if not tools:
            raise InputError(" ".join([f"{self.path} has no operation that can be a tool.", *resources.notes[:3]]))
        return tools
