"""Tables of measurements: evaluations, comparisons, sweeps and merges."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from rich import box
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from toolrl.display.text import labelled, one_line, safe
from toolrl.evaluation.compare import Comparison
from toolrl.evaluation.evaluate import Evaluation
from toolrl.evaluation.metrics import METRICS, Estimate, headline, label_of
from toolrl.experiments.cross_eval import Column
from toolrl.experiments.sweep import Variant
from toolrl.synthesis.task_file import Written
from toolrl.weights.export.llama_cpp import Parity
from toolrl.weights.merge.method import Merge

_FLIPS_SHOWN = 5
_FAILURES_SHOWN = 8
_FAILURES_EXPLAINED = 3
_BAR = 40  # characters


def estimate_cells(estimate: Estimate | None, is_share: bool = True, style: str = "") -> list[Text]:
    if estimate is None:
        return [Text("–"), Text("")]
    mean, low, high = (format(x, ".1%" if is_share else ".1f") for x in (estimate.mean, estimate.low, estimate.high))
    return [Text(mean, style), Text(f"{low.removesuffix('%')} to {high}", "dim")]


def evaluation_tables(results: dict[str, Evaluation], scope: str = "") -> Iterator[Table]:
    """Evaluations side by side: of everything, then of each environment."""
    first = next(iter(results.values()))
    caption = (
        first.sampled_from
        and f"A fixed sample of the {first.sampled_from:,} that are held out. `eval.tasks` sets its size."
    )
    caption = " ".join(filter(None, (caption or None, first.model_made)))
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, caption=safe(caption) if caption else None)
    table.add_column(safe(f"{scope}{first.tasks} held-out tasks"))
    for heading in results:
        table.add_column(heading, justify="right")
        table.add_column("95% interval", header_style="dim")
    measured = dict.fromkeys(name for result in results.values() for name in result.metrics)
    for name in sorted(measured, key=lambda name: [*METRICS].index(name) if name in METRICS else 3.5):
        found, style = [result.metrics.get(name) for result in results.values()], "bold" * (name == headline(measured))
        label = label_of(name, measured) if name in METRICS else f"  {name.removeprefix('accuracy_').replace('_', ' ')}"
        label += ", of those scored" * (name == "accuracy" and "unscored_rate" in measured)
        is_share = name not in METRICS or METRICS[name].is_share
        table.add_row(safe(label, style), *(cell for each in found for cell in estimate_cells(each, is_share, style)))
    yield table
    for env in first.envs:
        yield from evaluation_tables({heading: result.envs[env] for heading, result in results.items()}, f"{env}: ")


def failures_view(result: Evaluation) -> Iterator[RenderableType]:
    """The largest groups, and then an example and advice for the largest of the commonest kinds."""
    if not (failures := result.failures):
        return
    kinds: Counter[str] = Counter()
    for each in failures:
        kinds[each["kind"].replace("_", " ")] += each["count"]
    yield labelled("Why it is wrong", ", ".join(f"{kind} {count}" for kind, count in kinds.most_common()))
    table = Table("Episodes", "Mistake", "Tool", "Argument", box=box.SIMPLE_HEAD, pad_edge=False)
    for each in failures[:_FAILURES_SHOWN]:
        cells = str(each["count"]), each["kind"].replace("_", " "), each["tool"] or "", each["argument"] or ""
        table.add_row(*map(safe, cells))
    yield table
    for kind, _ in kinds.most_common(_FAILURES_EXPLAINED):
        first = next(each for each in failures if each["kind"].replace("_", " ") == kind)
        yield labelled(kind.capitalize(), first["advice"])
        example = dict(first["example"])
        if conversation := example.pop("conversation", ""):
            yield from (one_line(f"  {line}", "dim") for line in conversation.splitlines())
            example = {name: text for name, text in example.items() if name not in ("prompt", "got")}  # it holds them
        yield from (one_line(f"  {name:8}  {text}", "dim") for name, text in example.items() if text)


def trade_view(trade: dict[str, Any]) -> Iterator[RenderableType]:
    """A bar for each tenth that is handed over, if that changes anything."""
    if len({*trade.get("accuracy", ())}) > 1:
        table = Table("Handed over", "Right, of the rest", "", box=box.SIMPLE_HEAD, pad_edge=False)
        for share, accuracy in list(zip(trade["handed_over"], trade["accuracy"], strict=True))[::2]:
            table.add_row(f"{share:.0%}", f"{accuracy:.1%}", Text("█" * round(_BAR * accuracy), "green"))
        yield table
    if point := trade.get("threshold"):
        kept, right = ("{mean:.1%} ({low:.1%} to {high:.1%})".format(**point[name]) for name in ("kept", "right"))
        promise = f"It promised {point['promised']:.1%}."
        yield labelled(
            f"At a precision of {point['precision']:g}", f"it keeps {kept}, and {right} of those are right. {promise}"
        )
    if "note" in trade:
        yield labelled("Confidence", trade["note"])


def evaluation_view(result: Evaluation) -> Iterator[RenderableType]:
    yield from evaluation_tables({"Mean": result})
    yield from failures_view(result)
    yield from trade_view(result.trade)
    yield labelled("Episodes ended", ", ".join(f"{reason} {count}" for reason, count in result.stop_reasons.items()))
    if result.provenance:
        yield labelled("Measured with", ", ".join(f"{k} {v}" for k, v in result.provenance.items() if v), "dim")


def comparison_view(found: Comparison, name: str, against: str) -> Iterator[RenderableType]:
    yield labelled("A", name)
    yield labelled("B", against)
    yield from evaluation_tables({"A": found.result, "B": found.against})
    for side, result in (("A", found.result), ("B", found.against)):
        if result.latency is not None:
            tokens = f", and writes {result.metrics['tokens'].mean:.0f} tokens" if "tokens" in result.metrics else ""
            yield labelled(f"An episode of {side}", f"takes {result.latency:.2f} s alone{tokens}")
    gap = found.difference
    verdict = "A is better" if gap.low > 0 else "B is better" if gap.high < 0 else "That could be chance"
    yield labelled(
        "A − B, in calls that match" if "score" in found.result.metrics else "A − B",
        f"{gap.mean * 100:+.1f} points ({gap.low * 100:+.1f} to {gap.high * 100:+.1f}). {verdict}.",
    )
    for side, flips in (("A", found.gained), ("B", found.lost)):
        yield labelled(f"Tasks where {side} does better", len(flips))
        yield from (one_line(f"  {flip.task}  {flip.prompt or ''}") for flip in flips[:_FLIPS_SHOWN])


def sweep_table(variants: list[Variant], threshold: float) -> Table:
    seeds = len(variants[0].runs)
    over = f"{seeds} seeds, or over tasks where that is wider" if seeds > 1 else "tasks, for one seed"
    caption = f"95% intervals over {over}."
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, caption=caption, caption_justify="left")
    for key in variants[0].settings:
        table.add_column(safe(key), overflow="fold")
    for heading in ("Correct", "", "Calls", "", f"Steps to {threshold:.0%}"):
        table.add_column(heading)
    for variant in variants:
        ends = zip(variant.results, variant.steps_to_threshold, strict=True)
        steps = ", ".join(str(step or "never") if result else "failed" for result, step in ends)
        figures = [cell for metric in ("accuracy", "call_rate") for cell in estimate_cells(variant.estimate(metric))]
        table.add_row(*map(safe, variant.settings.values()), *figures, steps)
    return table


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


def cross_eval_table(columns: dict[str, Column]) -> Table:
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


def written_view(written: Written) -> Iterator[Table]:
    for heading, counts in (("Tasks", written.coverage), ("Dropped", written.dropped)):
        table = Table(heading, "", box=box.SIMPLE_HEAD, pad_edge=False)
        for name, count in counts.items():
            table.add_row(f"{count:,}", safe(name))
        yield from [table] * bool(counts)


def parity_table(parity: Parity) -> Table:
    mean, low, high = (f"{100 * each:+.1f}" for each in vars(parity.difference).values())
    caption = f"The file less the checkpoint: {mean} points ({low} to {high}). {parity.model_made or ''}"
    headings = f"{parity.tasks} held-out tasks", "Correct", "95% interval", "Size", "An episode"
    table = Table(*headings, box=box.SIMPLE_HEAD, pad_edge=False, caption=safe(caption.strip()))
    for name, each in (("Checkpoint, in toolrl", parity.checkpoint), ("File, in llama.cpp", parity.file)):
        table.add_row(name, *estimate_cells(each.accuracy), f"{each.bytes / 1e6:,.0f} MB", f"{each.seconds:.2f} s")
    return table
