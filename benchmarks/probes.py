"""How many mixed groups a sampled token buys, with probes and without."""

import json
from typing import Annotated, Any

import typer
from rich.table import Table

from benchmarks.trial import run_trial
from toolrl.display.text import make_console


def sample_steps(recipe: str, overrides: list[str], steps: int) -> dict[str, Any]:
    """Nothing is trained, so both sides sample from the same weights."""
    from toolrl.evaluation.subjects import open_sampler
    from toolrl.recipe.load import load_recipe
    from toolrl.rollout.context import open_context
    from toolrl.rollout.runner import RolloutRunner
    from toolrl.runs.observer import Observer
    from toolrl.training.monitor import step_metrics
    from toolrl.training.rollouts import SyncRollouts

    loaded = load_recipe(recipe, [*overrides, "train.from_reference=false", "train.forks=0"])
    with open_context(loaded) as context, open_sampler(context, Observer()) as sampler:
        rollouts = SyncRollouts(context, RolloutRunner(sampler, context.envs), sampler.engine, {}, guided=False)
        lines = [step_metrics(rollouts.next_groups(step), by_env=False) for step in range(1, steps + 1)]
    return {key: sum(line[key] for line in lines) for key in ("groups", "mixed_groups", "tokens_sampled")}


def probes(
    recipe: Annotated[str, typer.Argument(help="A recipe. Name a checkpoint with --set model=FOLDER.")],
    steps: Annotated[int, typer.Option(min=1)] = 20,
    counts: Annotated[list[int], typer.Option("--probes", help="Values of `train.probes`.")] = [1, 3],  # noqa: B006
    overrides: Annotated[list[str] | None, typer.Option("--set", help="Change a recipe key.")] = None,
    as_json: Annotated[bool, typer.Option("--json")] = False,
) -> None:
    """Count the groups with both a right and a wrong episode, for each sampled token, probes included."""
    table, results = Table("Probes", "Groups", "Mixed", "Tokens sampled", "Mixed for 10,000 tokens"), {}
    for count in counts:
        changes = [*(overrides or ()), f"train.probes={count}"]
        found = results[count] = run_trial("probes:sample_steps", recipe=recipe, overrides=changes, steps=steps)
        groups, mixed, tokens = found["groups"], found["mixed_groups"], found["tokens_sampled"]
        table.add_row(str(count), str(groups), str(mixed), f"{tokens:,}", f"{1e4 * mixed / tokens:.1f}")
    make_console(as_json).print(table)
    if as_json:
        print(json.dumps(results))
