import json

import pytest

import toolrl
from tests.support.recipes import call, public_data
from tests.support.servers import running_children, web_server
from toolrl.errors import InputError
from toolrl.tasks.readers.bfcl import bfcl_tasks

COUNTER = '''
import os

class Counter:
    def __init__(self, answer):
        self.total, self._goal = 0, answer

    def reset(self):
        return f"Reach {self._goal}."

    def add(self, amount: int) -> int:
        """Add to the total."""
        self.total += amount
        return self.total

    def crash(self):
        os._exit(1)

    def score(self):
        return self.total == self._goal

def overshoot(state, answer):
    return state["total"] - 7
'''


def test_each_episode_has_its_own_instance_and_its_state_is_scored(project):
    project.write("world.py", COUNTER)
    world = {"type": "class", "ref": "world.py:Counter", "workers": 2}
    env = {"tools": [], "world": world, "rewards": {"outcome": ["env_score", "world.py:overshoot"]}}
    episodes = project.play(*([call("add", amount=3), call("add", amount=n), "ok"] for n in (4, 5, 4, 6, 4)), env=env)
    assert [episode.correct for episode in episodes] == [True, False, True, False, True]
    assert [episode.rewards["overshoot"] for episode in episodes] == [0, 1, 0, 2, 0]
    assert episodes[0].opening[-1]["content"].endswith("Reach 7.")
    assert running_children() == []


def test_an_instance_that_dies_spoils_only_its_episode(project):
    project.write("world.py", COUNTER)
    env = {"tools": [], "world": "world.py:Counter"}
    dead, fine = project.play([call("crash"), "oh"], [call("add", amount=7), "ok"], env=env)
    assert "died" in dead.tool_calls[0].error and dead.unscored is None and dead.correct is False
    assert fine.correct


LATE_IMPORT = """
import pathlib, tempfile, time

class Heavy:
    def __init__(self):
        here = pathlib.Path(__file__).parent
        with tempfile.NamedTemporaryFile(dir=here, suffix=".busy"):
            time.sleep(1)
            self._busy = len(list(here.glob("*.busy")))

    def busy(self) -> int:
        return self._busy
"""


def test_new_workers_take_turns_to_make_their_first_instance(project, monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 1)
    project.write("world.py", LATE_IMPORT)
    env = {"tools": [], "world": "world.py:Heavy", "rewards": {"outcome": ["exact_match"]}}
    episodes = project.play(*[[call("busy"), "ok"]] * 10, env=env)
    assert max(int(episode.tool_calls[0].result) for episode in episodes) <= 4


def test_a_workers_first_instance_may_take_longer_than_a_call(project):
    project.write("world.py", LATE_IMPORT)
    world = {"type": "class", "ref": "world.py:Heavy", "timeout": 0.9}
    env = {"tools": [], "world": world, "rewards": {"outcome": ["exact_match"]}}
    (episode,) = project.play([call("busy"), "ok"], env=env)
    assert episode.unscored is None and episode.tool_calls[0].result == "1"


def test_a_worlds_method_can_be_recorded_instead_of_run(project):
    project.write("world.py", COUNTER)
    world = {"type": "class", "ref": "world.py:Counter", "modes": {"crash": "record"}}
    (episode,) = project.play([call("crash") + call("add", amount=7), "ok"], env={"tools": [], "world": world})
    assert episode.correct


def test_a_scripted_user_speaks_until_the_script_ends(project):
    tasks = project.tasks([{"prompt": f"Hi {n}", "answer": "c", "later": ["And?", "So?"]} for n in range(3)])
    (episode,) = project.play(["a", "b", "c", "unused"], env={"tasks": tasks, "user": {"script": "later"}})
    assert [message["content"] for message in episode.messages] == ["Hi 0", "a", "And?", "b", "So?", "c"]
    assert episode.correct


def completion(text):
    return {"choices": [{"message": {"content": text}}]}


