"""On-policy distillation: `env.teacher`, and the merges that use it."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import toolrl
from tests.support import tiny
from tests.support.recipes import Listener
from toolrl.training.learner import Learner


def other_model(sums, name="teacher", kind="llama", change=lambda tokenizer: None, **changes):
    tokenizer = AutoTokenizer.from_pretrained(sums.base["model"]["name"])
    change(tokenizer)
    return tiny.save(sums.folder / name, tiny.model(kind, seed=3, **changes), tokenizer)


@pytest.fixture
def batches(monkeypatch):
    seen, step = [], Learner.step
    monkeypatch.setattr(Learner, "step", lambda self, batch: (seen.append(batch), step(self, batch))[1])
    return seen


@pytest.mark.parametrize(
    ("kind", "changes"), [("llama", {"vocab_size": 704}), ("bloom", tiny.PLAIN["bloom"])], ids=["wider", "plain path"]
)
def test_a_tokens_weight_is_its_advantage_and_the_clipped_gap_to_transformers_own_pass(sums, batches, kind, changes):
    teacher, listener = other_model(sums, kind=kind, **changes), Listener()
    sums.base["generation"]["temperature"] = 0.8
    env = {"teacher": {"name": teacher, "weight": 0.5, "clip": 7.0}}
    sums.train(observer=listener, env=env, train={"steps": 1, "micro_batch_tokens": 32})
    model, expected = AutoModelForCausalLM.from_pretrained(teacher), []
    for turn in (turn for episode in listener.episodes[0] for turn in episode.turns):
        own = tiny.plain_logprobs(model, turn.prompt_ids + turn.output_ids, 0.8)[-len(turn.output_ids) :]
        expected += (turn.advantage + 0.5 * (own - torch.tensor(turn.logprobs)).clamp(-7, 7)).tolist()
    assert [weight for row in batches[0].samples for weight in row.weights] == pytest.approx(expected, abs=1e-3)
    assert len({round(each, 2) for each in expected}) > 10 and sums.metrics()[0]["flat_share"] == 0


def test_a_model_has_nothing_to_learn_from_itself(sums, batches):
    sums.train(env={"teacher": sums.base["model"]["name"], "rewards": {"outcome": []}}, train={"steps": 1})
    assert max(abs(weight) for row in batches[0].samples for weight in row.weights) < 1e-3


@pytest.fixture
def specialists(sums):
    """From one model that is right half of the time, one that has learned to answer 4 and one that answers 5."""
    for name, answer in (("four", 4), ("five", 5)):
        rows = [{"prompt": f"{name.title()} {n}", "answer": answer, "sum": f"2+{answer - 2}"} for n in range(40)]
        reference = [{"name": "calculator", "arguments": {"expression": "{sum}"}}]
        env = {"name": name, "tasks": sums.tasks(rows, f"{name}.jsonl") | {"reference": reference}}
        sums.train(name, env=env, warm_start={"learning_rate": 1e-3, "epochs": 4}, train={"steps": 0})
    return sums.folder / "four", sums.folder / "five"


@pytest.mark.slow
def test_a_student_learns_from_its_teacher_with_no_reward(sums):
    sums.base["eval"] = {"temperature": 1.0, "samples": 8}
    sums.base["train"] |= {"steps": 12, "learning_rate": 3e-4}
    sums.train("teacher")
    result = sums.train(env={"teacher": "teacher", "rewards": {"outcome": []}})
    gaps = [line["teacher_kl"] for line in sums.metrics()]
    assert sum(gaps[-3:]) < sum(gaps[:3]) / 2 and not any(line["reward"] for line in sums.metrics())
    assert result.after.metrics["accuracy"].mean > result.before.metrics["accuracy"].mean + 0.2


@pytest.mark.slow
def test_a_distilled_merge_is_a_model_folder_whose_run_had_each_specialist_as_a_teacher(sums, specialists):
    ended = sums.run("merge", "four", "five", "--method=distill", "--out=both", "--set=train.steps=3", "--json")
    assert ended.returncode == 0, ended.stderr
    assert json.loads(ended.stdout)["method"] == "distill" and len(sums.metrics("both-distill/run")) == 3
    student = toolrl.load_recipe(sums.folder / "both-distill/run")
    assert [env.teacher.name for env in student.envs] == [str(run / "best") for run in specialists]
    start, trained, out = (
        load_file(sums.folder / name / "model.safetensors")["model.norm.weight"]
        for name in ("both-distill/start", "both-distill/run/final", "both")
    )
    assert torch.equal(out, trained) and not torch.equal(out, start)
    assert list(toolrl.evaluate(sums.folder / "both").envs) == ["four", "five"]


@pytest.mark.slow
def test_a_merge_warns_of_overlap_and_auto_takes_the_scale_that_validates_best(sums, specialists, monkeypatch):
    toolrl.merge(specialists, sums.folder / "sum", "task_arithmetic", observer=(listener := Listener()))
    assert "overlap" in listener.warnings[0]

    monkeypatch.setattr("toolrl.evaluation.evaluate._measure", None)  # no held-out task may be played
    made = toolrl.merge(specialists, sums.folder / "auto", scale="auto", observer=(listener := Listener()))
    tried = {
        float(topic.split()[1].rstrip(",")): sum(int(part.split()[1][:-1]) for part in text.split(", "))
        for topic, text in listener.notes.items()
    }
    assert len(tried) == 5 and tried[made.scale] == max(tried.values()) > min(tried.values())
    base, four, five, merged = (
        load_file(f"{folder}/model.safetensors")["model.norm.weight"]
        for folder in (made.base, *made.models.values(), made.path)
    )
    torch.testing.assert_close(merged, base + made.scale * ((four + five) / 2 - base))

    ended = sums.run("merge", "four", "five", "--weights=1,0", "--out=lost", "--eval", "--set=eval.samples=4")
    assert "lost some or all of the skill `five`" in " ".join(ended.stdout.split()), ended.stdout + ended.stderr


def test_a_merge_that_plays_episodes_needs_trust(sums, tmp_path, monkeypatch):
    sums.write("pay.py", "def pay():\n    return 1")
    sums.train(env={"rewards": {"outcome": ["pay.py:pay"]}}, train={"steps": 1}, eval={"tasks": 1})
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
    for how in ({"method": "distill"}, {"scale": "auto"}):
        with pytest.raises(toolrl.InputError, match="--trust"):
            toolrl.merge([tmp_path / "run", tmp_path / "run/final"], tmp_path / "out", **how)
    assert not [*tmp_path.glob("*out*")]


def test_a_teacher_with_other_ids_is_refused_and_other_stops_are_named(sums):
    teacher = other_model(sums, change=lambda tokenizer: tokenizer.add_tokens(["<new>"]))
    with pytest.raises(toolrl.InputError, match=r"another tokenizer.*<new>.*warm_start\.teacher"):
        sums.train(env={"teacher": teacher})
    assert not (sums.folder / "run").exists()

    findings = toolrl.dry_run(
        sums.recipe(env={"teacher": other_model(sums, "stops", eos_token_id=[600, 601])})
    ).findings
    assert any(
        each.level == "warning" and "ends a turn on <|im_end|>, <|im_start|>" in each.message for each in findings
    )


def test_a_distillation_is_reused_only_for_the_same_weights(sums):
    def merged():
        shutil.rmtree(sums.folder / "all", ignore_errors=True)
        made = toolrl.merge([sums.folder / "a", sums.folder / "b"], sums.folder / "all", "distill")
        return load_file(made.path / "model.safetensors")["model.norm.weight"]

    sums.base["eval"] = {"set_aside": False, "tasks": 2}
    for name in "ab":
        sums.train(name, env={"name": name}, train={"steps": 1})
    first = merged()
    assert torch.equal(merged(), first) and len([*sums.folder.glob("all-distill*")]) == 1
    shutil.rmtree(sums.folder / "a")
    sums.train("a", env={"name": "a"}, train={"steps": 1, "seed": 5})
    assert not torch.equal(merged(), first)
