"""A tool that may write runs only where the user asked for it."""

import json

import pytest

import toolrl
from tests.support.recipes import call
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
