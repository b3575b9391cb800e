"""What a shared machine does to a run."""

import itertools
import json
import multiprocessing
import os
import random
import shutil
import signal
import sys
import threading

import pytest
import torch

import toolrl
from tests.support.recipes import Listener
from tests.training.test_run import EXAMPLE, StopAt, weights
from toolrl.cli import main
from toolrl.engines.local.engine import LocalEngine
from toolrl.runs.folder import RunFolder
from toolrl.runs.trust import require_trust


def train_until_killed(recipe, out, seed):
    """Dies at some change to the run's folder, or some time after one."""
    rng, changes = random.Random(seed), itertools.count()
    fatal, delay = rng.randrange(60), rng.choice([0, 0, rng.uniform(0, 0.1)])

    def die():
        os.kill(os.getpid(), signal.SIGKILL)

    def watch(event, arguments):
        writes = event in ("os.rename", "os.link", "shutil.rmtree") or (event == "open" and arguments[1] != "r")
        if seed is not None and writes and str(arguments[0]).startswith(str(out)) and next(changes) == fatal:
            threading.Timer(delay, die).start() if delay else die()

    torch.set_num_threads(1)
    sys.addaudithook(watch)
    toolrl.train(recipe, out, resume=True)


def in_a_process(*arguments):
    context = multiprocessing.get_context("forkserver")  # so that the libraries are imported only once
    context.set_forkserver_preload(["toolrl.api", "toolrl.training.run", __name__])
    process = context.Process(target=train_until_killed, args=arguments)
    process.start()
    process.join()
    return process.exitcode


@pytest.mark.slow
@pytest.mark.parametrize("lora", [False, True])
def test_twenty_kills_change_no_bit(sums, lora):
    train = {"steps": 34, "save_every": 1, "keep_checkpoints": 2, "learning_rate": 2e-5, "tasks_per_step": 1}
    recipe = sums.recipe(model={"lora": lora}, env={"examples": [EXAMPLE]}, train=train, eval={"tasks": 2})
    assert in_a_process(recipe, sums.folder / "whole", None) == 0
    run, mid_save = sums.folder / "run", 0
    for seed in range(20):
        assert in_a_process(recipe, run, seed) == -signal.SIGKILL
        mid_save += any(run.glob("checkpoints/.partial-*"))
    assert mid_save >= 3 and len(sums.metrics()) > 5
    assert in_a_process(recipe, run, None) == 0
    expected = weights(sums.folder / "whole/final")
    assert all(torch.equal(expected[name], value) for name, value in weights(run / "final").items())
    ours, theirs = ([(e["step"], e["reward"], e["loss"]) for e in sums.metrics(out)] for out in ("run", "whole"))
    assert ours == theirs and sum(bool(loss) for *_, loss in ours) > 10
    assert len(sums.metrics(kind="eval")) == 2 and not list(run.rglob(".partial-*"))


def test_a_resumed_sampler_has_the_adapter_and_starts_at_the_next_task(sums, monkeypatch):
    sections = {"model": {"lora": True}, "train": {"steps": 6, "save_every": 4, "tasks_per_step": 1}}
    with pytest.raises(KeyboardInterrupt):
        sums.train(observer=StopAt(5), **sections)
    fifth, asked, real_admit, listener = sums.episodes("step-5"), [], LocalEngine._admit, Listener()
    saved = weights(sums.folder / "run/checkpoints/step-4")

    def admit(engine, request):
        held = {name.replace(".default", ""): value for name, value in engine._model.state_dict().items()}
        assert asked or all(torch.equal(held[name], value) for name, value in saved.items())
        asked.append(request.prompt_ids)
        real_admit(engine, request)

    monkeypatch.setattr(LocalEngine, "_admit", admit)
    sums.train(resume=True, observer=listener, **sections)
    first = listener.episodes[0][0]
    assert first.task.index == fifth[0]["task"] and asked[0] == first.turns[0].prompt_ids


def test_a_damaged_checkpoint_is_set_aside_and_changed_data_is_named(sums):
    sums.base["train"] |= {"save_every": 1}
    run, listener = sums.train().run, Listener()
    with (run / "checkpoints/step-2/model.safetensors").open("r+b") as file:
        file.seek(-8, os.SEEK_END)
        file.write(b"bit rot!")
    sums.train(resume=True, observer=listener, train={"steps": 3})
    assert "model.safetensors is not what was written" in listener.warnings[0]
    assert (run / "checkpoints/damaged-step-2").is_dir() and [e["step"] for e in sums.metrics()] == [1, 2, 3]
    sums.write("tasks.jsonl", (sums.folder / "tasks.jsonl").read_text().replace('"answer": 4', '"answer": 5', 1))
    with pytest.raises(toolrl.InputError, match=r"tasks\.jsonl: edited or reordered"):
        sums.train(resume=True, train={"steps": 4})


