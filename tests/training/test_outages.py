"""Whose fault a failure was, and what a run keeps when something outside it fails."""

import functools
import json
import shutil
import signal
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import psutil
import pytest
import torch

import toolrl
from tests.kills import kill_and_resume
from tests.outages import broken_runs
from tests.support.recipes import Listener, call
from tests.support.servers import completion, running_children, web_server
from tests.tools.test_mcp import STDIO
from tests.training.test_run import weights
from toolrl.envs.environment import open_environments
from toolrl.runs.folder import RunFolder

FLAKY = '''
import pathlib

def calculator(expression: str) -> int:
    """Evaluate an arithmetic expression."""
    if (flag := pathlib.Path(__file__).with_name("down")).exists():
        raise eval(flag.read_text())("the backend is away")
    return eval(expression)
'''


class At(Listener):
    def __init__(self, step, action):
        super().__init__()
        self._step, self._action = step, action

    def step(self, metrics, episodes):
        super().step(metrics, episodes)
        if metrics["step"] == self._step:
            self._action()


@pytest.mark.parametrize("error", ["RuntimeError", "ConnectionRefusedError"])
def test_a_backend_that_goes_down_teaches_nothing_and_is_named(sums, error):
    sums.write("tools.py", FLAKY)
    env = {"tools": ["tools.py:calculator"], "rewards": {"turn": ["bad_call"]}}
    sums.base |= {"train": sums.base["train"] | {"steps": 4, "patience": 0.2}, "eval": {"tasks": 2}}
    with pytest.raises(toolrl.WorkError, match=r"tool `calculator`.*the backend is away"):
        sums.train(env=env, observer=At(2, lambda: sums.write("down", error)))
    assert len(sums.metrics()) == 2 and list(RunFolder(sums.folder / "run").checkpoints()) == [2]
    (sums.folder / "down").unlink()
    resumed = sums.train(
        env=env | {"tools": [{"type": "function", "ref": "tools.py:calculator", "timeout": 99}]}, resume=True
    )
    whole = sums.train("whole", env=env)
    torch.testing.assert_close(weights(resumed.run / "final"), weights(whole.run / "final"), atol=1e-5, rtol=0)


def test_a_model_whose_own_calls_all_fail_is_still_trained(sums):
    sums.write("tools.py", FLAKY.replace("return eval(expression)", "return {'9*9': 81}[expression]"))
    example = {
        "prompt": "Square 9.",
        "calls": [{"name": "calculator", "arguments": {"expression": "9*9"}}],
        "answer": "81",
    }
    sums.train(env={"tools": ["tools.py:calculator"], "examples": [example]}, train={"guidance": False, "patience": 0})
    assert all(line["tool_error_rate"] > 0.5 and not line["unscored"] for line in sums.metrics())


def test_a_judge_that_is_busy_for_a_while_is_waited_for(sums):
    busy_until = []

    def answer(request, number):
        return (429, {}, "slow down") if busy_until and time.monotonic() < busy_until[0] else completion('{"score": 5}')

    with web_server(answer) as (url, _):
        judge = {"type": "judge", "url": url, "model": "m", "rubric": "Be right.", "retries": 0}
        observer = At(1, lambda: busy_until.append(time.monotonic() + 1.5))
        sums.train(env={"rewards": {"outcome": ["exact_match", judge]}}, train={"steps": 4}, observer=observer)
    assert [line["unscored"] for line in sums.metrics()] == [0] * 4


def test_an_address_that_the_model_chose_is_its_own_mistake(project):
    project.write("tools.py", 'def fetch(url: str) -> str:\n    """Fetch."""\n    raise ConnectionError("no route")')
    (episode,) = project.play([call("fetch", url="nowhere"), "7"], env={"tools": ["tools.py:fetch"]})
    assert episode.unscored is None and "no route" in episode.tool_calls[0].error


@pytest.mark.parametrize("how", ["os._exit(1)", "time.sleep(60)"])
def test_a_call_that_kills_its_world_is_worse_than_a_wrong_answer(project, how):
    source = f"import os, time\nclass W:\n    def go(self):\n        {how}\n"
    source += "    def score(self, answer):\n        return 1 if answer == '7' else -1"
    project.write("world.py", source)
    env = {"tools": [], "world": {"type": "class", "ref": "world.py:W", "timeout": 2}}
    right, wrong, crashed = project.play(["7"], ["8"], [call("go"), "7"], env=env)
    assert (crashed.correct, crashed.unscored, crashed.stop_reason) == (False, None, "env_crashed")
    assert crashed.turns[0].advantage < wrong.turns[0].advantage < right.turns[0].advantage


