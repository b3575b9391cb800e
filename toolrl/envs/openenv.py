"""An OpenEnv server as a world. Each episode has its own WebSocket session."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator
from typing import Any

from pydantic import Field
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, WebSocketException

from toolrl.envs.worlds import Instance, World, WorldSpec
from toolrl.episode import Task
from toolrl.errors import InputError, ToolError, describe
from toolrl.runtime.faults import Lost, Unavailable
from toolrl.runtime.http import WebClient
from toolrl.runtime.resources import Resources
from toolrl.runtime.workers.jobs import as_text, without_titles
from toolrl.tools.mcp import result_text

_LARGEST_MESSAGE = 2**25
_WAIT_FOR_ROOM = 0.05


class _Full(Unavailable):
    """The server has no room for another session."""


def _told(observation: dict[str, Any]) -> str:
    """The `metadata` is for the trainer, and often holds the answer."""
    shown = {key: value for key, value in observation.items() if key != "metadata" and value not in (None, "", [], {})}
    return "" if not shown else as_text(next(iter(shown.values())) if len(shown) == 1 else shown)


class _Session:
    """One episode's connection to an OpenEnv server."""

    def __init__(self, socket: ClientConnection, seconds: float, has_mcp_tools: bool) -> None:
        self._socket, self._seconds, self._has_mcp_tools = socket, seconds, has_mcp_tools
        self._reward = 0.0
        self._lost: str | None = None
        self.opening: str | None = None
        self.done = False

    async def exchange(self, kind: str, data: dict[str, Any] | None = None) -> dict[str, Any]:
        try:
            async with asyncio.timeout(self._seconds):
                with contextlib.suppress(ConnectionClosed):  # a full server says why before it closes
                    await self._socket.send(
                        json.dumps({"type": kind} | ({} if data is None else {"data": data}), default=str)
                    )
                reply = json.loads(await self._socket.recv())
        except (TimeoutError, WebSocketException) as error:  # a late reply would be taken for the next one's
            self.done, self._lost = True, f"the server did not answer ({describe(error)})"
            raise Lost(self._lost) from None
        if reply["type"] == "error":
            details = [str(each.get("msg")) for each in reply["data"].get("errors") or ()]
            message = "; ".join([reply["data"]["message"], *details])
            raise _Full(message) if reply["data"].get("code") == "CAPACITY_REACHED" else ToolError(message)
        return reply["data"]

    async def call(self, name: str, arguments: dict[str, Any]) -> str:
        action = {"type": "call_tool", "tool_name": name, "arguments": arguments} if self._has_mcp_tools else arguments
        step = await self.exchange("step", action)
        self._reward += float(step.get("reward") or 0.0)
        self.done = bool(step.get("done"))
        if not self._has_mcp_tools:
            return _told(step["observation"]) or "Done."
        error, result = step["observation"].get("error"), step["observation"].get("result")
        if error:
            raise ToolError(error["message"])
        if not (isinstance(result, dict) and isinstance(result.get("content"), list)):
            return as_text(result)
        if result.get("is_error"):
            raise ToolError(result_text(result["content"]))
        return result_text(result["content"], result.get("structured_content"))

    async def finish(self, answer: str | None) -> tuple[float | None, Any]:
        if self._lost:
            raise ToolError(self._lost)
        return self._reward, await self.exchange("state")


class OpenEnv(WorldSpec):
    """An OpenEnv server. Its action, or each of its MCP tools, is a tool, and its rewards add up to the score."""

    url: str
    sessions: int = Field(8, ge=1)
    """The most episodes at once. Where the server allows fewer, they wait their turn."""
    tool: str = Field("act", pattern=r"^[\w.-]+$")
    """The name that the model calls the action by."""
    reset: list[str] = Field(default_factory=lambda: ["seed"])
    """The task's columns that are passed to `reset`. Without a `seed` column, the seed is the task's row."""
    headers: dict[str, str] = Field(default_factory=dict)

    async def open(self, resources: Resources) -> World:
        url, headers = resources.secrets.fill(self.url).rstrip("/"), resources.secrets.fill_values(self.headers)
        web = WebClient(resources, url, self.timeout, retries=2, per_second=None)
        has_mcp_tools, holding = False, 0

        @contextlib.asynccontextmanager
        async def start(task: Task) -> AsyncIterator[Instance]:
            nonlocal holding
            values = {key: value for key, value in ({"seed": task.index} | task.columns).items() if key in self.reset}
            waited = 0.0
            while True:
                options: dict[str, Any] = {
                    "max_size": _LARGEST_MESSAGE,
                    "open_timeout": self.timeout,
                    "ping_interval": None,
                }
                async with connect(f"ws{url.removeprefix('http')}/ws", additional_headers=headers, **options) as socket:
                    session = _Session(socket, self.timeout, has_mcp_tools)
                    try:
                        session.opening = _told((await session.exchange("reset", values))["observation"])
                    except _Full:
                        waited = 0.0 if holding else waited + _WAIT_FOR_ROOM  # our own episodes will make room
                        if waited > self.timeout:
                            raise
                    else:
                        holding += 1
                        try:
                            yield session
                        finally:
                            holding -= 1
                        return
                await asyncio.sleep(_WAIT_FOR_ROOM)

        try:
            reply = await web.send("GET", f"{url}/schema", headers, None, repeatable=True)
            if reply.status >= 300:
                raise ToolError(f"HTTP {reply.status}: {resources.secrets.hide(reply.text)[:300]}")
            action = json.loads(reply.text)["action"]
            listed = None
            if "tool_name" in action.get("properties", {}):  # so have some actions that are not MCP's, so ask
                async with start(Task(0, [])) as session:
                    assert isinstance(session, _Session)
                    with contextlib.suppress(ToolError):
                        listed = (await session.exchange("step", {"type": "list_tools"}))["observation"].get("tools")
            if has_mcp_tools := bool(listed):
                tools = [(each["name"], each["description"], each["input_schema"]) for each in listed or ()]
            else:
                action["properties"].pop("metadata", None)
                tools = [(self.tool, action.pop("description", ""), action)]
        except (ToolError, OSError, WebSocketException, ValueError, KeyError, TypeError) as error:
            cause = resources.secrets.hide(str(error) if isinstance(error, ToolError) else describe(error))
            raise InputError(f"{self.url} did not answer as an OpenEnv server does: {cause}") from None
        described = [
            {"name": name, "description": text, "parameters": without_titles(schema)} for name, text, schema in tools
        ]
        return World(described, start, self.sessions)
