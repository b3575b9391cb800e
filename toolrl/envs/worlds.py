"""A world is the stateful part of an environment: each episode gets its own instance of it."""

from abc import abstractmethod
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from toolrl.episode import Task
from toolrl.settings import Registry
from toolrl.tools.base import CallPolicy
from toolrl.tools.resources import Resources


class Instance(Protocol):
    opening: str | None
    """What the model is told first, after the task's prompt."""
    done: bool
    """The world has ended the episode."""

    async def call(self, name: str, arguments: dict[str, Any]) -> str:
        """Run a tool within the `timeout`. Raise ToolError for anything that the model should read."""

    async def finish(self, answer: str | None) -> tuple[float | None, Any]:
        """The episode's score and final state."""


@dataclass(frozen=True)
class World:
    tools: list[dict[str, Any]]
    """Each tool's `name`, `description` and `parameters`."""
    start: Callable[[Task], AbstractAsyncContextManager[Instance]]
    capacity: int
    """How many episodes it can hold at once."""
    scores: bool = True


class WorldSpec(CallPolicy):
    """The recipe's `env.world`."""

    type: str

    @abstractmethod
    async def open(self, resources: Resources) -> World: ...


WORLDS = Registry(
    "environment",
    WorldSpec,  # type: ignore[type-abstract]
    {"class": "toolrl.envs.python_class:PythonClass", "openenv": "toolrl.envs.openenv:OpenEnv"},
)
