"""An `env` section brought to life: its tasks loaded, and its tools, world and rewards connected."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from toolrl.envs.agents.agent import Agent, FunctionAgent
from toolrl.envs.spec import EnvSpec
from toolrl.envs.users import User
from toolrl.envs.worlds import World
from toolrl.episode import ANY_TOOL, THINK_TOOL, Episode, Message, Task, ToolCall, ToolSchema
from toolrl.errors import InputError, suggest
from toolrl.rewards import REWARDS
from toolrl.rewards.base import RewardSpec
from toolrl.rewards.calls import CallMatch
from toolrl.rewards.rubric import Rubric
from toolrl.runtime.event_loop import EventLoopThread
from toolrl.runtime.faults import Patience
from toolrl.runtime.resources import Resources
from toolrl.runtime.secrets import Secrets
from toolrl.tasks.load import load_tasks, tasks_of_rows
from toolrl.tasks.records import LeftOut
from toolrl.tasks.spec import TasksSpec
from toolrl.tasks.split import identity, set_aside, split_tasks, stable_sample, without_held_out
from toolrl.tools.base import CallPolicy, Tool, ToolSpec
from toolrl.tools.executor import Executor

Ablation = Literal["no_tools", "corrupted_results"]
"""A way to take a model's tools from it. If it is still right, it was not using them."""
_MOST_LISTED = 64
_FEWEST_CALIBRATED_ON = 120
_MOST_CALIBRATED_ON = 500
# In training tasks.
_ENOUGH = 800
_PLENTY = 2000


@dataclass
class Environment:
    """Tasks, the tools to solve them with, and the rubric that scores the episodes."""

    spec: EnvSpec
    tasks: list[Task]
    """Every row of `env.tasks`, before the split."""
    train_tasks: list[Task]
    eval_tasks: list[Task]
    executors: dict[str, Executor]
    world: World | None
    user: User | None
    rubric: Rubric
    resources: Resources
    event_loop: EventLoopThread
    eval_tasks_as_read: list[Task] = field(default_factory=list)
    """With the logs that this model's context or template can't take, which a served model may."""
    validation_tasks: list[Task] = field(default_factory=list)
    calibration_tasks: list[Task] = field(default_factory=list)
    """Set aside as well, where tasks are plentiful. With the validation tasks they calibrate a model's confidence."""
    examples: list[Episode] = field(default_factory=list)
    """The worked episodes, once `rollout/examples.py` has played them."""
    references: dict[int, Episode] = field(default_factory=dict)
    """Those that are right, by their training task's index, once `rollout/references.py` has played them."""
    left_out: LeftOut = field(default_factory=LeftOut)
    ablation: Ablation | None = None
    """Set to find out whether a model relies on its tools."""
    agent: Agent | None = None
    worked: dict[str, tuple[Task, list[ToolCall]]] = field(default_factory=dict)
    """For each tool, the latest calls that ended in a success of it. They are its test for an outage."""

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def secrets(self) -> Secrets:
        return self.resources.secrets

    @property
    def unseen_tasks(self) -> list[Task]:
        """All that must never be trained on."""
        return [*self.eval_tasks, *self.validation_tasks, *self.calibration_tasks]

    @property
    def capacity(self) -> int | None:
        """How many episodes it can hold at once, if there is a limit."""
        limits = [part.capacity for part in (self.world, self.user) if part]
        return self.agent.spec.workers if self.agent else min(filter(None, limits), default=None)

    @property
    def has_python_user(self) -> bool:
        """Rewards may read such a user's state, so it also hears the episodes that are written beforehand."""
        return bool(self.spec.user and self.spec.user.ref)

    @property
    def has_scratchpad(self) -> bool:
        return any(tool.type == THINK_TOOL for tool in self.spec.tools)

    def is_scratchpad(self, tool: str) -> bool:
        return tool == THINK_TOOL and self.has_scratchpad

    def has_side_effects(self, tool: str) -> bool:
        if tool in self.executors:
            return self.executors[tool].has_side_effects
        return bool((stated := self.spec.world or self.spec.agent) and stated.side_effects)

    def may_repeat(self, tool: str) -> bool:
        return self.executors[tool].may_repeat if tool in self.executors else not self.has_side_effects(tool)

    def unrepeatable_tools(self) -> list[str]:
        """Those whose calls must not be made a second time."""
        if self.spec.tasks.expects_calls:  # nothing runs
            return []
        names = [tool["function"]["name"] for tool in self.schemas(Task(0, []))]
        return [name for name in names or ["its agent"] * bool(self.agent) if not self.may_repeat(name)]

    def writing_tools(self) -> list[str]:
        """Those that an episode runs, and that may have side effects."""
        if self.spec.tasks.expects_calls:
            return []
        names = [tool["function"]["name"] for tool in self.schemas(Task(0, []))] or ["its agent"] * bool(self.agent)
        live = [name for name in names if name not in self.executors or self.executors[name].mode == "live"]
        return list(filter(self.has_side_effects, live))

    def uncached(self) -> "Environment":
        return replace(self, executors={name: executor.uncached() for name, executor in self.executors.items()})

    def evaluated(self, tasks: list[Task], count: int) -> list[Task]:
        """Those of its held-out `tasks` that an evaluation plays. A split's, and a generator's, are in random order."""
        given = self.spec.eval_tasks
        return stable_sample(tasks, count) if given and not given.generator else tasks[:count]

    def schemas(self, task: Task) -> list[ToolSchema]:
        if self.ablation == "no_tools":
            return []
        if self.agent and self.agent.sample and not task.tools:
            return self.agent.sample[1].tools
        of_world: list[ToolSchema] = (
            [{"type": "function", "function": tool} for tool in self.world.tools] if self.world else []
        )
        taken = {*self.executors, *(tool["function"]["name"] for tool in of_world)}
        of_task = [tool for tool in task.tools or () if tool["function"]["name"] not in taken]
        return [*(executor.tool.schema for executor in self.executors.values()), *of_world, *of_task]

    def interface(self) -> dict[str, Any]:
        """What a client must send to get the trained behaviour. Tasks' own tools count while there are few."""
        tools = {tool["function"]["name"]: tool for task in self.train_tasks[:1000] for tool in self.schemas(task)}
        systems = {
            next((m["content"] for m in self.opening(t)[:1] if m["role"] == "system"), "") for t in self.tasks[:1000]
        }
        return {
            "system": systems.pop() if len(systems) == 1 else self.spec.system,
            "tools": list(tools.values()) if len(tools) <= _MOST_LISTED else self.schemas(Task(0, [])),
        }

    def opening(self, task: Task, told: str | None = None) -> list[Message]:
        """The messages before the first turn. `told` is what a world says when it starts.

        An agent writes its own, so for one these are a guess, from what it sent for another task.
        """
        if self.agent and self.agent.sample and not task.logged:
            seen, request = self.agent.sample
            return [
                each | {"content": each["content"].replace(seen.prompt, task.prompt)} if seen.prompt else each
                for each in request.opening
            ]
        messages = list(task.messages)
        system = [self.spec.system.strip()]
        while messages and messages[0]["role"] == "system":
            system.append(messages.pop(0)["content"])
        if told:
            prompt = messages.pop()["content"] if messages and messages[-1]["role"] == "user" else ""
            messages.append({"role": "user", "content": f"{prompt}\n\n{told}".strip()})
        text = "\n\n".join(filter(None, system))
        return [{"role": "system", "content": text}, *messages] if text else messages


