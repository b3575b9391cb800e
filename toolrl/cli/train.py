"""`toolrl train`."""

import os
import shlex
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Group

from toolrl.cli.options import AsJson, Overrides, RecipeArgument, Verbose, json_output
from toolrl.display.text import duration, labelled, make_console


def train(
    recipe: RecipeArgument,
    out: Annotated[Path | None, typer.Option(help="The run folder. The default is a new one under runs/.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on from the run's last checkpoint.")] = False,
    processes: Annotated[int, typer.Option(min=1, help="Train in this many processes, one for each GPU.")] = 1,
    overrides: Overrides = None,
    verbose: Verbose = False,
    as_json: AsJson = False,
) -> None:
    """Train a model, and evaluate it before and after."""
    from toolrl import api
    from toolrl.display.progress import show_progress
    from toolrl.display.results import evaluation_tables, failures_view
    from toolrl.distributed.launch import run_processes
    from toolrl.distributed.process_group import own_rank
    from toolrl.evaluation.metrics import headline
    from toolrl.recipe.load import find_recipe, load_recipe
    from toolrl.runs.best import Choice
    from toolrl.runs.folder import RunFolder, default_run_folder
    from toolrl.runs.names import enclosing_run
    from toolrl.training.verdict import advice

    loaded, home = load_recipe(recipe, overrides or ()), find_recipe(recipe).parent
    if processes > 1 and "WORLD_SIZE" not in os.environ:
        raise typer.Exit(run_processes(processes))
    console = make_console(stderr=as_json and not own_rank())
    if out is None:
        own = enclosing_run(home) if resume else None
        out = own.path if own else default_run_folder(Path(recipe).stem, resume)
    folder = shlex.quote(str(out))
    with json_output(as_json) as print_json:
        try:
            with show_progress(console, leave_curves=True) as observer:
                result = api.train(loaded, out, resume=resume, observer=observer)
        except KeyboardInterrupt:
            if (run := RunFolder(out)).exists:
                saved = run.checkpoints() or run.checkpoints("warm") or run.warm_start.exists()
                label = "Stopped. To go on" if saved else "Stopped before any training was saved. To start again"
                console.print(labelled(label, f"toolrl train {folder} --resume"), soft_wrap=True)
            raise
        stages = {"before": result.before, "warm_start": result.warm_start, "after": result.after}
        evaluations = {name: each.to_json() for name, each in stages.items() if each}
        best = {"best_step": result.best_step, "is_untrained": result.is_untrained}
        print_json({"run": str(result.run), "seconds": result.seconds, **best, **evaluations})
    console.print(*evaluation_tables({name.replace("_", " ").capitalize(): e for name, e in stages.items() if e}))
    console.print(Group(*failures_view(result.after)))
    console.print(labelled(f"Trained in {duration(result.seconds)}", out / "final"), soft_wrap=True)
    if result.best_step is not None:
        console.print(labelled("That is the best on validation", Choice(result.best_step, result.is_untrained)))
    judged_by = headline(result.before.metrics)
    learned = result.after.metrics[judged_by].mean > result.before.metrics[judged_by].mean
    if not learned:
        console.print(labelled("No gain", advice(RunFolder(out), loaded)))
    following = f"toolrl chat {folder}" if learned else f"toolrl rollout --checkpoint {shlex.quote(str(out / 'last'))}"
    console.print(labelled("Next", following), soft_wrap=True)
