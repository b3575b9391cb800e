"""The learning curves of the live display."""

import statistics
from dataclasses import dataclass
from typing import Any

import plotext
from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

COLOURS = {"call_rate": "cyan", "accuracy": "green"}
_STEPS_AVERAGED = 3


@dataclass
class Curves:
    lines: list[dict[str, Any]]
    steps: int
    height: int
    _drawn: tuple[int, Text] | None = None

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        if self._drawn is None or self._drawn[0] != options.max_width:
            self._drawn = options.max_width, self._draw(options.max_width)
        yield self._drawn[1]

    def _draw(self, width: int) -> Text:
        figure = plotext.figure
        figure.clear()
        figure.theme("colorless")
        figure.plot_size(width, self.height)
        for name, colour in COLOURS.items():
            points = {line["step"]: line[name] for line in self.lines if name in line}
            values = list(points.values())
            smooth = [
                100 * statistics.fmean(values[max(0, n + 1 - _STEPS_AVERAGED) : n + 1]) for n in range(len(values))
            ]
            if points:
                figure.draw(figure.signal(list(points), smooth, marker=plotext.marker("braille", colour)).lines())
        marks = sorted({max(1, round(self.steps * part / 5)) for part in range(6)})
        figure.ruler("x").lim(1, max(2, self.steps)).ticks(marks, [str(mark) for mark in marks])
        figure.ruler("y").lim(0, 100).ticks([0, 50, 100], ["0%", "50%", "100%"])
        return Text.from_ansi(figure.build().string().rstrip("\n"), no_wrap=True, overflow="crop")
