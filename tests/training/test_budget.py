"""The clock here is a fake one, on which an update takes a second and a validation two."""

from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

import toolrl
from tests.support.recipes import Listener
from tests.training.test_references import with_references
from toolrl.evaluation.evaluate import Evaluation
from toolrl.evaluation.metrics import Estimate
from toolrl.recipe.load import dump_recipe
from toolrl.runs.names import find_checkpoint
from toolrl.runs.resume import with_saved_settings
from toolrl.training import budget, validation


class Clock(Listener):
    now = 1.0

    def __init__(self, stop_at=None):
        super().__init__()
        self.stop_at = stop_at

    def warm_start_step(self, metrics):
        Clock.now += 1

    def step(self, metrics, episodes):
        Clock.now += 1
        if metrics["step"] == self.stop_at:
            raise KeyboardInterrupt

    def evaluated(self, phase, result):
        Clock.now += 1000


@pytest.fixture
def timed(sums, monkeypatch):
    """Validations score what `sums.scores` says, in turn, and the last of it from then on."""

    def validate(runner, observer):
        Clock.now += 2
        score = sums.scores.pop(0) if sums.scores[1:] else sums.scores[0]
        return Evaluation(4, {"accuracy": Estimate(score, 0, 1)}, {})

    monkeypatch.setattr(budget, "time", SimpleNamespace(monotonic=lambda: Clock.now))
    monkeypatch.setattr(validation, "validate", validate)
    del sums.base["train"]["steps"]
    sums.base["train"] |= {"minutes": 0.5, "tasks_per_step": 1, "group_size": 3}
    sums.base |= {"warm_start": {"learning_rate": 1e-4}, "eval": {"tasks": 2}}
    sums.scores = [0.5]
    return with_references(sums, answer=4)


def same(*folders):
    first, second = (load_file(folder / "model.safetensors") for folder in folders)
    return all(torch.equal(first[name], second[name]) for name in first)


def test_the_automatic_rate_falls_towards_the_end_of_the_time_even_across_a_resume(timed):
    del timed.base["warm_start"]
    settings = {"learning_rate": "auto", "minutes": 0.25, "guidance": False}
    with pytest.raises(KeyboardInterrupt):
        timed.train(observer=Clock(stop_at=9), train=settings, eval={"every": 100})
    timed.train(resume=True, observer=Clock(), train=settings, eval={"every": 100})
    assert len({line["last_step"] for line in timed.metrics()[1:]}) == 1
    rates = [line["learning_rate"] for line in timed.metrics()]
    assert rates[-1] < 0.5 * rates[-4] and rates[-3:] == sorted(rates[-3:], reverse=True)


def test_the_time_is_shared_and_the_run_ends_with_its_best_model(timed):
    timed.scores = [0.1, 0.5, 0.9, 0.6]
    # Once every episode is right, only this keeps the weights moving after the best step.
    timed.write("noise.py", "import random\ndef noise():\n    return random.random()")
    timed.base["env"]["rewards"]["turn"].append("noise.py:noise")
    result = timed.train(observer=Clock(), eval={"every": 4})
    warm, validations = timed.metrics(kind="warm_start"), timed.metrics(kind="validation")
    assert warm[-1]["epoch"] == 3 and 28 <= validations[-1]["seconds_spent"] <= 32
    best, run = validations[2]["step"], result.run
    assert result.best_step == best < validations[-1]["step"] == len(timed.metrics())
    assert same(run / "final", run / "best") and not same(run / "final", run / "last")
    assert find_checkpoint(run).step == best
    assert len(list(run.glob("checkpoints/*"))) == 1 and result.after == toolrl.evaluate(run)
    lines = (run / "metrics.jsonl").read_text()
    assert timed.train(resume=True, observer=Clock(), eval={"every": 4}).after == result.after
    assert (run / "metrics.jsonl").read_text() == lines


def test_the_warm_start_is_kept_if_rl_does_worse(timed):
    timed.scores = [0.1, 0.9, 0.5]
    result = timed.train(observer=Clock(), train={"minutes": 0.3})
    assert timed.metrics() and result.best_step == 0 and result.after == result.warm_start
    assert same(result.run / "final", result.run / "warm_start") and find_checkpoint(result.run).step == 0
    toolrl.export(result.run, timed.folder / "out")
    assert same(timed.folder / "out", result.run / "warm_start")


def test_the_schedule_is_fitted_to_the_time(timed):
    timed.train(observer=Clock(), train={"steps": 0})
    rates = [line["learning_rate"] for line in timed.metrics(kind="warm_start")]
    assert 25 <= len(rates) <= 30
    assert rates == pytest.approx([1e-4 * (1 - n / len(rates)) for n in range(len(rates))], abs=5e-6)


def test_a_resume_counts_the_time_spent(timed):
    settings = {"warm_start": False, "train": {"minutes": 0.25, "save_every": 2}}
    with pytest.raises(KeyboardInterrupt):
        timed.train(observer=Clock(stop_at=7), **settings)
    timed.train(resume=True, observer=Clock(), **settings)
    steps = [line["step"] for line in timed.metrics()]
    assert steps == list(range(1, len(steps) + 1)) and 10 <= len(steps) <= 12


def test_steps_and_epochs_are_caps_only_where_stated(timed):
    timed.train(observer=Clock(), warm_start={"epochs": 1}, train={"steps": 2})
    assert timed.metrics(kind="warm_start")[-1]["epoch"] == 1 and len(timed.metrics()) == 2
    recipe = toolrl.load_recipe(timed.recipe())
    assert recipe.train.steps is None and recipe.warm_start.epochs is None


@pytest.mark.parametrize(
    ("sections", "cause"),
    [
        ({"train": {"steps": 0}}, "without `warm_start`"),
        ({"warm_start": True}, "give them a `reference`"),
    ],
)
def test_a_setting_that_could_have_no_effect_is_refused(project, sections, cause):
    with pytest.raises(toolrl.InputError, match=cause):
        toolrl.load_recipe(project.recipe(**sections))


def test_a_resume_keeps_the_caps_that_the_run_started_with(timed):
    saved = timed.write(
        "saved.yaml", dump_recipe(toolrl.load_recipe(timed.recipe(), ["train.steps=0", "warm_start.epochs=1"]))
    )
    recipe = with_saved_settings(toolrl.load_recipe(timed.recipe()), saved)
    assert (recipe.train.steps, recipe.warm_start.epochs) == (0, 1)


def test_the_estimate_is_the_budget_unless_the_caps_end_the_run_sooner(timed):
    whole, capped = (toolrl.dry_run(timed.recipe(train={"minutes": 60, **caps})).seconds for caps in ({}, {"steps": 2}))
    assert 3600 < whole < 3700 and capped < 100
