"""Tables of measurements."""

from collections.abc import Iterator

from rich import box
from rich.table import Table
from rich.text import Text

from toolrl.display.text import safe
from toolrl.evaluation.evaluate import Evaluation
from toolrl.evaluation.intervals import Estimate
from toolrl.evaluation.metrics import METRICS
from toolrl.training.sweep import Variant


def _cells(estimate: Estimate | None, is_share: bool = True, style: str = "") -> list[Text]:
    if estimate is None:
        return [Text("–"), Text("")]
    mean, low, high = (
        format(value, ".1%" if is_share else ".1f") for value in (estimate.mean, estimate.low, estimate.high)
    )
    return [Text(mean, style), Text(f"{low.removesuffix('%')} to {high}", "dim")]


def evaluation_tables(results: dict[str, Evaluation], scope: str = "") -> Iterator[Table]:
    """Evaluations side by side: of everything, then of each environment."""
    first = next(iter(results.values()))
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    table.add_column(f"{scope}{first.tasks} held-out tasks")
    for heading in results:
        table.add_column(heading, justify="right")
        table.add_column("95% interval", header_style="dim")
    for name, metric in METRICS.items():
        found, style = [result.metrics.get(name) for result in results.values()], "bold" if name == "accuracy" else ""
        if any(found):
            table.add_row(
                Text(metric.label, style), *(c for each in found for c in _cells(each, metric.is_share, style))
            )
    yield table
    for env in first.envs:
        yield from evaluation_tables({heading: result.envs[env] for heading, result in results.items()}, f"{env}: ")


def sweep_table(variants: list[Variant], threshold: float) -> Table:
    seeds = len(variants[0].runs)
    caption = f"95% intervals over {seeds} seeds." if seeds > 1 else "95% intervals over tasks, for one seed."
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, caption=caption, caption_justify="left")
    for key in variants[0].settings:
        table.add_column(safe(key), overflow="fold")
    for heading in ("Correct", "", "Calls", "", f"Steps to {threshold:.0%}"):
        table.add_column(heading)
    for variant in variants:
        steps = ", ".join(str(step or "never") for step in variant.steps_to_threshold)
        figures = [cell for metric in ("accuracy", "call_rate") for cell in _cells(variant.estimate(metric))]
        table.add_row(*map(safe, variant.settings.values()), *figures, steps)
    return table
