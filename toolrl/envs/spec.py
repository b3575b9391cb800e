"""The recipe's `env` section."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, SerializeAsAny, ValidationInfo, model_validator

from toolrl.envs.agents.spec import AgentSpec
from toolrl.envs.users import UserSpec
from toolrl.envs.worlds import WORLDS, WorldSpec
from toolrl.rewards import REWARDS
from toolrl.rewards.base import RewardSpec
from toolrl.settings import ModelName, Section, is_url, refuse
from toolrl.tasks.spec import TasksSpec
from toolrl.tools import TOOLS
from toolrl.tools.base import ToolSpec


def _or_ref(value: Any) -> Any:
    is_ref = isinstance(value, str) and (":" in value or value.endswith(".py"))
    return {"type": "function", "ref": value} if is_ref else value


def _world(value: Any, info: ValidationInfo) -> WorldSpec:
    if isinstance(value, str) and ":" in value:
        value = {"type": "openenv", "url": value} if is_url(value) else {"type": "class", "ref": value}
    return WORLDS.parse(value, info)


AnyTool = Annotated[SerializeAsAny[ToolSpec], BeforeValidator(lambda value, info: TOOLS.parse(_or_ref(value), info))]
AnyReward = Annotated[
    SerializeAsAny[RewardSpec], BeforeValidator(lambda value, info: REWARDS.parse(_or_ref(value), info))
]
AnyWorld = Annotated[SerializeAsAny[WorldSpec], BeforeValidator(_world)]


class ExampleCall(Section):
    """One call of a worked episode."""

    name: str
    arguments: dict[str, Any] = Field(default_factory=dict)


class DialogueStep(Section):
    """One step of a worked dialogue: a reply, the user's answer to it, or a call."""

    assistant: str | None = None
    user: str | None = None
    """Left out after a reply, a user in Python says what it likes."""
    call: ExampleCall | None = None

    @model_validator(mode="after")
    def _one_thing(self) -> Self:
        self.require_one_of("assistant", "user", "call")
        return self


class Example(Section):
    """A worked episode. Its results are filled in by running the real tools."""

    prompt: str = ""
    calls: list[ExampleCall] = Field(default_factory=list)
    """Made one a turn, in order. Where tasks expect calls, they are all made in one turn."""
    dialogue: list[DialogueStep] = Field(default_factory=list)
    """In the place of `calls` and `answer`: all that follows the prompt, where the user speaks again."""
    answer: str | None = None
    """The final answer. It is also what rewards expect, unless `columns` has the answer's column."""
    columns: dict[str, Any] = Field(default_factory=dict)
    """What its task's other columns would hold, for tools, rewards and worlds that read them."""
    tools: list[dict[str, Any]] | None = None
    """For function calling: the example's own tool schemas."""

    @property
    def all_calls(self) -> list[ExampleCall]:
        return [*self.calls, *(step.call for step in self.dialogue if step.call)]

    @model_validator(mode="after")
    def _shows_something(self) -> Self:
        if bool(self.calls or self.answer) == bool(self.dialogue):
            raise ValueError("an example needs `calls`, an `answer` or both, or else a `dialogue`")
        for position, step in enumerate(self.dialogue):
            if step.user is not None and (position == 0 or self.dialogue[position - 1].assistant is None):
                refuse(("dialogue", position), "the user speaks only after the assistant. The first words are `prompt`")
        return self


class Rewards(Section):
    """What training pays for."""

    turn: list[AnyReward] = Field(default_factory=list)
    """Paid to the turn that earns them."""
    outcome: list[AnyReward] | None = None
    """Paid for the whole episode. The default is the check, and on logs `reply` too."""

    @model_validator(mode="after")
    def _each_in_its_place(self) -> Self:
        labels: set[str] = set()
        for scope, other, rewards in (("turn", "outcome", self.turn), ("outcome", "turn", self.outcome or [])):
            for position, reward in enumerate(rewards):
                if scope not in reward.scopes:
                    refuse((scope, position), f"`{reward.type}` belongs under `{other}`")
                if reward.label in labels:
                    refuse((scope, position), f"two rewards are called `{reward.label}`. Give one a `name`")
                labels.add(reward.label)
        return self


