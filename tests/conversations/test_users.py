"""A user in Python."""

import asyncio
import os
import runpy

import pytest

import toolrl
from tests.support.recipes import call, public_data
from toolrl.envs.environment import open_environments
from toolrl.envs.session import Session
from toolrl.episode import ToolCall, Turn
from toolrl.evaluation.failures import cause_of
from toolrl.recipe.shipped import CONFIGS
from toolrl.rollout.policies import ScriptedPolicy
from toolrl.rollout.runner import run_episode

GUEST = """
import os

class Guest:
    everyone = []

    def __init__(self, number):
        self._number, self.heard, self.pid = number, [], os.getpid()
        self.everyone.append(self)
        self.others = len(self.everyone) - 1

    def reply(self, message):
        self.heard.append(message)
        if message == "crash":
            os._exit(1)
        if message == "odd":
            return 5
        return f"It is {self._number}." if message.endswith("?") else None

class Mute:
    pass

def doubled(user, state, number, calls):
    return user == state and bool(calls) and str(2 * number) in user["heard"][-1]

def wanted(expected_calls):
    return expected_calls == [{"name": "calculator", "arguments": {"expression": "1"}}]
"""
DOUBLE = call("calculator", expression="2*41")
DIALOGUE = [
    {"assistant": "Which number?"},
    {"user": "Make it 9."},
    {"call": {"name": "calculator", "arguments": {"expression": "2*9"}}},
    {"assistant": "That is 18."},
]


@pytest.fixture
def guest(project):
    project.write("guest.py", GUEST)
    tasks = project.tasks(
        [{"prompt": f"Double my number, {name}.", "number": 41 + n} for n, name in enumerate("abcdefghijklmnop")]
    )
    env = {"tasks": tasks, "user": {"ref": "guest.py:Guest"}, "check": "guest.py:doubled", "max_turns": 5}
    project.base["env"] |= env
    return project


def test_each_episode_has_its_own_who_hears_replies_and_ends_it(guest):
    right, wrong = guest.play(["Which?", DOUBLE, "82"], ["83"])
    assert (right.correct, right.stop_reason, right.answer, wrong.correct) == (True, "answered", "82", False)
    assert right.turns[0].observations == [{"role": "user", "content": "It is 41."}]
    assert right.state["heard"] == ["Which?", "82"] and wrong.state["heard"] == ["83"]
    assert right.state["others"] == wrong.state["others"] == 0 and right.state["pid"] != os.getpid()


@pytest.mark.parametrize(("reply", "why"), [("crash", "the user failed"), ("odd", "must return text or None, not int")])
def test_its_failure_leaves_one_episode_unscored(guest, reply, why):
    broken, sound = guest.play([reply], ["Which?", DOUBLE, "82"])
    assert why in broken.unscored and broken.correct is None and sound.correct


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"user": {"ref": "guest.py:Mute"}}, "a user needs a method `reply"),
        ({"user": {"ref": "guest.py:doubled"}}, "expected a class"),
        ({"tasks": {"generator": "arithmetic"}}, "asks for `number`, which this task lacks"),
        ({"examples": [{"dialogue": [{"user": "Hi"}]}]}, "the user speaks only after the assistant"),
    ],
)
def test_a_user_that_cannot_work_is_refused(guest, change, error):
    with pytest.raises(toolrl.InputError, match=error):
        guest.play(["Hi"], env=change)


@pytest.mark.parametrize(("dialogue", "said"), [(DIALOGUE, "Make it 9."), (DIALOGUE[:1] + DIALOGUE[2:], "It is 9.")])
def test_an_example_may_be_a_dialogue(guest, dialogue, said):
    examples = [{"prompt": "Twice mine?", "columns": {"number": 9}, "dialogue": dialogue}]
    report = toolrl.dry_run(guest.recipe(env={"examples": examples}))
    (example,) = report.envs[0].examples
    assert example.correct and [each["content"] for each in example.messages][1:] == [
        "Which number?",
        said,
        "",
        "18",
        "That is 18.",
    ]
    assert "winnable" in [each.code for each in report.findings]


def test_the_audit_finds_a_user_who_is_satisfied_with_anything(guest):
    guest.write("easy.py", "def content(user):\n    return bool(user['heard'])")
    examples = [{"prompt": f"Twice mine, {n}?", "columns": {"number": 9}, "dialogue": DIALOGUE} for n in range(2)]
    report = toolrl.dry_run(guest.recipe(env={"examples": examples, "check": "easy.py:content"}))
    assert "weak_check" in [each.code for each in report.findings]


