"""Shows that a refactor keeps the numbers: seeded tiny runs under another checkout, and under this one.

    python -m tests.fingerprint OTHER_CHECKOUT FOLDER

The other checkout's runs are made once, and kept in FOLDER. Rounding differs between machines, so no test stores them.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from safetensors.torch import load_file

from tests.support import logs, tiny
from tests.support.recipes import Project

EXAMPLE = {"prompt": "Question 7", "calls": [{"name": "calculator", "arguments": {"expression": "2+2"}}], "answer": "4"}
TOLERANCE = 1e-5


def recipes(project):
    env = project.base.pop("env") | {"holdout": 0.25, "max_turns": 2}
    env["tasks"] = project.tasks([{"prompt": tiny.question(n), "answer": 4} for n in range(40)])
    env["rewards"] = {"turn": [{"type": "result_has_answer", "weight": 0.5}]}
    project.base |= {"generation": {"max_new_tokens": 60}, "eval": {"tasks": 2}}
    project.base["train"] = {"steps": 4, "tasks_per_step": 2, "group_size": 6, "learning_rate": 3e-4, "audit": False}
    project.base["train"] |= {"advantage": "mt_grpo", "micro_batch_tokens": 256}
    logged = project.tasks([logs.openai(f"Town {n}") for n in range(8)], "logs.jsonl") | {"conversations": "messages"}
    # One update of plain SGD on all rows, so that the weights show the gradient.
    one_batch = {"epochs": 1, "batch_size": 64, "learning_rate": 0.1, "trl": {"optim": "sgd", "max_grad_norm": 0}}
    return {
        "all-weights": {"env": env},
        "lora": {"env": env, "model": {"lora": True}},
        "guidance": {"env": env | {"examples": [EXAMPLE]}},
        "dropped-history": {"env": env, "generation": {"history": "drop"}},
        "mixture": {"envs": [env | {"name": "a", "weight": 3}, env | {"name": "b"}]},
        "kl-and-entropy": {"env": env, "train": {"trl": {"beta": 0.05, "entropy_coef": 0.01, "warmup_steps": 2}}},
        "two-processes": {"env": env},
        "warm-start": {"env": {"tasks": logged, "holdout": 0.3}, "warm_start": one_batch, "train": {"steps": 1}},
    }


def train(checkout, recipe, run):
    """Returns the losses and gradient norms, and the weights."""
    if not (run / "final").exists():
        shutil.rmtree(run, ignore_errors=True)
        command = [sys.executable, "-P", "-m", "toolrl", "train", recipe, "--out", run]
        command += ["--processes", "2"] * (run.name == "two-processes")
        variables = os.environ | {"PYTHONPATH": str(checkout), "OMP_NUM_THREADS": "1"}
        subprocess.run(command, env=variables, check=True, stdout=subprocess.DEVNULL)
    kind, model = ("warm_start", "warm_start") if run.name == "warm-start" else ("train", "final")
    lines = [line for line in map(json.loads, (run / "metrics.jsonl").open()) if line["kind"] == kind]
    return lines, load_file(next((run / model).glob("*.safetensors")))


def main(other, folder):
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "model").exists():
        tiny.save(folder / "model", *tiny.taught_caller())
    shutil.rmtree(folder / "ours", ignore_errors=True)
    project, worst = Project(folder, str(folder / "model")), 0.0
    for name, sections in recipes(project).items():
        recipe = project.recipe(**sections)
        old, old_weights = train(other, recipe, folder / "theirs" / name)
        new, new_weights = train(Path(__file__).parents[1], recipe, folder / "ours" / name)
        gaps = {key: max(abs(a[key] - b[key]) for a, b in zip(old, new, strict=True)) for key in ("loss", "grad_norm")}
        gaps["weights"] = max((value - new_weights[key]).abs().max().item() for key, value in old_weights.items())
        lost = sorted({key for a, b in zip(old, new, strict=True) for key in a if key not in b})
        print(f"{name:16}", *(f"{key} {gap:.1e}" for key, gap in gaps.items()), *(["lost:", *lost] if lost else []))
        worst = max(worst, len(lost), *gaps.values())
    return worst > TOLERANCE


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).absolute(), Path(sys.argv[2]).absolute()))
