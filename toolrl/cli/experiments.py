"""`toolrl sweep`, `merge` and `rounds`: the commands that work on several runs."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from toolrl.cli.options import AsJson, Overrides, RecipeArgument, RecipeOption, Trust, Verbose, json_output
from toolrl.display.text import labelled, make_console
from toolrl.errors import InputError, WorkError


def sweep(
    recipe: RecipeArgument,
    vary: Annotated[list[str] | None, typer.Option(metavar="KEY=A,B", help="A key and the values to compare.")] = None,
    seeds: Annotated[int, typer.Option(min=1, help="Runs for each combination.")] = 3,
    threshold: Annotated[float, typer.Option(min=0, max=1, help="The training accuracy to count steps to.")] = 0.5,
    out: Annotated[Path | None, typer.Option(help="The folder for the runs. The default is runs/RECIPE-sweep.")] = None,
    overrides: Overrides = None,
    verbose: Verbose = False,
    as_json: AsJson = False,
) -> None:
    """Compare settings over several seeds. Run it again to go on after a stop."""
    from toolrl.display.progress import show_progress
    from toolrl.display.results import sweep_table
    from toolrl.experiments.sweep import run_sweep
    from toolrl.runs.folder import RUNS

    console = make_console(stderr=as_json)
    with json_output(as_json) as print_json:
        with show_progress(console) as observer:
            folder = out or RUNS / f"{Path(recipe).stem}-sweep"
            variants = run_sweep(recipe, vary or (), seeds, folder, overrides or (), threshold, observer)
        print_json({"threshold": threshold, "variants": [variant.to_json() for variant in variants]})
    console.print(sweep_table(variants, threshold))
    if failures := [f"\n  {run}: {reason}" for variant in variants for run, reason in variant.failures.items()]:
        raise WorkError(f"These runs failed, and the table leaves them out:{''.join(failures)}")


MethodName = Annotated[str, typer.Option(help="average, task_arithmetic, ties, dare or distill.")]
Density = Annotated[float, typer.Option(help="For ties and dare: the share of each update to keep.")]
ScaleOption = Annotated[str, typer.Option(metavar="X|auto", help="Multiplies what a merge adds. auto validates some.")]


def _scale(text: str) -> float | Literal["auto"]:
    try:
        return "auto" if text == "auto" else float(text)
    except ValueError:
        raise InputError(f"--scale {text}: expected `auto` or a number above 0.") from None


def merge(
    models: Annotated[list[str], typer.Argument(help="Runs, checkpoints, model folders, adapters or hub ids.")],
    out: Annotated[Path, typer.Option(help="A new folder for the merge.", show_default=False)],
    method: MethodName = "average",
    weights: Annotated[str | None, typer.Option(metavar="A,B", help="One for each model. The default is 1.")] = None,
    base: Annotated[str | None, typer.Option(help="What they were trained from. Runs and adapters know it.")] = None,
    density: Density = 0.5,
    scale: ScaleOption = "1",
    score: Annotated[bool, typer.Option("--eval", help="Score every model on every run's environment.")] = False,
    recipe: RecipeOption = None,
    trust: Trust = False,
    overrides: Overrides = None,
    verbose: Verbose = False,
    as_json: AsJson = False,
) -> None:
    """Merge models, and show how orthogonal their updates are."""
    from toolrl import api
    from toolrl.display.progress import show_progress
    from toolrl.display.results import cross_eval_table, orthogonality_view
    from toolrl.experiments.cross_eval import BASE, MERGE, cross_eval, recipes_of
    from toolrl.experiments.validation import warn_of_lost_skills

    try:
        numbers = None if weights is None else [float(each) for each in weights.split(",")]
    except ValueError:
        raise InputError(f"--weights {weights}: expected numbers, as in --weights 1,0.5") from None
    plays = method == "distill" or scale == "auto"
    if (recipe or overrides) and not (score or plays):
        raise InputError("--recipe and --set go with --eval, --scale auto or --method distill.")
    recipes = recipes_of(models, recipe, overrides or (), trust) if score else {}
    console = make_console(stderr=as_json)
    with json_output(as_json) as print_json:
        with show_progress(console) as observer:
            how: dict[str, Any] = {"weights": numbers, "base": base, "density": density, "scale": _scale(scale)}
            how |= {"recipe": recipe, "overrides": overrides or (), "trust": trust}
            made = api.merge(models, out, method, **how, observer=observer)
            scored = ({BASE: made.base} if made.base else {}) | made.models | {MERGE: str(out.absolute())}
            columns = cross_eval(scored, recipes, observer)
            if not plays:  # which has said so already
                merged = {env: column.accuracy[MERGE] for env, column in columns.items()}
                warn_of_lost_skills(merged, {env: column.best for env, column in columns.items()}, observer)
        print_json(made.to_json() | ({"eval": {k: each.to_json() for k, each in columns.items()}} if score else {}))
    console.print(*orthogonality_view(made), *([cross_eval_table(columns)] if score else []))
    console.print(labelled("Merged", out), soft_wrap=True)
    if not (score or plays):
        console.print(labelled("Next", f"toolrl eval {out}, as any merge can lose a skill"), soft_wrap=True)


def rounds(
    recipe: RecipeArgument,
    out: Annotated[Path, typer.Option(help="The folder that all workers share.", show_default=False)],
    count: Annotated[int, typer.Option("--rounds", min=1, help="Each is as long as a run of the recipe.")] = 2,
    only: Annotated[list[str] | None, typer.Option(metavar="ENV", help="Leave the rest to other workers.")] = None,
    wait: Annotated[float | None, typer.Option(min=0, help="Seconds to wait for them before merging.")] = None,
    method: MethodName = "average",
    density: Density = 0.5,
    scale: ScaleOption = "1",
    momentum: Annotated[float, typer.Option(help="The share of a round's change that the next one adds again.")] = 0.0,
    shared_start: Annotated[bool, typer.Option("--shared-start", help="Start all from one warm start.")] = False,
    overrides: Overrides = None,
    verbose: Verbose = False,
) -> None:
    """Train a specialist for each of a recipe's `envs`, merge them, and repeat. Run it again to go on after a stop."""
    from toolrl.display.progress import show_progress
    from toolrl.experiments.rounds import Rounds
    from toolrl.recipe.load import load_recipe
    from toolrl.weights.merge.method import Method

    loaded, console = load_recipe(recipe, overrides or ()), make_console()
    with show_progress(console) as observer:
        worker = Rounds(loaded, out, Method(method, density), observer, _scale(scale), momentum, shared_start)
        worker.work(count, only or (), wait)
    console.print(labelled("Best on validation", (out / "best").resolve()), soft_wrap=True)
    console.print(labelled("Next", f"toolrl eval {out / 'best'}"), soft_wrap=True)
