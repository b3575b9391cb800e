import itertools
import math

import pytest
from hypothesis import given, strategies

from tests.support.recipes import call
from toolrl.algorithms import advantages
from toolrl.algorithms.advantages import Scored
from toolrl.errors import InputError, WorkError

# Three episodes of two, one and three turns. Their totals are 3, 0 and 3.
GROUP = [Scored([1, 0], 2, ["q", "a"]), Scored([0], 0, ["q"]), Scored([0, 1, 1], 1, ["q", "a", "b"])]
THIRD, HALF = 1 / math.sqrt(3), 1 / math.sqrt(2)


def close(found, expected):
    return all(row == pytest.approx(values, abs=1e-3) for row, values in zip(found, expected, strict=True))


@pytest.mark.parametrize(
    ("name", "alpha", "scale", "expected"),
    [
        ("grpo_outcome", 1, True, [[1, 1], [-1], [0, 0, 0]]),
        ("grpo_merged", 1, True, [[THIRD] * 2, [-2 * THIRD], [THIRD] * 3]),
        ("grpo_merged", 1, False, [[1, 1], [-2], [1, 1, 1]]),
        # Returns from the three turns are (3, 0, 3), (2, 0, 3) and (2, 0, 2). The totals deviate by √3.
        ("turn_return", 1, True, [[THIRD, THIRD / 3], [-2 * THIRD], [THIRD, 4 * THIRD / 3, 2 * THIRD / 3]]),
        ("turn_return", 0.5, False, [[2 / 3, 0], [-5 / 6], [1 / 6, 1, 2 / 3]]),
        ("rloo", 1, True, [[1.5, 1.5], [-3], [1.5] * 3]),
        # By turn the z-scores are (2, -1, -1), (-1, -1, 2) and (-1, -1, 2), each over √3. The outcome's are (1, -1, 0).
        ("mt_grpo", 1, True, [[1, 1 - 2 * THIRD], [-3 * THIRD - 1], [3 * THIRD, 4 * THIRD, 2 * THIRD]]),
        ("mt_grpo", 0.5, False, [[2 / 3, 0], [-5 / 6], [1 / 6, 1, 2 / 3]]),
        # Returns from "q" are 3, 0 and 3; from "a", 2 and 3; "b" is alone.
        ("gigpo", 1, True, [[2 * THIRD, THIRD - HALF], [-4 * THIRD], [2 * THIRD, THIRD + HALF, THIRD]]),
        ("gigpo", 0.5, False, [[2, 1], [-3], [1, 1, 1]]),
    ],
)
def test_estimators_match_values_worked_out_by_hand(name, alpha, scale, expected):
    assert close(advantages.ESTIMATORS[name](GROUP, alpha, scale), expected)


def expected_push_to_stop(estimator, stop, go_on, chance=0.5, size=4):
    """The exact mean gradient on the logit of stopping at once, over every group that can be drawn."""
    total = 0.0
    for stops in itertools.product((True, False), repeat=size):
        found = estimator([stop if each else go_on for each in stops], 1.0, True)
        likelihood = math.prod(chance if each else 1 - chance for each in stops)
        total += likelihood * sum(turns[0] * (each - chance) for turns, each in zip(found, stops, strict=True))
    return total


@pytest.mark.parametrize("chance", [0.2, 0.5, 0.9])
def test_the_default_does_not_favour_stopping_early(chance):
    from toolrl.recipe.schema import Train

    default, stop = advantages.ESTIMATORS[Train().advantage], Scored([0], 1, ["q"])
    push = {gain: expected_push_to_stop(default, stop, Scored([0, gain], 1, ["q", "a"]), chance) for gain in (-1, 0, 1)}
    assert push[1] < -0.1  # going on earns more
    assert push[0] == 0
    assert push[-1] == pytest.approx(-push[1])


def test_a_failed_call_never_ranks_above_one_that_works_at_the_same_outcome(project):
    good, bad = call("calculator", expression="3+4"), call("calculator", expression="3+")
    episodes = [[good, "7"]] * 4 + [[bad, good, "7"]] + [["1"]] * 3
    env = {"rewards": {"turn": [{"type": "result_has_answer", "weight": 0.5}]}}
    first = [each.turns[0].advantage for each in project.play(*episodes, env=env)]
    assert first[0] == pytest.approx(0.724, abs=1e-3) and first[4] <= first[0]


