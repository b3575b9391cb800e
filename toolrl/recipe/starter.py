"""The recipes that `toolrl init` writes."""

import contextlib
import json
import math
import os
import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from toolrl.envs.spec import EnvSpec
from toolrl.episode import Task, ToolSchema, Turn
from toolrl.errors import InputError, suggest
from toolrl.recipe.shipped import CONFIGS, shipped_recipes
from toolrl.runtime.event_loop import run_to_end
from toolrl.runtime.resources import Resources
from toolrl.settings import is_url
from toolrl.tasks.load import load_tasks
from toolrl.tasks.readers.files import read_rows
from toolrl.tasks.readers.text import read_text
from toolrl.tasks.records import PROMPT_NAMES, Record, loose
from toolrl.tasks.spec import TasksSpec
from toolrl.tasks.split import split_tasks
from toolrl.tools.base import Tool
from toolrl.tools.function import functions_in
from toolrl.tools.mcp import Mcp
from toolrl.tools.openapi.document import read_description, server_of
from toolrl.tools.openapi.tool import OpenApi, security_of, security_schemes

_ANSWER_NAMES = ("answer", "answers", "expected", "target", "output", "solution", "result", "label")
_NEED_NO_SETTINGS = ("calculator", "python", "think")
_EXAMPLES = 4
WRITTEN_LATER = "`toolrl tasks` writes this file, and a tenth of it is held out"
_RECIPE = """\
# Check this recipe with `toolrl rollout --dry-run`. `toolrl list` shows the other tools and rewards.
model: HuggingFaceTB/SmolLM2-135M-Instruct # a hub id or a folder

env:
  system: Use a tool, then answer in a few words.
  tasks: {tasks} # a tenth is held out
  tools: # each runs for real, unless it has `mode: record` or `mode: deny`. `side_effects: false` lets search use it.
{tools}
  # They teach the first calls, until the model can do without. Their results come from the real tools.
{examples}
  max_turns: 2 # one call, then the answer
  check: exact_match # what counts as correct
  rewards:
    turn: [{{type: result_has_answer, weight: 0.5}}]
    outcome: [exact_match]

generation: {{max_new_tokens: 96}} # for one turn

train: {{steps: 40}}
eval: {{every: 10}} # validate, and keep the best checkpoint
"""
HEAD = _RECIPE.partition("\nenv:")[0]
_SOLVED_RECIPE = (
    HEAD
    + """
env:
  tasks: {tasks} # {about_tasks}
  tools: # {about_tools}
{tools}
  tool_prompt: {tool_prompt} # what the model is shown of each tool: full, compact or names
{rest}
generation: {{max_new_tokens: {max_new_tokens}}} # for one turn

warm_start: true # imitate the {solutions} first
train: {{minutes: 10}} # for that and RL together. More time gives a better model.
"""
)
_FOR_REFERENCES = """\
  max_turns: {max_turns}
  check: exact_match # what counts as correct
  rewards:
    turn: [{{type: result_has_answer, weight: 0.5}}]
    outcome: [exact_match]
"""
_AGENT_RECIPE = (
    HEAD
    + """
env:
  tasks: {tasks} # a tenth is held out
  # It finds the model in OPENAI_BASE_URL and OPENAI_API_KEY. Its tools run for real, with whatever the model sends.
  agent: {agent}
{examples}
  max_turns: {max_turns} # the most requests that it may send in an episode
  check: {check}
  rewards: {{turn: [{{type: {turn_reward}, weight: 0.5}}]}}

generation: {{max_new_tokens: 128}} # for one turn

{training}
"""
)
# Each update computes the tools' part of the prompt anew, so it should cost less than the update's own rows.
_LONGEST_TOOL_PROMPT, _TASKS_TO_LEARN_A_TOOL = 700, 50
_LETTERS_A_TOKEN = 2.5  # in JSON, and on the safe side


@dataclass(frozen=True)
class Ingredients:
    """What `toolrl init` was given."""

    tasks: Path | None
    prompt: str | None
    answer: str | None
    tools: list[str]
    mcp: list[str]
    database: Path | None
    calls: str | None = None
    reference: str | None = None
    agent: str | None = None
    openapi: str | None = None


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


