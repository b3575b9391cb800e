import json

import pytest

from tests.support.recipes import Listener
from tests.training.test_run import StopAt
from toolrl.errors import InputError
from toolrl.training.sweep import run_sweep, steps_to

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
    assert accuracy["low"] <= accuracy["mean"] <= accuracy["high"]
    assert "rloo" in ended.stderr and "over 2 seeds" in ended.stderr


@pytest.mark.parametrize("vary", ["train.advantage=mt_grpo,wrong", "train.steps", "train.steps=1,1", "train.steps={"])
def test_a_bad_value_is_refused_before_any_run(sums, vary):
    with pytest.raises(InputError):
        run_sweep(sums.recipe(), [vary], 1, sums.folder / "sweep", [], 0.5, Listener())
    assert not (sums.folder / "sweep").exists()


def test_steps_to_a_threshold_ignore_one_lucky_step():
    lines = [{"accuracy": value} for value in (1, 0, 0, 0, 0, 1, 1, 1, 1)]
    assert (steps_to(0.5, lines), steps_to(0.9, lines)) == (8, None)
