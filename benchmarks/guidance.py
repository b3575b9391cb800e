"""What each kind of help finds by itself, on the tasks that a model fails, and what that costs."""

import json
from collections import Counter
from typing import Annotated, Any

import typer
from rich.table import Table

from benchmarks.trial import run_trial
from toolrl.display.text import make_console


def try_each_help(recipe: str, overrides: list[str], tasks: int) -> dict[str, Any]:
    """Nothing is trained, and every kind gets the same failed groups."""
    from toolrl.episode import Group
    from toolrl.evaluation.subjects import open_sampler
    from toolrl.guidance.explore import Explorer
    from toolrl.guidance.helps import HELPS
    from toolrl.recipe.load import load_recipe
    from toolrl.rollout.context import open_context
    from toolrl.rollout.runner import RolloutRunner
    from toolrl.runs.observer import Observer
    from toolrl.training.rollouts import SyncRollouts

    loaded = load_recipe(recipe, overrides)
    found: dict[str, Counter[str]] = {}
    with open_context(loaded) as context, open_sampler(context, Observer()) as sampler:
        runner = RolloutRunner(sampler, context.envs)
        groups = SyncRollouts(runner, sampler.engine, {}).sample_groups(tasks, step=1)
        failed = [group for group in groups if not any(each.is_success for each in group.episodes)]
        for name, help_ in dict(HELPS).items():
            HELPS[:] = [(name, help_)]
            explorer = Explorer(context, runner, loaded.train.guidance, {})
            helped = [Group([*group.episodes]) for group in failed]
            explorer.explore(helped, step=1)
            found[name] = Counter(
                solved=sum(any(each.is_success for each in group.episodes) for group in helped),
                seconds=round(explorer.metrics()["seconds/explore"]),
            )
    return {"failed": len(failed), "helps": found}


def guidance(
    recipe: Annotated[str, typer.Argument(help="A recipe. Name a checkpoint with --set model=FOLDER.")],
    tasks: Annotated[int, typer.Option(min=1)] = 100,
    overrides: Annotated[list[str] | None, typer.Option("--set", help="Change a recipe key.")] = None,
    as_json: Annotated[bool, typer.Option("--json")] = False,
) -> None:
    """Count the failed tasks that each kind of help solves by itself."""
    found = run_trial("guidance:try_each_help", recipe=recipe, overrides=overrides or [], tasks=tasks)
    table = Table("Help", f"Solved, of {found['failed']} failed tasks", "Seconds")
    for name, own in found["helps"].items():
        table.add_row(name, str(own["solved"]), str(own["seconds"]))
    make_console(as_json).print(table)
    if as_json:
        print(json.dumps(found))
