"""One connection to an MCP server, kept open, and made again when the server goes away."""

import asyncio
import contextlib
import json
import logging
import tempfile
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import IO, Any

import httpx2
from mcp import Client, StdioServerParameters
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError

from toolrl.errors import ToolError, describe
from toolrl.runtime.faults import BUSY_STATUSES, Unavailable

_START_SECONDS = 60.0
_PROBE_SECONDS = 2.0
_BUSY = -31503  # A JSON-RPC code of our own.
_BACKOFFS = (0.25, 0.5)

# The SDK logs a server's stray output, which could hold a secret, with a traceback.
logging.getLogger("mcp").addHandler(logging.NullHandler())
logging.getLogger("mcp").propagate = False


class _StatusClient(httpx2.AsyncClient):
    """The SDK drops a response's status. This turns the two that matter into errors that it does pass on."""

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        response = await super().send(request, **options)
        status = response.status_code
        if request.method == "POST" and status in BUSY_STATUSES:
            await response.aclose()
            error = {"code": _BUSY, "message": f"HTTP {status}"}
            return httpx2.Response(status, json={"jsonrpc": "2.0", "id": None, "error": error}, request=request)
        if status == 400 and "mcp-session-id" in request.headers and not await _answers_a_request(response):
            return httpx2.Response(404, request=request)  # many servers say 400 for a session that they have lost
        return response


async def _answers_a_request(response: httpx2.Response) -> bool:
    try:
        return json.loads(await response.aread())["id"] not in (None, "server-error")  # the Python SDK's stand-in
    except (ValueError, LookupError, TypeError):
        return False


@dataclass(frozen=True)
class Server:
    """How to reach an MCP server."""

    command: list[str]
    env: dict[str, str]
    cwd: str
    url: str | None
    headers: dict[str, str]

    @contextlib.asynccontextmanager
    async def client(self, log: IO[str]) -> AsyncIterator[Client]:
        async with contextlib.AsyncExitStack() as stack:
            if self.url is None:
                parameters = StdioServerParameters(
                    command=self.command[0], args=self.command[1:], env=self.env, cwd=self.cwd
                )
                transport = stdio_client(parameters, errlog=log)  # type: ignore[arg-type]
            else:
                http = await stack.enter_async_context(_StatusClient(headers=self.headers, timeout=None))
                transport = streamable_http_client(self.url, http_client=http)
            yield await stack.enter_async_context(Client(transport, cache=None, validate_tool_results=False))


class Connection:
    """A session with an MCP server, which is opened again if it is lost."""

    def __init__(self, server: Server, timeout: float) -> None:
        self._server, self._timeout = server, timeout
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self._lock = asyncio.Lock()
        self._client: Client | None = None
        self._holder: asyncio.Task[None] | None = None
        self._let_go = asyncio.Event()

    async def _hold(self, ready: "asyncio.Future[Client]") -> None:
        """The SDK's contexts must be left by the task that entered them, so they get one of their own."""
        try:
            async with asyncio.timeout(_START_SECONDS) as starting, self._server.client(self._log) as client:
                starting.reschedule(None)
                ready.set_result(client)
                await self._let_go.wait()
        except Exception as error:
            if not ready.done():
                ready.set_exception(Unavailable(f"could not connect: {describe(error)}"))

    async def _connected(self) -> Client:
        async with self._lock:
            if self._client is None or self._holder is None or self._holder.done():
                ready: asyncio.Future[Client] = asyncio.get_running_loop().create_future()
                self._client, self._let_go = None, asyncio.Event()
                self._holder = asyncio.create_task(self._hold(ready))
                self._client = await ready
            return self._client

    async def _drop(self, client: Client | None) -> None:
        async with self._lock:
            if client is self._client and self._holder is not None:
                self._client = None
                self._let_go.set()
                await asyncio.wait([self._holder])

    async def close(self) -> None:
        await self._drop(self._client)
        self._log.close()

    def last_words(self) -> str:
        self._log.seek(0)
        return "\n".join(self._log.read().splitlines()[-3:])

    async def list_tools(self) -> list[Any]:
        client, tools, cursors = await self._connected(), [], list[str | None]([None])
        try:
            async with asyncio.timeout(_START_SECONDS):
                while True:
                    page = await client.list_tools(cursor=cursors[-1])
                    tools += page.tools
                    if page.next_cursor in cursors:
                        return tools
                    cursors.append(page.next_cursor)
        except (MCPError, TimeoutError, ValueError) as error:
            raise ToolError(f"could not list its tools: {describe(error)}") from None

    async def call(self, name: str, arguments: dict[str, Any], repeatable: bool) -> Any:
        for pause in _BACKOFFS if repeatable else ():
            with contextlib.suppress(Unavailable):
                return await self._call(name, arguments, repeatable)
            await asyncio.sleep(pause)
        return await self._call(name, arguments, repeatable)

    async def _call(self, name: str, arguments: dict[str, Any], repeatable: bool) -> Any:
        for last in (False, True):
            client = await self._connected()
            try:
                async with asyncio.timeout(self._timeout):
                    return await client.call_tool(name, arguments)
            except TimeoutError:
                await self._drop_if_stuck(client)
                raise ToolError(f"timed out after {self._timeout:g} s") from None
            except (ConnectionClosedError, SessionNotFoundError) as error:
                await self._drop(client)
                if last or not (repeatable or isinstance(error, SessionNotFoundError)):  # which ran nothing
                    if self._server.url:
                        await self._connected()  # which raises if it is down, and not just this call's doing
                    raise ToolError("the server went away") from None
            except MCPError as error:
                raise (Unavailable if error.error.code == _BUSY else ToolError)(str(error)) from None

    async def _drop_if_stuck(self, client: Client) -> None:
        """A call can block the whole server. Dropping a stdio server kills it, and the next call starts another."""
        try:
            async with asyncio.timeout(_PROBE_SECONDS):
                await client.list_tools()
        except (TimeoutError, MCPError, RuntimeError):
            await self._drop(client)
