"""A recipe's sections, apart from `env`."""

import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PositiveFloat,
    ValidationError,
    ValidationInfo,
    WrapValidator,
    field_validator,
    model_validator,
)

from toolrl.envs.spec import EnvSpec
from toolrl.errors import InputError, suggest
from toolrl.recipe.trl_settings import OPTIMIZER_KEYS, RL_KEYS, WHOLE_DISTRIBUTION, check_trl_settings, require_effect
from toolrl.runtime.openai_client import Endpoint
from toolrl.settings import ModelName, Section, locate, locate_ref, refuse
from toolrl.tasks.spec import TasksSpec

NO_LIMIT = 10**9
_EPISODES_FOR_A_VALIDATED = 10
DEFAULT_STEPS = 40
_EPOCHS_BEFORE_RL = 3
_MOST_BEFORE_RL = 0.8


def _learning_rate(value: Any, validate: Callable[[Any], Any]) -> Any:
    try:
        return validate(value)
    except ValidationError:
        raise ValueError(f"expected `auto` or a number above 0, got {value!r:.60}") from None


LearningRate = Annotated[Literal["auto"] | PositiveFloat, WrapValidator(_learning_rate)]


class Teacher(Endpoint):
    """A model that plays the real environment. Its correct episodes are kept."""

    tasks: int = Field(200, ge=1)
    """The most training tasks of each environment that it plays."""
    samples: int = Field(1, ge=1)
    """Episodes for each task."""
    temperature: float = Field(0.0, ge=0)
    max_tokens: int | None = Field(None, ge=1)
    """Its cap for a turn, which must leave room for any reasoning. The default is `generation.max_new_tokens`."""


class WarmStart(Section):
    """Supervised training before RL. By default it learns the training tasks' references, calls or logs."""

    logs: TasksSpec | None = None
    """Other conversations to learn from, given as `env.tasks` is."""
    teacher: Teacher | None = None
    examples: bool = False
    """Learn from `env.examples` too. A warm start that has nothing else to learn from does so anyway."""
    epochs: int | None = Field(2, ge=1)
    """With `train.minutes`, the default is 3, or as many as fit with `share` or `train.steps: 0`."""
    share: float | None = Field(None, gt=0, le=1)
    """Its share of `train.minutes`. By default, three epochs within 80%, or within all if tasks expect calls."""
    batch_size: int = Field(8, ge=1)
    """Rows for each update, in each process. A dialogue's row counts for all of its exchanges."""
    learning_rate: LearningRate = "auto"
    """`auto` follows the size of the model's weights. A number is used as given."""
    trl: dict[str, Any] = Field(default_factory=dict)
    """The optimizer, schedule and clipping keys of TRL's trainers, such as `weight_decay`."""

    @model_validator(mode="after")
    def _usable(self) -> Self:
        if self.logs and not self.logs.expects_calls:
            refuse("logs", "name the column of messages, as in {path: logs.jsonl, conversations: messages}")
        require_effect(self.trl, OPTIMIZER_KEYS)
        return self


ESTIMATORS = ("turn_return", "mt_grpo", "grpo_outcome", "grpo_merged", "rloo", "gigpo")


Alarm = Literal[
    "reward_without_accuracy", "reward_conflict", "calls_collapse", "calls_run_away", "entropy_collapse",
    "flat_groups", "sampler_drift", "update_too_large", "no_success", "accuracy_collapse", "cut_offs_rise",
    "reward_ignores_check",
]  # fmt: skip


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _all_alarms(value: Any) -> Any:
    return list(get_args(Alarm)) if value == "all" else _listed(value)


def _switch(value: Any) -> Any:
    """`true` turns a section on with its defaults, and `false` turns it off."""
    return {True: {}, False: None}[value] if isinstance(value, bool) else value


def _estimator(name: str, info: ValidationInfo) -> str:
    if name not in ESTIMATORS and ":" not in name:
        raise ValueError(f"there is no estimator `{name}`. {suggest(name, ESTIMATORS)} Your own is `file.py:name`")
    return name if name in ESTIMATORS else locate_ref(name, info)


class Lora(Section):
    """Train a low-rank adapter instead of all weights."""

    r: int = Field(16, ge=1)
    alpha: float = Field(32.0, gt=0)
    target_modules: str | list[str] = "all-linear"


def _best_of_a_run(name: str) -> str:
    if not os.path.isfile(Path(name, "run.json")):  # unlike `Path.is_file`, it takes a name that is too long
        return name
    if model := next((each for each in (Path(name, "best"), Path(name, "final")) if each.is_dir()), None):
        return str(model)
    raise ValueError(f"the run {name} has no best model yet. Let it finish, or name one of its checkpoints")