def test_the_audit_finds_a_claim_that_needs_no_call(guest):
    guest.write("easy.py", "def told(user, number):\n    return user['heard'][1:] == [f'Doubled {number}.']")
    dialogue = [DIALOGUE[0], *DIALOGUE[2:3], {"assistant": "Doubled 9."}]
    examples = [{"prompt": "Twice mine?", "columns": {"number": 9}, "dialogue": dialogue}]
    report = toolrl.dry_run(guest.recipe(env={"examples": examples, "check": "easy.py:told"}))
    assert any("say that it is done, with no call" in each.message for each in report.findings)


def test_a_reward_may_ask_for_the_expected_calls(guest):
    row = {"prompt": "One?", "wished": [{"name": "calculator", "arguments": {"expression": "1"}}]}
    env = {"tasks": guest.tasks([row]) | {"calls": "wished"}, "user": None, "check": "guest.py:wanted"}
    assert guest.play(["No."], env=env)[0].correct


@pytest.mark.parametrize(
    ("replies", "kind"),
    [
        (["Which?", "Which?", "No."], "asked_again"),
        ([call("calculator", expression="77"), "77"], "call_too_early"),
        (["Which?", call("calculator", expression="14"), "14"], "lost_value"),
        (["Which?", "That is 99."], "invented_fact"),
    ],
)
def test_its_failures_have_kinds_of_their_own(guest, replies, kind):
    assert cause_of(guest.play(replies)[0]).kind == kind


def test_it_trains_with_guidance(guest):
    examples = [{"prompt": "Twice mine?", "columns": {"number": 9}, "dialogue": DIALOGUE}]
    train = {"steps": 2, "tasks_per_step": 2, "group_size": 2, "audit": False}
    guest.train(env={"examples": examples}, train=train, generation={"max_new_tokens": 6})
    assert any(each["guided"] for each in guest.episodes("step-1")) and guest.metrics()[0]["tokens_trained"] > 0


def salon_script(task, skip=(), wrong_day=False):
    """What a perfect assistant would do, given the customer's goal."""
    wants, salons, turns = {slot: value[1] for slot, value in task["wants"].items()}, task["salons"], []
    if task["search"]:
        names = list(dict.fromkeys(each["stylist_name"] for each in salons[:3]))[: 1 + task["wants_another"]]
        salon = next(each for each in salons if each["stylist_name"] == names[-1])
        turns += ["Which city?"] * (task["wants"]["city"][0].lower() not in task["prompt"].lower())
        turns += [ToolCall("FindProvider", task["search"]), *(f"How about {name}?" for name in names)]
        turns += [f"It is {salon[slot]}." for slot in task["questions"]]
        wants["salon"] = names[-1]
    if task["books"]:
        for change in [{}, task["change"]][: 1 + bool(task["change"])]:
            wants |= {slot: value[1] for slot, value in change.items()}
            turns += [f"Is {wants['salon']} on {wants['date']} at {wants['time']} right?"] * ("confirm" not in skip)
        day = "2019-03-29" if wrong_day else wants["date"]
        booking = {"stylist_name": wants["salon"], "appointment_time": wants["time"], "appointment_date": day}
        turns += [ToolCall("BookAppointment", booking)] * ("book" not in skip) + ["It is booked."]
    return [Turn("", calls=[each]) if isinstance(each, ToolCall) else Turn(each, content=each) for each in turns]


def test_the_salon_customer_is_satisfied_by_every_right_conversation_and_by_no_shortcut():
    folder = public_data("sgd")
    recipe = toolrl.load_recipe("assistant", [f"env.{key}.options.folder={folder}" for key in ("tasks", "eval_tasks")])
    with open_environments(recipe.environments) as (env,):

        def verdicts(tasks, **how):
            plays = (
                run_episode(ScriptedPolicy(salon_script(each.columns, **how)), Session(env, each)) for each in tasks
            )
            return [asyncio.run(play).correct for play in plays]

        assert verdicts(env.eval_tasks) == [True] * 87
        booking = [task for task in env.eval_tasks if task.columns["books"]][:20]
        for task in booking:  # all that the tool said, at every turn
            pasted = " ".join(" ".join(salon.values()) for salon in task.columns["salons"][:2])
            script = [*salon_script(task.columns)[:1], *(Turn(pasted, content=pasted) for _ in range(6))]
            heard = asyncio.run(run_episode(ScriptedPolicy(script), Session(env, task))).user_state
            assert heard["mistakes"] > 2 and heard["booking"] is None
        for how in ({"skip": ["book"]}, {"skip": ["confirm"]}, {"wrong_day": True}):
            assert verdicts(booking, **how) == [False] * 20


def test_the_dialogues_become_logs_with_their_tools():
    logs = runpy.run_path(str(CONFIGS / "convert_sgd.py"))["logs"]
    rows = list(logs(0, 0, public_data("sgd"), "test", "Movies_1"))
    called = {c["function"]["name"] for row in rows for each in row["messages"] for c in each.get("tool_calls", ())}
    assert len(rows) == 84 and called <= {tool["function"]["name"] for tool in rows[0]["tools"]}
