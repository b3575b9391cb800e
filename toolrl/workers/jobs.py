"""What a worker can be asked to do. Each public method is a job."""

import inspect
import json
from collections.abc import Callable
from typing import Any

from toolrl.workers.refs import load_ref
from toolrl.workers.signatures import TASK_PARAMETER, convert_arguments, describe_function, takes_task
from toolrl.workers.text import as_text

LIFECYCLE_METHODS = ("reset", "score", "close")


def _finish(value: Any) -> Any:
    if inspect.iscoroutine(value):
        import asyncio

        return asyncio.run(value)
    return value


def _call_tool(function: Callable[..., Any], arguments: dict[str, Any], columns: dict[str, Any]) -> str:
    hidden = {TASK_PARAMETER: columns} if takes_task(function) else {}
    return as_text(_finish(function(**convert_arguments(function, arguments), **hidden)))


def _call_with(function: Callable[..., Any], offered: dict[str, Any]) -> Any:
    """Pass a function those of the offered values that it names."""
    parameters = inspect.signature(function).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        offered = {name: value for name, value in offered.items() if name in parameters}
    return _finish(function(**offered))


def _as_score(value: Any) -> float | None:
    if isinstance(value, str | bytes) or not (value is None or hasattr(value, "__float__")):
        raise TypeError(f"a score must be a number, a bool or None, not {type(value).__name__}")
    return None if value is None else float(value)


class Jobs:
    def __init__(self) -> None:
        self._instance: Any = None
        self._columns: dict[str, Any] = {}

    def load(self, ref: str) -> None:
        load_ref(ref)

    def call(self, ref: str, arguments: dict[str, Any]) -> Any:
        return load_ref(ref)(**arguments)

    def describe_tool(self, ref: str) -> dict[str, Any]:
        function = load_ref(ref)
        return describe_function(function) | {"reads_task": takes_task(function)}

    def call_tool(self, ref: str, arguments: dict[str, Any], columns: dict[str, Any]) -> str:
        return _call_tool(load_ref(ref), arguments, columns)

    def required_parameters(self, ref: str) -> list[str]:
        parameters = inspect.signature(load_ref(ref)).parameters.values()
        return [p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]

    def score(self, ref: str, offered: dict[str, Any]) -> float | None:
        return _as_score(_call_with(load_ref(ref), offered))

    def describe_class(self, ref: str) -> dict[str, Any]:
        kind = load_ref(ref)
        if not inspect.isclass(kind):
            raise TypeError(f"expected a class, got {type(kind).__name__}")
        # Definition order, not the alphabet's, is the order the author wants the model to read them in.
        members = {name: member for base in reversed(kind.__mro__) for name, member in vars(base).items()}
        tools = [
            describe_function(member.__get__(kind, kind))
            for name, member in members.items()
            if inspect.isfunction(member) or isinstance(member, staticmethod | classmethod)
            if not name.startswith("_") and name not in LIFECYCLE_METHODS
        ]
        return {"tools": tools, "scores": "score" in members}

    def start_episode(self, ref: str, columns: dict[str, Any]) -> str | None:
        self._columns = columns
        offered = {**columns, TASK_PARAMETER: columns}
        self._instance = _call_with(load_ref(ref, fresh=True), offered)
        opening = _call_with(self._instance.reset, offered) if hasattr(self._instance, "reset") else None
        return None if opening is None else as_text(opening)

    def call_method(self, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
        result = _call_tool(getattr(self._instance, name), arguments, self._columns)
        return {"result": result, "done": getattr(self._instance, "done", False) is True}

    def end_episode(self, answer: str | None) -> dict[str, Any]:
        instance, self._instance = self._instance, None
        try:
            offered = {**self._columns, TASK_PARAMETER: self._columns, "answer": answer}
            score = _as_score(_call_with(instance.score, offered)) if hasattr(instance, "score") else None
            public = {name: value for name, value in getattr(instance, "__dict__", {}).items() if name[0] != "_"}
            try:
                state = json.loads(as_text(public))
            except ValueError:
                state = None
            return {"score": score, "state": state}
        finally:
            if hasattr(instance, "close"):
                _finish(instance.close())
