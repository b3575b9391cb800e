"""The benchmarks take too long to run here, but what they are built on must hold."""

import pytest

from benchmarks.learning import rewards
from benchmarks.step import TASKS
from toolrl.envs.environment import open_environments
from toolrl.recipe.load import load_recipe
from toolrl.rollout.context import open_context


@pytest.mark.parametrize(("task", "tools"), [("calculator", 1), ("long-prompt", 8)])
def test_the_timed_tasks_open(task, tools):
    with open_environments(load_recipe(*TASKS[task]).environments) as (env,):
        assert len(env.executors) == tools


def test_trl_is_not_paid_for_a_right_turn_that_never_ends(sums):
    with open_context(load_recipe(sums.recipe())) as context:
        task = context.envs[0].tasks[0]
        ids = context.chat.encode(str(task.answer))
        ended, cut_off = rewards(context, [task, task], [[*ids, context.chat.end_of_turn], ids])
    assert ended > cut_off == 0
