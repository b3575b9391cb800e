"""A taskset on real verifiers, which knows nothing of toolrl."""

import os

import pytest

from tests.support.recipes import Listener

pytestmark = pytest.mark.verifiers
TASKSET = """
import verifiers.v1 as vf

class Parity(vf.Task[vf.TaskData, vf.State, vf.TaskConfig]):
    @vf.reward
    async def even(self, trace: vf.Trace) -> float:
        return float(len(trace.last_reply) % 2 == 0)

class Sayings(vf.Taskset[Parity, vf.TasksetConfig]):
    def load(self):
        return [Parity(vf.TaskData(prompt=f"Say {n}."), self.config.task) for n in range(12)]

__all__ = ["Sayings"]
"""


def test_it_brings_its_tasks_and_its_score_and_trains(project):
    project.write("sayings.py", TASKSET)
    agent = {"verifiers": "sayings", "python": os.environ["VERIFIERS_PYTHON"], "workers": 2}
    project.base["env"] = {"agent": agent | {"env": {"PYTHONPATH": str(project.folder)}}}
    train, listener = {"steps": 2, "tasks_per_step": 1, "group_size": 4}, Listener()
    project.train(observer=listener, train=train, generation={"max_new_tokens": 6}, eval={"tasks": 1})
    episodes = [episode for step in listener.episodes for episode in step]
    assert all(each.task.prompt.startswith("Say ") and not each.unscored for each in episodes)
    assert all(each.env_score == (len(each.answer) % 2 == 0) == each.state["even"] for each in episodes)
    assert any(line["grad_norm"] for line in project.metrics())
