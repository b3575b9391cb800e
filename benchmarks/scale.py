"""How time and memory grow with episodes, turns and slow tools."""

import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.table import Table

from benchmarks.models import half_trained
from benchmarks.step import HELD_STILL
from benchmarks.trial import run_trial
from toolrl.display.text import make_console

_SLEEPY_TOOL = '''
import time

def calculator(expression: str) -> str:
    """Evaluate an arithmetic expression."""
    time.sleep(1)
    return "2"
'''
_CALL = '<tool_call>{"name": "calculator", "arguments": {"expression": "1+1"}}</tool_call>'
_TURNS = (2, 4, 8, 16)


def _by_episodes(model: list[str]) -> list[dict[str, Any]]:
    rows = []
    for tasks, budget, steps in ((4, 1024, 10), (40, 1024, 1), (12, 256, 1), (12, 2560, 1)):
        sizes = [f"train.tasks_per_step={tasks}", f"train.micro_batch_tokens={budget}"]
        found = run_trial("ours:time_steps", recipe="quickstart", overrides=[*model, *sizes], warm_up=1, steps=steps)
        seconds = found["means"]["seconds/step"]
        rows.append({"episodes": tasks * 8, "token budget": budget, "seconds": seconds, "peak GB": found["peak_gb"]})
    return rows


def _by_turns(model: list[str], folder: Path) -> list[dict[str, Any]]:
    """A user asks a new sum after each answer. The model's turns are as long as it makes them."""
    (folder / "reward.py").write_text("import random\ndef noise():\n    return random.random()\n")
    script = [f"What is {1000 + 371 * n} plus {200 + 97 * n}?" for n in range(max(_TURNS))]
    settings = [
        f"env.user.script={json.dumps(script)}",
        "env.examples=[]",
        "train.tasks_per_step=2",
        "train.group_size=4",
    ]
    settings.append(f"env.rewards={{outcome: ['{folder}/reward.py:noise']}}")  # so that every episode is trained
    rows = []
    for turns in _TURNS:
        overrides = [*model, *settings, f"env.max_turns={turns}"]
        means = run_trial("ours:time_steps", recipe="quickstart", overrides=overrides, warm_up=1, steps=2)["means"]
        seconds, tokens = means["seconds/step"], means["tokens_computed"]
        row = {"max turns": turns, "turns": means["turns"], "distinct tokens": tokens, "seconds": seconds}
        rows.append(row | {"ms a token": 1000 * seconds / tokens})
    return rows


def wait_for_tools(folder: str, turns: int) -> dict[str, Any]:
    """32 episodes that all call a tool on every turn, with written replies so that waiting is all there is."""
    from toolrl.recipe.load import load_recipe
    from toolrl.rollout.context import open_context
    from toolrl.rollout.script import ScriptLine, play_script

    (Path(folder) / "tools.py").write_text(_SLEEPY_TOOL)
    overrides = [f"env.tools=['{folder}/tools.py:calculator']", "env.examples=[]", f"env.max_turns={turns}"]
    with open_context(load_recipe("quickstart", overrides)) as context:
        (env,), times = context.envs, []
        for _ in range(3):
            started = time.perf_counter()
            episodes = play_script(context, [ScriptLine(env, task, [_CALL] * turns) for task in env.tasks[:32]])
            times.append((time.perf_counter() - started) / turns)
            if not all(call.result == "2" for episode in episodes for call in episode.tool_calls):
                raise AssertionError("a call failed")
    return {"first round, s a turn": times[0], "later rounds, s a turn": statistics.fmean(times[1:])}


def scale(
    checkpoint: Annotated[Path | None, typer.Option(help="A model folder. The default is trained first.")] = None,
    as_json: Annotated[bool, typer.Option("--json")] = False,
) -> None:
    """Time a step with ten times the episodes, with 2 to 16 turns, and with a tool that sleeps 1 s."""
    weights = checkpoint.absolute() if checkpoint else half_trained("quickstart", [])
    model = [*HELD_STILL, f"model={json.dumps(str(weights))}"]
    with tempfile.TemporaryDirectory() as folder:
        waited = run_trial("scale:wait_for_tools", folder=folder, turns=2)
        results = {
            "episodes": _by_episodes(model),
            "turns": _by_turns(model, Path(folder)),
            "slow tool": [{key: value for key, value in waited.items() if key.endswith("a turn")}],
        }
    for title, rows in results.items():
        table = Table(*rows[0], title=title.capitalize())
        for row in rows:
            table.add_row(*(f"{value:,.2f}".removesuffix(".00") for value in row.values()))
        make_console(stderr=as_json).print(table)
    if as_json:
        print(json.dumps(results | {"machine": waited["machine"]}))
