"""`toolrl report`."""

from pathlib import Path
from typing import Annotated

import typer

from toolrl.display.text import labelled, make_console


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