def save_on_a_full_disk(value, path, real_save=torch.save):
    real_save(value, "/dev/full")


@pytest.mark.parametrize(
    ("fault", "remedy"), [(save_on_a_full_disk, "The disk is full"), (lambda *_: bytes(2**60), "Out of memory")]
)
def test_a_fault_while_saving_gets_a_remedy_and_spares_the_last_checkpoint(sums, monkeypatch, capsys, fault, remedy):
    sums.base["train"] |= {"save_every": 1, "keep_checkpoints": 1}
    run = sums.train().run
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="1"):
        patch.setattr(torch, "save", fault)
        patch.setattr(signal, "signal", lambda *_: None)
        patch.setattr(sys, "argv", ["toolrl", "train", str(run), "--resume", "--set", "train.steps=3"])
        main()
    assert remedy in capsys.readouterr().err
    assert [path.name for path in (run / "checkpoints").iterdir()] == ["step-2"]
    sums.train(resume=True, train={"steps": 3})


def test_a_run_whose_checkpoints_were_deleted_is_not_started_again(sums):
    shutil.rmtree(sums.train().run / "checkpoints")
    with pytest.raises(toolrl.InputError, match="would replace"):
        sums.train(resume=True)
    assert len(sums.metrics()) == 2


def test_a_signal_that_arrives_twice_still_saves(sums):
    class Scheduler(Listener):
        def step(self, metrics, episodes):
            signal.raise_signal(signal.SIGINT)
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        sums.train(observer=Scheduler())
    assert (sums.folder / "run/checkpoints/step-1").is_dir()


def test_a_models_own_code_and_a_command_are_trusted_for_one_folder_only(project):
    for text in ("model: {name: a/b, trust_remote_code: true}", "model: a/b"):
        tools = "[]" if "true" in text else "[{type: mcp, command: python server.py}]"
        for name in ("mine", "theirs"):
            (project.folder / name).mkdir(exist_ok=True)
            project.write(f"{name}/recipe.yaml", f"{text}\nenv: {{tasks: {{generator: seeds}}, tools: {tools}}}")
        for granted in (True, False):
            require_trust(project.folder / "mine/recipe.yaml", granted)
        with pytest.raises(toolrl.InputError, match="You have not trained with"):
            require_trust(project.folder / "theirs/recipe.yaml", False)


def test_a_run_in_use_is_locked(sums):
    with RunFolder(sums.train().run).locked(), pytest.raises(toolrl.InputError, match="Another toolrl"):
        sums.train(resume=True)


def test_someone_elses_run_runs_nothing_unasked(sums, monkeypatch):
    mark = sums.folder / "ran"
    sums.write("check.py", f"open({str(mark)!r}, 'w')\ndef right(answer):\n    return answer == '4'")
    run = sums.train(env={"check": "check.py:right"}).run
    assert toolrl.evaluate(run).tasks
    mark.unlink()
    monkeypatch.setenv("XDG_STATE_HOME", str(sums.folder / "another-user"))
    with pytest.raises(toolrl.InputError, match=r"runs the Python of .*check\.py:right"):
        toolrl.evaluate(run)
    toolrl.merge([run, run], sums.folder / "merged")
    toolrl.export(run, sums.folder / "export")
    assert sums.run("report", run).returncode == 0 and sums.run("eval", "merged").returncode == 2
    assert not mark.exists()
    assert toolrl.evaluate(run, trust=True).tasks and mark.exists()


def test_doctor_names_the_engine(project):
    found = json.loads(project.run("doctor", "--json").stdout)
    assert found["engine"] in ("local", "vllm") and found["versions"]["torch"].startswith(torch.__version__[:4])


@pytest.mark.parametrize("has_hashes", [True, False])
def test_a_file_that_is_only_read_differently_resumes_with_a_warning(sums, has_hashes):
    saved, listener = sums.train().run / "inputs.json", Listener()
    inputs = json.loads(saved.read_text())
    inputs["tasks"]["the training tasks of `env`"]["hash"] = "as an older reader had them"
    saved.write_text(json.dumps({key: value for key, value in inputs.items() if has_hashes or key != "data"}))
    sums.train(resume=True, observer=listener, train={"steps": 3})
    assert "tasks.jsonl differently" in listener.warnings[0] and len(sums.metrics()) == 3
