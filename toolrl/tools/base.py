"""What every kind of tool provides."""

from abc import abstractmethod
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from pydantic import Field

from toolrl.episode import Task, ToolSchema
from toolrl.runtime.resources import Resources
from toolrl.settings import Section

Mode = Literal["live", "record", "deny"]


@dataclass(frozen=True)
class Tool:
    """Something that a model can call."""

    name: str
    description: str
    parameters: dict[str, Any]
    """A JSON Schema. `run` only gets arguments that fit it."""
    run: Callable[[dict[str, Any], Task], Awaitable[str]]
    keeps_time: bool = False
    """It enforces `timeout` itself, so that waiting for a worker or a rate limit is not held against a call."""
    reads_task: bool = False
    destructive: bool = False
    side_effects: bool = False
    """As far as can be told. The recipe has the last word."""
    remote: bool = False
    """It calls a service, which the audit's search leaves in peace."""
    default_mode: Mode = "live"

    @property
    def schema(self) -> ToolSchema:
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}


class CallPolicy(Section):
    """How calls are run."""

    timeout: float = Field(10.0, gt=0)
    """Seconds that a call may take."""
    mode: Mode | None = None
    """`live` runs calls, `record` checks them and gives `reply`, and `deny` refuses them."""
    modes: dict[str, Mode] = Field(default_factory=dict)
    """A mode for each tool by name, where one entry brings several."""
    reply: str = "Done."
    """What a recorded call gets back."""
    side_effects: bool | None = None
    """`false` says that it only reads or computes, so toolrl may call it freely. See "Which tools run"."""
    max_result_chars: int = Field(4000, ge=1)
    """Longer results are cut, with a mark."""

    def mode_of(self, tool: str) -> Mode | None:
        return self.modes.get(tool, self.mode)

    @property
    def is_of_one_tool(self) -> bool:
        """Whether the entry picks out a single tool. If not, what it says may have been meant for another."""
        return False


class ToolSpec(CallPolicy):
    """An entry of `env.tools`."""

    type: str
    name: str | None = Field(None, pattern=r"^[\w.-]+$")
    """The name that the model sees."""
    description: str | None = None
    """The description that the model sees."""
    cache: bool = False
    """Reuse the result of an identical call. Only for tools without side effects."""

    is_local: ClassVar[bool] = False
    """Whether it runs on this machine, with no server behind it. Search uses no other tools."""
    knows_its_writes: ClassVar[bool] = False
    """Whether its tools' `side_effects` can be relied on. Nothing but the recipe says so of a user's code."""

    @property
    def needs_mode(self) -> bool:
        """Whether a tool of this entry that is not safe runs only once the recipe has said that it may."""
        return False

    @abstractmethod
    async def open(self, resources: Resources) -> list[Tool]:
        """Make the tools. Anything to close later goes on `resources.stack`."""


def one_text(name: str) -> dict[str, Any]:
    """The parameters of a tool that takes a single text."""
    return {"type": "object", "properties": {name: {"type": "string"}}, "required": [name]}
