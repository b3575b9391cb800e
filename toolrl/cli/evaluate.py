"""`toolrl eval` and `report`."""

import os
import re
import tempfile
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Group

from toolrl.cli.options import (
    AsJson,
    KeyVariable,
    Overrides,
    Precision,
    RecipeOption,
    ServedModel,
    Trust,
    Verbose,
    json_output,
)
from toolrl.display.text import labelled, make_console
from toolrl.errors import InputError, WorkError

_SUBJECT = "A run, a checkpoint, a model folder, a hub id, an OpenAI-compatible URL, or a result saved from --json."


def _check_episodes_file(path: Path, checkpoint: str) -> None:
    """Before the evaluation, which may take long."""
    if checkpoint.lower().endswith(".json") and os.path.isfile(checkpoint):
        raise InputError(f"--episodes: {checkpoint} is a saved result, which holds no episodes. Name the model.")
    if path.is_dir() or (path.is_file() and path.stat().st_size and not _holds_episodes(path)):
        raise InputError(f"--episodes: {path} exists, and is not a file of episodes. Name another.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise InputError(f"--episodes: can't write {path}: {error.strerror}.") from error


def _holds_episodes(path: Path) -> bool:
    with path.open("rb") as file:
        return re.match(rb'{"task": \d+, "env": ', file.read(100)) is not None


def evaluate(
    checkpoint: Annotated[str, typer.Argument(help=_SUBJECT, show_default=False)],
    recipe: RecipeOption = None,
    against: Annotated[str | None, typer.Option(help="Another of the same, to compare with task by task.")] = None,
    samples: Annotated[int | None, typer.Option(min=1, help="Episodes for each task, for pass@k and pass^k.")] = None,
    temperature: Annotated[float | None, typer.Option(min=0, help="The default is the recipe's, else greedy.")] = None,
    reliance: Annotated[bool, typer.Option("--reliance", help="Also with no tools, and with wrong results.")] = False,
    precision: Precision = None,
    minimums: Annotated[list[str] | None, typer.Option("--min", metavar="METRIC=X", help="Exit 1 below this.")] = None,
    maximums: Annotated[list[str] | None, typer.Option("--max", metavar="METRIC=X", help="Exit 1 above this.")] = None,
    model: ServedModel = None,
    api_key_env: KeyVariable = None,
    against_model: Annotated[str | None, typer.Option(help="As --model, where both are URLs.")] = None,
    against_api_key_env: Annotated[str | None, typer.Option(help="As --api-key-env, where both are URLs.")] = None,
    episodes: Annotated[Path | None, typer.Option(help="Save the episodes in this JSON Lines file.")] = None,
    trust: Trust = False,
    overrides: Overrides = None,
    verbose: Verbose = False,
    as_json: AsJson = False,
) -> None:
    """Measure a model on the held-out tasks, without guidance."""
    from toolrl import api
    from toolrl.display.progress import show_progress
    from toolrl.display.results import comparison_view, evaluation_view
    from toolrl.evaluation.compare import read_bounds
    from toolrl.runs.folder import episode_lines
    from toolrl.runtime.files import write_atomically
    from toolrl.runtime.openai_client import Endpoint
    from toolrl.settings import is_url

    def subject(name: str, model: str | None, variable: str | None) -> str | Endpoint:
        return Endpoint(url=name, model=model, api_key=variable and f"${{{variable}}}") if is_url(name) else name

    first = subject(checkpoint, model, api_key_env)
    if not is_url(checkpoint) or against == checkpoint:  # one server's key must never go to another
        against_model, against_api_key_env = against_model or model, against_api_key_env or api_key_env
    bounds, console = read_bounds(minimums or (), maximums or ()), make_console(stderr=as_json)
    if precision is not None and against is not None:
        raise InputError("--precision measures one model, so it doesn't go with --against.")
    if episodes:
        _check_episodes_file(episodes, checkpoint)
    sampling = {"eval.samples": samples, "eval.temperature": temperature}
    changes = [*(overrides or ()), *(f"{key}={value}" for key, value in sampling.items() if value is not None)]
    with json_output(as_json) as print_json:
        with show_progress(console) as observer:
            if against is None:
                result = api.evaluate(
                    first,
                    recipe,
                    overrides=changes,
                    observer=observer,
                    reliance=reliance,
                    trust=trust,
                    precision=precision,
                )
                record, view, metrics = result.to_json(), evaluation_view(result), result.metrics
            else:
                both = first, subject(against, against_model, against_api_key_env)
                found = api.compare(*both, recipe, overrides=changes, observer=observer, reliance=reliance, trust=trust)
                record, view = found.to_json(), comparison_view(found, checkpoint, against)
                result, metrics = found.result, found.result.metrics | {"difference": found.difference}
        print_json(record) if as_json else console.print(Group(*view))
    if episodes:
        write_atomically(episodes, episode_lines(result.episodes))
    if missed := [problem for bound in bounds if (problem := bound.missed(metrics))]:
        raise WorkError(f"The result falls short: {'; '.join(missed)}.")
    if bounds:
        console.print(labelled("Passed", ", ".join([*(minimums or ()), *(maximums or ())]), "bold green"))


def report(
    runs: Annotated[list[Path], typer.Argument(help="Run folders, finished or not.", show_default=False)],
    out: Annotated[Path, typer.Option(help="The HTML file.")] = Path("report.html"),
) -> None:
    """Write one offline HTML file with results, curves, findings and episodes."""
    from toolrl.display.progress import PlainProgress
    from toolrl.report.page import write_report

    console = make_console()
    count = write_report(runs, out, PlainProgress(console))
    console.print(labelled("Report", f"{out} ({count:,} episodes, {out.stat().st_size / 1e6:.1f} MB)"), soft_wrap=True)
