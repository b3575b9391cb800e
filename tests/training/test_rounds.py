import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import toolrl
from tests.support.recipes import Listener
from toolrl.experiments.rounds import Rounds
from toolrl.weights.merge.method import Method


@pytest.fixture
def two_skills(sums):
    env = sums.base.pop("env")
    envs = [env | {"name": "a"}, env | {"name": "b", "holdout": 0.5}]
    return sums.recipe(envs=envs, train={"steps": 1}, eval={"tasks": 1})


def weight(folder):
    return load_file(Path(folder) / "model.safetensors")["model.layers.0.mlp.up_proj.weight"]


def merged(out):
    records = (json.loads((folder / "merge.json").read_text()) for folder in sorted(out.glob("merges/*")))
    return [dict(zip(each["models"], each["weights"], strict=True)) for each in records]


def test_specialists_go_on_from_the_merge_and_a_late_one_is_folded_in(sums, two_skills):
    recipe, out = toolrl.load_recipe(two_skills), sums.folder / "out"

    class Late(Listener):
        """While `b` trains, another worker finishes two rounds of `a`."""

        def step(self, metrics, episodes):
            if not (out / "merges").exists():
                Rounds(recipe, out, Method(), Listener()).work(2, ["a"], patience=0)

    Rounds(recipe, out, Method(), Late()).work(2, ["b"], patience=None)
    starts = {"round-1/a": recipe.model.name, "round-2/a": out / "merges/1", "round-1/b": recipe.model.name}
    starts["round-2/b"] = out / "merges/3"
    assert {run: toolrl.load_recipe(out / run).model.name for run in starts} == {k: str(v) for k, v in starts.items()}
    updates = [weight(out / run / "final") - weight(start) for run, start in starts.items()]
    assert all(update.norm() > 0 for update in updates)
    torch.testing.assert_close(weight(out / "final"), weight(recipe.model.name) + sum(updates) / 2)
    assert Rounds(recipe, out, Method(), Listener()).work(2, (), None) == out / "merges/4"
    assert list(toolrl.evaluate(out / "final").envs) == ["a", "b"]


def test_a_stop_in_the_second_round_changes_no_merge(sums, two_skills):
    class Stopping(Listener):
        def note(self, topic, text):
            if (topic, text) == ("Round 2 of 2", "b"):
                raise KeyboardInterrupt

    recipe, out = toolrl.load_recipe(two_skills), sums.folder / "out"
    with pytest.raises(KeyboardInterrupt):
        Rounds(recipe, out, Method("ties"), Stopping()).work(2, (), None)
    with pytest.raises(toolrl.InputError, match="--method ties"):
        Rounds(recipe, out, Method(), Listener()).work(2, (), None)
    tidier = toolrl.load_recipe(two_skills, ["train.keep_checkpoints=1"])
    Rounds(tidier, out, Method("ties"), Listener()).work(2, (), None)
    assert merged(out) == [{f"round-{n}/{env}": 1.0 for env in "ab"} for n in (1, 2)]
    assert toolrl.load_recipe(out / "round-2/b").model.name == str(out / "merges/1")


@pytest.mark.parametrize(("method", "share"), [("ties", 0.25), ("dare", 0.5)])
def test_an_update_that_comes_alone_has_its_share_of_the_scale(sums, two_skills, method, share):
    out = sums.folder / "out"
    Rounds(toolrl.load_recipe(two_skills), out, Method(method), Listener(), scale=0.5).work(1, ["a"], patience=0)
    assert merged(out) == [{"round-1/a": share}]


@pytest.mark.parametrize(
    ("changes", "only", "reason"),
    [
        ([], ["a", "c"], "no environment `c`"),
        (["model.lora=true", "generation.engine=server"], [], "only the adapter"),
        (["warm_start.logs={path: config.yaml, conversations: messages}"], [], "held-out tasks"),
    ],
)
def test_rounds_that_cannot_work_are_refused_before_any_training(sums, two_skills, monkeypatch, changes, only, reason):
    monkeypatch.chdir(sums.folder)
    recipe = toolrl.load_recipe(two_skills, changes)
    with pytest.raises(toolrl.InputError, match=reason):
        Rounds(recipe, sums.folder / "out", Method(), Listener()).work(2, only, None)
    assert not (sums.folder / "out").exists()
