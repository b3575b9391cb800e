"""`toolrl tasks`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from toolrl.cli.options import AsJson, KeyVariable, Overrides, RecipeArgument, ServedModel, Trust, Verbose, json_output
from toolrl.display.text import labelled, make_console
from toolrl.errors import InputError


def tasks(
    recipe: RecipeArgument,
    out: Annotated[
        Path | None, typer.Option(help="A .jsonl file. The default is the one that the recipe names.")
    ] = None,
    count: Annotated[int | None, typer.Option(min=1, help="In all. The default follows the number of tools.")] = None,
    writer: Annotated[str | None, typer.Option(metavar="MODEL|URL", help="The default is granite-4.0-350m.")] = None,
    values: Annotated[Path | None, typer.Option(help="Lists of values by argument, in YAML or JSON.")] = None,
    requests: Annotated[Path | None, typer.Option(help="Requests to label, or the corrected doubtful ones.")] = None,
    env: Annotated[str | None, typer.Option(help="The environment, if the recipe has several.")] = None,
    model: ServedModel = None,
    api_key_env: KeyVariable = None,
    trust: Trust = False,
    overrides: Overrides = None,
    verbose: Verbose = False,
    as_json: AsJson = False,
) -> None:
    """Have a model write tasks from the recipe's tools, or label your requests. Run it again to go on after a stop."""
    from toolrl import api
    from toolrl.display.progress import show_progress
    from toolrl.display.results import written_view
    from toolrl.recipe.load import load_recipe
    from toolrl.runtime.openai_client import Endpoint
    from toolrl.settings import is_url

    chosen: str | Endpoint | None = writer
    if writer and is_url(writer):
        chosen = Endpoint(url=writer, model=model, api_key=api_key_env and f"${{{api_key_env}}}")
    elif model or api_key_env:
        raise InputError("--model and --api-key-env go with a --writer that is a URL.")
    loaded, console = load_recipe(recipe, overrides or (), check_files=False), make_console(stderr=as_json)
    with json_output(as_json) as print_json:
        with show_progress(console) as observer:
            written = api.write_tasks(
                loaded,
                out,
                count=count,
                writer=chosen,
                values=values,
                requests=requests,
                env=env,
                trust=trust,
                observer=observer,
            )
        print_json(written.to_json())
    console.print(*written_view(written))
    console.print(labelled("Wrote", f"{written.path}, with {written.tasks:,} tasks"), soft_wrap=True)
    if written.doubtful:
        how = "Under `correction`, write the call, `ok` for the guess, or `none`. Then give it back with --requests."
        console.print(labelled("Doubtful", f"{written.doubtful}. {how}"), soft_wrap=True)
    console.print(labelled("Next", f"read some of them, and then: toolrl train {shlex.quote(recipe)}"), soft_wrap=True)