@contextmanager
def open_environments(
    specs: list[EnvSpec], validation_tasks: int = 0, patience: Patience | None = None, trains_on_all: bool = False
) -> Iterator[list[Environment]]:
    """On leaving, every worker is killed and every connection closed."""
    event_loop = EventLoopThread()
    resources = Resources(patience)
    try:
        envs = [event_loop.wait_for(_open(spec, resources, event_loop)) for spec in specs]
        for env in envs:
            if env.spec.eval_tasks and not trains_on_all:
                env.train_tasks = without_held_out(env.train_tasks, env.eval_tasks)
            if validation_tasks:
                env.train_tasks, env.validation_tasks = set_aside(env.train_tasks, validation_tasks)
            if validation_tasks and not trains_on_all and (count := _calibration_count(env)) > 0:
                env.train_tasks, env.calibration_tasks = set_aside(env.train_tasks, count)
        for env in envs if len(envs) > 1 and not trains_on_all else ():  # new data may repeat the old held-out tasks
            unseen = [task for other in envs if other is not env for task in other.unseen_tasks]
            env.train_tasks = without_held_out(env.train_tasks, unseen)
        yield envs
    finally:
        try:
            event_loop.wait_for(resources.stack.aclose())
        finally:
            event_loop.close()


def _calibration_count(env: Environment) -> int:
    """Enough for a confidence where that costs little, and up to 500 in all from a quarter of what is plentiful."""
    key = identity(env.tasks)
    distinct = len(env.train_tasks) if env.spec.tasks.conversations else len(set(map(key, env.train_tasks)))
    wanted = min(_MOST_CALIBRATED_ON, _FEWEST_CALIBRATED_ON + max(0, distinct - _PLENTY) // 4)
    return wanted - len(env.validation_tasks) if distinct >= _ENOUGH else 0


async def _open(spec: EnvSpec, resources: Resources, event_loop: EventLoopThread) -> Environment:
    executors = await open_tools(spec, resources)
    world = await spec.world.open(resources) if spec.world else None
    if world and spec.world:
        names = [tool["name"] for tool in world.tools]
        _check_modes(spec.world, names)
        _refuse_repeats([*executors, *names])

    agent = await Agent.open(spec.agent, resources) if spec.agent else None
    left_out = LeftOut()

    async def load(source: TasksSpec, needs_answer: bool) -> list[Task]:
        if source.generator == "verifiers" and isinstance(agent, FunctionAgent):
            return tasks_of_rows(await agent.own_tasks(source.count), source)
        return load_tasks(source, needs_answer, left_out)

    # An agent whose tasks have no answers must score itself.
    scores_itself = bool(
        agent and not spec.check and all(each.answer is None for each in await load(spec.tasks, False))
    )
    check = spec.check or _default_check(spec, scores_itself or bool(world and world.scores))
    outcome = _default_outcome(spec, check) if spec.rewards.outcome is None else spec.rewards.outcome
    graders = [check, *outcome, *spec.rewards.turn]
    if not (agent or (world and world.scores)) and any(reward.type == "env_score" for reward in graders):
        raise InputError("`env_score` needs a `world` that scores its episodes: give its class a `score` method.")

    needs_answer = any(reward.needs_answer for reward in graders)
    tasks = await load(spec.tasks, needs_answer)
    given = await load(spec.eval_tasks, needs_answer) if spec.eval_tasks else []
    train, held_out = (list(tasks), given) if given else split_tasks(tasks, spec.holdout)
    _check_tasks([*tasks, *given], spec)
    user = await spec.user.open(resources) if spec.user else None
    if spec.user:
        await spec.user.check_tasks([*tasks, *given], resources)
    if agent:
        agent.check_tasks([*tasks, *given])
    for reward in graders:
        await reward.check_tasks([*tasks, *given], resources)

    rubric = await Rubric.open(spec.rewards.turn, outcome, check, resources)
    parts = executors, world, user, rubric, resources, event_loop
    return Environment(
        spec, tasks, train, held_out, *parts, eval_tasks_as_read=[*held_out], left_out=left_out, agent=agent
    )


async def open_tools(spec: EnvSpec, resources: Resources) -> dict[str, Executor]:
    executors = []
    for entry in spec.tools:
        tools = await entry.open(resources)
        if len(tools) == 1:
            (tool,) = tools
            tools = [replace(tool, name=entry.name or tool.name, description=entry.description or tool.description)]
        elif entry.name or entry.description:
            raise InputError(f"The `{entry.type}` entry brings several tools, so it takes no `name` or `description`.")
        _check_modes(entry, [tool.name for tool in tools])
        executors += _executors(entry, tools, resources, spec.tasks.expects_calls)
    _refuse_repeats([executor.tool.name for executor in executors])
    return {executor.tool.name: executor for executor in executors}


def _executors(entry: ToolSpec, tools: list[Tool], resources: Resources, expects_calls: bool) -> list[Executor]:
    """A tool that may write runs only if the recipe asks for that. Where tasks expect calls, it is recorded."""

    def opened(policy: ToolSpec) -> list[Executor]:
        return [Executor(tool, policy, resources.secrets, policy.cache) for tool in tools]

    names = [each.tool.name for each in opened(entry) if each.has_side_effects and not entry.mode_of(each.tool.name)]
    if expects_calls:
        return opened(entry.model_copy(update={"modes": entry.modes | dict.fromkeys(names, "record")}))
    if names and entry.needs_mode:
        modes = ", ".join(f"{name}: record" for name in names)
        raise InputError(
            f"These may have side effects, and training makes thousands of odd calls: {', '.join(names)}. "
            f"Give their `{entry.type}` entry one of these lines:\n"
            f"  modes: {{{modes}}}  # `live` for each that may run, or `deny`\n"
            "  side_effects: false  # if they all only read or compute"
        )
    return opened(entry)


def _check_modes(policy: CallPolicy, names: list[str]) -> None:
    for name in policy.modes:
        if name not in names:  # the tool that was meant would run live
            raise InputError(f"`modes` names `{name}`, which is not one of that entry's tools. {suggest(name, names)}")


def _refuse_repeats(names: list[str]) -> None:
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise InputError(f"Two tools are called `{repeated}`. Give one a `name`.")


def _default_check(spec: EnvSpec, scores_itself: bool) -> RewardSpec:
    if spec.tasks.expects_calls:
        kind = "call_match"
    elif scores_itself:
        kind = "env_score"
    else:
        kind = "reasoning_gym" if spec.tasks.generator == "reasoning_gym" else "exact_match"
    return REWARDS.load(kind)(type=kind)


def _default_outcome(spec: EnvSpec, check: RewardSpec) -> list[RewardSpec]:
    """Most turns of a log expect no call. Paid for the calls alone, a model would learn to make none."""
    if not (spec.tasks.conversations and isinstance(check, CallMatch)):
        return [check]
    return [check.model_copy(update={"favour_calls": True}), REWARDS.load("reply")(type="reply")]


def _check_tasks(tasks: list[Task], spec: EnvSpec) -> None:
    for task in tasks:
        names = [tool["function"]["name"] for tool in task.tools or ()]
        unknown = [call.name for call in task.expected_calls or () if call.name not in (*names, ANY_TOOL)]
        if unknown and not spec.tools:
            raise InputError(f"{task.origin}: it expects a call to `{unknown[0]}`, which is not among its tools.")
