"""Writes docs/reference.md from the recipe's schema: `python scripts/reference.py`."""

import json
from pathlib import Path
from typing import Any

from pydantic_core import PydanticUndefined

from toolrl.envs.agents.spec import AgentSpec
from toolrl.envs.spec import EnvSpec, Example, Rewards, TeacherModel
from toolrl.envs.users import UserSpec
from toolrl.envs.worlds import WORLDS
from toolrl.recipe.schema import Eval, Generation, Guidance, Lora, ModelSpec, Servers, Teacher, Train, WarmStart
from toolrl.rewards import REWARDS
from toolrl.rewards.base import RewardSpec
from toolrl.settings import Registry, Section
from toolrl.tasks.spec import StepTemplate, TasksSpec
from toolrl.tools import TOOLS
from toolrl.tools.base import ToolSpec
from toolrl.tools.http import Argument
from toolrl.tools.search import Corpus

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
_SECTIONS: dict[str, type[Section]] = {
    "model": ModelSpec,
    "model.lora": Lora,
    "env": EnvSpec,
    "env.tasks` and `env.eval_tasks": TasksSpec,
    "env.tasks.reference": StepTemplate,
    "env.examples": Example,
    "env.agent": AgentSpec,
    "env.teacher": TeacherModel,
    "env.user": UserSpec,
    "env.rewards": Rewards,
    "generation": Generation,
    "generation.server": Servers,
    "warm_start": WarmStart,
    "warm_start.teacher": Teacher,
    "train": Train,
    "train.guidance": Guidance,
    "eval": Eval,
}
_INTRODUCTION = """\
# Recipe reference

<!-- Written by scripts/reference.py. Change the docstrings in the code, not this page. -->

`model` and `env.tasks` are required. `envs` is a list of `env` sections. Paths are relative to the recipe.
An unknown or repeated key is an error. `no`, `010` and `1:30` are text, and `1e-5` is a number.
"""


def _default(field: Any) -> str:
    value = field.get_default(call_default_factory=True)
    if value is PydanticUndefined:
        return "required"
    return "" if value in (None, "", [], {}) or isinstance(value, Section) else f"`{json.dumps(value).strip(chr(34))}`"


def _table(section: type[Section], shared: type[Section] = Section) -> str:
    rows = [
        f"| `{key}` | {_default(field)} | {field.description or ''} |"
        for key, field in section.model_fields.items()
        if key != "type" or section is Argument
        if key not in shared.model_fields or _default(field) != _default(shared.model_fields[key])
    ]
    return "\n".join(["| Key | Default | Meaning |", "|---|---|---|", *rows, ""]) if rows else ""


def _kinds(registry: Registry[Any]) -> list[str]:
    kinds = {name: registry.load(name) for name in registry.built_in}
    return [
        f"### `{name}`\n\n{kind.__doc__}\n\n{_table(kind, registry.base)}".rstrip() + "\n"
        for name, kind in kinds.items()
    ]


def page() -> str:
    parts = [_INTRODUCTION, *(f"## `{name}`\n\n{_table(section)}" for name, section in _SECTIONS.items())]
    parts += [f"## Tools\n\nEvery entry of `env.tools` takes these.\n\n{_table(ToolSpec)}", *_kinds(TOOLS)]
    parts += [f"### A search's `corpus`\n\n{_table(Corpus)}", f"### An HTTP tool's `arguments`\n\n{_table(Argument)}"]
    parts += [f"## Rewards\n\nEvery reward takes these.\n\n{_table(RewardSpec)}", *_kinds(REWARDS)]
    parts += [
        "## Worlds\n\n`env.world` also takes a tool's keys from `timeout` to `max_result_chars`.\n",
        *_kinds(WORLDS),
    ]
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
