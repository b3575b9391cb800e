"""Whole runs of a tiny model, through the real training path."""

import json
import signal

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import toolrl
from tests.support import tiny
from tests.support.engines import generate
from tests.support.recipes import Listener
from toolrl.engines.local.engine import LocalEngine
from toolrl.errors import InputError, WorkError

EXAMPLE = {"prompt": "Question 7", "calls": [{"name": "calculator", "arguments": {"expression": "2+2"}}], "answer": "4"}


def weights(folder):
    return load_file(next(folder.glob("*.safetensors")))


@pytest.mark.parametrize("lora", [False, True])
def test_it_learns_and_leaves_a_run_that_loads(sums, lora):
    settings = {"steps": 12, "save_every": 5, "learning_rate": 1e-3 if lora else 4e-4}
    result = sums.train(model={"lora": lora}, train=settings, eval={"samples": 12, "temperature": 1.0})
    assert result.before.metrics["accuracy"].mean < 0.65
    assert result.after.metrics["accuracy"].mean > 0.8
    lines = sums.metrics()
    assert [line["step"] for line in lines] == list(range(1, 13))
    assert max(line.get("logprob_gap_max", 0) for line in lines) < 1e-4
    assert sorted(path.name for path in (result.run / "checkpoints").iterdir()) == ["step-10", "step-12", "step-5"]
    assert json.loads((result.run / "run.json").read_text())["format_version"] == 1
    assert len((result.run / "episodes/step-3.jsonl").read_text().splitlines()) == 12
    (AutoPeftModelForCausalLM if lora else AutoModelForCausalLM).from_pretrained(result.run / "final")
    assert AutoTokenizer.from_pretrained(result.run / "final").chat_template == tiny.bundled_template("qwen3")
    for checkpoint in (result.run, result.run / "final", result.run / "checkpoints/step-12"):
        assert toolrl.evaluate(checkpoint).metrics["accuracy"] == result.after.metrics["accuracy"]


def test_flat_groups_make_no_update_and_training_says_why(project):
    listener = Listener()
    result = project.train(observer=listener, train={"steps": 2, "group_size": 2}, generation={"max_new_tokens": 4})
    assert [line["flat_share"] for line in project.metrics()] == [1, 1]
    assert "No episode calls a tool" in listener.warnings[0] and "env.examples" in listener.warnings[0]
    before = weights(project.folder / project.base["model"]["name"])
    assert all(torch.equal(before[name], value) for name, value in weights(result.run / "final").items())


def test_training_stops_when_weights_never_reach_the_sampler(sums, monkeypatch):
    stale = tiny.model("qwen3")
    stale.load_state_dict(weights(sums.folder / sums.base["model"]["name"]))
    real_sync = LocalEngine.load_weights
    monkeypatch.setattr(LocalEngine, "load_weights", lambda self, model, version: real_sync(self, stale, version))
    with pytest.raises(WorkError, match="not getting the new weights"):
        sums.train(train={"steps": 20, "learning_rate": 0.02})


def test_lora_never_touches_the_base_weights_in_bfloat16(sums, monkeypatch):
    seen, real_load = [], LocalEngine.load_weights
    monkeypatch.setattr(LocalEngine, "load_weights", lambda *given: (seen.append(given), real_load(*given)))
    sums.train(model={"lora": True, "dtype": "bfloat16"})
    engine, model, _ = seen[-1]
    for version in range(200):
        engine.load_weights(model, version + 10)
        generate(engine, [[1]], max_tokens=1)
    original = weights(sums.folder / sums.base["model"]["name"])
    base = {name.replace(".base_layer", ""): value for name, value in model.get_base_model().state_dict().items()}
    assert all(torch.equal(base[name], value.bfloat16()) for name, value in original.items())


def test_flat_groups_are_replaced_within_the_budget(sums):
    sums.base["train"]["guidance"] = False
    sums.train(train={"steps": 3, "group_size": 2, "tasks_per_step": 3, "resample_flat": 4, "learning_rate": 1e-9})
    for line in sums.metrics():
        useful = round(line["groups"] * (1 - line["flat_share"]))
        assert line["groups"] <= 7 and (useful == 3 or line["groups"] == 7)
    assert any(line["groups"] > 3 for line in sums.metrics())


