"""What every kind of reward provides."""

from abc import abstractmethod
from collections.abc import Awaitable, Callable
from typing import Annotated, ClassVar, Literal, Self

from pydantic import AfterValidator, model_validator

from toolrl.episode import Episode, Task, Turn
from toolrl.errors import InputError
from toolrl.runtime.resources import Resources
from toolrl.settings import Section, refuse

Scope = Literal["turn", "outcome"]
Grader = Callable[[Episode, Turn | None], Awaitable[float | None]]
"""Scores one turn, or with None the whole episode. An exception, None or NaN leaves the episode unscored."""
GroupGrader = Callable[[list[Episode]], Awaitable[list[float]]]


def _size_of_penalty(weight: float) -> float:
    if weight < 0:
        raise ValueError(f"this penalty is already negative, so give its size: {-weight:g}")
    return weight


PenaltyWeight = Annotated[float, AfterValidator(_size_of_penalty)]


class RewardSpec(Section):
    """An entry of `env.rewards`, or `env.check`."""

    scopes: ClassVar[tuple[Scope, ...]] = ("turn", "outcome")
    needs_answer: ClassVar[bool] = False
    is_penalty: ClassVar[bool] = False
    is_local: ClassVar[bool] = False
    """Whether it is computed on this machine, with no server behind it. Search uses no other rewards."""

    type: str
    name: str | None = None
    """Its name in metrics and JSON. The default is its type."""
    weight: float = 1.0
    once: bool = False
    """For a turn reward: pay only the first turn that earns it."""

    role: Literal["score", "gate", "constraint"] = "score"
    """An episode that breaks a `constraint` ranks below all that keep it. Breaking a `gate` also voids its pay."""
    at_least: float | None = None
    """The value, before its weight, that keeps a gate or constraint. The default is 0 for a penalty, else 1."""

    @model_validator(mode="after")
    def _usable_as_a_rule(self) -> Self:
        if self.role == "score" and self.at_least is not None:
            refuse("at_least", "this goes with `role: gate` or `role: constraint`")
        if self.role != "score" and self.compares_group:
            refuse("role", "a rank says nothing of one episode alone, so it can't be a rule")
        return self

    @property
    def pass_mark(self) -> float:
        return float(not self.is_penalty) if self.at_least is None else self.at_least

    @property
    def compares_group(self) -> bool:
        """Whether it scores a task's episodes together, through `open_for_groups`."""
        return False

    @property
    def label(self) -> str:
        return self.name or self.type

    def as_check(self) -> "RewardSpec":
        """This reward as the judge of what is correct, which it is at a score of 1."""
        return self

    def check_task(self, task: Task) -> str | None:
        """Why this task can't be scored, found before any sampling."""
        return None

    async def check_tasks(self, tasks: list[Task], resources: Resources) -> None:
        for task in tasks:
            if problem := self.check_task(task):
                raise InputError(f"{task.origin}: `{self.label}` can't score this task: {problem}.")

    @abstractmethod
    async def open(self, resources: Resources) -> Grader: ...

    async def open_for_groups(self, resources: Resources) -> GroupGrader:
        raise NotImplementedError


class OutcomeReward(RewardSpec):
    """A quick, pure score of a finished episode."""

    scopes = ("outcome",)
    is_local = True

    @abstractmethod
    def score(self, episode: Episode) -> float | None: ...

    async def open(self, resources: Resources) -> Grader:
        async def grade(episode: Episode, turn: Turn | None) -> float | None:
            return self.score(episode)

        return grade


class TurnReward(RewardSpec):
    """A quick, pure score of one turn."""

    scopes = ("turn",)
    is_local = True

    @abstractmethod
    def score(self, episode: Episode, turn: Turn) -> float | None: ...

    async def open(self, resources: Resources) -> Grader:
        async def grade(episode: Episode, turn: Turn | None) -> float | None:
            assert turn is not None
            return self.score(episode, turn)

        return grade