def flow(value: Any) -> str:
    """YAML on one line, with quotes only where they are needed."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{flow(key)}: {flow(member)}" for key, member in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(flow, value)) + "]"
    if isinstance(value, bool):
        return json.dumps(value)
    plain = re.fullmatch(r"[A-Za-z_][\w./-]*", value) and value.lower() not in ("true", "false", "null")
    return value if plain else json.dumps(value, ensure_ascii=False)


def _column(row: Record, given: str | None, names: tuple[str, ...], flag: str) -> str:
    last_words = {loose(column).rpartition("_")[2]: column for column in row.values}  # as in `Customer Question`
    by_name = last_words | {loose(column): column for column in row.values}
    if found := given or next((by_name[name] for name in names if name in by_name), None):
        return found
    raise InputError(f"Can't tell which column is the {flag}. Name it with --{flag}: {', '.join(row.values)}")


def _task_columns(wanted: Ingredients) -> tuple[dict[str, str], list[Task]]:
    named = filter(None, (wanted.prompt, wanted.answer, wanted.calls, wanted.reference))
    row = next(read_rows(str(wanted.tasks), [*named, *PROMPT_NAMES, *_ANSWER_NAMES]), None)
    if row is None:
        raise InputError(f"{wanted.tasks} holds no tasks.")
    taken = {loose(column) for column in (wanted.calls, wanted.reference) if column}
    row = Record({column: value for column, value in row.values.items() if loose(column) not in taken}, row.origin)
    only_other = next(iter(row.values)) if wanted.calls and len(row.values) == 1 else None
    columns = {"prompt": _column(row, wanted.prompt or only_other, PROMPT_NAMES, "prompt")}
    if wanted.answer or not wanted.calls:
        with contextlib.suppress(*[InputError] * bool(wanted.agent)):  # an agent may score itself
            columns["answer"] = _column(row, wanted.answer, _ANSWER_NAMES, "answer")
    columns |= {key: column for key in ("calls", "reference") if (column := getattr(wanted, key))}
    spec = TasksSpec.model_validate({"path": str(wanted.tasks), "decimal": ".", **columns})
    return columns, load_tasks(spec, needs_answer="answer" in columns and not wanted.calls)


def _functions(tool: str) -> dict[str, list[str]]:
    """The refs that a `--tool` names, with their parameters."""
    file, _, name = tool.rpartition(":") if not tool.endswith(".py") else (tool, "", "")
    if not file.endswith(".py"):
        raise InputError(f"--tool {tool}: expected file.py, file.py:function or one of {', '.join(_NEED_NO_SETTINGS)}.")
    found = {
        each: [parameter.arg for parameter in node.args.args if parameter.arg != "task"]
        for each, node in functions_in(file).items()
        if each == name or each[0] != "_"
    }
    if not found or (name and name not in found):
        raise InputError(
            f"{file} has no function `{name}`. {suggest(name, found)}" if name else f"{file} has no functions."
        )
    return {f"{file}:{each}": parameters for each, parameters in found.items() if name in ("", each)}


def tool_prompt_for(schemas: list[ToolSchema], tasks_a_tool: float) -> str:
    """The longest form that is cheap. Names alone need enough tasks to learn each tool's arguments from."""
    if sum(len(json.dumps(schema)) for schema in schemas) <= _LONGEST_TOOL_PROMPT:
        return "full"
    parts = (
        [tool["name"], tool["description"].partition("\n")[0], *tool["parameters"].get("properties", ())]
        for tool in (schema["function"] for schema in schemas)
    )
    is_short = sum(len(", ".join(each)) for each in parts) <= _LONGEST_TOOL_PROMPT
    return "compact" if is_short or tasks_a_tool < _TASKS_TO_LEARN_A_TOOL else "names"


def _tool_prompt(tools: list[Any], folder: Path, tasks: int) -> str:
    async def ask() -> list[Tool]:
        env = EnvSpec.model_validate({"tasks": {"generator": "seeds"}, "tools": tools}, context={"folder": folder})
        resources = Resources()
        async with resources.stack:
            return [tool for entry in env.tools for tool in await entry.open(resources)]

    folder.mkdir(parents=True, exist_ok=True)
    opened = run_to_end(ask())
    return tool_prompt_for([tool.schema for tool in opened], tasks / max(1, len(opened)))


