"""The tools of an MCP server, over stdio or streamable HTTP."""

import functools
import json
import shlex
import sys
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, model_validator

from toolrl.episode import Task
from toolrl.errors import InputError, ToolError, require, suggest
from toolrl.runtime.resources import Resources
from toolrl.runtime.workers.jobs import as_text, without_titles
from toolrl.settings import locate
from toolrl.tools.base import Tool, ToolSpec


def _part_text(part: dict[str, Any]) -> str:
    resource = part.get("resource") or part
    if "text" in resource:
        return str(resource["text"])
    about = (resource.get(key) for key in ("name", "uri", "description"))
    return f"[{' '.join(map(str, filter(None, (part.get('type'), *about))))}]"


def _as_value(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def result_text(content: list[dict[str, Any]], structured: Any = None) -> str:
    """An MCP result as text. Its structured data is added, unless the text is that very data."""
    texts = list(map(_part_text, content))
    text = "\n".join(texts)
    is_wrapped = isinstance(structured, dict) and structured.keys() == {"result"}  # as the SDKs send a plain value
    readings = [text, _as_value(text), texts, list(map(_as_value, texts))] if content else []
    is_known = structured is None or structured in readings or (is_wrapped and structured["result"] in readings)
    return text if is_known else f"{text}\n{as_text(structured)}".strip()


class Mcp(ToolSpec):
    """Brings the tools of an MCP server."""

    command: str | list[str] | None = Field(None, min_length=1)
    """What starts a stdio server. No shell reads it, and `python` is toolrl's own."""
    url: str | None = None
    """A streamable HTTP server, such as `http://localhost:8000/mcp`."""
    allow: list[str] | None = Field(None, min_length=1)
    """The tools that the model gets. The default is all."""
    env: dict[str, str] = Field(default_factory=dict)
    """Variables for the command. It inherits only a few, such as PATH and HOME."""
    cwd: Annotated[str, AfterValidator(lambda path, info: locate(path, info))] = Field(".", validate_default=True)
    """Where the command runs. The default is the recipe's folder."""
    headers: dict[str, str] = Field(default_factory=dict)
    """For `url`."""

    @model_validator(mode="after")
    def _one_transport(self) -> Self:
        self.require_one_of("command", "url")
        if self.command is not None and not self._words():
            raise ValueError("`command` is empty")
        return self

    def _words(self) -> list[str]:
        words = shlex.split(self.command) if isinstance(self.command, str) else self.command or []
        return [sys.executable, *words[1:]] if words[:1] == ["python"] else words

    knows_its_writes = True

    @property
    def needs_mode(self) -> bool:
        return True

    @property
    def is_of_one_tool(self) -> bool:
        return len(self.allow or ()) == 1

    async def open(self, resources: Resources) -> list[Tool]:
        require("mcp", "tools")
        from toolrl.tools.mcp_connection import Connection, Server

        fill, marks = resources.secrets.fill_values, {} if self.url else resources.child_variables
        server = Server(fill(self._words()), fill(self.env) | marks, self.cwd, fill(self.url), fill(self.headers))
        connection = Connection(server, self.timeout)
        resources.stack.push_async_callback(connection.close)
        try:
            listed = {tool.name: tool for tool in await connection.list_tools()}
        except ToolError as error:
            cause = resources.secrets.hide(f"{error}\n{connection.last_words()}".strip())
            raise InputError(f"The MCP server `{self.url or self.command}` can't be used: {cause}") from None
        if missing := next((name for name in self.allow or () if name not in listed), None):
            raise InputError(f"`allow` names `{missing}`, which the MCP server lacks. {suggest(missing, listed)}")

        async def run(name: str, read_only: bool, arguments: dict[str, Any], task: Task) -> str:
            result = await connection.call(name, arguments, repeatable=read_only)
            parts = [part.model_dump(mode="json", exclude_none=True) for part in result.content]
            text = result_text(parts, result.structured_content)
            if result.is_error:
                raise ToolError(text or "the tool failed")
            return text

        tools = []
        for name in self.allow or listed:
            hints = listed[name].annotations
            read_only = bool(hints and hints.read_only_hint)
            described = name, (listed[name].description or "").strip(), without_titles(listed[name].input_schema)
            destructive = bool(hints and hints.destructive_hint and not read_only)
            marked: dict[str, Any] = {"destructive": destructive, "side_effects": not read_only}
            call = functools.partial(run, name, read_only)
            tools.append(Tool(*described, call, keeps_time=True, remote=self.url is not None, **marked))
        return tools
