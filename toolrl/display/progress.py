"""A command's progress: live in a terminal, and as plain lines anywhere else."""

import contextlib
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import plotext
from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.live import Live
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from toolrl.display.episodes import evidence_panel, recent_episode
from toolrl.display.text import duration, labelled, one_line, safe
from toolrl.episode import Episode
from toolrl.findings import Diagnosis, Finding
from toolrl.runs.observer import Observer

_SHARES = {
    "accuracy": "correct",
    "call_rate": "calls",
    "flat_share": "flat groups",
    "solved_alone_share": "solved alone",
    "solved_with_help_share": "with help",
}
_UNITS = {"Training": "steps", "Warm start": "steps", "Merging": "tensors"}
_UNITS |= {"Writing tasks": "tasks", "Labelling requests": "requests", "Playing references": "references"}
_WARM_START_LINES = 20
_PHASES = ("generate", "tools", "explore", "backward", "optimizer", "imitate", "sync")


def _time_spent(metrics: dict[str, Any]) -> str:
    parts = [f"{phase} {seconds:.1f}" for phase in _PHASES if (seconds := metrics.get(f"seconds/{phase}", 0)) >= 0.05]
    spent = f"{metrics['seconds/step']:.1f} s" + (f" ({', '.join(parts)})" if parts else "")
    if "staleness" in metrics:
        idle = f"trainer {metrics['seconds/trainer_idle']:.1f} s, sampler {metrics['seconds/sampler_idle']:.1f} s"
        spent += f"  staleness {metrics['staleness']:.1f}, {metrics['dropped']} dropped, idle: {idle}"
    if metrics.get("turns_retried"):
        spent += f"  {metrics['turns_retried']} turns retried, {metrics['servers_up']} servers up"
    return spent + _time_left(metrics)


def _time_left(metrics: dict[str, Any]) -> str:
    return f"  {duration(metrics['seconds_left'])} left" if "seconds_left" in metrics else ""


def _imitation(metrics: dict[str, Any]) -> str:
    right, seconds = metrics["mean_token_accuracy"], metrics["seconds/step"]
    return f"loss {metrics['loss']:.3f}  tokens right {right:.0%}  {seconds:.1f} s{_time_left(metrics)}"


