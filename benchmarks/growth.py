"""What must not grow faster than it should: loading, a long run, and a merge. Each prints JSON."""

import json
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

from benchmarks.trial import run_trial


def load_tasks(folder: str, count: int) -> dict[str, Any]:
    from toolrl.launch import describe_inputs
    from toolrl.recipe.load import load_recipe
    from toolrl.rollout.context import open_context

    path = Path(folder) / "tasks.jsonl"
    with path.open("w") as file:
        file.writelines(json.dumps({"prompt": f"What is {n} plus 4?", "answer": n + 4}) + "\n" for n in range(count))
    with open_context(load_recipe("quickstart")):  # for the imports
        started = time.process_time()
    with open_context(load_recipe("quickstart", [f"env.tasks={path}"])) as context:
        describe_inputs(context)
        return {"tasks": count, "cpu_seconds": time.process_time() - started}


def loading() -> None:
    """Read, split, check and hash 100,000 and 1,000,000 tasks, as `train` does."""
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps([run_trial("growth:load_tasks", folder=folder, count=n) for n in (10**5, 10**6)], indent=1))


def long_run(steps: int = 500) -> None:
    """Memory, open files and processes over many steps of a tiny model with a Python tool and reward."""
    import toolrl
    from tests.support import tiny
    from tests.support.recipes import Project

    class Sampler(toolrl.Observer):
        def step(self, metrics: dict[str, Any], episodes: list[toolrl.Episode]) -> None:
            if metrics["step"] % (steps // 10) == 0:
                own = psutil.Process()
                used = {"mb": own.memory_info().rss // 10**6, "files": own.num_fds(), "threads": own.num_threads()}
                print(json.dumps({"step": metrics["step"], **used, "processes": len(own.children(True))}), flush=True)

    with tempfile.TemporaryDirectory() as folder:
        project = Project(Path(folder), tiny.save(Path(folder) / "model", *tiny.taught_caller()))
        code = "import random\ndef noise():\n    return random.random()\ndef calculator(expression: str) -> int:\n"
        project.write("own.py", f'{code}    "Evaluate an arithmetic expression."\n    return 4')
        env = {"tools": ["own.py:calculator"], "max_turns": 2, "rewards": {"outcome": ["own.py:noise"]}}
        train = {"steps": steps, "tasks_per_step": 1, "group_size": 4, "learning_rate": 1e-6, "keep_checkpoints": 2}
        project.train(observer=Sampler(), env=env, train=train | {"audit": False}, generation={"max_new_tokens": 60})


def merge_two(folder: str, method: str) -> dict[str, Any]:
    import toolrl

    a, b, base = (f"{folder}/{name}" for name in ("a", "b", "base"))
    with tempfile.TemporaryDirectory() as out:
        toolrl.merge([a, b], out, method, base=None if method == "average" else base)
    return {"method": method}


def write_models(folder: str) -> dict[str, Any]:
    import torch

    from toolrl.weights.merge.saved import Layout, write_tensors

    layouts = {f"layers.{n}.weight": Layout((8192, 4096), torch.bfloat16) for n in range(15)}
    layouts["embed_tokens.weight"] = Layout((128_000, 4096), torch.bfloat16)
    for name in ("a", "b", "base"):
        (Path(folder) / name).mkdir()
        write_tensors(Path(folder) / name, layouts, lambda key: map(torch.rand, map(len, layouts[key].blocks())))
    return {"gb_each": sum(layout.bytes for layout in layouts.values()) / 1e9}


def merging() -> None:
    """The peak memory of merging two 2 GB models, half of each in one tensor."""
    with tempfile.TemporaryDirectory() as folder:
        size = run_trial("growth:write_models", folder=folder)["gb_each"]
        for method in ("average", "ties"):
            print(json.dumps(run_trial("growth:merge_two", folder=folder, method=method) | {"gb_each": size}))
