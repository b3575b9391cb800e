import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.recipes import call
from toolrl import Episode, Group, Task, Turn
from toolrl.algorithms.advantages import assign_advantages
from toolrl.recipe.schema import ESTIMATORS, Train

GOOD, BAD = call("calculator", expression="3+4"), call("calculator", expression="?")
reward = st.floats(-5, 5)
episodes = st.tuples(st.lists(reward, min_size=1, max_size=3), reward, st.booleans(), st.booleans())


@given(st.lists(episodes, min_size=2, max_size=8), st.sampled_from(ESTIMATORS), st.booleans())
def test_breaking_a_rule_never_pays(rows, estimator, scale):
    group = [
        Episode(
            Task(0, []), turns=[Turn("", rewards={"t": t}) for t in turns], rewards={"o": o}, rules={"a": a, "b": b}
        )
        for turns, o, a, b in rows
    ]
    assign_advantages(Group(group), Train(advantage=estimator, scale_advantages=scale))
    for worse, better in ((a, b) for a in group for b in group if [*a.rules.values()] < [*b.rules.values()]):
        assert max(turn.advantage for turn in worse.turns) <= min(0, *(turn.advantage for turn in better.turns))


@pytest.mark.parametrize(("role", "paid"), [("constraint", 100), ("gate", 0)])
def test_a_right_answer_that_breaks_a_rule_ranks_below_a_wrong_one(project, role, paid):
    rewards = {"turn": [{"type": "bad_call", "role": role}], "outcome": [{"type": "exact_match", "weight": 100}]}
    breaks, wrong, right = project.play([BAD, "7"], [GOOD, "8"], [GOOD, "7"], env={"rewards": rewards})
    assert (breaks.correct, breaks.broken_rules, breaks.rewards) == (True, ["bad_call"], {"exact_match": paid})
    assert breaks.turns[-1].advantage < wrong.turns[-1].advantage < right.turns[-1].advantage


def test_a_gate_that_is_paid_once_needs_one_turn(project):
    used, skipped = project.play([GOOD, "7"], ["7"], env={"rewards": {"turn": [{"type": "call_ok", "role": "gate"}]}})
    assert (used.total_reward, skipped.total_reward, skipped.broken_rules) == (2, 0, ["call_ok"])
