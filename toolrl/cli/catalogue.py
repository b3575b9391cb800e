"""`toolrl list` and `toolrl schema`: what a recipe can hold."""

import json

from toolrl.cli.options import AsJson
from toolrl.display.text import make_console, safe


def list_things(as_json: AsJson = False) -> None:
    """Show the shipped recipes, and the kinds of tools, rewards and environments."""
    from rich.table import Table

    from toolrl.recipe.catalogue import catalogue

    if as_json:
        print(json.dumps(catalogue()))
        return
    table = Table.grid(padding=(0, 2))
    for heading, entries in catalogue().items():
        table.add_row(heading.capitalize(), style="bold")
        for name, summary in entries.items():
            table.add_row(safe(f"  {name}", "cyan"), safe(summary))
    make_console().print(table)


def schema() -> None:
    """Print a recipe's JSON Schema, for editors."""
    from toolrl.recipe.catalogue import recipe_schema

    print(json.dumps(recipe_schema(), indent=2))