def _solved_recipe(
    wanted: Ingredients, source: dict[str, str], tasks: list[Task], tools: list[Any], folder: Path
) -> str:
    expected = [[each.as_call() for each in task.expected_calls or ()] for task in tasks]
    turns = [turn for task in tasks for turn in task.reference or ()] + [Turn("", calls=calls) for calls in expected]
    longest = max(len(json.dumps(turn.to_message(), default=str)) for turn in turns)
    most_turns = max(len(task.reference or ()) for task in tasks) + 1
    return _SOLVED_RECIPE.format(
        about_tasks="a tenth is held out",
        tasks=flow(source),
        about_tools="only their schemas are used: nothing runs" if wanted.calls else "each runs for real",
        tools="\n".join(f"    - {flow(tool)}" for tool in tools),
        tool_prompt=_tool_prompt(tools, folder, len(tasks)),
        rest="" if wanted.calls else _FOR_REFERENCES.format(max_turns=most_turns),
        max_new_tokens=16 * math.ceil(longest / _LETTERS_A_TOKEN / 16),
        solutions="expected calls" if wanted.calls else "references",
    )


def _recipe_for_written_tasks(tools: list[Any], folder: Path) -> str:
    try:
        tool_prompt = _tool_prompt(tools, folder, 0)
    except InputError:  # a server may be away, or need a key that isn't set yet
        tool_prompt = "compact"
    return _SOLVED_RECIPE.format(
        tasks=flow({"path": "tasks.jsonl", "calls": "calls"}),
        about_tasks=WRITTEN_LATER,
        about_tools="`toolrl tasks` runs those that are known only to read. Training runs none.",
        tools="\n".join(f"    - {flow(tool)}" for tool in tools),
        tool_prompt=tool_prompt,
        rest="",
        max_new_tokens=128,
        solutions="expected calls",
    )


def _openapi(location: str, folder: Path) -> dict[str, Any]:
    """The server is written out, so that it is seen before any request goes there."""
    description = read_description(location)
    entry: dict[str, Any] = {
        "type": "openapi",
        "path": location if is_url(location) else os.path.relpath(location, folder),
    }
    entry["url"] = server_of(description.value, location) or server_of(description.value, "http://localhost:8000")
    usable = [each for each in OpenApi(type="openapi", path=location).chosen(description) if not each.problem]
    if not usable:
        raise InputError(f"{location} has no operation that can be a tool.")
    needed = (options[0] for each in usable if (options := security_of(each, description)) and all(options))
    names = dict.fromkeys(name for together in needed for name in together if name in security_schemes(description))
    entry |= {"auth": {name: f"${{API_{re.sub(r'[^A-Z0-9]', '_', name.upper())}}}" for name in names}} if names else {}
    return entry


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
    calls = flow([{"name": tool, "arguments": arguments}])
    return [f"  - prompt: {flow(prompt)}", f"    calls: {calls}", f"    answer: {flow(answer)}"]


def _sql_examples(database: Path) -> list[str]:
    tasks = load_tasks(TasksSpec(generator="sql", database=str(database)))
    kinds = {task.columns["kind"]: task for task in split_tasks(tasks, 0.1)[0]}
    examples = [_example(task.prompt, "sql", {"query": task.columns["sql"]}, task.answer) for task in kinds.values()]
    return ["examples:", *(line for example in examples[:_EXAMPLES] for line in example)]


def _agent(text: str, folder: Path) -> dict[str, Any]:
    """A command's paths are as typed, so it runs where `init` did."""
    here = {} if os.path.relpath(".", folder) == "." else {"cwd": os.path.relpath(".", folder)}
    file, _, name = text.rpartition(":")
    if name.isidentifier() and (os.path.isfile(file) or re.fullmatch(r"\S+", file)):
        if file.endswith(".py") and not os.path.isfile(file):
            raise InputError(f"--agent {text}: there is no file called {file}.")
        if file.endswith(".py") and not re.search(rf"\b{name}\b", read_text(Path(file))):
            raise InputError(f"{file} has no function `{name}`. {suggest(name, functions_in(file))}")
        return {"ref": f"{os.path.relpath(file, folder)}:{name}" if file.endswith(".py") else text} | here
    if text.endswith(".py") and os.path.isfile(text):
        remedy = f'Name the function that runs it, as in {text}:run, or give a command: "python {text} {{prompt}}".'
        raise InputError(f"--agent {text}: {remedy}")
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise InputError(f"--agent {text}: {error}.") from None
    return {"command": words + ["{prompt}"] * ("{" not in text)} | here