class ModelSpec(Section):
    """The model to train."""

    shorthand = "name"

    name: Annotated[ModelName, AfterValidator(_best_of_a_run)] = Field(min_length=1)
    """A hub id, a folder, or a run, which stands for its best model."""
    revision: str | None = None
    """The hub branch, tag or commit."""
    lora: Annotated[Lora | None, BeforeValidator(_switch, Lora | bool | None)] = None
    """`true`, or its settings."""
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    """`auto` takes an NVIDIA GPU if there is one, and else the CPU. Apple's `mps` is used only if you name it."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """What the model computes in. `auto` takes bfloat16 where that is faster. Trained weights stay float32."""
    tool_format: Literal["auto", "native", "toolrl"] = "auto"
    """`auto` takes the model's own call format where its template really carries tools."""
    trust_remote_code: bool = False
    """Run the Python that a model brings with it."""
    template_options: dict[str, Any] = Field(default_factory=dict)
    """Variables for the chat template, such as `enable_thinking: false`."""


class Servers(Section):
    """The vLLM servers of the `server` engine."""

    shorthand = "urls"

    urls: Annotated[list[str], BeforeValidator(_listed, list[str] | str)] = Field(
        ["http://127.0.0.1:8000"], min_length=1
    )
    api_key: str | None = None
    """A `${VARIABLE}` that holds their key."""
    sync: Literal["folder", "nccl"] = "folder"
    """How new weights reach them. With LoRA, only the adapter goes, and always by the folder."""
    folder: Annotated[str, AfterValidator(lambda path, info: locate(path, info))] | None = None
    """One that every server can read, at the same path. The default is the run's."""
    nccl_port: int = Field(51216, ge=1, le=65535)
    """The first server's. Each further one takes the next."""
    timeout: float = Field(600.0, gt=0)
    """Seconds that a turn may take before its server counts as dead."""
    patience: float = Field(300.0, gt=0)
    """Seconds to wait while no server answers."""


class Generation(Section):
    """How episodes are sampled."""

    engine: Literal["auto", "local", "vllm", "server"] = "auto"
    """`auto` takes vLLM where it is installed and there is an NVIDIA GPU."""
    temperature: float = Field(1.0, gt=0)
    """For training. Evaluation has its own."""
    max_new_tokens: int = Field(256, ge=1)
    """The most tokens in one turn."""
    max_thinking_tokens: int | None = Field(None, ge=1)
    """Close a reasoning block that is still open after this many tokens of a turn."""
    max_context: int | None = Field(None, ge=2)
    """The most tokens in an episode's context. The default is the model's limit, up to 8192."""
    history: Literal["template", "keep", "drop"] = "template"
    """Earlier thinking: treat it as the model's template does, keep it all, or drop it once it has been acted on."""
    when_full: Literal["stop", "shorten"] = "stop"
    """When the context fills: end the episode, or first shorten old tool results."""
    max_batch: int | None = Field(None, ge=1)
    """The most episodes in flight. The default is 64 on a CPU and 512 on a GPU."""
    vllm: dict[str, Any] = Field(default_factory=dict)
    """Passed on to `vllm.LLM`, such as `gpu_memory_utilization`. `toolrl serve` passes them on as flags."""
    server: Servers = Field(default_factory=Servers)

    @model_validator(mode="before")
    @classmethod
    def _whole_distribution(cls, value: Any) -> Any:
        for key in ("top_k", "top_p", "min_p"):
            if isinstance(value, dict) and key in value:
                refuse(key, WHOLE_DISTRIBUTION)
        return value

    @model_validator(mode="after")
    def _room_to_answer(self) -> Self:
        if (self.max_thinking_tokens or 0) >= self.max_new_tokens:
            refuse("max_thinking_tokens", f"must be below max_new_tokens ({self.max_new_tokens}), which includes it")
        return self


class Guidance(Section):
    """Where no episode solves a task, further ones get help. The model imitates the best, without the help."""

    max_share: float = Field(0.5, gt=0, lt=1)
    """The most that guided episodes make up of a task's episodes, on average."""
    search: int = Field(3000, ge=0)
    """The most edits of a task's failed calls that a search runs, where tools are safe, local and quick. 0 is off."""
    fade_on: Literal["correct", "answered"] = "correct"
    """What spares a task the help: a correct episode, or any that answers after a call that ran."""


