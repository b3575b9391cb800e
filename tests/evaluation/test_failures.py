import json

import toolrl
from tests.support.recipes import call
from toolrl.evaluation.failures import cause_of, group_failures

TOOLS = """
def weather(town: str, days: int = 1, region: str = "") -> str:
    "Get the weather."
def time(town: str) -> str:
    "Get the time."
"""


def test_each_wrong_call_is_named_by_its_first_mistake(project):
    project.write("tools.py", TOOLS)
    expected = [{"name": "weather", "arguments": {"town": "Oslo", "days": 2}}]
    tasks = project.tasks([{"prompt": "Oslo?", "calls": expected}, {"prompt": "Hi", "calls": []}]) | {"calls": "calls"}
    right, env = call("weather", town="Oslo", days=2), {"tasks": tasks, "tools": ["tools.py"]}
    replies = {
        "Sunny.": ("no_call", "weather", None),
        call("time", town="Oslo"): ("wrong_tool", "weather", None),
        call("weather", region="Oslo", days=2): ("wrong_argument_name", "weather", "town"),
        call("weather", town="Oslo"): ("missing_argument", "weather", "days"),
        call("weather", town="Oslo", days=3): ("wrong_value", "weather", "days"),
        call("time", town="Oslo") + right: ("needless_call", "time", None),
        right[:-20]: ("malformed", None, None),
    }
    episodes = project.play(*([each] for each in (*replies, right, call("weather", town="Oslo", days=4))), env=env)
    assert list(map(cause_of, episodes[:-2])) == list(replies.values())
    first, *rest = group_failures(episodes)
    assert [first[key] for key in ("kind", "count", "argument", "tasks")] == ["wrong_value", 2, "days", [0]]
    assert '"days": 3' in first["example"]["got"] and "`days`" in first["advice"] and len(rest) == 6
    assert cause_of(project.play([right], task=1, env=env)[0]) == ("needless_call", "weather", None)


def test_an_episode_that_runs_tools_is_named_by_what_they_said(project):
    replies = [
        (["8"], ("no_call", None, None)),
        ([call("calc", expression="3+4"), "8"], ("wrong_tool", "calc", None)),
        ([call("calculator", sum="3+4"), "8"], ("wrong_argument_name", "calculator", "sum")),
        ([call("calculator", expression=[3]), "8"], ("wrong_value", "calculator", "expression")),
        ([call("calculator", expression="3+"), "8"], ("tool_error", "calculator", None)),
        ([call("calculator", expression="3+4"), "8"], ("result_ignored", "calculator", None)),
        ([call("calculator", expression="4+4"), "8"], ("wrong_answer", "calculator", None)),
    ]
    assert list(map(cause_of, project.play(*(each for each, _ in replies)))) == [cause for _, cause in replies]


def test_an_example_shows_a_last_call_once(project):
    (group,) = group_failures(project.play([call("calculator", expression="4+4")], env={"max_turns": 1}))
    assert group["example"]["got"] == 'calculator({"expression": "4+4"})'


def test_eval_groups_the_failures_and_saves_the_episodes(project, plain_model):
    recipe = project.recipe(generation={"max_new_tokens": 3}, env={"holdout": 0.4})
    done = project.run("eval", plain_model, "--recipe", recipe, "--json", "--episodes", "out/all.jsonl")
    result, lines = json.loads(done.stdout), (project.folder / "out/all.jsonl").read_text().splitlines()
    wrong = [episode["task"] for episode in map(json.loads, lines) if not episode["correct"]]
    assert len(lines) == result["tasks"] and sorted(n for each in result["failures"] for n in each["tasks"]) == sorted(
        wrong
    )
    saved = project.write("result.json", done.stdout)
    assert toolrl.evaluate(saved).failures == result["failures"] != []
    refused = project.run("eval", plain_model, "--recipe", recipe, "--episodes", "tasks.jsonl")
    assert refused.returncode == 2 and "not a file of episodes" in refused.stderr
