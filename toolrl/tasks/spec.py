"""The recipe's `tasks` section."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, model_validator

from toolrl.errors import suggest
from toolrl.settings import FilePath, Pattern, Ref, Section, locate_ref, refuse

GENERATORS = {
    "arithmetic": "toolrl.tasks.generators.arithmetic:generate",
    "sql": "toolrl.tasks.generators.sql_questions:generate",
    "reasoning_gym": "toolrl.tasks.generators.reasoning_gym:generate",
    "seeds": "toolrl.tasks.generators.seeds:generate",
}


def _generator(name: str, info: ValidationInfo) -> str:
    if name == "verifiers":  # its rows come from the agent
        return name
    if name not in GENERATORS and ":" not in name:
        raise ValueError(f"there is no generator `{name}`. {suggest(name, GENERATORS)} Your own is `file.py:name`")
    return name if name in GENERATORS else locate_ref(name, info)


Files = Annotated[
    list[FilePath], BeforeValidator(lambda value: [value] if isinstance(value, str) else value, list[str] | str)
]


class MessageTemplate(Section):
    """One message of a prompt."""

    role: Literal["system", "user", "assistant"]
    content: str
    """A template over columns."""


class StepTemplate(Section):
    """One step of a reference. Its texts are templates over columns."""

    name: str | None = None
    """The tool. A last step without one is the final answer, as it should be worded."""
    arguments: dict[str, Any] = Field(default_factory=dict)
    """The call's arguments. A `{column}` in a text is filled in."""
    text: str = ""
    """What is written before the call."""


class TasksSpec(Section):
    """Where tasks come from, and which columns hold what."""

    shorthand = "path"

    path: FilePath | None = None
    """A CSV, TSV, JSON, JSON Lines, Parquet or Excel file, or its URL."""
    hub: str | None = None
    """A data set on the Hugging Face Hub."""
    generator: Annotated[str, AfterValidator(_generator)] | None = None
    """`arithmetic`, `sql`, `reasoning_gym`, `seeds`, `verifiers`, or your own `file.py:name`."""
    bfcl: Files | None = None
    """Question files of the Berkeley Function Calling Leaderboard."""
    conversations: str | None = None
    """The column of logged messages, in OpenAI, Anthropic or ShareGPT style. It takes the place of `prompt`."""
    prompt: str | list[MessageTemplate] = "prompt"
    """A column of text or messages, a template such as `Translate {text}`, or a list of messages with templates."""
    answer: str | None = "answer"
    """The column with the right answer, or with a list of accepted ones."""
    answer_pattern: Pattern | None = None
    """A regular expression whose first group is the answer inside that column."""
    tools: str | None = None
    """For function calling: the column with each task's tool schemas."""
    calls: str | None = None
    """For function calling: the column with the expected calls."""
    reference: str | list[StepTemplate] | None = None
    """The calls that solve a task: a column of them, or templates over columns. An empty cell means it has none."""
    convert: Ref | None = None
    """Your `file.py:name`, which takes a row and returns the row to use, or None to leave it out."""
    limit: int | None = Field(None, ge=1)
    """Read only this many rows."""
    sheet: str | None = None
    """The Excel sheet, if several have the columns."""
    encoding: str | None = None
    """The text encoding, if it is detected wrongly."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark of numeric answers. Needed when a file leaves it in doubt."""
    subset: str | None = None
    """The hub data set's configuration."""
    split: str = "train"
    """The hub data set's split."""
    count: int = Field(2000, ge=1)
    """How many tasks to generate."""
    seed: int = 0
    """The generator's seed. `train.seed` leaves it alone, so that runs share their held-out tasks."""
    database: FilePath | None = None
    """The SQLite file that the `sql` generator asks about."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for the generator."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        self.require_one_of("path", "hub", "generator", "bfcl")
        if self.generator == "sql" and self.database is None:
            refuse("database", "the `sql` generator needs the SQLite file to ask about")
        if self.reference is not None and self.expects_calls:
            refuse("reference", "logs and expected calls are their own references. Remove this key")
        return self

    @property
    def is_solved(self) -> bool:
        """Whether its tasks come with something to imitate."""
        return self.expects_calls or self.reference is not None

    @property
    def expects_calls(self) -> bool:
        return any(source is not None for source in (self.bfcl, self.calls, self.conversations))