def test_a_small_cost_stays_small(project):
    episodes = [[*[call("calculator", expression="3+4")] * 3, "7"]] * 4 + [["1"]] * 4
    played = project.play(*episodes, env={"rewards": {"turn": [{"type": "call_cost", "weight": 0.02}]}})
    assert [each.turns[0].advantage for each in played] == pytest.approx([0.879] * 4 + [-0.879] * 4, abs=1e-3)


def test_without_turn_rewards_the_default_is_grpo_and_equal_totals_are_flat():
    group = [Scored([0] * turns, outcome) for turns, outcome in ((2, 1), (1, 0), (4, 0.5), (0, 0))]
    assert close(advantages.turn_return(group, 1, True), advantages.grpo_outcome(group, 1, True))
    assert advantages.turn_return([Scored([1, 0], 0), Scored([0, 1], 0)], 1, True) == [[0, 0], [0, 0]]


REWARD = """
def score(answer):
    return {"none": None, "nan": float("nan"), "inf": float("inf")}[answer] if answer.isalpha() else float(answer)
"""


@pytest.mark.parametrize("estimator", ["turn_return", "mt_grpo", "grpo_outcome", "grpo_merged"])
def test_unscored_episodes_stay_out_of_the_baseline(project, estimator):
    project.write("reward.py", REWARD)
    sections = {"env": {"rewards": {"outcome": ["reward.py:score"]}}, "train": {"advantage": estimator}}
    episodes = project.play(["2"], ["none"], ["nan"], ["inf"], ["4"], **sections)
    assert [each.turns[0].advantage for each in episodes] == pytest.approx([-0.707, 0, 0, 0, 0.707], abs=1e-3)
    assert [each.unscored is not None for each in episodes] == [False, True, True, True, False]
    assert [each.turns[0].advantage for each in project.play(["2"], ["none"], **sections)] == [0, 0]


@pytest.mark.parametrize(("estimator", "size"), [("rloo", 2), ("gigpo", 2 * HALF)])
def test_unscored_episodes_with_the_other_estimators(project, estimator, size):
    project.write("reward.py", REWARD)
    episodes = project.play(
        ["2"], ["none"], ["4"], env={"rewards": {"outcome": ["reward.py:score"]}}, train={"advantage": estimator}
    )
    assert [each.turns[0].advantage for each in episodes] == pytest.approx([-size, 0, size], abs=1e-3)


def test_equal_totals_with_different_turn_rewards_are_not_flat():
    early, late = advantages.mt_grpo([Scored([1, 0], 0), Scored([0, 1], 0)], 1, True)
    assert close([early, late], [[0, -HALF], [0, HALF]])


def test_a_users_estimator_loads_by_ref(project):
    project.write(
        "mine.py",
        "def raw(group, alpha, scale):\n    return [[e.outcome] for e in group]\nshort = lambda *a: [[]]",
    )
    assert [each.turns[0].advantage for each in project.play(["7"], ["8"], train={"advantage": "mine.py:raw"})] == [
        1,
        0,
    ]
    with pytest.raises(WorkError, match="a number for each turn"):
        project.play(["7"], ["8"], train={"advantage": "mine.py:short"})
    with pytest.raises(InputError, match="Did you mean `raw`"):
        project.play(["7"], ["8"], train={"advantage": "mine.py:rawr"})


def test_one_retry_among_right_episodes_gets_no_outsized_advantage():
    """The totals hardly differ, and the rewards from the second turn on differ much."""
    at_once, retried = Scored([0.45, 0], 1), Scored([-0.05, 0.45, 0], 1)
    *others, own = advantages.turn_return([at_once] * 7 + [retried], 1.0, True)
    assert own == pytest.approx([-0.275, 2.473, 0], abs=2e-3)
    assert others == [pytest.approx([0.039, -0.353], abs=2e-3)] * 7


PAY = strategies.floats(-2, 2).map(lambda value: round(value, 4))


@given(strategies.lists(strategies.builds(Scored, strategies.lists(PAY, max_size=5), PAY), min_size=2, max_size=9))
def test_no_advantage_of_the_default_exceeds_the_root_of_the_groups_size(group):
    found = advantages.turn_return(group, 1.0, True)
    assert all(abs(value) <= math.sqrt(len(group)) for turns in found for value in turns)
