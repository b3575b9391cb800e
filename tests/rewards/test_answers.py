import pytest

from tests.support.recipes import call
from toolrl.episode import Episode, ExpectedCall, Task, ToolCall
from toolrl.errors import InputError
from toolrl.rewards import REWARDS
from toolrl.rewards.calls import match_calls


def score(kind, reply, expected, **settings):
    return REWARDS.load(kind)(type=kind, **settings).score(Episode(Task(0, [], expected), answer=reply))


@pytest.mark.parametrize(
    ("reply", "expected", "right"),
    [
        *[(reply, 7, True) for reply in ("7", "7.0", "It is 7.", "$7", "**7**")],
        *[(reply, 7, False) for reply in ("6 7 8", "17", "-7", "7.5", "0.7", "", None, "7 or 8")],
        ("1,234", "1234", True),
        ("7", "007", False),
        ("the Beatles!", ["Wings", "Beatles"], True),
        ("Beatles and Wings", ["Wings", "Beatles"], False),
        ("C", "C++", False),
        ("B", "A", False),
        ("(12,3)", "(1,23)", False),
        ("3, 4", "3,4", True),
        ("O", "O-", False),
        ("3.7.1", 3.7, False),
        ("3x7", 3, False),
        ("USD100", 100, True),
    ],
)
def test_exact_match(reply, expected, right):
    assert score("exact_match", reply, expected) == right


@pytest.mark.parametrize(
    ("kind", "reply", "expected", "settings", "value"),
    [
        ("exact_match", "3 and 4 make 7", 7, {"numbers": "last"}, 1),
        ("exact_match", "It is 7", 7, {"numbers": "whole"}, 0),
        ("exact_match", "2+5, so <a>7</a>", 7, {"extract": "<a>(.*?)</a>"}, 1),
        ("number", "3.14", 3.14159, {"tolerance": 0.01}, 1),
        ("number", "3.1", 3.14159, {"tolerance": 0.01}, 0),
        ("number", "101", 100, {"relative": 0.02}, 1),
        ("f1", "Paris, Texas", "Paris", {}, 2 / 3),
        ("json_equal", '```json\n{"b": [1], "a": 2}\n```', {"a": 2, "b": [1]}, {}, 1),
        ("json_equal", '{"a": true}', '{"a": 1}', {}, 0),
        ("json_equal", "{", "{}", {}, 0),
        ("regex", "ID-42", None, {"pattern": r"ID-\d+"}, 1),
        ("regex", "xaab", "a+b", {}, 0),
        ("no_answer", "", 7, {}, -1),
        ("no_answer", "8", 7, {}, 0),
    ],
)
def test_other_checks(kind, reply, expected, settings, value):
    assert score(kind, reply, expected, **settings) == pytest.approx(value)


def test_the_answer_in_a_result_or_in_reasoning_is_not_an_answer(project):
    add = call("calculator", expression="3+4")
    env = {"rewards": {"turn": [{"type": "result_has_answer", "weight": 0.5}, "bad_call", "call_cost"]}}
    episodes = project.play(
        [add, add, "Done."], ["<think>7</think>No idea."], [call("calculator", expression="17"), call("x")], env=env
    )
    assert [episode.correct for episode in episodes] == [False] * 3
    assert [turn.reward for turn in episodes[0].turns] == pytest.approx([0.45, -0.05, 0])
    assert [turn.reward for turn in episodes[2].turns] == pytest.approx([-0.05, -0.15])


def test_math_verify(project):
    env = {
        "tasks": project.tasks([{"prompt": f"Task {n}", "answer": r"\frac{1}{2}"} for n in "ab"]),
        "check": "math_verify",
    }
    episodes = project.play(["0.5"], [r"So $\boxed{2/4}$"], ["0.6"], ["maybe 3 or 0.5"], env=env)
    assert [episode.correct for episode in episodes] == [True, True, False, False]


def test_reasoning_gym_gives_no_credit_for_junk(project):
    from toolrl.tasks.generators.reasoning_gym import generate

    answer = next(generate(5, 0, "chain_sum"))["answer"]
    env = {"tasks": {"generator": "reasoning_gym", "count": 5, "options": {"name": "chain_sum"}}}
    assert [each.outcome_reward for each in project.play([answer], [f"{answer} or so, maybe"], ["x"], env=env)] == [
        1,
        0,
        0,
    ]


def test_columns_reach_a_reward_unchanged(project):
    rows = [{"prompt": "a", "x": {"a": 1}, "answer": 4}, {"prompt": "b", "x": {"b": 2}, "answer": 4.5, "late": 1}]
    rows.append({"prompt": "c", "x": None, "answer": "four"})
    project.write("reward.py", "def same(task, answer):\n    return repr(task) == answer")
    env = {"tasks": project.tasks(rows), "check": "reward.py:same"}
    assert all(project.play([repr(row)], task=n, env=env)[0].correct for n, row in enumerate(rows))


def test_a_reward_that_raises_leaves_the_episode_unscored(project):
    project.write("reward.py", "def share(answer):\n    return 1 / int(answer)")
    good, bad = project.play(
        ["2"], ["0"], env={"rewards": {"outcome": [{"type": "function", "ref": "reward.py:share", "weight": 3}]}}
    )
    assert (good.rewards, bad.rewards) == ({"share": 1.5}, {"share": None})
    assert "ZeroDivisionError" in bad.unscored


def test_a_parameter_that_nothing_fills_is_found_at_the_start(project):
    project.write("reward.py", "def mine(answr, optional=1): ...")
    with pytest.raises(InputError, match=r"asks for `answr`.*Did you mean `answer`"):
        project.play(["7"], env={"check": "reward.py:mine"})


@pytest.mark.parametrize(
    ("loose", "value", "right"),
    [(True, "new york 12*3", True), (True, "New York 1*23", False), (False, "new york 12*3", False)],
)
def test_only_bfcl_compares_texts_loosely(loose, value, right):
    expected = ExpectedCall("f", {"x": ["New York, 12*3"]}, loose=loose)
    assert (match_calls([ToolCall("f", {"x": value})], [expected]) == 1) == right
