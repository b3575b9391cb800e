"""A recipe and a run made by the first release. They are never made again."""

import shutil
from pathlib import Path

import pytest
import torch

import toolrl
from tests.support.recipes import Listener, Project
from tests.training.test_run import weights
from toolrl.report.page import write_report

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


def test_the_recipe_resumes_it_as_if_it_had_never_stopped(old):
    # The run was made in float32, and `auto` takes bfloat16 on a CPU that has it.
    changes = ["train.steps=3", "model.dtype=float32"]
    recipe = toolrl.load_recipe(old / "config.yaml", changes)
    metrics = Project(old, None).metrics
    earlier = metrics()
    toolrl.train(recipe, old / "run", resume=True)
    assert toolrl.load_recipe(old / "run").train.advantage == "mt_grpo" != recipe.train.advantage
    toolrl.train(toolrl.load_recipe(old / "config.yaml", [*changes, "train.advantage=mt_grpo"]), old / "new")
    assert metrics()[:2] == earlier and [line["reward"] for line in metrics()] == [e["reward"] for e in metrics("new")]
    resumed, start = weights(old / "run/final"), weights(old / "run/checkpoints/step-2")
    torch.testing.assert_close(resumed, weights(old / "new/final"), atol=1e-4, rtol=0)
    assert any(not torch.equal(resumed[name], start[name]) for name in start)


def test_a_recipe_that_states_another_estimator_is_still_refused(old):
    with pytest.raises(toolrl.InputError, match=r"train\.advantage: was 'mt_grpo'"):
        toolrl.train(toolrl.load_recipe(old / "config.yaml", ["train.advantage=turn_return"]), old / "run", resume=True)


DELETED = {"branch": "1", "probes": "3", "forks": "4", "from_reference": "true"}


@pytest.mark.parametrize("key", DELETED)
def test_a_run_that_used_a_deleted_key_opens_resumes_and_exports(old, key):
    for saved in (old / "run").rglob("recipe.yaml"):
        saved.write_text(saved.read_text().replace("\ntrain:\n", f"\ntrain:\n  {key}: {DELETED[key]}\n"))
    assert toolrl.export(old / "run", old / "export").path.is_dir()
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
