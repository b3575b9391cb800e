import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import toolrl
from tests.support.recipes import Listener
from toolrl.envs.environment import open_environments
from toolrl.experiments.rounds import Rounds
from toolrl.weights.merge.method import Method


@pytest.fixture
def two_skills(sums):
    env = sums.base.pop("env")
    envs = [env | {"name": "a"}, env | {"name": "b", "holdout": 0.5}]
    return sums.recipe(envs=envs, train={"steps": 1}, eval={"tasks": 1, "set_aside": False})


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
    ],
)
def test_rounds_that_cannot_work_are_refused_before_any_training(sums, two_skills, monkeypatch, changes, only, reason):
    monkeypatch.chdir(sums.folder)
    recipe = toolrl.load_recipe(two_skills, changes)
    with pytest.raises(toolrl.InputError, match=reason):
        Rounds(recipe, sums.folder / "out", Method(), Listener()).work(2, only, None)
    assert not (sums.folder / "out").exists()


@pytest.mark.slow
def test_a_shared_start_holds_nobodys_held_out_task_and_momentum_repeats_a_rounds_change(sums, two_skills):
    call = {"name": "calculator", "arguments": {"expression": "2+2"}}
    examples = [{"prompt": f"Question {n}", "calls": [call], "answer": "4"} for n in range(12)]
    changes = [f"envs.0.examples={json.dumps(examples)}", "train.guidance=false", "eval.validation_tasks=2"]
    changes.append("train.keep_checkpoints=1")
    recipe = toolrl.load_recipe(two_skills, [*changes, "warm_start={epochs: 1, batch_size: 32, learning_rate: 1e-4}"])
    out, listener = sums.folder / "out", Listener()
    Rounds(recipe, out, Method(), listener, momentum=0.5).work(2, (), None)

    with open_environments(recipe.environments, 2) as envs:
        unseen = {task.prompt for env in envs for task in (*env.eval_tasks, *env.validation_tasks)}
    leaking = sum(example["prompt"] in unseen for example in examples)
    assert 0 < leaking < 12 and any(f"Warm start: {leaking} " in each for each in listener.warnings)
    assert {toolrl.load_recipe(out / "round-1" / env).model.name for env in "ab"} == {str(out / "start/final")}

    assert {path.parts[-4] for path in out.glob("round-*/*/checkpoints/*")} == {"round-2"}
    assert list(toolrl.evaluate(out / "round-1/a").by_task)

    start, first = weight(out / "start/final"), weight(out / "merges/1")
    torch.testing.assert_close(first, sum(weight(out / "round-1" / env / "final") for env in "ab") / 2)
    mean = sum(weight(out / "round-2" / env / "final") for env in "ab") / 2
    torch.testing.assert_close(weight(out / "final"), mean + 0.5 * (first - start))

    for number, accuracy in ((1, 1.0), (2, 0.0)):
        figures = {env: {"mean": accuracy, "low": accuracy, "high": accuracy} for env in "ab"}
        (out / f"merges/{number}/validation.json").write_text(json.dumps(figures))
    Rounds(recipe, out, Method(), Listener(), momentum=0.5).work(2, (), None)
    assert [(out / name).resolve().name for name in ("best", "final")] == ["1", "2"]


@pytest.mark.slow
def test_rounds_can_distil_from_a_scale_that_they_choose(sums, two_skills):
    out, listener = sums.folder / "out", Listener()
    recipe = toolrl.load_recipe(two_skills, ["eval.validation_tasks=2"])
    Rounds(recipe, out, Method("distill"), listener, scale="auto").work(2, (), None)
    assert sum(topic.startswith("Scale") for topic in listener.notes) == 5
    teachers = [env.teacher.name for env in toolrl.load_recipe(out / "distill/2/run").envs]
    assert teachers == [str(out / "round-2" / env / "final") for env in "ab"]
    assert torch.equal(weight(out / "final"), weight(out / "distill/2/run/final"))
    assert toolrl.load_recipe(out / "round-2/a").model.name == str(out / "merges/1")
    assert all(env.teacher is None for env in toolrl.load_recipe(out / "final").envs)


def test_a_worker_goes_on_where_another_environment_cannot_run(sums, two_skills):
    sums.write("far.py", "import not_on_this_machine\ndef tool(): ...")
    changes = [f"envs.1.tools=[{sums.folder}/far.py:tool]"]
    out, listener = sums.folder / "out", Listener()
    Rounds(toolrl.load_recipe(two_skills, changes), out, Method(), listener).work(1, ["a"], patience=0)
    assert (out / "best").resolve() == (out / "final").resolve() == out / "merges/1"
    assert any("can't be validated" in each for each in listener.warnings)
