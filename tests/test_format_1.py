"""A recipe and a run made by the first release. They are never made again."""

import shutil
from pathlib import Path

import pytest
import torch

import toolrl
from tests.support.recipes import Listener, Project
from tests.training.test_run import weights
from toolrl.report.page import write_report
from toolrl.runs.resume import read_progress

MADE_IN = "/tmp/format-1"


@pytest.fixture
def old(tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "fixtures/format-1", tmp_path / "old")
    for saved in folder.rglob("recipe.yaml"):
        saved.write_text(saved.read_text().replace(MADE_IN, str(folder)))
    return folder


def test_the_run_is_evaluated_reported_exported_and_merged(old):
    assert toolrl.evaluate(old / "run", trust=True).tasks == 2
    assert write_report([old / "run"], old / "report.html", listener := Listener()) == 12 and not listener.warnings
    assert "After 2 steps" in (toolrl.export(old / "run", old / "export").path / "README.md").read_text()
    assert toolrl.merge([old / "run", old / "model"], old / "merge").base == str(old / "model")


def test_the_recipe_resumes_it_where_it_stopped(old):
    # The run was made in float32, and `auto` takes bfloat16 on a CPU that has it.
    changes = ["train.steps=3", "model.dtype=float32"]
    recipe = toolrl.load_recipe(old / "config.yaml", changes)
    metrics = Project(old, None).metrics
    earlier = metrics()
    toolrl.train(recipe, old / "run", resume=True)
    assert toolrl.load_recipe(old / "run").train.advantage == "mt_grpo" != recipe.train.advantage
    assert metrics()[:2] == earlier and len(metrics()) == 3
    last = old / "run/checkpoints/step-3"
    assert read_progress(last)["taken"] == {"env": 3}
    assert {float(each["step"]) for each in torch.load(last / "optimizer.pt")["state"].values()} == {3}
    resumed, start = weights(old / "run/final"), weights(old / "run/checkpoints/step-2")
    torch.testing.assert_close(resumed, start, atol=2e-3, rtol=0)  # one more step of Adam, at a rate of 1e-3
    assert any(not torch.equal(resumed[name], start[name]) for name in start)


def test_a_recipe_that_states_another_estimator_is_still_refused(old):
    with pytest.raises(toolrl.InputError, match=r"train\.advantage: was 'mt_grpo'"):
        toolrl.train(toolrl.load_recipe(old / "config.yaml", ["train.advantage=turn_return"]), old / "run", resume=True)


DELETED = {"branch": "1", "probes": "3", "forks": "4", "from_reference": "true"}


@pytest.mark.parametrize("key", DELETED)
def test_a_run_that_used_a_deleted_key_opens_resumes_and_exports(old, key):
    for saved in (old / "run").rglob("recipe.yaml"):
        saved.write_text(saved.read_text().replace("\ntrain:\n", f"\ntrain:\n  {key}: {DELETED[key]}\n"))
    assert toolrl.export(old / "run", old / "export", trust=True).path.is_dir()
    toolrl.train(
        toolrl.load_recipe(old / "run", ["train.steps=3"]), old / "run", resume=True, observer=(heard := Listener())
    )
    assert f"This run used `train.{key}`, which is gone. It goes on without it." in heard.warnings
    assert len(Project(old, None).metrics()) == 3


@pytest.mark.parametrize("key", DELETED)
def test_a_recipe_that_names_a_deleted_key_is_refused_with_its_line(old, key):
    path = old / "config.yaml"
    path.write_text(path.read_text().replace("train: {", f"train: {{{key}: {DELETED[key]}, "))
    with pytest.raises(toolrl.InputError, match=rf"config.yaml:15: train.{key}: .*Delete it"):
        toolrl.load_recipe(path)
