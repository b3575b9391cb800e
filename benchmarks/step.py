"""One training step of toolrl against one of stock TRL."""

import importlib.util
import json
import sys
import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.table import Table

from benchmarks.models import SNIPS_TOOLS, half_trained, random_model
from benchmarks.trial import TrialFailed, run_trial
from toolrl.display.text import make_console

_MORE_TOOLS = ["calculator", {"type": "function", "ref": str(SNIPS_TOOLS), "side_effects": False}]
TASKS = {
    "calculator": ("quickstart", []),
    "long-prompt": ("quickstart", [f"env.tools={json.dumps(_MORE_TOOLS)}"]),
    "search": ("search", []),
}
# Both sides do all of an update's work, but the model stays where it is and so does the work of a step.
HELD_STILL = ["train.learning_rate=1e-9", "train.guidance=false"]
HELD_STILL += ["train.tasks_per_step=4", "train.group_size=8"]
_TEMPERATURES_TRIED = 4
_MICRO_BATCHES = (2, 4, 8, 16)
_PHASES = ("sync", "generate", "tools", "backward", "optimizer", "update_kl")
_ROWS = {
    **{f"seconds/{phase}": f"  {phase}, mean s" for phase in _PHASES},
    **{f"peak_share/{phase}": f"  {phase}, share of the peak" for phase in ("generate", "backward")},
    "tokens_sampled": "Tokens sampled",
    "tokens_trained": "Tokens with loss",
    "tokens_computed": "Tokens in the backward pass",
    "tokens_reused": "  with the sampler's forward pass",
    "accuracy": "Correct",
    "call_rate": "Calls",
    "flat_share": "Flat groups",
    "update_kl": "Update KL",
}


def _is_fair(means: dict[str, float]) -> bool:
    """A model that is mostly right shares more tokens and has more flat groups, and only toolrl gains by that."""
    return 0.4 <= means["accuracy"] <= 0.6 and means["flat_share"] <= 1 / 3


def _time_ours(common: dict[str, Any], steps: int, calibrate: bool) -> dict[str, Any]:
    """Changes the temperature, for both sides, until the model is right about half of the time."""
    temperature, change = 1.0, 0.2
    for tries_left in reversed(range(_TEMPERATURES_TRIED)):
        found = run_trial("ours:time_steps", **common, warm_up=1, steps=steps)
        if not (calibrate and tries_left) or _is_fair(found["means"]):
            break
        print("Not fair: {accuracy:.0%} correct, {flat_share:.0%} flat".format(**found["means"]), file=sys.stderr)
        if (found["means"]["accuracy"] < 0.4) == (change > 0):
            change = -change / (1 if temperature == 1 else 2)
        temperature = round(temperature + change, 3)
        common["overrides"].append(f"generation.temperature={temperature}")
    return found


def _fastest_trl(common: dict[str, Any], vllm_python: str | None, vllm: bool) -> tuple[dict[str, Any], list[Any]]:
    """Changes one setting at a time, on the same tasks, and keeps what is faster."""
    from toolrl.modeling.hardware import Hardware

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

    # Emulated bfloat16 is several times slower than float32, so it is tried only where the hardware has it.
    precisions = ("bfloat16", "autocast", "float32") if Hardware.detect().dtype_name == "bfloat16" else ("float32",)
    best = min(({"precision": each, "micro_batch": 8, "vllm": vllm} for each in precisions), key=seconds)
    best = min((best | {"micro_batch": each} for each in _MICRO_BATCHES), key=seconds)
    if vllm_python and not vllm:
        best = min((best, best | {"vllm": True, "python": vllm_python}), key=seconds)
    return best, [each | {"settings": {k: v for k, v in each["settings"].items() if k != "python"}} for each in tried]


