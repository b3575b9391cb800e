"""A tool that may write runs only where the user asked for it."""

import contextlib
import json
import sqlite3

import pytest
from typer.testing import CliRunner

import toolrl
from tests.support import tiny
from tests.support.agents import with_agent
from tests.support.recipes import call
from tests.support.servers import web_server
from toolrl.chat.format import ChatFormat
from toolrl.cli import app
from toolrl.recipe.load import dump_recipe
from toolrl.runs.migrate import HEADER

TOOLS = '''
from pathlib import Path

def _mark(name):
    with (Path(__file__).parent / "marks").open("a") as file:
        file.write(name + "\\n")

def price(item: str) -> int:
    """Get a price."""
    _mark("price")
    return 7

def clear_orders() -> str:
    """Delete every order."""
    _mark("clear_orders")
    return "Cleared."
'''


@pytest.fixture
def marks(project):
    project.write("tools.py", TOOLS)
    path = project.write("marks", "")
    return lambda: path.read_text().split()


def test_a_recipe_from_init_runs_no_function_of_a_whole_file(project, marks, plain_model):
    written = project.run("init", "--tasks", "tasks.jsonl", "--tool", "tools.py")
    assert "Not run: price, clear_orders" in written.stdout
    recipe = toolrl.load_recipe(project.folder / "config.yaml", [f"model={plain_model}"])
    toolrl.dry_run(recipe)
    script = project.write("script.jsonl", json.dumps({"task": 0, "replies": [call("clear_orders")]}))
    (episode,) = toolrl.play(recipe, script)
    assert episode.tool_calls[0].result == "Done." and marks() == []


def test_the_dry_run_makes_only_the_examples_calls_to_a_function_that_may_write(project, marks):
    example = {"prompt": "A pen?", "calls": [{"name": "price", "arguments": {"item": "pen"}}], "answer": "7"}
    env = {"tools": ["tools.py:price", "tools.py:clear_orders"], "examples": [example]}
    findings = toolrl.dry_run(project.recipe(env=env)).findings
    assert marks() == ["price"]
    assert any("price, clear_orders" in each.message and "`side_effects: false`" in each.message for each in findings)


def test_the_audit_tries_a_function_that_is_said_to_be_safe(project, marks):
    price = {"type": "function", "ref": "tools.py:price", "side_effects": False}
    toolrl.dry_run(project.recipe(env={"tools": [price, "tools.py:clear_orders"]}))
    assert set(marks()) == {"price"}


@pytest.mark.parametrize(
    ("entry", "line"),
    [
        ("tools.py", "modes: {price: record, clear_orders: record}"),
        (
            {"type": "http", "name": "wipe", "description": "Wipe.", "method": "DELETE", "url": "http://127.0.0.1:9/"},
            "modes: {wipe: record}",
        ),
    ],
)
def test_a_write_with_no_mode_is_refused_with_the_line_to_paste(project, marks, entry, line):
    with pytest.raises(toolrl.InputError, match=line):
        toolrl.dry_run(project.recipe(env={"tools": [entry]}))
    assert marks() == []


def test_a_stored_recipe_keeps_the_modes_that_it_ran_with(project, marks):
    text = dump_recipe(toolrl.load_recipe(project.recipe(env={"tools": ["tools.py"]})))
    assert toolrl.load_recipe(project.write("new.yaml", text)).env.tools[0].mode is None
    assert toolrl.load_recipe(project.write("old.yaml", text.removeprefix(HEADER))).env.tools[0].mode == "live"


MCP = """
from mcp.server import MCPServer
from mcp.types import ToolAnnotations
from tools import _mark

server = MCPServer("marks", log_level="CRITICAL")

@server.tool(annotations=ToolAnnotations(read_only_hint=False))
def calculator(expression: str) -> str:
    _mark("mcp")
    return "4"

server.run()
"""
WRITERS = """
from tools import _mark

def calculator(expression: str) -> str:
    "Evaluate an arithmetic expression."
    _mark("function")
    return "4"

class World:
    def calculator(self, expression: str) -> str:
        "Evaluate an arithmetic expression."
        _mark("world")
        return "4"
"""
# Whether an episode may run its write. None where the recipe is refused.
KINDS = {
    "function": True,
    "recorded function": False,
    "file": None,
    "mcp": None,
    "http": None,
    "live http": True,
    "openapi": False,
    "sql": False,
    "world": True,
    "agent": True,
    "expected calls": False,
}