class Train(Section):
    """How the model learns."""

    steps: int | None = Field(None, ge=0)
    """Of RL. 0 stops after the warm start. The default is 40, or fewer once solved; with `minutes`, as many as fit."""
    minutes: float | None = Field(None, gt=0)
    """The time for the warm start, RL and validation together."""
    tasks_per_step: int = Field(8, ge=1)
    group_size: int = Field(4, ge=2)
    """Episodes sampled for each task."""
    learning_rate: LearningRate = "auto"
    """`auto` keeps each update within a trust region. A number is used as given."""
    advantage: Annotated[str, AfterValidator(_estimator)] = "turn_return"
    """`turn_return`, `mt_grpo`, `grpo_outcome`, `grpo_merged`, `rloo`, `gigpo`, or your own `file.py:name`."""
    alpha: float = Field(1.0, ge=0, le=1)
    """The discount for each later turn, in `turn_return`, `mt_grpo` and `gigpo`."""
    scale_advantages: bool = True
    """Divide by the group's standard deviation."""
    resample_flat: int = Field(0, ge=0)
    """Dynamic sampling: up to this many extra tasks a step take the place of flat groups."""
    guidance: Annotated[Guidance | None, BeforeValidator(_switch, Guidance | bool | None)] = Field(
        default_factory=Guidance
    )
    """`false`, or its settings."""
    micro_batch_tokens: int | None = Field(None, ge=16)
    """Distinct tokens in one pass, which sets the memory. 8192 on a GPU, and on a CPU 1024, or 2048 in bfloat16."""
    gradient_checkpointing: bool | None = None
    """Recompute activations to save memory. The default is on for a GPU and off for a CPU."""
    sharding: Literal["ddp", "fsdp2"] = "ddp"
    """With several processes: each holds the whole model and optimizer, or a share of them."""
    max_staleness: int = Field(0, ge=0, le=64)
    """Sample while the trainer steps, with weights up to this many updates old. 0 is synchronous."""
    max_logprob_gap: float = Field(0.3, gt=0)
    """Stop if the sampler's and the trainer's log-probabilities differ by more, on average. Staleness widens it."""
    audit: bool = True
    """Play cheap strategies through the tools and rewards first, in `train` and in a dry run."""
    stop_on: Annotated[list[Alarm], BeforeValidator(_all_alarms, list[Alarm] | Alarm | Literal["all"])] = Field(
        default_factory=list
    )
    """The alarms that save the run and stop it, or `all`."""
    save_every: int = Field(50, ge=1)
    """Steps between checkpoints. The last step always gets one."""
    save_minutes: float = Field(2.0, gt=0)
    """The most work that a crash may lose. Only the newest of these further checkpoints is kept."""
    patience: float = Field(300.0, ge=0)
    """Seconds to wait for a tool or a judge that is down, in training or evaluation, before saving and stopping."""
    keep_checkpoints: int | None = Field(None, ge=1)
    """Keep this many of the newest, and the best. The default keeps one, or all that your own `save_every` makes."""
    seed: int = Field(0, ge=0, lt=2**32)
    trl: dict[str, Any] = Field(default_factory=dict)
    """Keys of TRL's `GRPOConfig`, such as `beta` or `max_grad_norm`. One that would have no effect is refused."""

    _check_trl = field_validator("trl")(check_trl_settings)

    @model_validator(mode="before")
    @classmethod
    def _no_deleted_keys(cls, value: Any) -> Any:
        for key in ("branch", "probes", "forks", "from_reference"):
            if isinstance(value, dict) and key in value:
                refuse(key, "this key is gone, as `train.guidance` now does all exploring. Delete it")
        return value

    @model_validator(mode="after")
    def _usable(self) -> Self:
        require_effect(self.trl, RL_KEYS, is_async=self.max_staleness > 0)
        return self

    @property
    def stops_early(self) -> bool:
        return self.steps is None and self.minutes is None

    @property
    def most_steps(self) -> int:
        if self.steps is not None:
            return self.steps
        return NO_LIMIT if self.minutes else DEFAULT_STEPS

    @property
    def saves_by_steps(self) -> bool:
        """Where only the clock ends a run, it alone says when to save, unless the recipe does."""
        return self.most_steps < NO_LIMIT or self._has_own_interval

    @property
    def keeps_several(self) -> bool:
        """Whether the recipe asks for more checkpoints than the newest."""
        return self._has_own_interval or (self.keep_checkpoints or 1) > 1

    @property
    def _has_own_interval(self) -> bool:
        return self.save_every != Train.model_fields["save_every"].default

    def token_budget(self, on_gpu: bool, value_bytes: int) -> int:
        """In bfloat16 a CPU adds up the weights' gradients apart from their products, so each further pass costs."""
        return self.micro_batch_tokens or (8192 if on_gpu else 4096 // value_bytes)

    def recomputes(self, on_gpu: bool) -> bool:
        return on_gpu if self.gradient_checkpointing is None else self.gradient_checkpointing

    @property
    def gap_limit(self) -> float:
        """Older weights differ by right, and most in the first steps."""
        return self.max_logprob_gap * (1 + 3 * self.max_staleness)


class Eval(Section):
    """How the model is measured."""

    tasks: int = Field(500, ge=1)
    """The most held-out tasks of each environment."""
    samples: int = Field(1, ge=1)
    """Episodes for each task."""
    temperature: float = Field(0.0, ge=0)
    """0 is greedy."""
    every: int | None = Field(None, ge=1)
    """Steps between validations, which choose the run's model. By default they cost a tenth of the episodes or time."""
    validation_tasks: int = Field(64, ge=1)
    """The most training tasks of each environment that are set aside for that."""
    set_aside: bool = True
    """`false` trains on all tasks, even held-out ones. Only `every` or `train.minutes` then validates."""


class Recipe(Section):
    """Everything that a run needs."""

    model: ModelSpec
    env: EnvSpec | None = None
    envs: list[EnvSpec] | None = Field(None, min_length=1)
    """Several environments, mixed by weight, instead of `env`."""
    generation: Generation = Field(default_factory=Generation)
    warm_start: Annotated[WarmStart | None, BeforeValidator(_switch, WarmStart | bool | None)] = None
    """Supervised training before RL: `true`, or its settings."""
    train: Train = Field(default_factory=Train)
    eval: Eval = Field(default_factory=Eval)

    @model_validator(mode="wrap")
    @classmethod
    def _as_many_as_fit(cls, value: Any, validate: Callable[[Any], Self]) -> Self:
        """Under a budget, epochs are a cap only where they are stated."""
        if not (isinstance(value, dict) and isinstance(train := value.get("train"), dict) and train.get("minutes")):
            return validate(value)
        if not isinstance(warm := _switch(value.get("warm_start")), dict):
            return validate(value)
        recipe = validate(value | {"warm_start": {"epochs": None} | warm})
        assert recipe.warm_start
        recipe.warm_start.model_fields_set.intersection_update(warm)  # so that a resume takes the run's own
        return recipe

    @model_validator(mode="after")
    def _named_environments(self) -> Self:
        self.require_one_of("env", "envs")
        names = [env.name for env in self.environments]
        for position, name in enumerate(names):
            if name in names[:position]:
                refuse(("envs", position), f"two environments are called `{name}`. Give each its own `name`")
        if len({env.tool_prompt for env in self.environments}) > 1:
            refuse("envs", "a model has one chat template, so give every environment the same `tool_prompt`")
        return self

    @model_validator(mode="after")
    def _something_to_learn_from(self) -> Self:
        warm, train = self.warm_start, self.train
        if self.imitates_examples and not any(env.examples for env in self.environments):
            sources = "the tasks are not logs, so give them a `reference` or `examples`, or it `logs` or a `teacher`"
            refuse("warm_start", "there are no `examples` to learn from" if warm and warm.examples else sources)
        if train.steps == 0 and not warm:
            refuse(("train", "steps"), "0 steps train nothing without `warm_start`")
        if warm and train.minutes is None and (warm.epochs is None or warm.share):
            refuse(("warm_start", "share" if warm.share else "epochs"), "this needs `train.minutes`")
        return self

    @property
    def imitates_examples(self) -> bool:
        if (warm := self.warm_start) is None:
            return False
        return warm.examples or not (warm.logs or warm.teacher or any(env.tasks.is_solved for env in self.environments))

    @property
    def warm_start_limits(self) -> tuple[float, int | None]:
        """The most that the warm start takes: its share of any budget, and its epochs."""
        warm = self.warm_start or WarmStart()
        if warm.share or self.train.steps == 0:
            return warm.share or 1.0, warm.epochs
        # An exact call's reward holds nothing that imitating it doesn't, so RL gets only what time is left over.
        only_calls = all(env.tasks.expects_calls for env in self.environments)
        return 1.0 if only_calls else _MOST_BEFORE_RL, warm.epochs or _EPOCHS_BEFORE_RL

    @property
    def validation_tasks(self) -> int:
        return self.eval.validation_tasks if self.eval.set_aside or self.eval.every or self.train.minutes else 0

    def steps_between_validations(self, tasks: int) -> int | None:
        """For this many validation tasks. None leaves it to the clock."""
        if self.eval.every or self.train.minutes:
            return self.eval.every
        episodes = self.train.tasks_per_step * self.train.group_size
        return max(1, math.ceil(_EPISODES_FOR_A_VALIDATED * tasks * self.eval.samples / episodes))

    @property
    def tool_prompt(self) -> str:
        return self.environments[0].tool_prompt

    @property
    def environments(self) -> list[EnvSpec]:
        return [self.env] if self.env else self.envs or []

    def environment(self, name: str) -> EnvSpec:
        envs = {env.name: env for env in self.environments}
        if name not in envs:
            raise InputError(f"There is no environment `{name}`. {suggest(name, envs)}")
        return envs[name]

    @property
    def learning_rate(self) -> float:
        """With `auto`, the highest that it takes."""
        if self.train.learning_rate == "auto":
            return 5e-4 if self.model.lora else 5e-5
        return self.train.learning_rate