class PlainProgress(Observer):
    """A line for each event."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._total = self._shown = 0
        self.diagnosis: Diagnosis | None = None

    def found(self, finding: Finding) -> None:
        super().found(finding)
        if finding.strategy is None:  # a strategy's example is in its message
            for episode in finding.episodes:
                self._console.print(evidence_panel(episode))

    def diagnosed(self, diagnosis: Diagnosis) -> None:
        self.diagnosis = diagnosis

    def note(self, topic: str, text: str) -> None:
        self._console.print(labelled(topic, text), soft_wrap=not self._console.is_terminal)

    def warn(self, text: str) -> None:
        self._console.print(labelled("Warning", text, "bold yellow"), soft_wrap=not self._console.is_terminal)

    def begin(self, phase: str, total: int, done: int = 0) -> None:
        self._total = total
        self.note(phase, f"{total or 'as many'} {_UNITS.get(phase, 'episodes')}{'' if total else ' as fit'}")

    def _place(self, done: int, metrics: dict[str, Any]) -> str:
        """Under a budget, the total is an estimate that each step brings."""
        self._total = metrics.get("last_step", self._total)
        return f"{done}/{self._total}" if self._total else str(done)

    def step(self, metrics: dict[str, Any], episodes: list[Episode]) -> None:
        shares = [f"{label} {metrics[name]:.0%}" for name, label in _SHARES.items() if name in metrics]
        line = "  ".join([f"step {self._place(metrics['step'], metrics)}", *shares, _time_spent(metrics)])
        self._console.print(line, soft_wrap=True)

    def warm_start_step(self, metrics: dict[str, Any]) -> None:
        place = self._place(update := metrics["update"], metrics)
        if update - self._shown >= self._total // _WARM_START_LINES:
            self._shown = update
            self._console.print(f"update {place}  {_imitation(metrics)}", soft_wrap=True)

    def evaluated(self, phase: str, result: dict[str, Any]) -> None:
        if phase.endswith(("before", "warm start")):  # the others are followed at once by their table
            accuracy, calls = (result["metrics"][name]["mean"] for name in ("accuracy", "call_rate"))
            self.note(
                "Before training" if phase.endswith("before") else "After the warm start",
                f"{accuracy:.1%} correct, {calls:.1%} call a tool",
            )


class LiveProgress(PlainProgress):
    """A bar, curves and a recent episode, redrawn in place."""

    def __init__(self, console: Console) -> None:
        super().__init__(console)
        self._bar = Progress(
            TextColumn("{task.description}", style="bold", markup=False),
            BarColumn(bar_width=None),
            MofNCompleteColumn(),
            TimeRemainingColumn(compact=True),
            TextColumn("left", style="dim"),
            console=console,
            expand=True,
            speed_estimate_period=600,
        )
        self._task = self._bar.add_task("Loading", total=None)
        self._lines: list[dict[str, Any]] = []
        self._curves: Curves | None = None
        self._dashboard: list[RenderableType] = []

    def __rich__(self) -> RenderableType:
        return Group(self._bar, *self._dashboard)

    def begin(self, phase: str, total: int, done: int = 0) -> None:
        self._bar.remove_task(self._task)
        self._task, self._total = self._bar.add_task(safe(phase).plain, total=total or None, completed=done), total
        if phase == "Training":
            self._lines = []

    def advance(self) -> None:
        self._bar.advance(self._task)

    def warm_start_step(self, metrics: dict[str, Any]) -> None:
        self._place(metrics["update"], metrics)
        self._bar.update(self._task, completed=metrics["update"], total=self._total or None)
        self._dashboard = [one_line(f"Last update: {_imitation(metrics)}", "dim")]

    def step(self, metrics: dict[str, Any], episodes: list[Episode]) -> None:
        self._lines.append(metrics)
        self._place(metrics["step"], metrics)
        self._bar.update(self._task, completed=metrics["step"], total=self._total or None)
        rows = self._console.height
        episode_height = min(8, max(4, rows // 5))
        self._curves = Curves(list(self._lines), self._total, min(16, max(7, rows - episode_height - 9)))
        figures = Table.grid(padding=(0, 1))
        figures.add_column()
        figures.add_column(justify="right", width=6)
        for name, label in _SHARES.items():
            figures.add_row(label, f"{metrics[name]:.0%}" if name in metrics else "–", style=COLOURS.get(name, ""))
        for name, spec in (("reward", ".2f"), ("turns", ".1f"), ("tokens", ".0f")):
            figures.add_row(name, format(metrics[name], spec) if name in metrics else "–")
        middle = Table.grid(padding=(0, 2), expand=True)
        middle.add_column(ratio=1)
        middle.add_column(width=21, vertical="middle")
        middle.add_row(self._curves, figures)
        shown = next(episode for episode in episodes if not episode.guided)
        spent = one_line(f"Last step: {_time_spent(metrics)}", "dim")
        self._dashboard = [middle, spent, recent_episode(shown, episode_height)]

    def leave_curves(self) -> None:
        if self._curves is not None:
            legend = Text.assemble("Training episodes: ", ("correct", "green"), " and ", ("calls", "cyan"), " by step")
            self._console.print(legend, self._curves)


@contextlib.contextmanager
def show_progress(console: Console, leave_curves: bool = False) -> Iterator[PlainProgress]:
    if not console.is_terminal or console.is_dumb_terminal:
        yield PlainProgress(console)
        return
    progress = LiveProgress(console)
    with Live(progress, console=console, refresh_per_second=1, transient=True):
        yield progress
    if leave_curves:
        progress.leave_curves()


COLOURS = {"call_rate": "cyan", "accuracy": "green"}
_STEPS_AVERAGED = 3


@dataclass
class Curves:
    """The learning curves of the live display."""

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
