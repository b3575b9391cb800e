"""The commands, run as a user runs them."""

import json
import os
import subprocess
import sys

import pytest

from tests.support import tiny
from tests.support.recipes import call


def test_help_does_not_import_torch():
    ended = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "toolrl", "--help"], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in ended.stderr.splitlines()}
    assert "rollout" in ended.stdout and "typer" in imported
    assert not imported & {"torch", "transformers", "numpy"}


@pytest.mark.slow
def test_train_then_eval_rollout_and_chat(sums):
    trained = sums.run("train", sums.recipe().name)
    assert (trained.returncode, trained.stderr) == (0, "")
    assert "step 2/2" in trained.stdout and "Before" in trained.stdout and "\x1b" not in trained.stdout
    assert trained.stdout.splitlines()[-1] in [
        f"Next: toolrl {each} runs/config" for each in ("chat", "rollout --checkpoint")
    ]

    result = json.loads(sums.run("eval", "runs/config/checkpoints/step-2", "--json", "--set", "eval.tasks=3").stdout)
    assert result["tasks"] == 3
    assert {"accuracy", "call_rate", "malformed_rate", "tool_error_rate", "turns", "tokens"} <= result["metrics"].keys()
    assert result["metrics"]["call_rate"]["low"] < result["metrics"]["call_rate"]["mean"] == 1

    sampled = sums.run("rollout", "--json", "--tokens", "--checkpoint", "runs/config")
    episodes = list(map(json.loads, sampled.stdout.splitlines()))
    assert len(episodes) == 6 and episodes[0]["turns"][0]["output_ids"]

    talked = sums.run("chat", "runs/config", "--remember", input="Question 1\nQuestion 2\n/new\nQuestion 3\n")
    assert talked.returncode == 0 and talked.stdout.count("calculator") >= 2


def test_an_overlong_name_gets_a_plain_error(project):
    ended = project.run("report", "a" * 300)
    assert ended.returncode == 2 and "too long for a file" in ended.stderr and "Traceback" not in ended.stderr


def test_a_script_gives_the_documented_json(project):
    project.recipe(env={"rewards": {"turn": [{"type": "call_ok", "weight": 0.2}]}})
    lines = [
        {"task": 0, "replies": [call("calculator", expression="3+4"), "7", "unused"]},
        {"task": 5, "replies": ["1"]},
    ]
    project.write("s.jsonl", "\n".join(map(json.dumps, [*lines, {"task": 0, "replies": ["8"]}])))
    printed = project.run("rollout", "--script", "s.jsonl", "--json", "--set", "train.advantage=mt_grpo").stdout
    first, alone, last = map(json.loads, printed.splitlines())
    expected = {"task": 0, "prompt": "What is 3 plus 4?", "answer": "7", "correct": True, "stop_reason": "answered"}
    assert first.items() >= (expected | {"rewards": {"exact_match": 1}}).items()
    assert first["turns"][0]["calls"] == [
        {"name": "calculator", "arguments": {"expression": "3+4"}, "result": "7", "error": None}
    ]
    assert first["turns"][0]["rewards"] == {"call_ok": 0.2}
    advantages = [turn["advantage"] for episode in (first, alone, last) for turn in episode["turns"]]
    assert advantages == pytest.approx([1.414, 0.707, 0, -1.414], abs=2e-3)


@pytest.mark.slow
def test_a_bare_dry_run_takes_the_quickstart(project):
    tiny.downloaded_tokenizer(tiny.SMOL)
    ended = project.run("rollout", "--dry-run", "--strict")
    assert ended.returncode == 0 and ended.stdout.startswith("Recipe: quickstart")
    assert "⟦5906<|im_end|>⟧" in ended.stdout


@pytest.mark.slow
def test_strict_fails_on_a_warning(project):
    project.recipe(env={"examples": [{"prompt": "1+1?", "calls": [{"name": "calculater"}], "answer": "2"}]})
    ended = project.run("rollout", "--dry-run", "--strict", "--json")
    assert ended.returncode == 1
    assert [each["code"] for each in json.loads(ended.stdout)["findings"] if each["level"] == "warning"] == [
        "bad_example"
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "config.yaml", "--set", "train.lerning_rate=1"], "Did you mean `learning_rate`"),
        (["train", "quickstrat"], "Did you mean `quickstart`"),
        (["train", "config.yaml", "--out", "."], "not an empty folder"),
        (["train", "config.yaml", "--set", "model=./gone"], "does not exist"),
        (["eval", "nowhere"], "no folder called nowhere"),
        (["eval", "."], "--recipe"),
        (["init"], "already exists"),
        (["rollout", "--strict"], "goes with --dry-run"),
    ],
)
def test_bad_input_exits_2_without_a_traceback(project, arguments, message):
    project.recipe()
    ended = project.run(*arguments)
    assert (ended.returncode, ended.stdout) == (2, "")
    assert message in ended.stderr and len(ended.stderr.splitlines()) <= 3
    assert not (project.folder / "runs").exists()


def test_shell_completion_offers_recipes(project):
    project.write("quick-mine.yaml", "")
    asking = {"_TOOLRL_COMPLETE": "complete_bash", "COMP_WORDS": "toolrl train qu", "COMP_CWORD": "2"}
    assert project.run(env=os.environ | asking).stdout.split() == ["quickstart", "quick-mine.yaml"]


PLUGIN = '''
import toolrl

class Shout(toolrl.ToolSpec):
    """Shouts."""
    times: int = 1

    async def open(self, resources):
        async def run(arguments, task):
            return "HEY" * self.times
        return [toolrl.Tool("shout", "Shout.", {"type": "object", "properties": {}}, run)]

class Length(toolrl.OutcomeReward):
    """The answer's length."""
    def score(self, episode):
        return len(episode.answer)

class Room(toolrl.WorldSpec):
    """An empty room."""
    async def open(self, resources):
        import contextlib

        class Visit:
            opening, done = "Welcome.", False
            async def finish(self, answer):
                return 1.0, None
        return toolrl.World([], lambda task: contextlib.nullcontext(Visit()), capacity=4)
'''


@pytest.mark.slow
def test_a_package_adds_tools_rewards_and_environments(project):
    project.write("plugin.py", PLUGIN)
    (project.folder / "plugin-1.dist-info").mkdir()
    project.write("plugin-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: plugin\nVersion: 1\n")
    points = {
        "tools": "shout = plugin:Shout",
        "rewards": "length = plugin:Length",
        "environments": "room = plugin:Room",
    }
    project.write(
        "plugin-1.dist-info/entry_points.txt", "".join(f"[toolrl.{kind}]\n{line}\n" for kind, line in points.items())
    )
    project.recipe(env={"tools": [{"type": "shout", "times": 2}], "world": "room", "rewards": {"outcome": ["length"]}})
    project.write("s.jsonl", json.dumps({"task": 0, "replies": [call("shout"), "abc"]}))
    episode = json.loads(project.run("rollout", "--script", "s.jsonl", "--json").stdout)
    assert (episode["turns"][0]["calls"][0]["result"], episode["rewards"], episode["correct"]) == (
        "HEYHEY",
        {"length": 3},
        True,
    )
    assert "Shouts." in project.run("list").stdout and '"times"' in project.run("schema").stdout
