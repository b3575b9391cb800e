"""The models that steps are timed on: one that is trained half of the way, or a random one that needs no network."""

import contextlib
import json
import signal
import statistics
import sys
from pathlib import Path
from typing import Any

from benchmarks.trial import run_trial
from toolrl.episode import Episode
from toolrl.runs.observer import Observer

SNIPS_TOOLS = Path(__file__).parents[1] / "configs" / "snips_tools.py"
_STEPS_AVERAGED, _MOST_STEPS = 2, 60


class _UntilHalfRight(Observer):
    """Stops the run, as a Ctrl-C would, once the model is right in about half of its episodes."""

    def __init__(self) -> None:
        self._accuracies: list[float] = []

    def step(self, metrics: dict[str, Any], episodes: list[Episode]) -> None:
        self._accuracies.append(metrics["accuracy"] or 0.0)
        if statistics.fmean(self._accuracies[-_STEPS_AVERAGED:]) >= 0.4 and metrics["call_rate"] >= 0.9:
            signal.raise_signal(signal.SIGINT)


def train_half_way(recipe: str, overrides: list[str], out: str) -> dict[str, Any]:
    from toolrl.evaluation.evaluate import Evaluation
    from toolrl.launch import launch
    from toolrl.recipe.load import load_recipe

    loaded = load_recipe(recipe, [*overrides, f"train.steps={_MOST_STEPS}", "eval.tasks=1"])
    with contextlib.suppress(KeyboardInterrupt):
        launch(loaded, Path(out), True, _UntilHalfRight(), before=Evaluation(0, {}, {}))
    return {}


def half_trained(recipe: str, overrides: list[str]) -> Path:
    from toolrl.runs.folder import RunFolder
    from toolrl.runtime.seeds import seed_of

    run = RunFolder(Path("runs/bench", f"{recipe}-{seed_of(overrides) % 16**6:06x}").absolute())
    if not run.checkpoints():
        print(f"Training a model part of the way, into {run.path}", file=sys.stderr)
        run_trial("models:train_half_way", recipe=recipe, overrides=overrides, out=str(run.path))
    return list(run.checkpoints().values())[-1]


def write_random(folder: str, size: str, recipe: str) -> dict[str, Any]:
    from toolrl.chat.templates import SAMPLE_TOOLS
    from toolrl.modeling.random_model import save_random_model
    from toolrl.recipe.load import find_recipe
    from toolrl.tasks.generators.arithmetic import generate

    texts = [find_recipe(recipe).read_text(), SNIPS_TOOLS.read_text(), json.dumps(SAMPLE_TOOLS)]
    texts += ["".join(c for c in task["prompt"] if not c.isdigit()) for task in generate(500, 0, "varied")]
    return {"model": save_random_model(Path(folder), size, texts)}


def random_model(folder: Path, size: str, recipe: str) -> list[str]:
    """The overrides for one. It never calls a tool, so a reward of noise gives every episode an advantage."""
    model = run_trial("models:write_random", folder=str(folder / "model"), size=size, recipe=recipe)["model"]
    return [f"model.name={json.dumps(model)}", noise_reward(folder)]


def noise_reward(folder: Path) -> str:
    """The override for a reward under which no group is flat."""
    (folder / "reward.py").write_text("import random\ndef noise():\n    return random.random()\n")
    return f"env.rewards={json.dumps({'outcome': [f'{folder}/reward.py:noise']})}"
