"""Agent frameworks' tool objects, known by their shape so that none of those packages has to be installed."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

_AGENTS_SDK_FAILED = "An error occurred while running the tool"


@dataclass(frozen=True)
class FrameworkTool:
    """A tool's schema as its framework would send it, and a call through that framework's own validation."""

    name: str
    description: str
    parameters: dict[str, Any]
    call: Callable[[dict[str, Any]], Any]  # It may return a coroutine.


def _agents_sdk(tool: Any) -> FrameworkTool:
    from agents.tool_context import ToolContext

    async def call(arguments: dict[str, Any]) -> Any:
        text = json.dumps(arguments)
        context = ToolContext(None, tool_name=tool.name, tool_call_id="call", tool_arguments=text)
        result = await tool.on_invoke_tool(context, text)
        if isinstance(result, str) and result.startswith(_AGENTS_SDK_FAILED):  # the SDK returns what was raised
            raise RuntimeError(result)
        return result

    return FrameworkTool(tool.name, tool.description, tool.params_json_schema, call)


def _pydantic_ai(tool: Any) -> FrameworkTool:
    from pydantic_ai import RunContext, RunUsage
    from pydantic_ai.models.test import TestModel

    schema = tool.function_schema

    def call(arguments: dict[str, Any]) -> Any:
        context: Any = RunContext(deps=None, model=TestModel(), usage=RunUsage())
        return schema.call(schema.validator.validate_python(arguments), context)

    return FrameworkTool(tool.name, tool.description or "", schema.json_schema, call)


def _langchain(tool: Any) -> FrameworkTool:
    from langchain_core.utils.function_calling import convert_to_openai_tool

    function = convert_to_openai_tool(tool)["function"]
    return FrameworkTool(tool.name, function.get("description", ""), function["parameters"], tool.ainvoke)


def _smolagents(tool: Any) -> FrameworkTool:
    from smolagents.models import get_tool_json_schema

    function = get_tool_json_schema(tool)["function"]
    return FrameworkTool(tool.name, tool.description, function["parameters"], lambda arguments: tool(**arguments))


_BY_ATTRIBUTE = {
    "on_invoke_tool": _agents_sdk,
    "function_schema": _pydantic_ai,
    "tool_call_schema": _langchain,
    "to_tool_calling_prompt": _smolagents,
}


def framework_tools(value: Any) -> list[FrameworkTool]:
    """The tool that it is, or those that it holds as a Pydantic AI toolset. None if it is something else."""
    if isinstance(value, type):
        return []
    if type(value).__name__ == "FunctionToolset":
        return [_pydantic_ai(tool) for tool in value.tools.values()]
    own = {*dir(type(value)), *getattr(value, "__dict__", ())}  # a lazy proxy would answer any `hasattr`
    return [adapt(value) for attribute, adapt in _BY_ATTRIBUTE.items() if attribute in own][:1]
