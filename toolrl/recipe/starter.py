"""The recipes that `toolrl init` writes."""

import ast
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from toolrl.errors import InputError, describe, suggest
from toolrl.recipe.shipped import CONFIGS, shipped_recipes
from toolrl.runtime.event_loop import run_to_end
from toolrl.runtime.resources import Resources
from toolrl.settings import is_url
from toolrl.tasks.load import load_tasks
from toolrl.tasks.readers.files import read_rows
from toolrl.tasks.readers.text import read_text
from toolrl.tasks.records import Record, loose
from toolrl.tasks.spec import TasksSpec
from toolrl.tasks.split import split_tasks
from toolrl.tools.mcp import Mcp

_PROMPT_NAMES = ("prompt", "question", "query", "input", "instruction", "problem", "messages", "task", "text")
_ANSWER_NAMES = ("answer", "answers", "expected", "target", "output", "solution", "result", "label")
_NEED_NO_SETTINGS = ("calculator", "python", "think")
_EXAMPLES = 4
_RECIPE = """\
# Check this recipe with `toolrl rollout --dry-run`. `toolrl list` shows the other tools and rewards.
model: HuggingFaceTB/SmolLM2-135M-Instruct # a hub id or a folder

env:
  system: Use a tool, then answer in a few words.
  tasks: {tasks} # a tenth is held out
  tools: # each runs for real, unless it has `mode: record` or `mode: deny`
{tools}
  # Shown to some episodes while the model can't yet do without. Their results come from the real tools.
{examples}
  max_turns: 2 # one call, then the answer
  check: exact_match # what counts as correct
  rewards:
    turn: [{{type: result_has_answer, weight: 0.5}}]
    outcome: [exact_match]

generation: {{max_new_tokens: 96}} # for one turn

train: {{steps: 40, tasks_per_step: 4, group_size: 8}}
eval: {{every: 10}} # validate, and keep the best checkpoint
"""


@dataclass(frozen=True)
class Ingredients:
    """What `toolrl init` was given."""

    tasks: Path | None
    prompt: str | None
    answer: str | None
    tools: list[str]
    mcp: list[str]
    database: Path | None


def write_files(files: dict[Path, str]) -> None:
    if taken := next((path for path in files if os.path.lexists(path)), None):
        raise InputError(f"{taken} already exists. Name another recipe, as in: toolrl init other/config.yaml")
    try:
        for path, text in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"Can't write {error.filename}: {error.strerror}.") from error


def from_template(name: str, path: Path) -> dict[Path, str]:
    """A shipped recipe, and the Python files that it names."""
    shipped = shipped_recipes()
    if name not in shipped:
        raise InputError(f"There is no template `{name}`. {suggest(name, shipped)}")
    text = read_text(shipped[name])
    return {path: text} | {
        path.parent / each.name: read_text(each) for each in CONFIGS.glob("*.py") if each.name in text
    }


