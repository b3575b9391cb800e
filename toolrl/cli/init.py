"""`toolrl init`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from toolrl.display.text import labelled, make_console
from toolrl.errors import InputError
from toolrl.recipe.shipped import shipped_recipes

_TOOL_HELP = "A built-in tool, file.py:function, or file.py for all of its functions."


def init(
    path: Annotated[Path, typer.Argument(help="The recipe to write.")] = Path("config.yaml"),
    template: Annotated[
        str | None, typer.Option(help="A shipped recipe to copy.", autocompletion=lambda: list(shipped_recipes()))
    ] = None,
    tasks: Annotated[
        Path | None, typer.Option(help="Your task file: CSV, TSV, JSON, JSON Lines, Parquet or Excel.")
    ] = None,
    prompt: Annotated[str | None, typer.Option(help="Its column of prompts. The default is guessed.")] = None,
    answer: Annotated[str | None, typer.Option(help="Its column of answers. The default is guessed.")] = None,
    tool: Annotated[list[str] | None, typer.Option(help=_TOOL_HELP)] = None,
    mcp: Annotated[list[str] | None, typer.Option(help="An MCP server's command or URL.")] = None,
    database: Annotated[Path | None, typer.Option(help="A SQLite file to query, and to ask about.")] = None,
) -> None:
    """Write a commented, working recipe: from a template, or from your tasks and tools."""
    from toolrl.recipe.starter import Ingredients, from_ingredients, from_template, write_files

    if not any((tasks, prompt, answer, tool, mcp, database)):
        files = from_template(template or "quickstart", path)
    elif template:
        raise InputError("Give either --template, or your own tasks and tools.")
    else:
        files = {
            path: from_ingredients(Ingredients(tasks, prompt, answer, tool or [], mcp or [], database), path.parent)
        }
    write_files(files)
    console = make_console()
    console.print(labelled("Wrote", ", ".join(map(str, files))), soft_wrap=True)
    if "  # examples:" in files[path]:
        console.print(
            labelled("To do", "fill in three or four `examples`. A small model learns its first calls from them.")
        )
    console.print(labelled("Next", f"toolrl rollout {shlex.quote(str(path))} --dry-run"), soft_wrap=True)