class TeacherModel(Section):
    """A model with the student's tokenizer, which scores each token that the student samples."""

    shorthand = "name"

    name: ModelName = Field(min_length=1)
    """A run, a checkpoint, a model folder or a hub id."""
    revision: str | None = None
    """The hub branch, tag or commit."""
    weight: float = Field(1.0, gt=0)
    """Of its log-probability less the student's, beside the rewards' advantage."""
    clip: float = Field(5.0, gt=0)
    """The most that this difference counts for one token."""


class EnvSpec(Section):
    """Tasks, the tools to solve them with, and what is paid for."""

    name: str = Field("env", pattern=r"^[\w.-]+$")
    """Its name in metrics. Needed under `envs`."""
    weight: float = Field(1.0, gt=0)
    """Its share of the training tasks, under `envs`."""
    system: str = ""
    """The system prompt. The tools are described after it."""
    tasks: TasksSpec
    eval_tasks: TasksSpec | None = None
    """The held-out tasks. The default is a stable share of `tasks`."""
    holdout: float = Field(0.1, gt=0, lt=1)
    """That share."""
    tools: list[AnyTool] = Field(default_factory=list)
    tool_prompt: Literal["full", "compact", "names"] = "full"
    """What the model is shown of each tool: its whole schema, its signature, or its name. Calls are checked alike."""
    world: AnyWorld | None = None
    """A stateful environment: `file.py:Class`, or an OpenEnv server's URL."""
    agent: AgentSpec | None = None
    """An agent that you already have: `file.py:function`, or a command."""
    user: UserSpec | None = None
    """A user who speaks again."""
    examples: list[Example] = Field(default_factory=list)
    """Worked episodes, for guidance."""
    teacher: TeacherModel | None = None
    """A model that this environment's episodes are distilled from."""
    max_turns: int = Field(4, ge=1)
    """The most turns the model gets in an episode."""
    max_seconds: float = Field(3600.0, gt=0)
    """An episode that is older than this gets no further turn."""
    check: AnyReward | None = None
    """The outcome reward that says what is correct. The default suits the tasks, and is `exact_match` for most."""
    rewards: Rewards = Field(default_factory=Rewards)

    @model_validator(mode="before")
    @classmethod
    def _verifiers_brings_tasks(cls, value: Any) -> Any:
        agent = value.get("agent") if isinstance(value, dict) else None
        return (
            {"tasks": {"generator": "verifiers"}} | value
            if isinstance(agent, dict) and agent.get("verifiers")
            else value
        )

    @model_validator(mode="after")
    def _agent_is_alone(self) -> Self:
        for key in ("system", "tools", "world", "user") if self.agent else ():
            if getattr(self, key):
                refuse(key, "an agent sends its own prompt and runs its own tools. Remove this key, or `agent`")
        if self.agent and (self.tasks.expects_calls or self.tasks.tools):
            refuse("agent", "logged and function-calling tasks run nothing. Give the calls as `tasks.reference`")
        for key, tasks in (("tasks", self.tasks), ("eval_tasks", self.eval_tasks)):
            if tasks and (tasks.generator == "verifiers") != bool(self.agent and self.agent.verifiers):
                refuse(key, "the generator `verifiers` and `agent.verifiers` go together")
        return self

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.check is not None and "outcome" not in self.check.scopes:
            refuse("check", f"`{self.check.type}` scores turns, and the check must be an outcome reward")
        if self.check is not None and self.check.compares_group:
            refuse("check", "a rank says nothing of one episode alone, so it can't be the check")
        for position, example in enumerate(self.examples):
            if example.dialogue and (self.agent or self.tasks.expects_calls):
                refuse(("examples", position, "dialogue"), "these tasks have no user who speaks again")
        if self.tasks.expects_calls and (self.world or self.user):
            refuse(
                "world" if self.world else "user",
                "logged and function-calling tasks run nothing, and end at their answer",
            )
        return self
