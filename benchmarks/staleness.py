"""Asynchronous steps against synchronous ones, with a slow tool."""

import json
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.models import half_trained
from benchmarks.step import HELD_STILL
from benchmarks.trial import run_trial

_SLOW_TOOL = '''
import time
from toolrl.tools.calculator import calculate

def calculator(expression: str) -> str:
    """Evaluate an arithmetic expression."""
    time.sleep({seconds})
    return calculate(expression)
'''


def staleness(
    checkpoint: Annotated[Path | None, typer.Option(help="A model folder. The default is trained first.")] = None,
    seconds: Annotated[float, typer.Option(help="How long the tool takes.")] = 10.0,
    steps: Annotated[int, typer.Option(help="Timed steps, after two that fill the queue.")] = 9,
) -> None:
    """Time steps of 2 tasks x 4 episodes with a slow tool, at staleness 0 and 2. Prints JSON."""
    weights = checkpoint.absolute() if checkpoint else half_trained("quickstart", [])
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "slow.py").write_text(_SLOW_TOOL.format(seconds=seconds))
        (Path(folder) / "noise.py").write_text("import random\ndef noise():\n    return random.random()\n")
        settings = [*HELD_STILL, f"model={json.dumps(str(weights))}", "env.examples=[]", "train.audit=false"]
        settings += [f"env.tools=[{{type: function, ref: '{folder}/slow.py:calculator', timeout: 600}}]"]
        settings += [f"env.rewards={{outcome: ['{folder}/noise.py:noise']}}"]  # so that every step makes an update
        settings += ["train.tasks_per_step=2", "train.group_size=4"]
        found = [
            run_trial(
                "ours:time_steps",
                recipe="quickstart",
                overrides=[*settings, f"train.max_staleness={limit}"],
                warm_up=2,
                steps=steps,
            )
            for limit in (0, 2)
        ]
    # Means, because asynchronous steps come in bursts.
    waiting, ahead = (each["means"]["seconds/step"] for each in found)
    print(json.dumps({"ratio": waiting / ahead, "synchronous": found[0], "asynchronous": found[1]}, indent=1))
