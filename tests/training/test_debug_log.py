import json
import logging
import warnings

import pytest

import toolrl
from tests.support.recipes import Listener, call

TOOL = """
def calculator(expression: str) -> int:
    'Evaluate an arithmetic expression.'
    raise ValueError("no \\x1b[31m luck")
"""


def test_it_holds_warnings_and_every_traceback_but_no_secret(sums, monkeypatch):
    class Noisy(Listener):
        def step(self, metrics, episodes):
            warnings.warn("a Python warning", stacklevel=1)
            logging.getLogger("transformers.trainer").warning("a library's warning")
            raise RuntimeError("a bug that shows sesame")

    monkeypatch.setenv("KEY", "sesame")
    sums.write("tools.py", TOOL)
    api = {"type": "http", "name": "api", "url": "http://127.0.0.1:9", "headers": {"Key": "${KEY}"}, "mode": "deny"}
    sums.base["env"]["tools"] = ["tools.py:calculator", api]
    example = {"prompt": "?", "calls": [{"name": "calculator", "arguments": {"expression": "1"}}]}
    handlers = [*logging.getLogger().handlers]
    with pytest.raises(RuntimeError):
        sums.train(observer=Noisy(), env={"examples": [example]})
    log = (sums.folder / "run/debug.log").read_text()
    assert log.count("a Python warning") >= 1 and log.count("a library's warning") == 1
    assert 'tools.py", line 4, in calculator' in log and "RuntimeError: a bug that shows ${KEY}" in log
    assert "sesame" not in log and logging.getLogger().handlers == handlers


def test_a_start_that_fails_is_logged_and_leaves_the_folder_free(sums):
    with pytest.raises(toolrl.InputError):
        sums.train(model={"lora": {"target_modules": ["nothing"]}})
    assert "Traceback" in (sums.folder / "run/debug.log").read_text()
    assert sums.train().run == sums.folder / "run"


@pytest.mark.slow
def test_verbose_shows_it_live_and_only_on_standard_error(project):
    project.write("tools.py", TOOL)
    project.write("s.jsonl", json.dumps({"task": 0, "replies": [call("calculator", expression="1")]}))
    ended = project.run(
        "rollout", project.recipe(env={"tools": ["tools.py:calculator"]}), "--script", "s.jsonl", "--json", "--verbose"
    )
    assert "line 4, in calculator" in ended.stderr and "\x1b" not in ended.stderr
    assert json.loads(ended.stdout)["task"] == 0
