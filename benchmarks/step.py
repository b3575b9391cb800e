"""One training step of toolrl against one of stock TRL."""

import importlib.util
import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.table import Table

from benchmarks.trial import TrialFailed, run_trial
from toolrl.display.text import make_console

RECIPES = {"calculator": "quickstart", "search": "search"}
# After these steps the model calls its tool and is right some of the time, so that few groups are flat.
_STEPS_TO_HALF_WAY = {"calculator": 15, "search": 40}
# Both sides do all of an update's work, but the model stays where it is and so does the work of a step.
HELD_STILL = ["train.learning_rate=1e-9", "train.guidance=false"]
_MICRO_BATCHES = (2, 4, 8, 16)
_ROWS = {
    **{f"seconds/{phase}": f"  {phase}, mean s" for phase in ("sync", "generate", "tools", "backward", "optimizer")},
    "tokens_sampled": "Tokens sampled",
    "tokens_trained": "Tokens with loss",
    "tokens_computed": "Tokens in the backward pass",
    "accuracy": "Correct",
    "call_rate": "Calls",
    "flat_share": "Flat groups",
}


def half_trained(task: str, overrides: list[str]) -> Path:
    run = Path("runs/bench") / task
    if not (run / "final").exists():
        print(f"Training a model part of the way, into {run}", file=sys.stderr)
        steps = [f"train.steps={_STEPS_TO_HALF_WAY[task]}", "train.learning_rate=3e-5", "eval.tasks=8"]
        run_trial("step:train", recipe=RECIPES[task], overrides=[*overrides, *steps], out=str(run))
    return (run / "final").absolute()


def train(recipe: str, overrides: list[str], out: str) -> dict[str, Any]:
    import toolrl

    toolrl.train(toolrl.load_recipe(recipe, overrides), out, resume=True)
    return {}


def _fastest_trl(common: dict[str, Any], vllm_python: str | None, on_gpu: bool) -> tuple[dict[str, Any], list[Any]]:
    """Changes one setting at a time, on the same tasks, and keeps what is faster."""
    tried: list[dict[str, Any]] = []

    def seconds(settings: dict[str, Any]) -> float:
        if not any(each["settings"] == settings for each in tried):
            try:
                result = {
                    "median": run_trial("stock_trl:time_steps", **common, warm_up=0, steps=1, **settings)["median"]
                }
            except TrialFailed as error:
                result = {"failed": str(error).splitlines()[-1]}
            tried.append({"settings": settings} | result)
            print(f"TRL with {settings}: {result}", file=sys.stderr)
        return next(each for each in tried if each["settings"] == settings).get("median", float("inf"))

    best = {"precision": "bfloat16", "micro_batch": 8, "vllm": on_gpu}
    best = min((best | {"precision": each} for each in ("bfloat16", "autocast", "float32")), key=seconds)
    best = min((best | {"micro_batch": each} for each in _MICRO_BATCHES), key=seconds)
    if vllm_python and not on_gpu:
        best = min((best, best | {"vllm": True, "python": vllm_python}), key=seconds)
    return best, [each | {"settings": {k: v for k, v in each["settings"].items() if k != "python"}} for each in tried]


def step(
    task: Annotated[str, typer.Option(help="calculator or search.")] = "calculator",
    checkpoint: Annotated[Path | None, typer.Option(help="A model folder. The default is trained first.")] = None,
    steps: Annotated[int, typer.Option(min=1, help="Timed steps, after one to warm up.")] = 5,
    trl: Annotated[str | None, typer.Option(help="Skip the search for TRL's settings, as in bfloat16,8.")] = None,
    vllm_python: Annotated[str | None, typer.Option(help="A Python with vLLM, for TRL on a CPU.")] = None,
    overrides: Annotated[list[str] | None, typer.Option("--set", help="Change a recipe key on both sides.")] = None,
    as_json: Annotated[bool, typer.Option("--json")] = False,
) -> None:
    """Time toolrl and stock GRPOTrainer(tools=...) in turn, on the same weights and tasks."""
    import torch

    if task not in RECIPES:
        raise typer.BadParameter(f"choose from {', '.join(RECIPES)}", param_hint="--task")
    model = checkpoint.absolute() if checkpoint else half_trained(task, overrides or [])
    common: dict[str, Any] = {
        "recipe": RECIPES[task],
        "overrides": [*(overrides or []), *HELD_STILL, f"model={json.dumps(str(model))}"],
    }
    on_gpu = torch.cuda.is_available() and importlib.util.find_spec("vllm") is not None
    settings: dict[str, Any]
    tried: list[Any]
    if trl:
        precision, _, size = trl.partition(",")
        settings, tried = {"precision": precision, "micro_batch": int(size or 8), "vllm": on_gpu}, []
        settings |= {"vllm": True, "python": vllm_python} if vllm_python else {}
    else:
        settings, tried = _fastest_trl(common, vllm_python, on_gpu)
    sides = {
        "toolrl": run_trial("ours:time_steps", **common, warm_up=1, steps=steps),
        "trl": run_trial("stock_trl:time_steps", **common, warm_up=1, steps=steps, **settings),
    }
    ratio = sides["trl"]["median"] / sides["toolrl"]["median"]
    _show(sides, ratio, task, as_json)
    if as_json:
        print(json.dumps({"task": task, "ratio": ratio, **sides, "trl_tried": tried}))


def _show(sides: dict[str, Any], ratio: float, task: str, stderr: bool) -> None:
    table = Table(task, *sides, caption=f"toolrl is {ratio:.1f} times as fast. {sides['toolrl']['machine']}")
    table.add_row("Settings", *(side["settings"] for side in sides.values()))
    table.add_row("Step, median s", *(f"{s['median']:.2f} ({s['low']:.2f} to {s['high']:.2f})" for s in sides.values()))
    for key, label in _ROWS.items():
        values = [side["means"].get(key) for side in sides.values()]
        table.add_row(label, *("" if value is None else f"{value:,.{0 if value > 100 else 2}f}" for value in values))
    table.add_row("Peak memory, GB", *(f"{side['peak_gb']:.2f}" for side in sides.values()))
    make_console(stderr).print(table)
