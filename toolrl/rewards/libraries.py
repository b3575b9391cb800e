"""Checks by other libraries. They run in workers, because a model's answer can keep them busy for ever."""

import importlib.util
from typing import Any, ClassVar

from pydantic import Field

from toolrl.episode import Episode, Turn
from toolrl.errors import InputError, install_hint
from toolrl.rewards.base import Grader, RewardSpec
from toolrl.tools.resources import Resources

_WORKERS = 2


class _LibraryCheck(RewardSpec):
    scopes = ("outcome",)
    library: ClassVar[str]
    checker: ClassVar[str]

    timeout: float = Field(30.0, gt=0)
    """Seconds that a check may take. After that the episode is unscored."""

    async def open(self, resources: Resources) -> Grader:
        if importlib.util.find_spec(self.library) is None:
            raise InputError(f"The reward `{self.type}` needs {self.library}. {install_hint('reasoning')}")
        pool = resources.workers(self.checker, _WORKERS)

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
    checker = "toolrl.workers.mathematics:is_equal"


class ReasoningGym(_LibraryCheck):
    """1 for full marks from reasoning-gym's own grader."""

    library = "reasoning_gym"
    checker = "toolrl.tasks.reasoning_gym:score"
