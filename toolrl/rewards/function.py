"""Rewards that run in workers: the user's own Python, and libraries that a model's answer can keep busy for ever."""

import importlib.util
from dataclasses import replace
from typing import Any, ClassVar

from pydantic import Field

from toolrl.episode import Episode, Task, Turn
from toolrl.errors import InputError, install_hint, suggest
from toolrl.rewards.base import Grader, RewardSpec
from toolrl.runtime.resources import Resources, inspect_ref
from toolrl.settings import Ref

_WORKERS, _LIBRARY_WORKERS = 8, 2


def _expected_calls(task: Task) -> list[dict[str, Any]] | None:
    if task.reference is None:
        return task.calls_json()
    return [{"name": call.name, "arguments": call.arguments} for turn in task.reference for call in turn.calls]


def offered_values(episode: Episode, turn: Turn | None) -> dict[str, Any]:
    """What a reward function can ask for by naming a parameter."""
    if turn is not None:  # a turn's reward sees no later turn, though the state is the final one
        position = next(n for n, each in enumerate(episode.turns) if each is turn)
        last = position == len(episode.turns) - 1
        episode = replace(episode, turns=episode.turns[: position + 1], answer=episode.answer if last else None)
    optional = {"user": episode.user_state, "expected_calls": _expected_calls(episode.task)}
    # A column of one of these names is hidden only where the name has a value of its own.
    optional = {name: each for name, each in optional.items() if each is not None or name not in episode.task.columns}
    return (
        episode.task.columns
        | optional
        | {
            "task": episode.task.columns,
            "prompt": episode.task.prompt,
            "expected": episode.task.answer,
            "answer": episode.answer,
            "messages": episode.messages,
            "calls": [call.to_json() for call in (turn or episode).tool_calls],
            "state": episode.state,
            "turn": None if turn is None else len(episode.turns) - 1,
        }
    )


class FunctionReward(RewardSpec):
    """What your Python function returns, run in a process that can be killed."""

    is_local = True  # until its worker sees it open a connection

    ref: Ref
    """`file.py:name` or `package.module:name`."""
    timeout: float = Field(30.0, gt=0)
    """Seconds that a score may take. After that the episode is unscored."""

    @property
    def label(self) -> str:
        return self.name or self.ref.rpartition(":")[2]

    async def check_tasks(self, tasks: list[Task], resources: Resources) -> None:
        required = await inspect_ref(resources.shared_workers(self.ref, _WORKERS), "required_parameters")
        always = list(offered_values(Episode(Task(0, [])), None))
        for task in tasks:
            if missing := next((name for name in required if name not in always and name not in task.columns), None):
                hint = suggest(missing, [*always, *task.columns])
                raise InputError(f"{task.origin}: `{self.label}` asks for `{missing}`, which this task lacks. {hint}")

    async def open(self, resources: Resources) -> Grader:
        pool = resources.shared_workers(self.ref, _WORKERS)

        async def grade(episode: Episode, turn: Turn | None) -> float | None:
            return await pool.run("score", self.timeout, offered=offered_values(episode, turn))

        return grade


class _LibraryCheck(RewardSpec):
    """A reward that another library computes."""

    scopes = ("outcome",)
    is_local = True
    library: ClassVar[str]
    checker: ClassVar[str]

    timeout: float = Field(30.0, gt=0)
    """Seconds that a check may take. After that the episode is unscored."""

    async def open(self, resources: Resources) -> Grader:
        if importlib.util.find_spec(self.library) is None:
            raise InputError(f"The reward `{self.type}` needs {self.library}. {install_hint('reasoning')}")
        pool = resources.workers(self.checker, _LIBRARY_WORKERS)

        async def grade(episode: Episode, turn: Turn | None) -> float | None:
            if not episode.answer:
                return 0.0
            offered: dict[str, Any] = {"answer": episode.answer, "accepted": episode.task.accepted_answers}
            return await pool.run("score", self.timeout, offered=offered | {"task": episode.task.columns})

        return grade


class MathVerify(_LibraryCheck):
    """1 for an answer that math-verify finds equal to the right one."""

    needs_answer = True
    library = "math_verify"
    checker = "toolrl.runtime.workers.mathematics:is_equal"


class ReasoningGym(_LibraryCheck):
    """1 for full marks from reasoning-gym's own grader."""

    library = "reasoning_gym"
    checker = "toolrl.tasks.generators.reasoning_gym:score"