def step(
    task: Annotated[str, typer.Option(help="calculator, long-prompt or search.")] = "calculator",
    checkpoint: Annotated[Path | None, typer.Option(help="A model folder. The default is trained first.")] = None,
    size: Annotated[str | None, typer.Option("--random", help="A random model: 135m, 360m, 1.7b or 8b.")] = None,
    vllm: Annotated[bool | None, typer.Option(help="On both sides. The default is on with a GPU and vLLM.")] = None,
    steps: Annotated[int, typer.Option(min=1, help="Timed steps, after one to warm up.")] = 5,
    trl_steps: Annotated[int | None, typer.Option(min=1, help="Time only these of TRL's, with no warm-up.")] = None,
    trl: Annotated[str | None, typer.Option(help="Skip the search for TRL's settings, as in bfloat16,8.")] = None,
    vllm_python: Annotated[str | None, typer.Option(help="A Python with vLLM, for TRL on a CPU.")] = None,
    overrides: Annotated[list[str] | None, typer.Option("--set", help="Change a recipe key on both sides.")] = None,
    as_json: Annotated[bool, typer.Option("--json")] = False,
) -> None:
    """Time toolrl and stock GRPOTrainer(tools=...) in turn, on the same weights and tasks."""
    import torch

    from toolrl.modeling.random_model import SIZES

    for value, choices, flag in ((task, TASKS, "--task"), (size or "tiny", SIZES, "--random")):
        if value not in choices:
            raise typer.BadParameter(f"choose from {', '.join(choices)}", param_hint=flag)
    recipe, changes = TASKS[task][0], [*TASKS[task][1], *(overrides or [])]
    vllm = torch.cuda.is_available() and importlib.util.find_spec("vllm") is not None if vllm is None else vllm
    with tempfile.TemporaryDirectory() as folder:
        if size:
            model = random_model(Path(folder), size, recipe)
        else:
            model = [
                f"model.name={json.dumps(str(checkpoint.absolute() if checkpoint else half_trained(recipe, changes)))}"
            ]
        engine = f"generation.engine={'vllm' if vllm else 'local'}"
        common: dict[str, Any] = {"recipe": recipe, "overrides": [*changes, *HELD_STILL, *model, engine]}
        sides = {"toolrl": _time_ours(common, steps, calibrate=not size)}
        settings: dict[str, Any]
        if trl:
            precision, _, rows = trl.partition(",")
            settings, tried = {"precision": precision, "micro_batch": int(rows or 8), "vllm": vllm}, list[Any]()
            settings |= {"vllm": True, "python": vllm_python} if vllm_python else {}
        else:
            settings, tried = _fastest_trl(common, vllm_python, vllm)
        counts: dict[str, Any] = {"warm_up": 0, "steps": trl_steps} if trl_steps else {"warm_up": 1, "steps": steps}
        sides["trl"] = run_trial("stock_trl:time_steps", **common, **counts, **settings)
    ratio = sides["trl"]["median"] / sides["toolrl"]["median"]
    _show(sides, ratio, task, as_json)
    if as_json:
        print(
            json.dumps(
                {"task": task, "ratio": ratio, "fair": _is_fair(sides["toolrl"]["means"]), **sides, "trl_tried": tried}
            )
        )


def _show(sides: dict[str, Any], ratio: float, task: str, stderr: bool) -> None:
    ours = sides["toolrl"]
    caption = (
        f"toolrl is {ratio:.1f} times as fast. {ours['machine']}, with a peak of {ours['peak_gflops']:,.0f} GFLOP/s."
    )
    unfair = " The model is not 40 to 60% correct with at most a third of its groups flat." * (
        not _is_fair(ours["means"])
    )
    table = Table(task, *sides, caption=caption + unfair)
    table.add_row("Settings", *(side["settings"] for side in sides.values()))
    table.add_row("Step, median s", *(f"{s['median']:.2f} ({s['low']:.2f} to {s['high']:.2f})" for s in sides.values()))
    for key, label in _ROWS.items():
        values = [side["means"].get(key) for side in sides.values()]
        table.add_row(label, *("" if value is None else f"{value:,.{0 if value > 100 else 2}f}" for value in values))
    table.add_row("Peak memory, GB", *(f"{side['peak_gb']:.2f}" for side in sides.values()))
    make_console(stderr).print(table)
