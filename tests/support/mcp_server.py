"""An MCP server made with the official SDK. With a port it serves streamable HTTP, and otherwise stdio."""

import ctypes
import os
import sys

from mcp.server import MCPServer
from mcp.types import ListToolsResult, ToolAnnotations


class Paged(MCPServer):
    async def _handle_list_tools(self, context, params):
        start, tools = int((params and params.cursor) or 0), await self.list_tools()
        return ListToolsResult(
            tools=tools[start : start + 2], next_cursor=str(start + 2) if tools[start + 2 :] else None
        )


server = Paged("test", log_level="CRITICAL")


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@server.tool()
def fail() -> str:
    raise ValueError("no luck")


@server.tool()
def die() -> str:
    os._exit(1)


@server.tool()
def for_inference() -> str:
    ctypes.PyDLL(None).sleep(600)  # holds the interpreter, so the whole server stops


@server.tool(annotations=ToolAnnotations(destructive_hint=True))
def wipe() -> str:
    return "wiped"


@server.tool()
def key() -> str:
    print("stray output", flush=True)
    return f"the key is {os.environ.get('KEY')}"


if sys.argv[1:]:
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
else:
    server.run()
