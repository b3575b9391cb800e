"""The user's own Python functions as tools."""

import ast
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, Field, ValidationInfo

from toolrl.episode import Task
from toolrl.errors import InputError, describe
from toolrl.runtime.resources import DEFAULT_WORKERS, Resources, inspect_ref
from toolrl.runtime.workers.pool import WorkerPool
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
    """Calls your typed Python function, or an agent framework's tool, in a process that can be killed."""

    is_local = True  # until its worker sees it open a connection

    ref: Annotated[str, AfterValidator(_file_or_ref)]
    """`file.py:name` or `package.module:name`, which may be a list. `file.py` is all that don't start with `_`."""
    workers: int = Field(DEFAULT_WORKERS, ge=1)
    """The most processes that run it at once. The functions of one file share them."""

    @property
    def needs_mode(self) -> bool:
        return self.ref.endswith(".py")

    async def open(self, resources: Resources) -> list[Tool]:
        refs = [self.ref]
        if self.ref.endswith(".py"):
            functions = [name for name in functions_in(self.ref) if not name.startswith("_")]
            # A file that has a framework's tools has marked them, and its other functions are not for the model.
            marked = await inspect_ref(resources.shared_workers(f"{self.ref}:", self.workers), "framework_tools_in")
            refs = [f"{self.ref}:{name}" for name in marked or functions]
        if not refs:
            raise InputError(f"{self.ref} has no functions.")
        pools = [resources.shared_workers(ref, self.workers) for ref in refs]
        return [self._tool(pool, each) for pool in pools for each in await inspect_ref(pool, "describe_tools")]

    def _tool(self, pool: WorkerPool, described: dict[str, Any]) -> Tool:
        name, reads_task = described["name"], described.pop("reads_task", False)

        async def run(arguments: dict[str, Any], task: Task) -> str:
            columns = task.columns if reads_task else {}
            return await pool.run("call_tool", self.timeout, name=name, arguments=arguments, columns=columns)

        return Tool(**described, run=run, keeps_time=True, reads_task=reads_task)
