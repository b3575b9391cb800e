"""A run that states no length stops once validation has nothing left to gain."""

from unittest.mock import Mock

import pytest

import toolrl
from toolrl.distributed.process_group import ProcessGroup
from toolrl.runs.folder import RunFolder
from toolrl.training.early_stop import is_finished, is_worth_validating
from toolrl.training.validation import Validator


def steps(count, accuracy=1.0, flat_share=1.0):
    return [{"step": n + 1, "accuracy": accuracy, "flat_share": flat_share} for n in range(count)]


def validation(step, right=64, tasks=64):
    return {"step": step, "tasks": tasks, "by_task": {str(n): float(n < right) for n in range(tasks)}}


@pytest.mark.parametrize(
    ("trained", "validated", "finished"),
    [
        (steps(8), validation(8), True),
        (steps(8), validation(8, right=61), True),
        (steps(8), validation(8, right=60), False),
        (steps(8), validation(7), False),  # that was another model
        (steps(8), validation(8, right=20, tasks=20), False),  # too few to tell
        (steps(8, accuracy=0.9), validation(8), False),
        (steps(8, flat_share=0.3), validation(8), False),  # a reward, as for brevity, still has something to teach
    ],
)
def test_it_takes_both_validation_and_training_to_finish_a_run(trained, validated, finished):
    assert is_finished(trained, [validated]) is finished


def test_a_validation_is_brought_forward_only_when_training_looks_solved_and_not_at_every_step():
    assert is_worth_validating(steps(12), [validation(4, right=50)])
    assert not is_worth_validating(steps(11), [validation(4, right=50)])
    assert not is_worth_validating(steps(8, accuracy=0.5), [validation(0, right=0)])


@pytest.mark.parametrize(
    ("overrides", "last", "due"),
    [([], 0, [18, 36, 40]), ([], 7, [25, 40]), (["eval.every=18"], 7, [18, 36, 40])],
)
def test_the_schedule_counts_from_the_last_validation_unless_the_recipe_sets_it(overrides, last, due):
    envs = [Mock(validation_tasks=range(64))]
    runner = Mock(recipe=toolrl.load_recipe("quickstart", overrides), envs=envs, ranks=ProcessGroup())
    validator = Validator(runner, Mock(validations=lambda: [validation(last)]), None, None)
    assert [step for step in range(last, 41) if validator.is_due(step, last_step=40)] == due


def test_a_solved_run_stops_stays_stopped_and_goes_on_when_given_a_length(sums):
    known = toolrl.evaluate(sums.base["model"]["name"], sums.recipe()).episodes[0]
    rows = [{"prompt": known.task.prompt, "answer": known.answer, "number": n} for n in range(300)]
    sums.base["env"] |= {"tasks": sums.tasks(rows)}
    sums.base["generation"] |= {"temperature": 0.01}
    sums.base["train"] = {"tasks_per_step": 1, "group_size": 2, "audit": False}
    run = RunFolder(sums.train().run)
    assert [line["step"] for line in run.validations()] == [0, 8]
    assert list(run.checkpoints()) == [8]
    sums.train(resume=True)
    assert len(sums.metrics()) == 8
    sums.train(resume=True, train={"steps": 9})
    assert len(sums.metrics()) == 9
