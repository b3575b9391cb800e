"""The user's own Python function as a tool."""

from typing import Any

from pydantic import Field

from toolrl.episode import Task
from toolrl.runtime.resources import DEFAULT_WORKERS, Resources, inspect_ref
from toolrl.settings import Ref
from toolrl.tools.base import Tool, ToolSpec


class Function(ToolSpec):
    """Calls your typed Python function, in a process that can be killed."""

    ref: Ref
    """`file.py:name` or `package.module:name`."""
    workers: int = Field(DEFAULT_WORKERS, ge=1)
    """The most processes that run it at once. The functions of one file share them."""

    async def open(self, resources: Resources) -> list[Tool]:
        pool = resources.shared_workers(self.ref, self.workers)
        described = await inspect_ref(pool, "describe_tool")
        reads_task = described.pop("reads_task")

        async def run(arguments: dict[str, Any], task: Task) -> str:
            columns = task.columns if reads_task else {}
            return await pool.run("call_tool", self.timeout, arguments=arguments, columns=columns)

        return [Tool(**described, run=run, keeps_time=True, reads_task=reads_task)]
