"""The recipe's `warm_start` section."""

from typing import Any, Self

from pydantic import Field, model_validator

from toolrl.settings import Section, refuse
from toolrl.tasks.spec import TasksSpec
from toolrl.tools.completions import Endpoint

_SET_BY_TOOLRL = (
    *("output_dir", "max_length", "packing", "dataset_kwargs", "chat_template_path", "assistant_only_loss"),
    *("save_strategy", "num_train_epochs", "learning_rate", "per_device_train_batch_size"),
)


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
    """Supervised training before RL. By default it learns the training tasks' own logs or expected calls."""

    logs: TasksSpec | None = None
    """Other conversations to learn from, given as `env.tasks` is."""
    teacher: Teacher | None = None
    epochs: int = Field(2, ge=1)
    batch_size: int = Field(8, ge=1)
    """Rows for each update, in each process."""
    learning_rate: float | None = Field(None, gt=0)
    """The default is 1e-4 for all weights and 5e-4 for LoRA, which suit models well under 1B parameters."""
    trl: dict[str, Any] = Field(default_factory=dict)
    """Passed on to TRL's `SFTConfig`."""

    @model_validator(mode="after")
    def _usable(self) -> Self:
        if self.logs and not self.logs.expects_calls:
            refuse("logs", "name the column of messages, as in {path: logs.jsonl, conversations: messages}")
        if taken := next((key for key in self.trl if key in _SET_BY_TOOLRL), None):
            refuse(("trl", taken), "toolrl sets this, from the other keys of `warm_start`. Remove this key")
        return self
