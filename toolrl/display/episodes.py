"""Episodes, turn by turn."""

from collections.abc import Callable, Iterator

from rich.panel import Panel
from rich.table import Table
from rich.text import Text

from toolrl.display.text import one_line, safe
from toolrl.episode import Episode, Turn

Show = Callable[..., Text]


def paid_text(rewards: dict[str, float | None]) -> str:
    return ", ".join(
        f"{name} {'unscored' if value is None else format(value, '+.3g')}" for name, value in rewards.items()
    )


def verdict(episode: Episode) -> Text:
    word, style = {True: ("correct", "green"), False: ("wrong", "red"), None: ("unscored", "yellow")}[episode.correct]
    broken = safe(f" · breaks {', '.join(episode.broken_rules)}" if episode.broken_rules else "", "red")
    return Text.assemble(
        (word, style), f" · {episode.stop_reason.value}", " · guided" if episode.guided else "", broken
    )


def turn_lines(turn: Turn, show: Show = safe) -> Iterator[tuple[str, Text]]:
    yield "model", show(turn.text + (" …" if turn.cut_off else ""), "bold")
    for message in turn.observations:
        failed = message["role"] == "tool" and message["content"].startswith("Error: ")
        yield message["role"], show(message["content"], "red" if failed else "cyan")


def speakers(lines: list[tuple[str, Text]]) -> Table:
    grid = Table.grid(padding=(0, 1), expand=True)
    grid.add_column(style="dim", width=7, no_wrap=True)
    grid.add_column(ratio=1, overflow="fold")
    for speaker, text in lines:
        grid.add_row(speaker, text)
    return grid


def episode_panel(episode: Episode, title: str | None = None, advantages: bool = True) -> Panel:
    lines = [(message["role"], safe(message["content"])) for message in episode.opening if message["role"] != "system"]
    for turn in episode.turns:
        lines += turn_lines(turn)
        notes = [paid_text(turn.rewards), f"advantage {turn.advantage:+.2f}" if advantages else ""]
        lines += [("", safe(" · ".join(filter(None, notes)), "magenta"))] if any(notes) else []
    expected = f"expected {episode.task.answer}" if episode.task.answer is not None else ""
    lines.append(
        ("outcome", safe(" · ".join(filter(None, (paid_text(episode.rewards), expected, episode.unscored))), "magenta"))
    )
    heading = Text.assemble(title or f"task {episode.task.index}", " · ", verdict(episode))
    return Panel(speakers(lines), title=heading, title_align="left", border_style="dim")


def recent_episode(episode: Episode, height: int) -> Panel:
    """A line for each message, and the first and last if there are too many."""
    lines = [("user", one_line(episode.opening[-1]["content"] if episode.opening else ""))]
    lines += [line for turn in episode.turns for line in turn_lines(turn, one_line)]
    if len(lines) > height:
        lines = [*lines[: height - 2], ("", Text("…")), lines[-1]]
    title = Text.assemble("A recent episode · ", verdict(episode))
    return Panel(speakers(lines), title=title, title_align="left", border_style="dim", height=height + 2)
