import json

import pytest

import toolrl
from tests.support.recipes import Listener
from tests.training.test_run import StopAt
from toolrl.errors import InputError
from toolrl.experiments.sweep import run_sweep, steps_to
from toolrl.findings import Finding
from toolrl.runs.folder import RunFolder

VARY = ["train.advantage=mt_grpo,rloo"]


def test_a_sweep_resumes_and_reports_intervals(sums):
    recipe, out = sums.recipe(), sums.folder / "sweep"
    run_sweep(recipe, VARY, 1, out, [], 0.5, Listener())
    with pytest.raises(KeyboardInterrupt):
        run_sweep(recipe, VARY, 2, out, [], 0.5, StopAt(2))
    listener = Listener()
    variants = run_sweep(recipe, VARY, 2, out, [], 0.5, listener)
    assert len(listener.episodes) == 4  # two runs of two steps were left
    assert [variant.settings for variant in variants] == [{"train.advantage": name} for name in ("mt_grpo", "rloo")]
    assert "seed: 1" in (variants[1].runs[1] / "recipe.yaml").read_text()
    with pytest.raises(InputError, match="learning_rate"):
        run_sweep(recipe, VARY, 2, out, ["train.learning_rate=0.5"], 0.5, listener)

    ended = sums.run("sweep", recipe, "--vary", VARY[0], "--seeds", 2, "--out", out, "--json")
    accuracy = json.loads(ended.stdout)["variants"][0]["metrics"]["accuracy"]
    assert accuracy["low"] <= accuracy["mean"] <= accuracy["high"] and accuracy["low"] < accuracy["high"]
    assert variants[0].estimate("call_rate").low < 1
    assert "rloo" in ended.stderr and "over 2 seeds" in ended.stderr


def test_new_runs_are_not_pooled_with_runs_on_other_data(sums):
    recipe, out = sums.recipe(train={"steps": 1}), sums.folder / "sweep"
    run_sweep(recipe, [], 1, out, [], 0.5, Listener())
    tasks = sums.folder / sums.base["env"]["tasks"]["path"]
    tasks.write_text("".join(tasks.read_text().splitlines(keepends=True)[1:]))
    with pytest.raises(InputError, match="data differs"):
        run_sweep(recipe, [], 2, out, [], 0.5, Listener())
    assert not (out / "base/seed-1").exists()


def test_a_section_that_is_only_named_or_switched_on_keeps_its_keys(sums, caller):
    recipe = sums.recipe(model={"lora": {"r": 2}}, train={"steps": 1, "guidance": {"fade_on": "answered"}})
    vary = [f"model={caller}", "train.guidance=true,false"]
    on, off = (
        toolrl.load_recipe(each.runs[0]) for each in run_sweep(recipe, vary, 1, sums.folder / "s", [], 1, Listener())
    )
    assert (on.train.guidance.fade_on, off.train.guidance, on.model.lora.r) == ("answered", None, 2)


@pytest.mark.slow
def test_a_run_that_fails_leaves_the_rest_of_the_table(sums):
    vary = "train.max_logprob_gap=1.0e-30,1"
    ended = sums.run("sweep", sums.recipe(train={"steps": 1}), "--vary", vary, "--seeds", 1, "--json")
    broken, whole = json.loads(ended.stdout)["variants"]
    assert (ended.returncode, broken["accuracy_by_seed"], broken["metrics"]["accuracy"]) == (1, [None], None)
    assert "max_logprob_gap" in broken["failures"][broken["runs"][0]]
    assert not whole["failures"] and whole["metrics"]["accuracy"]
    assert "the table leaves them out" in ended.stderr


def test_a_run_that_an_alarm_stopped_stays_stopped_until_told(sums):
    recipe, out = sums.recipe(train={"stop_on": ["reward_without_accuracy"]}), sums.folder / "sweep"
    with pytest.raises(KeyboardInterrupt):
        run_sweep(recipe, [], 1, out, ["train.save_every=1"], 0.5, StopAt(2))
    RunFolder(out / "base/seed-0").add_finding(1, Finding("reward_without_accuracy", "warning", "Rising."))
    (stopped,) = run_sweep(recipe, [], 1, out, [], 0.5, Listener())
    assert stopped.results == [None] and "reward_without_accuracy" in stopped.failures[str(stopped.runs[0])]
    (finished,) = run_sweep(recipe, [], 1, out, ["train.stop_on=[]"], 0.5, Listener())
    assert finished.results[0] and not finished.failures


@pytest.mark.parametrize("vary", ["train.advantage=mt_grpo,wrong", "train.steps", "train.steps=1,1", "train.steps={"])
def test_a_bad_value_is_refused_before_any_run(sums, vary):
    with pytest.raises(InputError):
        run_sweep(sums.recipe(), [vary], 1, sums.folder / "sweep", [], 0.5, Listener())
    assert not (sums.folder / "sweep").exists()


def test_steps_to_a_threshold_ignore_one_lucky_step():
    lines = [{"accuracy": value} for value in (1, 0, 0, 0, 0, 1, 1, 1, 1)]
    assert (steps_to(0.5, lines), steps_to(0.9, lines)) == (8, None)
