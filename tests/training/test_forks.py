"""Forks: exploration where a whole group repeats one mistake."""

import collections
import math

import pytest

from tests.support.recipes import Listener
from toolrl.episode import Episode, Task, ToolCall, Turn
from toolrl.rollout.forks import fork_requests
from toolrl.rollout.policies import RolloutRequest


def failed(*chances, calls=True, correct=False):
    turn = Turn("", calls=[ToolCall("f", {})] * calls, output_ids=[7] * len(chances))
    turn.logprobs = [chance and math.log(chance) for chance in chances]
    return Episode(Task(0, []), turns=[turn], correct=correct)


def test_a_fork_falls_where_a_sample_that_differs_would_first_differ():
    requests = fork_requests(RolloutRequest(None, None), [failed(1.0, 0.9, None, 0.5)], 4000)
    counts = collections.Counter(request.fork.position for request in requests)
    assert counts.keys() == {1, 3} and counts[1] / 4000 == pytest.approx(0.1 / 0.55, abs=0.02)


@pytest.mark.parametrize("group", [[failed(0.5), failed(0.5, correct=True)], [failed(0.5, calls=False)], [failed(1.0)]])
def test_there_are_none_after_a_success_or_before_any_call_or_where_nothing_else_can_be_written(group):
    assert fork_requests(RolloutRequest(None, None), group, 4) == []


@pytest.mark.parametrize("staleness", [0, 1])
def test_a_group_that_repeats_its_mistake_learns_from_a_fork(sums, staleness):
    """So cold that a group's episodes are mostly the same."""
    sums.base["generation"]["temperature"] = 0.2
    train, listener = {"steps": 3, "tasks_per_step": 6, "group_size": 2, "learning_rate": 1e-9}, Listener()
    sums.base["env"]["tasks"] = sums.tasks([{"prompt": f"Question {n}", "answer": 4 + n % 2} for n in range(40)])
    sums.train(observer=listener, train=train | {"forks": 6, "max_staleness": staleness})
    episodes = [episode for step in listener.episodes for episode in step]
    forks = [episode for episode in episodes if episode.forked]
    assert len(forks) == sum(line["forks_kept"] for line in sums.metrics()) > 0
    for fork in forks:
        others = [each for each in episodes if each.task is fork.task and not each.forked]
        assert fork.correct and fork.guided and fork.turns[0].advantage > 0
        assert all(not each.correct and each.turns[0].advantage < 0 for each in others)
        assert fork.turns[0].prompt_ids == others[0].turns[0].prompt_ids
    for line, step in zip(sums.metrics(), listener.episodes, strict=True):
        assert line["accuracy"] == pytest.approx(sum(e.correct for e in step if not e.forked) / 12)
        assert line["guided_share"] == 0
