"""Arguments that several commands share."""

import contextlib
import json
import logging
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from toolrl.display.text import make_console, safe
from toolrl.recipe.shipped import shipped_recipes


def complete_recipe(incomplete: str) -> list[str]:
    folder = incomplete.rpartition("/")[0] + "/" if "/" in incomplete else ""
    found = [path for path in Path(folder).glob("*") if path.is_dir() or path.suffix in (".yaml", ".yml")]
    names = [*shipped_recipes(), *(folder + path.name + "/" * path.is_dir() for path in sorted(found))]
    return [name for name in names if name.startswith(incomplete)]


RECIPE_HELP = "A recipe file, or the name of a shipped recipe."
RecipeArgument = Annotated[str, typer.Argument(help=RECIPE_HELP, autocompletion=complete_recipe, show_default=False)]
CheckpointArgument = Annotated[
    str, typer.Argument(help="A run, checkpoint, model folder or hub id.", show_default=False)
]
RecipeOption = Annotated[
    str | None, typer.Option(help=f"{RECIPE_HELP} A run or checkpoint knows its own.", autocompletion=complete_recipe)
]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a recipe key, as in train.steps=10.")
]
Trust = Annotated[bool, typer.Option("--trust", help="Let someone else's run use its Python, commands and variables.")]
ServedModel = Annotated[str | None, typer.Option(help="For a URL: the model, if the server has several.")]
KeyVariable = Annotated[str | None, typer.Option(help="For a URL: the variable that holds its key.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, on standard output.")]


class _LiveLog(logging.Handler):
    """Prints the debug log as it is written, to wherever standard error then is."""

    def emit(self, record: logging.LogRecord) -> None:
        make_console(stderr=True).print(safe(self.format(record), "dim"), soft_wrap=True)


def _show_log(context: typer.Context, wanted: bool) -> None:
    if wanted:
        from toolrl.runtime.debug_log import logging_to

        context.with_resource(logging_to(_LiveLog()))


Verbose = Annotated[bool, typer.Option("--verbose", callback=_show_log, help="Show the debug log on standard error.")]


@contextlib.contextmanager
def json_output(wanted: bool) -> Iterator[Callable[[Any], None]]:
    """Gives the function that prints a line of JSON, if it is wanted. Libraries then print to standard error."""
    promised = sys.stdout
    with contextlib.redirect_stdout(sys.stderr if wanted else promised):
        yield lambda value: print(json.dumps(value, default=str), file=promised, flush=True) if wanted else None


Precision = Annotated[
    float | None, typer.Option(min=0.01, max=1, metavar="P", help="The share right, of what the model keeps.")
]
