"""What a merge shows: how its models' updates lie, and what it has kept of each."""

from collections.abc import Iterator
from typing import Any

from rich import box
from rich.console import RenderableType
from rich.table import Table

from toolrl.display.results import estimate_cells
from toolrl.display.text import labelled, safe
from toolrl.evaluation.crosswise import Column
from toolrl.weights.method import Merge

_PAIRS_BY_LAYER = 6


def _overlap(figures: dict[str, Any]) -> str:
    return (
        "–" if figures["sign_conflicts"] is None else f"{figures['cosine'] or 0:+.3f}  {figures['sign_conflicts']:.0%}"
    )


def orthogonality_view(merge: Merge) -> Iterator[RenderableType]:
    if not (pairs := merge.orthogonality[:_PAIRS_BY_LAYER]):
        yield labelled("Note", "With --base, this would show how orthogonal the updates are.")
        return
    caption = "Unrelated updates have 0 and 50%. merge.json has every pair."
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, caption=caption, caption_justify="left")
    table.add_column("Cosine, sign conflicts")
    for pair in pairs:
        table.add_column(safe(" / ".join(pair["models"])), justify="right", overflow="fold")
    for layer in pairs[0]["layers"]:
        table.add_row(safe(layer), *(_overlap(pair["layers"][layer]) for pair in pairs))
    table.add_row("All", *map(_overlap, pairs), style="bold")
    yield table


def crosswise_table(columns: dict[str, Column]) -> Table:
    table = Table("Correct", box=box.SIMPLE_HEAD, pad_edge=False)
    for env in columns:
        table.add_column(safe(env), justify="right", overflow="fold")
        table.add_column("95% interval", header_style="dim")
    for model in dict.fromkeys(model for column in columns.values() for model in column.accuracy):
        cells = (cell for column in columns.values() for cell in estimate_cells(column.accuracy.get(model)))
        table.add_row(safe(model), *cells)
    kept = ("–" if column.gain_kept is None else f"{column.gain_kept:.0%}" for column in columns.values())
    table.add_row("Gain kept", *(cell for each in kept for cell in (each, "")), style="bold")
    return table