def test_a_model_plays_the_user(project, monkeypatch):
    monkeypatch.setenv("USER_KEY", "sk-secret")
    replies = [(429, {"Retry-After": "0"}, ""), completion("Are you sure?"), completion("[DONE]")]
    with web_server(lambda request, n: replies[n]) as (url, seen):
        user = {"url": f"{url}/v1", "model": "m", "instructions": "You know it is {answer}.", "api_key": "${USER_KEY}"}
        (episode,) = project.play(["8", "7"], env={"user": user})
    assert episode.correct and episode.turns[0].observations == [{"role": "user", "content": "Are you sure?"}]
    assert (seen[-1].path, seen[-1].headers["Authorization"]) == ("/v1/chat/completions", "Bearer sk-secret")
    assert [message["role"] for message in seen[-1].body["messages"]] == ["system", "user", "assistant", "user"]
    assert "You know it is 7." in seen[-1].body["messages"][0]["content"]


def test_a_user_who_fails_leaves_the_episode_unscored(project):
    with web_server(lambda request, n: "junk") as (url, _):
        (episode,) = project.play(["7"], env={"user": {"url": url, "model": "m"}})
    assert (episode.stop_reason, episode.correct) == ("env_failed", None)


WEATHER = {
    "name": "weather",
    "parameters": {"type": "dict", "properties": {"city": {"type": "str"}, "days": {"type": "int"}}},
}


def test_function_calling_gives_partial_credit_and_checks_strictly(project):
    expected = [{"name": "weather", "arguments": {"city": "Oslo", "days": 3}}]
    rows = [
        {"prompt": "Oslo?", "tools": [WEATHER], "calls": expected},
        {"prompt": "Hi", "tools": [WEATHER], "calls": []},
    ]
    env = {
        "tasks": project.tasks(rows) | {"tools": "tools", "calls": "calls"},
        "tools": [],
        "rewards": {"outcome": ["call_match"]},
    }
    right = call("weather", days=3, city="Oslo")
    replies = [
        right,
        call("weather", city="Oslo", days=4),
        call("weather", city="Oslo"),
        call("other"),
        right * 2,
        "Sunny",
    ]
    episodes = project.play(*([reply] for reply in replies), env=env)
    assert [episode.outcome_reward for episode in episodes] == pytest.approx([1, 3 / 4, 2.5 / 4, 0, 3.5 / 4, 0])
    assert [episode.correct for episode in episodes] == [True] + [False] * 5
    declining = project.play(["Hello"], [right], ["<tool_call>{"], [""], task=1, env=env)
    assert [episode.correct for episode in declining] == [True, False, False, False]


def test_every_bfcl_answer_passes_its_own_check(project):
    files = [
        public_data(f"bfcl/BFCL_v4_{name}.json") for name in ("simple_python", "multiple", "parallel", "irrelevance")
    ]
    tasks = list(bfcl_tasks(files))
    assert (len(tasks), sum(not task.expected_calls for task in tasks)) == (1040, 240)

    def reply(task):
        chosen = [
            (c.name, {k: v[0] for k, v in c.accepted.items() if v and k not in c.optional}) for c in task.expected_calls
        ]
        return "".join(call(name, **arguments) for name, arguments in chosen) or "None fits."

    script = project.write(
        "bfcl.jsonl", "".join(json.dumps({"task": t.index, "replies": [reply(t)]}) + "\n" for t in tasks)
    )
    recipe = project.recipe(env={"tasks": {"bfcl": files}, "tools": []}, model="HuggingFaceTB/SmolLM2-135M-Instruct")
    assert [episode.task.origin for episode in toolrl.play(recipe, script) if not episode.correct] == []


def test_env_score_needs_a_world(project):
    with pytest.raises(InputError, match="needs a `world`"):
        project.play(["7"], env={"check": "env_score"})


def test_nothing_is_left_in_a_worlds_module_for_the_next_episode(project):
    project.write(
        "world.py",
        """
        class Cart:
            items = []

            @classmethod
            def add(cls, item: str) -> int:
                cls.items.append(item)
                return len(cls.items)
        """,
    )
    env = {"tools": [], "world": {"type": "class", "ref": "world.py:Cart", "workers": 1}}
    assert [each.tool_calls[0].result for each in project.play(*[[call("add", item="a"), "7"]] * 3, env=env)] == [
        "1"
    ] * 3
