"""The recipe's `env.agent`."""

import shlex
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from toolrl.runtime.resources import DEFAULT_WORKERS
from toolrl.settings import FilePath, Ref, Section, locate

Words = Annotated[
    list[str],
    Field(min_length=1),
    BeforeValidator(lambda value: shlex.split(value) if isinstance(value, str) else value, list[str] | str),
]


class AgentSpec(Section):
    """Your own agent, which finds the model at `OPENAI_BASE_URL`. It takes the place of `tools`."""

    shorthand = "ref"

    ref: Ref | None = None
    """A function, as `file.py:name`. It gets the prompt, or the task's columns that it names."""
    command: Words | None = None
    """A program, started for each episode, with `{prompt}` or `{column}` filled in. No shell reads it."""
    verifiers: str | dict[str, Any] | None = None
    """A verifiers taskset's id, or its whole `env` config. It brings the tasks and the score."""
    python: FilePath | None = None
    """The Python that runs it, if it has a virtual environment of its own. The default is toolrl's."""
    cwd: Annotated[str, AfterValidator(lambda path, info: locate(path, info))] = Field(".", validate_default=True)
    """Where it runs. The default is the recipe's folder."""
    env: dict[str, str] = Field(default_factory=dict)
    """Variables for it, beside those that it inherits."""
    workers: int = Field(DEFAULT_WORKERS, ge=1)
    """The most episodes that run at once, each in its own process."""
    timeout: float = Field(120.0, gt=0)
    """Seconds that it may go without a request or a result. Waiting for the model doesn't count."""
    side_effects: bool = True
    """Set it to false if its tools are safe to call in odd ways. The audit runs it only then."""

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        self.require_one_of("ref", "command", "verifiers")
        return self
