"""Teach small language models to use tools. Names load on first use, so that workers and `--help` start quickly."""

import importlib

TYPE_CHECKING = False
if TYPE_CHECKING:
    from toolrl.algorithms.advantages import Scored
    from toolrl.api import compare, dry_run, evaluate, export, merge, play, sample, train, write_tasks
    from toolrl.checks.dry_run import DryRun
    from toolrl.envs.worlds import Instance, World, WorldSpec
    from toolrl.episode import Episode, Group, StopReason, Task, ToolCall, Turn
    from toolrl.errors import InputError, ToolError, ToolrlError, WorkError
    from toolrl.evaluation.compare import Comparison, TrainResult
    from toolrl.evaluation.evaluate import Evaluation
    from toolrl.findings import Diagnosis, Finding
    from toolrl.recipe.load import load_recipe
    from toolrl.recipe.schema import Recipe
    from toolrl.rewards.base import OutcomeReward, RewardSpec, TurnReward
    from toolrl.runs.observer import Observer
    from toolrl.runtime.openai_client import Endpoint
    from toolrl.runtime.resources import Resources
    from toolrl.synthesis.task_file import Written
    from toolrl.tasks.readers.text import local_copy
    from toolrl.tools.base import Tool, ToolSpec
    from toolrl.weights.export.export import Export
    from toolrl.weights.merge.method import Merge

__all__ = [
    "Comparison", "Diagnosis", "DryRun", "Endpoint", "Episode", "Evaluation", "Export", "Finding", "Group",
    "InputError", "Instance", "Merge", "Observer", "OutcomeReward", "Recipe", "Resources", "RewardSpec", "Scored",
    "StopReason", "Task", "Tool", "ToolCall", "ToolError", "ToolSpec", "ToolrlError", "TrainResult", "Turn",
    "TurnReward", "WorkError", "World", "WorldSpec", "Written",
    "compare", "dry_run", "evaluate", "export", "load_recipe", "local_copy", "merge", "play", "sample", "train",
    "write_tasks",
]  # fmt: skip

_HOMES = (
    *("errors", "episode", "findings", "tools.base", "rewards.base", "envs.worlds", "tasks.readers.text"),
    *("algorithms.advantages", "api"),
)


def __getattr__(name: str) -> object:
    for home in _HOMES if name in __all__ else ():
        if hasattr(module := importlib.import_module(f"toolrl.{home}"), name):
            return getattr(module, name)
    raise AttributeError(f"module 'toolrl' has no attribute {name!r}")
