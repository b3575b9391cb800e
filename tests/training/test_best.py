"""A run stands for its best model on validation, and never for one that is worse than the untrained."""

import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import toolrl
from tests.support.recipes import Listener
from tests.training.test_outages import At
from tests.training.test_run import weights
from toolrl.runs.best import Choice, best_validation, score
from toolrl.runs.folder import RunFolder
from toolrl.runs.names import find_checkpoint


def line(step, right, count=100, **more):
    """`right` are the numbers of the tasks that it gets right."""
    return {"step": step, "by_task": {str(n): float(n in right) for n in range(count)}, **more}


@pytest.mark.parametrize(
    ("later", "best"),
    [
        ([range(20)], Choice(0, is_untrained=True)),
        ([range(50)], Choice(1)),
        ([range(80), range(10, 89)], Choice(2)),  # a point lower, with 19 tasks flipped
        ([range(80), range(70)], Choice(1)),
        ([range(51), range(20, 69)], Choice(1)),  # within the error, but below the untrained model
    ],
)
def test_the_best_is_the_latest_within_one_standard_error_and_no_worse_than_the_start(later, best):
    lines = [line(0, range(50), phase="before"), *(line(n, right) for n, right in enumerate(later, 1))]
    assert Choice.of(best_validation(lines)) == best


def test_on_logs_never_calling_scores_a_half_however_few_turns_expect_a_call():
    assert score(line(1, range(90), turns_without_calls=list(map(str, range(90))))) == 0.5


@pytest.fixture
def solved(sums):
    """Tasks that the untrained model gets right, whichever sum it is surest of."""
    answer = toolrl.evaluate(sums.base["model"]["name"], sums.recipe()).episodes[0].answer
    sums.base["env"] |= {"tasks": sums.tasks([{"prompt": f"Question {n}", "answer": answer} for n in range(40)])}
    return sums


def test_a_ruinous_rate_leaves_the_untrained_model_and_every_command_says_so(solved, caller):
    solved.base["train"] |= {"steps": 4, "learning_rate": 0.05, "max_logprob_gap": 50}
    ended = solved.run("train", solved.recipe(), "--out", "run")
    said, run = " ".join(ended.stdout.split()), solved.folder / "run"
    assert "stands for the untrained model" in said and "learning rate is too high" in said and "more steps" not in said
    assert {"calls_collapse", "untrained_is_best"} <= {each["code"] for each in RunFolder(run).findings()}
    before, after = solved.metrics(kind="eval")
    assert before["metrics"] == after["metrics"] and before["metrics"]["accuracy"]["mean"] > 0.5
    for name in (run, run / "final", run / "best"):
        found = find_checkpoint(name, heard := Listener())
        torch.testing.assert_close(weights(Path(found.model)), weights(Path(caller)), atol=0, rtol=0)
        assert "This is the untrained model" in heard.warnings[0]
    exported = toolrl.export(run, solved.folder / "export", observer=(heard := Listener())).path
    torch.testing.assert_close(weights(exported), weights(Path(caller)), atol=0, rtol=0)
    assert "This is the untrained model" in heard.warnings[0]
    assert toolrl.evaluate(run / "last").metrics["accuracy"].mean < 0.2
    AutoModelForCausalLM.from_pretrained(run / "final")


def test_a_reward_of_noise_is_named_and_leaves_a_model_no_worse(solved):
    solved.write(
        "noise.py", "import zlib\ndef noise(answer, prompt):\n    return zlib.crc32(f'{answer}{prompt}'.encode()) % 7"
    )
    env = {"rewards": {"outcome": ["noise.py:noise"]}}
    result = solved.train(env=env, train={"steps": 8, "tasks_per_step": 6, "guidance": False})
    validations = RunFolder(result.run).validations()
    assert score(best_validation(validations)) >= score(validations[0]) > 0.5
    assert "reward_ignores_check" in {each["code"] for each in RunFolder(result.run).findings()}


def test_an_unfinished_run_stands_for_what_has_been_validated(sums, caller):
    with pytest.raises(ZeroDivisionError):
        sums.train(observer=At(2, lambda: 1 / 0), train={"steps": 3, "save_every": 1})
    assert find_checkpoint(sums.folder / "run", heard := Listener()).model == caller
    assert str(sums.folder / "run/last") in heard.warnings[0]
    assert find_checkpoint(sums.folder / "run/last").step == 1


def test_validation_changes_no_training_sample(sums):
    seldom, often = (sums.train(f"every-{n}", train={"steps": 3}, eval={"every": n}).run for n in (9, 1))
    torch.testing.assert_close(weights(seldom / "last"), weights(often / "last"), atol=0, rtol=0)


def test_a_finished_run_keeps_one_checkpoint_and_the_best_weights(sums):
    run = sums.train(train={"steps": 5}, eval={"every": 1}).run
    assert [path.name for path in run.glob("checkpoints/*")] == ["step-5"]
    assert len({path.stat().st_ino for path in run.rglob("*.safetensors")}) <= 2


def test_a_full_disk_is_mended_by_the_remedy_that_is_named(sums, monkeypatch):
    run = sums.train(train={"steps": 3, "save_every": 1}).run
    room = shutil.disk_usage(run)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: room._replace(free=1))
    with pytest.raises(toolrl.InputError, match="keep_checkpoints"):
        sums.train(resume=True, train={"steps": 4, "save_every": 1})
    sums.train(resume=True, train={"steps": 4, "save_every": 1, "keep_checkpoints": 1})
    assert list(RunFolder(run).checkpoints()) == [4]


def test_a_model_that_never_learned_short_prompts_is_measured_with_whole_schemas(sums, caller):
    result = sums.train(env={"tool_prompt": "names"}, eval={"set_aside": False})
    found = toolrl.compare(result.run, caller)
    short, whole = (len(each.episodes[0].turns[0].prompt_ids) for each in (found.result, found.against))
    assert short < whole == len(result.before.episodes[0].turns[0].prompt_ids)
    assert found.against.metrics == result.before.metrics


def test_a_resume_refuses_a_renamed_tool_and_other_starting_weights(sums, caller):
    source = 'def {}(expression: str) -> int:\n    """Evaluate an arithmetic expression."""\n    return 4'
    sums.base["model"]["name"] = str(shutil.copytree(caller, sums.folder / "model"))
    sums.base["env"]["tools"] = [{"type": "function", "ref": "tools.py", "side_effects": False}]
    sums.write("tools.py", source.format("calculator"))
    run = sums.train().run
    saved = (run / "tools.json").read_text()
    sums.write("tools.py", source.format("compute"))
    with pytest.raises(toolrl.InputError, match=r"gone: calculator\(expression\)\n  new: compute"):
        sums.train(resume=True, train={"steps": 3})
    assert (run / "tools.json").read_text() == saved
    sums.write("tools.py", source.format("calculator"))
    shutil.copy(run / "last/model.safetensors", sums.folder / "model")
    with pytest.raises(toolrl.InputError, match="the weights of the model that it started from"):
        sums.train(resume=True, train={"steps": 3})
