"""`train.branch`: further continuations from a turn, compared with those that share its state."""

import pytest

import toolrl
from tests.support.recipes import Listener
from toolrl.algorithms.advantages import assign_advantages
from toolrl.episode import Episode, Group, Task, Turn
from toolrl.recipe.schema import Train
from toolrl.training.batch import episode_samples


def episode(rewards, outcome, branch=None):
    turns = [Turn("", rewards={"subgoal": each}) for each in rewards]
    return Episode(Task(0, []), turns=turns, rewards={"won": outcome}, branch=branch)


def test_a_branch_is_compared_with_its_siblings_and_counts_once_with_its_parent():
    parent, other = episode([1, 0], 0), episode([0, 0], 0)
    branches = [episode([1, 1, 1], 4, (0, 1)), episode([1, 0], 0, (0, 1))]
    assign_advantages(Group([parent, other, *branches]), Train(scale_advantages=False))
    # The parent's tree returns 1 + 6/3 on average, and the other episode 0. From turn 1, its three get 0, 6 and 0.
    assert [[turn.advantage for turn in each.turns] for each in (parent, other, *branches)] == [
        pytest.approx(each) for each in ([1.5, -2], [-1.5, -1], [0, 4, 10 / 3], [0, -2])
    ]


WORLD = """
import random
class Counter:
    def __init__(self):
        self.calls = 0
    def calculator(self, expression: str) -> int:
        "Evaluate an arithmetic expression."
        self.calls += 1
        return {result}
"""


@pytest.mark.parametrize("staleness", [0, 1])
def test_a_branch_replays_the_calls_and_trains_only_its_own_turns(sums, staleness):
    sums.write("world.py", WORLD.format(result="eval(expression) if expression in ('2+2', '2+3') else 0"))
    env, listener = {"tools": [], "world": {"type": "class", "ref": "world.py:Counter", "workers": 3}}, Listener()
    train = {"steps": 1, "tasks_per_step": 1, "group_size": 4, "branch": 2, "max_staleness": staleness}
    sums.train(observer=listener, env=env, train=train, eval={"tasks": 1})
    (episodes,), (line,) = listener.episodes, sums.metrics()
    sampled, branches = episodes[:4], episodes[4:]
    assert len(branches) == line["branches"] == 2 * sum(len(each.turns) > 1 for each in sampled) > 0
    for branch in branches:
        first, own = branch.turns
        parent = sampled[branch.branch[0]]
        assert (first.output_ids, own.prompt_ids) == (parent.turns[0].output_ids, parent.turns[1].prompt_ids)
        assert branch.state["calls"] >= sum(call.ran for call in parent.turns[0].calls)
        assert episode_samples(branch)[0].trained[0] == len(own.prompt_ids)
    assert line["accuracy"] == sum(each.correct for each in sampled) / 4 and line["guided_share"] == 0
    own_turns = [turn for each in sampled for turn in each.turns] + [each.turns[1] for each in branches]
    assert line["tokens_sampled"] == sum(len(turn.output_ids) for turn in own_turns)


def test_a_world_that_does_not_come_back_the_same_loses_its_branches(sums):
    sums.write("world.py", WORLD.format(result="random.SystemRandom().randrange(10**9)"))
    env, listener = {"tools": [], "world": {"type": "class", "ref": "world.py:Counter", "workers": 3}}, Listener()
    sums.train(observer=listener, env=env, train={"steps": 1, "tasks_per_step": 1, "branch": 1}, eval={"tasks": 1})
    assert sums.metrics()[0]["branches_lost"] > 0 and any("another result" in each for each in listener.warnings)
    assert not any(call.ran for each in listener.episodes[0] if each.branch for call in each.turns[0].calls)


def test_live_side_effects_cannot_branch(sums):
    def errors(**tool):
        recipe = sums.recipe(env={"tools": [{"type": "calculator", "side_effects": True} | tool]}, train={"branch": 1})
        return [each.message for each in toolrl.dry_run(recipe).findings if each.level == "error"]

    assert not errors(mode="record") and "live side effects: calculator" in errors()[0]
    with pytest.raises(toolrl.InputError, match="side effects"):
        toolrl.train(sums.folder / "config.yaml", sums.folder / "run")


def test_a_branch_that_breaks_a_rule_earns_its_shared_turns_nothing_and_a_crash_costs_them_nothing():
    cheat, honest, crashed = episode([0, 0], 0), episode([0, 0], 0), episode([0, 0], 0)
    group = Group([cheat, honest, crashed, episode([0, 0], 1, (0, 1)), episode([0, 0], 1, (2, 1))])
    for each in group.episodes:
        each.rules = {"rule": each is not group.episodes[3]}
    crashed.stop_reason = toolrl.StopReason.ENV_CRASHED
    assign_advantages(group, Train())
    assert cheat.turns[0].advantage == honest.turns[0].advantage < 0 < crashed.turns[0].advantage
    assert crashed.turns[1].advantage < 0 and group.episodes[3].turns[1].advantage < 0
