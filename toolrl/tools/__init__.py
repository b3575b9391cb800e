"""What a model can call. A kind of tool is one file here and one line below."""

from toolrl.settings import Registry
from toolrl.tools.base import ToolSpec

TOOLS = Registry(
    "tool",
    ToolSpec,  # type: ignore[type-abstract]
    {
        "calculator": "toolrl.tools.calculator:Calculator",
        "search": "toolrl.tools.search:Search",
        "function": "toolrl.tools.function:Function",
        "mcp": "toolrl.tools.mcp:Mcp",
        "http": "toolrl.tools.http:Http",
        "openapi": "toolrl.tools.openapi.tool:OpenApi",
        "sql": "toolrl.tools.sql:Sql",
        "python": "toolrl.tools.python:Python",
        "think": "toolrl.tools.think:Think",
    },
)