def _flow(value: Any) -> str:
    """YAML on one line, with quotes only where they are needed."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_flow(key)}: {_flow(member)}" for key, member in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_flow, value)) + "]"
    plain = re.fullmatch(r"[A-Za-z_][\w./-]*", value) and value.lower() not in ("true", "false", "null")
    return value if plain else json.dumps(value, ensure_ascii=False)


def _column(row: Record, given: str | None, names: tuple[str, ...], flag: str) -> str:
    last_words = {loose(column).rpartition("_")[2]: column for column in row.values}  # as in `Customer Question`
    by_name = last_words | {loose(column): column for column in row.values}
    if found := given or next((by_name[name] for name in names if name in by_name), None):
        return found
    raise InputError(f"Can't tell which column is the {flag}. Name it with --{flag}: {', '.join(row.values)}")


def _task_columns(wanted: Ingredients) -> dict[str, str]:
    likely = [*filter(None, (wanted.prompt, wanted.answer)), *_PROMPT_NAMES, *_ANSWER_NAMES]
    row = next(read_rows(str(wanted.tasks), likely), None)
    if row is None:
        raise InputError(f"{wanted.tasks} holds no tasks.")
    columns = {
        "prompt": _column(row, wanted.prompt, _PROMPT_NAMES, "prompt"),
        "answer": _column(row, wanted.answer, _ANSWER_NAMES, "answer"),
    }
    load_tasks(TasksSpec(path=str(wanted.tasks), decimal=".", **columns), needs_answer=True)  # type: ignore[arg-type]
    return columns


def _functions(tool: str) -> dict[str, list[str]]:
    """The refs that a `--tool` names, with their parameters. The file is read, not run."""
    file, _, name = tool.rpartition(":") if not tool.endswith(".py") else (tool, "", "")
    if not file.endswith(".py"):
        raise InputError(f"--tool {tool}: expected file.py, file.py:function or one of {', '.join(_NEED_NO_SETTINGS)}.")
    try:
        body = ast.parse(read_text(Path(file))).body
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{file} is not valid Python: {describe(error)}") from error
    found = {
        node.name: [parameter.arg for parameter in node.args.args if parameter.arg != "task"]
        for node in body
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and (node.name == name or node.name[0] != "_")
    }
    if not found or (name and name not in found):
        raise InputError(
            f"{file} has no function `{name}`. {suggest(name, found)}" if name else f"{file} has no functions."
        )
    return {f"{file}:{each}": parameters for each, parameters in found.items() if name in ("", each)}


def _modes(server: dict[str, str]) -> dict[str, Any]:
    """A tool runs live only if its server says that it just reads. If the server can't be asked, none does."""

    async def ask() -> dict[str, str]:
        resources = Resources()
        async with resources.stack:
            tools = await Mcp.model_validate(server).open(resources)
        return {tool.name: "record" if tool.side_effects else "live" for tool in tools}

    try:
        return {"modes": run_to_end(ask())}
    except (InputError, ValueError):
        return {"mode": "record"}


def _example(prompt: str, tool: str, arguments: dict[str, str], answer: str) -> list[str]:
    calls = _flow([{"name": tool, "arguments": arguments}])
    return [f"  - prompt: {_flow(prompt)}", f"    calls: {calls}", f"    answer: {_flow(answer)}"]


def _sql_examples(database: Path) -> list[str]:
    tasks = load_tasks(TasksSpec(generator="sql", database=str(database)))
    kinds = {task.columns["kind"]: task for task in split_tasks(tasks, 0.1)[0]}
    examples = [_example(task.prompt, "sql", {"query": task.columns["sql"]}, task.answer) for task in kinds.values()]
    return ["examples:", *(line for example in examples[:_EXAMPLES] for line in example)]


def from_ingredients(wanted: Ingredients, folder: Path) -> str:
    def beside(path: str | Path) -> str:
        return os.path.relpath(path, folder)

    tools: list[Any] = [tool for tool in wanted.tools if tool in _NEED_NO_SETTINGS]
    functions = {ref: names for tool in wanted.tools if tool not in tools for ref, names in _functions(tool).items()}
    tools += [{"type": "function", "ref": beside(ref)} for ref in functions]
    for each in wanted.mcp:
        server = {"type": "mcp"} | ({"url": each} if is_url(each) else {"command": each})
        tools.append(server | ({} if is_url(each) else {"cwd": beside(".")}) | _modes(server))
    tools += [{"type": "sql", "database": beside(wanted.database)}] if wanted.database else []
    if not tools:
        raise InputError("Name a tool too, with --tool, --mcp or --database.")
    if wanted.tasks:
        tasks = {"path": beside(wanted.tasks), **_task_columns(wanted)}
        ref, parameters = next(iter(functions.items()), ("TOOL", ["ARGUMENT"]))
        blank = _example("A task like yours", ref.rpartition(":")[2], dict.fromkeys(parameters, "..."), "...")
        examples = [f"# {line}" for line in ("examples:", *blank)]
    elif wanted.database:
        tasks, examples = {"generator": "sql", "database": beside(wanted.database)}, _sql_examples(wanted.database)
    else:
        raise InputError("Name your task file with --tasks, or a database to ask about with --database.")
    return _RECIPE.format(
        tasks=_flow(tasks),
        tools="\n".join(f"    - {_flow(tool)}" for tool in tools),
        examples="\n".join(f"  {line}" for line in examples),
    )