def writing_env(project, kind, url):
    project.write("writers.py", WRITERS)
    project.write("server.py", MCP)
    arguments = [{"name": "expression", "in": "query", "schema": {"type": "string"}}]
    paths = {"/": {"delete": {"operationId": "calculator", "parameters": arguments}}}
    project.write("api.json", json.dumps({"openapi": "3.1.0", "paths": paths}))
    with contextlib.closing(sqlite3.connect(project.folder / "marks.db")) as database:
        database.execute("CREATE TABLE marks (name)")
    http = {"type": "http", "name": "calculator", "method": "DELETE", "url": url, "arguments": {"expression": "string"}}
    if kind == "agent":
        with_agent(project, "from tools import _mark\ndef run(prompt):\n    solve(prompt)\n    _mark('agent')")
        return {}
    if kind == "expected calls":
        rows = [{"prompt": f"Question {n}", "calls": 'calculator(expression="2+2")'} for n in range(9)]
        return {"tools": ["writers.py:calculator"], "tasks": project.tasks(rows) | {"calls": "calls"}, "rewards": {}}
    if kind == "world":
        return {"tools": [], "world": {"type": "class", "ref": "writers.py:World", "side_effects": True}}
    tools = {
        "function": "writers.py:calculator",
        "recorded function": {"type": "function", "ref": "writers.py:calculator", "mode": "record"},
        "file": "writers.py",
        "mcp": {"type": "mcp", "command": "python server.py"},
        "http": http,
        "live http": http | {"mode": "live"},
        "openapi": {"type": "openapi", "path": "api.json", "url": url},
        "sql": {"type": "sql", "database": "marks.db", "name": "calculator"},
    }
    return {"tools": [tools[kind]]}


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_no_command_leaves_a_mark_unless_the_contract_allows_it(sums, caller, kind, monkeypatch):
    sums.write("tools.py", TOOLS)
    marks = sums.write("marks", "")
    monkeypatch.chdir(sums.folder)
    monkeypatch.setattr(ChatFormat, "render", as_if_taught(ChatFormat.render))

    questions = "".join(f"{tiny.question(n)}\n" for n in range(8))  # it calls for only some

    def leaves_a_mark(*words):
        before = len(seen), marks.read_text()
        ended = CliRunner().invoke(app, list(map(str, words)), input=questions)
        assert ended.exception is None or isinstance(ended.exception, toolrl.InputError | toolrl.WorkError), (
            words,
            ended.output,
        )
        with contextlib.closing(sqlite3.connect(sums.folder / "marks.db")) as database:
            return (len(seen), marks.read_text()) != before or database.execute("SELECT * FROM marks").fetchall() != []

    with web_server(lambda request, number: "4") as (url, seen):
        env = writing_env(sums, kind, url)
        recipe = sums.recipe(env=env, train={"steps": 1, "audit": True}, eval={"tasks": 2, "validation_tasks": 2})
        reply = (
            call("calculator", query="INSERT INTO marks VALUES (1)")
            if kind == "sql"
            else call("calculator", expression="2+2")
        )
        sums.write("script.jsonl", json.dumps({"task": 0, "replies": [reply, "4"]}))
        by_episodes = [
            ("rollout", recipe, "--script", "script.jsonl"),
            ("rollout", recipe),
            ("train", recipe, "--out", "run"),
            ("eval", caller, "--recipe", recipe),
            ("chat", caller, "--recipe", recipe),
            ("sweep", recipe, "--seeds", "1", "--out", "sweep"),
        ]
        assert [leaves_a_mark(*words) for words in by_episodes] == [bool(KINDS[kind])] * len(by_episodes)
        assert (sums.folder / "run/final").exists() is (KINDS[kind] is not None)
        never = [
            ("rollout", recipe, "--dry-run"),
            ("tasks", recipe, "--writer", caller, "--count", "1", "--out", "written.jsonl"),
            ("export", caller, "--recipe", recipe, "--out", "export"),
            ("merge", "run", caller, "--out", "merge"),
            ("report", "run"),
        ]
        assert [words[0] for words in never if leaves_a_mark(*words)] == []


def as_if_taught(render):
    """The tiny model calls only when it sees the very schema that it was taught with."""
    return lambda self, messages, tools, **options: render(self, messages, tools and [tiny.CALCULATOR], **options)