def _agent_recipe(wanted: Ingredients, agent: str, folder: Path) -> str:
    if wanted.tools or wanted.mcp or wanted.database or wanted.calls or wanted.openapi:
        raise InputError(
            "An agent runs its own tools, so --agent takes no --tool, --mcp, --openapi, --database or --calls."
        )
    if not wanted.tasks:
        raise InputError("Name the agent's tasks too, with --tasks.")
    columns, tasks = _task_columns(wanted)
    blank = ["examples:", *_example("A task like yours", "TOOL", {"ARGUMENT": "..."}, "...")]
    examples = ["Played through the agent. They teach the first calls, until the model can do without.", *blank]
    by_rl = "train: {steps: 40}\neval: {every: 10} # validate, and keep the best"
    by_imitation = "warm_start: true # imitate the references first\ntrain: {minutes: 10} # for that and RL together"
    has_answers = "answer" in columns
    return _AGENT_RECIPE.format(
        tasks=flow({"path": os.path.relpath(wanted.tasks, folder), **columns}),
        agent=flow(_agent(agent, folder)),
        examples="" if wanted.reference else "\n".join(f"  # {line}" for line in examples),
        max_turns=max(4, *(len(task.reference or ()) + 1 for task in tasks)),
        check="exact_match # of what it returns" if has_answers else "env_score # it must return {answer, score}",
        turn_reward="result_has_answer" if has_answers else "call_ok",
        training=by_imitation if wanted.reference else by_rl,
    )


def from_ingredients(
    wanted: Ingredients, folder: Path, permit: Callable[[str], dict[str, Any]] = lambda name: {"mode": "record"}
) -> str:
    """`permit` gives the keys that say whether a function may run, for each that came with a whole file."""

    def beside(path: str | Path) -> str:
        return os.path.relpath(path, folder)

    if wanted.agent:
        return _agent_recipe(wanted, wanted.agent, folder)
    tools: list[Any] = [tool for tool in wanted.tools if tool in _NEED_NO_SETTINGS]
    functions = {ref: names for tool in wanted.tools if tool not in tools for ref, names in _functions(tool).items()}
    named_alone = {*wanted.tools}
    runs_tools = bool(wanted.tasks or wanted.database) and not wanted.calls
    for ref in functions:
        entry = {"type": "function", "ref": beside(ref)}
        tools.append(entry | (permit(ref.rpartition(":")[2]) if runs_tools and ref not in named_alone else {}))
    for each in wanted.mcp:
        server = {"type": "mcp"} | ({"url": each} if is_url(each) else {"command": each})
        tools.append(server | ({} if is_url(each) else {"cwd": beside(".")}) | _modes(server))
    tools += [{"type": "sql", "database": beside(wanted.database)}] if wanted.database else []
    tools += [_openapi(wanted.openapi, folder)] if wanted.openapi else []
    if not tools:
        raise InputError("Name a tool too, with --tool, --mcp, --openapi or --database.")
    if (wanted.calls or wanted.reference) and not wanted.tasks:
        raise InputError("--calls and --reference name a column, so name its file with --tasks.")
    if wanted.calls and wanted.reference:
        raise InputError("Give --calls, for calls that are only checked, or --reference, for calls that are run.")
    if wanted.tasks:
        columns, loaded = _task_columns(wanted)
        tasks = {"path": beside(wanted.tasks), **columns}
        if wanted.calls or wanted.reference:
            return _solved_recipe(wanted, tasks, loaded, tools, folder)
        ref, parameters = next(iter(functions.items()), ("TOOL", ["ARGUMENT"]))
        blank = _example("A task like yours", ref.rpartition(":")[2], dict.fromkeys(parameters, "..."), "...")
        examples = [f"# {line}" for line in ("examples:", *blank)]
    elif wanted.prompt or wanted.answer:
        raise InputError("--prompt and --answer name a column, so name its file with --tasks.")
    elif wanted.database:
        tasks, examples = {"generator": "sql", "database": beside(wanted.database)}, _sql_examples(wanted.database)
    else:
        return _recipe_for_written_tasks(tools, folder)
    return _RECIPE.format(
        tasks=flow(tasks),
        tools="\n".join(f"    - {flow(tool)}" for tool in tools),
        examples="\n".join(f"  {line}" for line in examples),
    )
