"""The user's own Python functions as tools."""

import ast
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, Field, ValidationInfo

from toolrl.episode import Task
from toolrl.errors import InputError, describe
from toolrl.runtime.resources import DEFAULT_WORKERS, Resources, inspect_ref
from toolrl.settings import locate_file, locate_ref
from toolrl.tools.base import Tool, ToolSpec

FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef


def functions_in(file: str) -> dict[str, FunctionNode]:
    """Those at its top level. The file is read, not run."""
    try:
        return {node.name: node for node in ast.parse(Path(file).read_bytes()).body if isinstance(node, FunctionNode)}
    except OSError as error:
        raise InputError(f"Can't read {file}: {error.strerror}.") from error
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{file} is not valid Python: {describe(error)}") from error


def _file_or_ref(ref: str, info: ValidationInfo) -> str:
    return locate_file(ref, info) if ref.endswith(".py") else locate_ref(ref, info)


class Function(ToolSpec):
    """Calls your typed Python function, in a process that can be killed."""

    ref: Annotated[str, AfterValidator(_file_or_ref)]
    """`file.py:name`, `package.module:name`, or `file.py` for all of its functions that don't start with `_`."""
    workers: int = Field(DEFAULT_WORKERS, ge=1)
    """The most processes that run it at once. The functions of one file share them."""

    async def open(self, resources: Resources) -> list[Tool]:
        refs = [self.ref]
        if self.ref.endswith(".py"):
            refs = [f"{self.ref}:{name}" for name in functions_in(self.ref) if not name.startswith("_")]
        if not refs:
            raise InputError(f"{self.ref} has no functions.")
        return [await self._open(ref, resources) for ref in refs]

    async def _open(self, ref: str, resources: Resources) -> Tool:
        pool = resources.shared_workers(ref, self.workers)
        described = await inspect_ref(pool, "describe_tool")
        reads_task = described.pop("reads_task")

        async def run(arguments: dict[str, Any], task: Task) -> str:
            columns = task.columns if reads_task else {}
            return await pool.run("call_tool", self.timeout, arguments=arguments, columns=columns)

        return Tool(**described, run=run, keeps_time=True, reads_task=reads_task)
