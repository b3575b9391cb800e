import random
from collections import Counter

import pytest

from toolrl.episode import Episode, Task, ToolCall, Turn
from toolrl.evaluation.evaluate import Evaluation
from toolrl.evaluation.metrics import _passes, difference_interval, mean_interval, share_interval


@pytest.mark.parametrize("samples", [1, 4])
@pytest.mark.parametrize("truth", [0.005, 0.03, 0.5, 0.97, 0.995])
def test_intervals_cover_the_truth(truth, samples):
    rng = random.Random(0)

    def task():
        chance = rng.betavariate(truth, 1 - truth)  # tasks differ, so a task's samples go together
        return sum(rng.random() < chance for _ in range(samples)) / samples

    found = [share_interval([task() for _ in range(100)]) for _ in range(500)]
    assert sum(each.low <= truth <= each.high for each in found) >= 0.93 * 500
    assert max(each.high - each.low for each in found) < 0.2


@pytest.mark.parametrize("truth", [0.01, 0.5, 0.99])
def test_intervals_of_pass_at_k_cover_the_truth(truth):
    rng, covered = random.Random(0), Counter()
    all_right = truth * (truth + 1) / 2  # the second moment of Beta(truth, 1 - truth)
    for _ in range(300):
        chances = [rng.betavariate(truth, 1 - truth) for _ in range(50)]
        episodes = [Episode(Task(n, []), correct=rng.random() < p) for n, p in enumerate(chances) for _ in range(3)]
        found = _passes(episodes)
        for name, value in {"pass@2": 2 * truth - all_right, "pass^2": all_right}.items():
            covered[name] += found[name].low <= value <= found[name].high
    assert min(covered.values()) >= 0.93 * 300


@pytest.mark.parametrize("samples", [1, 4])
@pytest.mark.parametrize(("a", "b"), [(0.01, 0.005), (0.03, 0), (0.6, 0.5), (0.99, 0.97), (0.98, 0.01), (1, 1)])
def test_intervals_of_a_difference_cover_the_truth(a, b, samples):
    rng = random.Random(0)

    def task():
        ease = rng.random()  # half the draws go by the task, which both models share
        return sum(
            (rng.choice([ease, rng.random()]) < a) - (rng.choice([ease, rng.random()]) < b) for _ in range(samples)
        )

    found = [difference_interval([task() / samples for _ in range(60)]) for _ in range(600)]
    assert sum(each.low <= a - b <= each.high for each in found) >= 0.93 * 600


def test_a_means_interval_is_students():
    found = mean_interval([1, 2, 3])
    assert (found.low, found.high) == pytest.approx((2 - 2.484, 2 + 2.484), abs=1e-3)


def test_tasks_are_the_unit_and_unscored_episodes_are_left_out():
    called = Turn("", calls=[ToolCall("a", {}, error="no")], logprobs=[-1.0, None])
    episodes = [Episode(Task(0, []), turns=[called], correct=True) for _ in range(3)]
    episodes += [
        Episode(Task(1, []), turns=[Turn("", problem="bad")], correct=False),
        Episode(Task(2, []), unscored="x"),
    ]
    result = Evaluation.of(episodes)
    means = {name: estimate.mean for name, estimate in result.metrics.items()}
    assert (result.tasks, means["accuracy"]) == (3, 0.5)
    assert [means[name] for name in ("call_rate", "malformed_rate", "tool_error_rate", "unscored_rate", "tokens")] == [
        1 / 3
    ] * 5
    assert Evaluation.from_json(result.to_json()) == result
