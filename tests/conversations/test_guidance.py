"""Help within a conversation, and what is imitated of one."""

from dataclasses import replace

import pytest

import toolrl
from tests.support.recipes import call
from toolrl.episode import Group, Origin
from toolrl.guidance.evidence import Evidence
from toolrl.guidance.failure import Failure, slips
from toolrl.guidance.helps import grammar, retry, search
from toolrl.guidance.imitation import MENDED, WEIGHT, mark_imitated
from toolrl.guidance.search.conversation import ConversationSearch
from toolrl.rollout.context import open_context

DESK = """
from typing import Literal

class Guest:
    def __init__(self):
        self.heard = []

    def reply(self, message):
        self.heard.append(message)
        return None if "booked" in message else "Friday, for two." if "When" in message else "Pardon?"

def book(day: Literal["mon", "tue", "fri"], seats: Literal[1, 2, 3]) -> str:
    '''Book a table.'''
    return "ok"

def price(dish: Literal["tea", "pie"]) -> int:
    return 22 if dish == "pie" else 21

WANTED = {"day": "fri", "seats": 2}

def served(user, calls):
    return [each["arguments"] for each in calls] == [WANTED] and "booked" in user["heard"][-1]

def progress(calls, messages):
    if calls:
        return 1.0 if calls[0]["arguments"] == WANTED else -1.0
    said = [each["content"] for each in messages if each["role"] == "assistant"][-1]
    return 1.0 if "When" in said else 0.0 if "booked" in said else -1.0
"""
RIGHT, WRONG = call("book", day="fri", seats=2), call("book", day="mon", seats=3)
WITH_TURN_REWARDS = {"rewards": {"turn": ["desk.py:progress"], "outcome": ["desk.py:served"]}}


@pytest.fixture
def desk(project):
    project.write("desk.py", DESK)
    project.base["env"] |= {
        "tasks": project.tasks([{"prompt": f"A table for {name}, please."} for name in "abcdefghijklmnop"]),
        "tools": [{"type": "function", "ref": "desk.py:book", "side_effects": False}],
        "user": {"ref": "desk.py:Guest"},
        "check": "desk.py:served",
        "max_turns": 6,
    }
    return project


def starts_of(help_, project, *scripts, **sections):
    """What one kind of help makes of these failed episodes; and them, and the chat format."""
    episodes = project.play(*scripts, **sections)
    for turn in (turn for each in episodes for turn in each.turns):
        turn.logprobs = [-0.5] * len(turn.output_ids)
    with open_context(toolrl.load_recipe(project.recipe(**sections))) as context:
        (env,) = context.envs
        own = ConversationSearch(env, episodes[0].task, Evidence(), 3000)
        failure = Failure(context, env, Group(list(episodes)), Evidence(), own, seed=0, room=16)
        return env.event_loop.wait_for(help_.starts(failure)), episodes, context.chat


@pytest.mark.parametrize("env", [{}, WITH_TURN_REWARDS])
def test_search_mends_a_call_and_keeps_what_was_said_before_it(desk, env):
    (start,), (failed,), chat = starts_of(search, desk, ["When?", WRONG, "It is booked."], env=env)
    assert len(start.forced) == 2 and start.forced[0] == failed.turns[0].output_ids
    assert chat.decode(start.forced[1][:-1]) == RIGHT
    assert failed.turns[1].calls[0].arguments == {"day": "mon", "seats": 3} and not failed.correct


def test_search_leaves_a_conversation_whose_calls_are_right(desk):
    found, (failed,), _ = starts_of(search, desk, ["When?", RIGHT, *["Hm."] * 4], env=WITH_TURN_REWARDS)
    assert not failed.correct and found == []


def test_search_is_on_with_a_user_but_only_for_safe_tools(desk):
    def finding(**env):
        return next(each.message for each in toolrl.dry_run(desk.recipe(env=env)).findings if each.code == "search")

    assert "Search is on" in finding()
    assert "side effects" in finding(tools=["desk.py:book"])


def test_a_retry_starts_at_the_first_slip_of_the_conversation_that_got_furthest(desk):
    early, late = ["Hm.", "When?", RIGHT, "Hm.", "Hm.", "Hm."], ["When?", "Hm.", WRONG, "It is booked."]
    found, (_, furthest), _ = starts_of(retry, desk, early, late, env=WITH_TURN_REWARDS)
    assert len(found) == 8 and {start.forced[:-1] == (furthest.turns[0].output_ids,) for start in found} == {True}
    assert all(start.banned == furthest.turns[1].output_ids[len(start.forced[1])] for start in found)


def test_without_turn_rewards_help_starts_at_a_call_or_the_last_turn(desk):
    assert {len(start.forced) for start in starts_of(retry, desk, ["When?", WRONG, "It is booked."])[0]} == {2, 3}
    held, (failed,), _ = starts_of(grammar, desk, ["When?", call("book", day="someday"), "It is booked."])
    assert held and all(start.forced == (failed.turns[0].output_ids,) and start.grammar for start in held)


@pytest.mark.parametrize(
    ("guided", "taught"),
    [
        (["When?", "Hm.", RIGHT, "It is booked."], [1, 0, 1, 1]),  # a success, but for its slip
        (["When?", RIGHT, "It is booked."], [1, MENDED, 1]),
        (["When?", RIGHT, "Hm.", "When?", "Hm.", "Hm."], [1, MENDED, 0, 0, 0, 0]),  # further, until it slipped
        (["When?", WRONG, "When?", "When?", "It is booked."], [0] * 5),  # more pay, but only after a slip
    ],
)
def test_a_slip_is_never_imitated_and_a_call_that_mends_one_counts_most(desk, guided, taught):
    own, helped = desk.play(["When?", WRONG, "It is booked."], guided, env=WITH_TURN_REWARDS)
    for turn in helped.turns:
        turn.advantage = 0.0
    mark_imitated([Group([own, replace(helped, origin=Origin.GUIDED)])], log_likelihoods=None)
    assert [turn.advantage / WEIGHT for turn in helped.turns] == taught


def test_a_reply_that_mends_a_slip_counts_like_any_other(desk):
    scripts = ["When?", RIGHT, *["Hm."] * 4], ["When?", RIGHT, "It is booked."]
    own, helped = desk.play(*scripts, env=WITH_TURN_REWARDS)
    mark_imitated([Group([own, replace(helped, origin=Origin.GUIDED)])], log_likelihoods=None)
    assert slips(own)[0] == 2 and [turn.advantage for turn in helped.turns] == [WEIGHT] * 3


def test_a_cost_is_no_slip(desk):
    env = {"rewards": {"turn": ["call_cost"], "outcome": ["desk.py:served"]}}
    (failed,) = desk.play(["When?", WRONG, "It is booked."], env=env)
    assert failed.turns[1].reward < 0 and slips(failed) == []


def test_search_mends_a_call_whose_result_only_the_reply_can_use(desk):
    env = {"tools": [{"type": "function", "ref": "desk.py:price", "side_effects": False}], "check": "exact_match"}
    env["tasks"] = desk.tasks([{"prompt": f"A pie for {name}.", "answer": 22} for name in "abcdefghijklmnop"])
    (start,), _, chat = starts_of(search, desk, ["When?", call("price", dish="tea"), "21, booked"], env=env)
    assert chat.decode(start.forced[1][:-1]) == call("price", dish="pie")
