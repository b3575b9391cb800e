"""A training step on the shop: through an agent's function, against toolrl's own environment."""

import json
import tempfile
from pathlib import Path
from typing import Annotated

import typer
from rich.table import Table

from benchmarks.models import half_trained, noise_reward
from benchmarks.step import HELD_STILL
from benchmarks.trial import run_trial
from toolrl.display.text import make_console

_AGENT_RECIPE = str(Path(__file__).parents[1] / "examples" / "agents" / "shop.yaml")
_MEANS = ("seconds/generate", "seconds/tools", "seconds/backward", "tokens_sampled", "tokens_computed", "accuracy")


def agent(
    ref: Annotated[str, typer.Option(help="An agent of examples/agents.")] = "with_langgraph.py:run",
    checkpoint: Annotated[Path | None, typer.Option(help="A model folder. The default is trained first.")] = None,
    steps: Annotated[int, typer.Option(min=1, help="Timed steps, after one in which the workers start.")] = 5,
    as_json: Annotated[bool, typer.Option("--json")] = False,
) -> None:
    """Time both in turn, on the same weights and tasks."""
    model = checkpoint.absolute() if checkpoint else half_trained("shop", [])
    common = [*HELD_STILL, f"model.name={json.dumps(str(model))}", "train.audit=false", "env.max_turns=2"]
    with tempfile.TemporaryDirectory() as folder:
        common.append(noise_reward(Path(folder)))  # or the side that the model suits would have less to train on
        recipes = {"native": ("shop", common), "agent": (_AGENT_RECIPE, [*common, f"env.agent.ref={ref}"])}
        sides = {
            name: run_trial("ours:time_steps", recipe=recipe, overrides=overrides, warm_up=1, steps=steps)
            for name, (recipe, overrides) in recipes.items()
        }
    ratio = sides["agent"]["median"] / sides["native"]["median"]
    table = Table("", *sides, caption=f"The agent's step takes {ratio:.2f} times as long. {sides['agent']['machine']}.")
    table.add_row("Step, median s", *(f"{s['median']:.2f} ({s['low']:.2f} to {s['high']:.2f})" for s in sides.values()))
    for key in _MEANS:
        table.add_row(key, *(f"{side['means'][key]:,.2f}" for side in sides.values()))
    make_console(as_json).print(table)
    if as_json:
        print(json.dumps({"ratio": ratio, **sides}))
