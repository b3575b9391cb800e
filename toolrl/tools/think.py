"""A scratchpad for models that have no reasoning blocks of their own."""

from typing import Any

from toolrl.episode import THINK_TOOL, Task
from toolrl.runtime.resources import Resources
from toolrl.tools.base import Tool, ToolSpec, one_text


class Think(ToolSpec):
    """Gives the model a scratchpad. A thought never counts as a call or an answer."""

    is_local = True
    knows_its_writes = True

    name: None = None
    """It is known by its name, which therefore can't be changed."""

    async def open(self, resources: Resources) -> list[Tool]:
        async def run(arguments: dict[str, Any], task: Task) -> str:
            return "Noted."

        return [Tool(THINK_TOOL, "Think before you act.", one_text("thought"), run)]