def test_checkpoints_come_by_the_clock_and_only_the_newest_stays(sums):
    run, seen = RunFolder(sums.folder / "run"), []

    class Watcher(Listener):
        def step(self, metrics, episodes):
            seen.append(list(run.checkpoints()))

    sums.train(observer=Watcher(), train={"steps": 5, "save_every": 3, "save_minutes": 1e-6})
    assert seen == [[], [1], [2], [3], [3, 4]] and list(run.checkpoints()) == [3, 5]


def test_a_resume_that_starts_over_says_so(sums):
    with pytest.raises(ZeroDivisionError):
        sums.train(observer=At(2, lambda: 1 / 0), train={"steps": 3})
    sums.train(resume=True, observer=(listener := Listener()), train={"steps": 3})
    assert any("its 2 steps are done again" in warning for warning in listener.warnings)


def test_a_nearly_full_disk_is_refused_before_training(sums, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=10**6))
    with pytest.raises(toolrl.InputError, match="checkpoints need"):
        sums.train()
    assert not (sums.folder / "run").exists()


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.slow
def test_a_hang_up_saves_the_run(sums):
    command = [sys.executable, "-m", "toolrl", "train", sums.recipe(train={"steps": 999}), "--out", sums.folder / "run"]
    # The tests may themselves run under nohup.
    heed = functools.partial(signal.signal, signal.SIGHUP, signal.SIG_DFL)
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, preexec_fn=heed) as process:
        wait_until(lambda: RunFolder(sums.folder / "run").metrics("train"))
        process.send_signal(signal.SIGHUP)
    assert process.returncode == 130 and list(RunFolder(sums.folder / "run").checkpoints()) == [len(sums.metrics())]


@pytest.mark.slow
def test_a_killed_toolrl_leaves_no_server_and_no_tools_subprocess(project):
    source = 'import subprocess\ndef work() -> str:\n    """Work."""\n'
    source += '    subprocess.run(["sleep", "600"], start_new_session=True)'
    project.write("tools.py", source)
    tools = [STDIO | {"timeout": 600}, {"type": "function", "ref": "tools.py:work", "timeout": 600}]
    lines = (json.dumps({"task": 0, "replies": [call(name)]}) + "\n" for name in ("for_inference", "work"))
    script = project.write("script.jsonl", "".join(lines))
    process = psutil.Popen(
        [sys.executable, "-m", "toolrl", "rollout", project.recipe(env={"tools": tools}), "--script", script]
    )
    wait_until(lambda: any(child.name() == "sleep" for child in process.children(recursive=True)))
    children = process.children(recursive=True)
    process.kill()
    process.wait()
    assert len(children) >= 3
    wait_until(lambda: not [each for each in children if each.is_running() and each.status() != psutil.STATUS_ZOMBIE])


def test_sixty_functions_of_a_file_share_their_workers(project):
    project.write(
        "many.py", "".join(f'def f{n}(x: int) -> int:\n    """F."""\n    return x + {n}\n' for n in range(60))
    )
    env = {"tools": [f"many.py:f{n}" for n in range(60)]}
    with open_environments(toolrl.load_recipe(project.recipe(env=env)).environments):
        assert len(running_children()) <= 4
    few = {"tools": ["many.py:f7", "many.py:f59"]}
    (episode,) = project.play([call("f7", x=1) + call("f59", x=1)], env=few)
    assert [each.result for each in episode.tool_calls] == ["8", "60"]
    assert toolrl.dry_run(project.recipe(env=few, train={"audit": False})).memory["workers"] > 5e6


def test_a_wild_learning_rate_and_another_trainers_keys_are_named(project):
    findings = toolrl.dry_run(project.recipe(train={"learning_rate": 3e5, "audit": False})).findings
    assert [each.level for each in findings if each.code == "learning_rate"] == ["warning"]
    for key, ours in {"lr": "learning_rate", "num_generations": "train.group_size", "beta": "train.trl.beta"}.items():
        with pytest.raises(toolrl.InputError, match=f"Did you mean `{ours}`"):
            toolrl.load_recipe(project.recipe(train={key: 1}))


