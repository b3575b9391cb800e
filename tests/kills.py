"""Kills a tiny run with a warm start at random moments, and checks that each resumes to the unbroken run's weights.

python -m tests.kills 100
"""

import multiprocessing
import random
import shutil
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
from safetensors.torch import load_file

import toolrl
from tests.support import logs, tiny
from tests.support.recipes import Project

# Its worker leaves a process running, as a tool that starts a server would.
_REWARD = """
import subprocess, zlib
helper = subprocess.Popen(["sleep", "600"])
def noise(messages):
    return zlib.crc32(repr(messages).encode()) % 5
"""


def train(recipe, out):
    torch.set_num_threads(1)
    toolrl.train(recipe, out, resume=True)


def write_recipe(project):
    project.write("reward.py", _REWARD)
    tasks = project.tasks([logs.openai(f"Town {n}") for n in range(8)]) | {"conversations": "messages"}
    env = {"tasks": tasks, "tools": [], "holdout": 0.2, "rewards": {"outcome": ["reward.py:noise"]}}
    train = {"steps": 5, "tasks_per_step": 1, "group_size": 3, "audit": False, "guidance": False, "save_minutes": 1e-3}
    sections = {"warm_start": {"epochs": 2, "batch_size": 4}, "generation": {"max_new_tokens": 6}, "eval": {"tasks": 1}}
    return project.recipe(env=env, train=train, **sections)


def kill_and_resume(project, count):
    """Returns how far each run had got."""
    context, recipe, rng = multiprocessing.get_context("forkserver"), write_recipe(project), random.Random(0)
    context.set_forkserver_preload(["toolrl.api", "toolrl.training.run", "tests.kills"])

    def start(out):
        (process := context.Process(target=train, args=(recipe, out))).start()
        return process

    def finish(out):
        (process := start(out)).join()
        assert process.exitcode == 0
        return load_file(out / "final/model.safetensors")

    expected, run, reached, started = finish(project.folder / "whole"), project.folder / "run", [], time.monotonic()
    assert all(torch.equal(value, expected[name]) for name, value in finish(run).items())
    seconds = time.monotonic() - started
    while len(reached) < count:
        shutil.rmtree(run, ignore_errors=True)
        (process := start(run)).join(rng.uniform(0, seconds))
        try:
            (victim := psutil.Process(process.pid)).suspend()
            children = victim.children(recursive=True)
            victim.kill()
        except psutil.NoSuchProcess:
            continue
        finally:
            process.join()
        saved = sorted(path.name for path in [*run.glob("checkpoints/*"), *run.glob("warm_start"), *run.glob("final")])
        reached.append(" ".join(saved) or "nothing")
        found = finish(run)
        assert all(torch.equal(value, expected[name]) for name, value in found.items()), f"after {reached[-1]}"
        alive = psutil.wait_procs(children, timeout=10)[1]
        assert not [child for child in alive if child.status() != psutil.STATUS_ZOMBIE]
    return reached


if __name__ == "__main__":
    from collections import Counter

    from tests import kills  # so that the forked processes can find `train`

    with tempfile.TemporaryDirectory() as folder:
        model = tiny.save(Path(folder, "model"), tiny.model(), tiny.tokenizer())
        for saved, times in Counter(kills.kill_and_resume(Project(Path(folder), model), int(sys.argv[1]))).items():
            print(f"{times:3} resumed exactly from: {saved}")
