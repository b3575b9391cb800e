"""A user's folder, with a recipe and whatever it names."""

import json
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import toolrl
from toolrl.yaml_document import to_yaml

SHARED_DATA = Path(__file__).parents[3] / "shared" / "data"


def public_data(name):
    if not (SHARED_DATA / name).exists():
        pytest.skip(f"the public data ({name}) is not beside this checkout")
    return str(SHARED_DATA / name)


def call(tool, /, **arguments):
    return f"<tool_call>{json.dumps({'name': tool, 'arguments': arguments})}</tool_call>"


class Project:
    def __init__(self, folder, model):
        self.folder = folder
        tasks = self.tasks([{"prompt": f"What is {n} plus 4?", "answer": n + 4} for n in range(3, 23)])
        self.base = {"model": {"name": model, "dtype": "float32"}, "env": {"tasks": tasks, "tools": ["calculator"]}}

    def write(self, name, text):
        (self.folder / name).write_text(textwrap.dedent(text), encoding="utf-8")
        return self.folder / name

    def tasks(self, rows, name="tasks.jsonl"):
        self.write(name, "".join(json.dumps(row) + "\n" for row in rows))
        return {"path": name}

    def recipe(self, **sections):
        """Each section's keys are laid over the base's."""
        merged = self.base | {
            name: self.base.get(name, {}) | keys if isinstance(keys, dict) else keys for name, keys in sections.items()
        }
        return self.write("config.yaml", to_yaml(merged))

    def play(self, *episodes, task=0, **sections):
        """Each episode is a list of replies."""
        script = self.write(
            "script.jsonl", "".join(json.dumps({"task": task, "replies": each}) + "\n" for each in episodes)
        )
        return toolrl.play(self.recipe(**sections), script)

    def calls(self, tool, *texts, **sections):
        """What one tool gives for each of these calls, made in one episode."""
        env = {"tools": [tool], "max_turns": len(texts)} | sections.pop("env", {})
        (episode,) = self.play(list(texts), env=env, **sections)
        return [each for turn in episode.turns for each in turn.calls]

    def train(self, out="run", resume=False, observer=None, **sections):
        return toolrl.train(self.recipe(**sections), self.folder / out, resume=resume, observer=observer or Listener())

    def metrics(self, out="run", kind="train"):
        lines = map(json.loads, (self.folder / out / "metrics.jsonl").read_text().splitlines())
        return [line for line in lines if line["kind"] == kind]

    def episodes(self, name, out="run"):
        return list(map(json.loads, (self.folder / out / "episodes" / f"{name}.jsonl").read_text().splitlines()))

    def run(self, *arguments, **options):
        command = [sys.executable, "-m", "toolrl", *map(str, arguments)]
        return subprocess.run(command, cwd=self.folder, capture_output=True, text=True, timeout=600, **options)


class Listener(toolrl.Observer):
    def __init__(self):
        self.notes, self.warnings, self.episodes = {}, [], []

    def note(self, topic, text):
        self.notes[topic] = text

    def warn(self, text):
        self.warnings.append(text)

    def step(self, metrics, episodes):
        self.episodes.append(episodes)