@pytest.mark.slow
def test_a_run_with_a_warm_start_that_is_killed_at_random_resumes_exactly(project):
    assert len(kill_and_resume(project, 3)) == 3


@pytest.mark.slow
def test_100_outages_across_all_phases_change_no_weight_and_no_result(sums):
    assert broken_runs(sums, runs=20, moments=5) == ["waited", "waited", "waited", "resumed"] * 5


def with_references(project):
    project.write("tools.py", FLAKY)
    reference = [{"name": "calculator", "arguments": {"expression": "2+2"}}]
    rows = [{"prompt": f"Question {n}", "answer": 4, "reference": reference} for n in range(40)]
    return {"tools": ["tools.py:calculator"], "tasks": project.tasks(rows) | {"reference": "reference"}}


def test_references_wait_for_a_tool_that_refuses_connections(sums):
    class Outage(Listener):
        def begin(self, phase, total, done=0):
            if phase == "Playing references":
                threading.Timer(4, sums.write("down", "ConnectionRefusedError").unlink).start()

    sums.train(env=with_references(sums), warm_start={"epochs": 1}, train={"steps": 0}, observer=(heard := Outage()))
    assert [warning.partition(",")[0] for warning in heard.warnings] == ["Waiting for up to 300 s"]


def test_an_outage_in_the_last_evaluation_is_never_recorded_even_after_a_resume(sums):
    class Outage(Listener):
        def begin(self, phase, total, done=0):
            if phase == "Evaluating after":
                sums.write("down", "RuntimeError")

    sums.write("tools.py", FLAKY)
    sections = {"env": {"tools": ["tools.py:calculator"]}, "train": {"patience": 0.2}, "eval": {"set_aside": False}}
    for resume in (False, True):
        with pytest.raises(toolrl.WorkError, match="the backend is away"):
            sums.train(resume=resume, observer=Outage(), **sections)
    assert [line["phase"] for line in sums.metrics(kind="eval")] == ["before"]
    (sums.folder / "down").unlink()
    assert sums.train(resume=True, **sections).after.metrics["tool_error_rate"].mean == 0


def test_errors_that_read_alike_are_still_the_models_mistakes(sums):
    source = 'def calculator(expression: str) -> int:\n    """Evaluate an arithmetic expression."""\n'
    sums.write(
        "tools.py", source + "    if expression != '9':\n        raise RuntimeError('there is no order ' + expression)"
    )
    tool = {"type": "function", "ref": "tools.py:calculator", "side_effects": True}
    example = {"prompt": "Nine.", "calls": [{"name": "calculator", "arguments": {"expression": "9"}}], "answer": "9"}
    sums.train(env={"tools": [tool], "examples": [example]}, train={"guidance": False, "patience": 0})
    assert all(line["tool_error_rate"] > 0.5 and not line["unscored"] for line in sums.metrics())


def test_a_task_whose_calls_always_get_a_503_is_left_out_and_stops_nothing(project):
    def model(request, number):
        said = request.body["messages"]
        return completion("7") if said[1:] else completion(None, ("get", json.dumps({"q": said[0]["content"]})))

    with (
        web_server(lambda request, _: (503, {}, "") if "is+5+" in request.path else "7") as (api, _),
        web_server(model) as (url, _),
    ):
        tool = {"type": "http", "name": "get", "url": api, "arguments": {"q": "string"}, "retries": 0}
        recipe = project.recipe(env={"tools": [tool], "eval_tasks": project.base["env"]["tasks"]})
        result = toolrl.evaluate(toolrl.Endpoint(url=url, model="m"), recipe)
    assert result.metrics["unscored_rate"].mean == 1 / 20


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP])
def test_a_signal_to_a_pipeline_saves_the_run_though_its_reader_is_gone(sums, number):
    command = [sys.executable, "-m", "toolrl", "train", sums.recipe(train={"steps": 999}), "--out", sums.folder / "run"]
    heed = functools.partial(signal.signal, signal.SIGHUP, signal.SIG_DFL)
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, preexec_fn=heed) as process:
        wait_until(lambda: RunFolder(sums.folder / "run").metrics("train"))
        process.stdout.close()
        process.send_signal(number)
    assert process.returncode == 130 and list(RunFolder(sums.folder / "run").checkpoints()) == [len(sums.metrics())]