def test_a_mixture_is_drawn_by_weight_with_metrics_for_each(sums):
    env = sums.base.pop("env")
    result = sums.train(
        envs=[env | {"name": "a", "weight": 3}, env | {"name": "b"}], train={"steps": 1, "tasks_per_step": 4}
    )
    drawn = [json.loads(line)["env"] for line in (result.run / "episodes/step-1.jsonl").read_text().splitlines()]
    assert (drawn.count("a"), drawn.count("b")) == (18, 6)
    assert {"env/a/accuracy", "env/b/reward"} <= sums.metrics()[0].keys()
    assert result.after.tasks == result.after.envs["a"].tasks + result.after.envs["b"].tasks


def test_a_reward_that_hangs_leaves_one_episode_unscored_and_the_step_goes_on(sums):
    sums.write(
        "reward.py",
        f"""
        import os, time
        def slow(answer):
            try:
                os.mkdir({str(sums.folder / "once")!r})
            except FileExistsError:
                return answer == "4"
            time.sleep(600)
        """,
    )
    rewards = {"outcome": [{"type": "function", "ref": "reward.py:slow", "timeout": 1}]}
    listener = Listener()
    sums.train(observer=listener, env={"rewards": rewards}, train={"steps": 1, "tasks_per_step": 1, "group_size": 8})
    assert sums.metrics()[0]["unscored"] == 1
    assert sums.metrics()[0]["grad_norm"] > 0
    assert "timed out" in listener.warnings[0]


def test_training_stops_when_nothing_can_be_scored(sums):
    sums.write("reward.py", "def broken(answer):\n    return 1 / 0")
    with pytest.raises(WorkError, match="ZeroDivisionError"):
        sums.train(env={"rewards": {"outcome": ["reward.py:broken"]}}, train={"steps": 9})


@pytest.mark.parametrize("lora", [False, True])
def test_a_kl_term_starts_at_zero_and_grows(sums, lora):
    sums.train(model={"lora": lora}, train={"trl": {"beta": 0.05}})
    first, second = (line["kl"] for line in sums.metrics())
    assert first < 1e-8 < second


class StopAt(Listener):
    def __init__(self, step):
        super().__init__()
        self._step = step

    def step(self, metrics, episodes):
        if metrics["step"] == self._step:
            raise KeyboardInterrupt


@pytest.mark.parametrize("lora", [False, True])
def test_a_resumed_run_ends_bit_for_bit_as_an_unbroken_one(sums, lora):
    sections = {
        "model": {"lora": lora},
        "env": {"examples": [EXAMPLE]},
        "train": {"steps": 6, "save_every": 3, "learning_rate": 2e-4},
    }
    whole = sums.train("whole", **sections)
    with pytest.raises(KeyboardInterrupt):
        sums.train("broken", observer=StopAt(5), **sections)
    resumed = sums.train("broken", resume=True, **sections)
    expected = weights(whole.run / "final")
    assert all(torch.equal(expected[name], value) for name, value in weights(resumed.run / "final").items())
    assert [line["step"] for line in sums.metrics("broken")] == [1, 2, 3, 4, 5, 6]
    assert (resumed.run / "episodes/step-4.jsonl").read_text() == (whole.run / "episodes/step-4.jsonl").read_text()


def test_an_interrupt_saves_the_step_and_stops(sums):
    handler = signal.getsignal(signal.SIGINT)

    class Interrupter(Listener):
        def step(self, metrics, episodes):
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        sums.train(observer=Interrupter(), train={"steps": 9})
    assert [path.name for path in (sums.folder / "run/checkpoints").iterdir()] == ["step-1"]
    assert signal.getsignal(signal.SIGINT) is handler


def test_a_run_is_never_overwritten_and_resumes_only_as_the_same_recipe(sums):
    first = sums.train()
    with pytest.raises(InputError, match="already holds a run"):
        sums.train()
    with pytest.raises(InputError, match=r"train\.group_size: was 6, is 4"):
        sums.train(resume=True, train={"group_size": 4})
    assert sums.train(resume=True).after == first.after
    sums.train(resume=True, train={"steps": 4, "save_every": 1, "keep_checkpoints": 2, "learning_rate": 1e-4})
    assert [line["learning_rate"] for line in sums.metrics()] == pytest.approx([1e-3, 1e-3, 1e-4, 1e-4])
    assert sorted(path.name for path in (first.run / "checkpoints").iterdir()) == ["step-3", "step-4"]
    assert [line["step"] for line in sums.metrics(kind="eval")] == [0, 2, 4]
    (first.run / "run.json").write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="Upgrade"):
        toolrl.evaluate(first.run / "final")
