import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

import toolrl
from tests.support.recipes import call
from tests.support.servers import running_children
from toolrl.errors import InputError

TOOLS = '''
import ctypes, datetime, os, subprocess, sys
from pathlib import Path
from typing import Literal

def act(how: str):
    """Misbehave."""
    while how == "spin":
        pass
    if how == "native":
        ctypes.PyDLL(None).sleep(600)
    if how == "child":
        subprocess.run(["sleep", "600"])
    if how == "print":
        print("{not json"), os.write(1, b"raw")
    ways = {"key": lambda: {}["gone"], "exit": sys.exit, "die": lambda: os._exit(3), "big": lambda: "x" * 10**7}
    return ways.get(how, lambda: "fine")()

def value(kind: Literal["list", "dict", "none"]):
    return {"list": [11, 22], "dict": {"city": "Tromsø"}, "none": None}[kind]

async def book(day: datetime.date, task: dict, seats: int = 1) -> str:
    """Book a table.

    Args:
        day: When.
    """
    with Path(__file__).with_name("calls.log").open("a") as log:
        log.write("x")
    return f"{day:%A} {seats} {task['answer']}"

def untyped(x):
    return x
'''


def tool(project, name, **settings):
    project.write("tools.py", TOOLS)
    return {"type": "function", "ref": f"tools.py:{name}", **settings}


@pytest.mark.parametrize(
    ("how", "error"),
    [
        ("spin", "timed out after 1 s"),
        ("native", "timed out after 1 s"),
        ("child", "timed out after 1 s"),
        ("key", "KeyError: 'gone'"),
        ("exit", "SystemExit"),
        ("die", "its process died"),
    ],
)
def test_a_bad_tool_spoils_only_its_own_call(project, how, error):
    fine, env = call("act", how="fine"), {"tools": [tool(project, "act", timeout=1)]}
    bad, good = project.play([call("act", how=how), fine, "7"], [fine, "7"], env=env)
    assert [(each.error, each.result) for each in bad.tool_calls] == [(error, None), (None, "fine")]
    assert bad.turns[0].observations[0]["content"] == f"Error: {error}"
    assert good.tool_calls[0].result == "fine" and bad.correct and good.correct
    assert running_children() == []


def test_printing_and_huge_results_do_no_harm(project, capfd):
    printed, big = project.calls(
        tool(project, "act", max_result_chars=50), call("act", how="print"), call("act", how="big")
    )
    assert (printed.result, big.result) == ("fine", "x" * 50 + " [cut]")
    assert capfd.readouterr().out == ""


def test_the_model_sees_the_value_that_was_returned(project):
    calls = project.calls(
        tool(project, "value"), *(call("value", kind=kind) for kind in ("list", "dict", "none", "set"))
    )
    assert [each.result for each in calls[:3]] == ["[11, 22]", '{"city": "Tromsø"}', "null"]
    assert "'set' is not one of" in calls[3].error


def test_the_signature_and_docstring_make_the_schema(project):
    prompt = toolrl.dry_run(project.recipe(env={"tools": [tool(project, "book")]})).envs[0].prompt
    assert '"description": "Book a table."' in prompt and '"description": "When."' in prompt
    assert '"required": ["day"]' in prompt and "task" not in prompt
    booked, extra = project.calls(
        tool(project, "book"), call("book", day="2030-01-04"), call("book", day="2030-01-04", task={})
    )
    assert booked.result == "Friday 1 7" and "'task' was unexpected" in extra.error


@pytest.mark.parametrize(
    ("settings", "results", "runs"),
    [
        ({"mode": "record", "reply": "Booked."}, ["Booked.", "Booked.", None], 0),
        ({"mode": "deny"}, [None, None, None], 0),
        ({"cache": True}, ["Friday 1 7", "Friday 1 7", None], 1),
        ({}, ["Friday 1 7", "Friday 1 7", None], 2),
    ],
)
def test_modes_and_caching(project, settings, results, runs):
    log, good = project.write("calls.log", ""), call("book", day="2030-01-04")
    assert [
        each.result for each in project.calls(tool(project, "book", **settings), good, good, call("book"))
    ] == results
    assert len(log.read_text()) == runs


@pytest.mark.parametrize(("name", "cause"), [("untyped", "needs a type"), ("bok", "Did you mean `book`")])
def test_a_function_that_cannot_be_a_tool_is_named(project, name, cause):
    with pytest.raises(InputError, match=cause):
        project.calls(tool(project, name), "7")


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_no_worker_outlives_its_command(project, ending):
    started = project.folder / "started"
    project.write(
        "hang.py", f"import ctypes\ndef hang():\n    open({str(started)!r}, 'w')\n    ctypes.PyDLL(None).sleep(600)"
    )
    example = {"calls": [{"name": "hang"}]}
    recipe = project.recipe(
        env={"tools": [{"type": "function", "ref": "hang.py:hang", "timeout": 600}], "examples": [example]}
    )
    command = subprocess.Popen([sys.executable, "-m", "toolrl", "rollout", recipe, "--dry-run"], stderr=subprocess.PIPE)
    while not started.exists():
        assert command.poll() is None
        time.sleep(0.05)
    workers = psutil.Process(command.pid).children(recursive=True)
    os.kill(command.pid, ending)
    assert b"Traceback" not in command.communicate(timeout=30)[1]
    assert command.returncode == (-9 if ending == signal.SIGKILL else 130)
    _, left = psutil.wait_procs(workers, timeout=3)
    assert workers and [each for each in left if each.status() != psutil.STATUS_ZOMBIE] == []
