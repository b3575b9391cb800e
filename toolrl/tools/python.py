"""The model's own Python, run in pydantic-monty's sandbox: no files, no network and no host objects."""

import os
from typing import Any

from pydantic import Field

from toolrl.episode import Task
from toolrl.errors import ToolError, require
from toolrl.runtime.resources import Resources
from toolrl.runtime.workers.jobs import LONGEST_RESULT
from toolrl.tools.base import Tool, ToolSpec, one_text

_WATCHDOG_GRACE = 1.0


class Python(ToolSpec):
    """Runs the model's Python in a sandbox. Each call starts afresh."""

    is_local = True
    knows_its_writes = True

    max_memory_mb: int = Field(64, ge=1)

    async def open(self, resources: Resources) -> list[Tool]:
        monty = require("pydantic_monty", "tools")
        pool = await resources.stack.enter_async_context(
            monty.AsyncMonty(max_processes=max(4, os.cpu_count() or 1), request_timeout=self.timeout + _WATCHDOG_GRACE)
        )
        limits = {
            "max_feed_duration_secs": self.timeout,
            "max_total_sleep_secs": self.timeout,
            "max_memory": self.max_memory_mb * 2**20,
        }

        async def run(arguments: dict[str, Any], task: Task) -> str:
            printed = monty.CollectString(LONGEST_RESULT)
            try:
                async with pool.checkout(limits=limits) as session:
                    value = await session.feed_run(arguments["code"], print_callback=printed)
            except (monty.MontyRuntimeError, monty.MontySyntaxError) as error:
                raise ToolError(error.display("type-msg")) from None
            except monty.MontyCrashedError as error:
                raise ToolError(f"timed out after {self.timeout:g} s" if error.timed_out else "it crashed") from None
            return (printed.output + ("" if value is None else str(value))).rstrip() or "No output."

        description = "Run Python. Returns what it prints and the value of its last line."
        return [Tool("python", description, one_text("code"), run, keeps_time=True)]
