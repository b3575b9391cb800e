import io

import pytest
from rich.cells import cell_len
from rich.console import Console

from toolrl.display.episodes import episode_panel
from toolrl.display.progress import LiveProgress
from toolrl.episode import Episode, Task, Turn

HOSTILE = "[bold]x[/nope] :smile: \x1b[2J\x07"
SECONDS = {f"seconds/{phase}": 0.5 for phase in ("step", "generate", "tools", "backward", "optimizer", "sync")}


def episode(turns=1):
    turn = Turn(HOSTILE + " long" * 60, observations=[{"role": "tool", "content": HOSTILE}], rewards={"[x]": None})
    return Episode(Task(0, [], HOSTILE), opening=[{"role": "user", "content": HOSTILE}], turns=[turn] * turns)


def shown(renderable, console):
    console.print(renderable)
    return console.file.getvalue()


def test_text_is_never_markup_or_a_control_code():
    text = shown(episode_panel(episode()), Console(file=io.StringIO(), width=100))
    assert text.count(r"[bold]x[/nope] :smile: \x1b[2J\x07") == 4 and "\x1b" not in text


@pytest.mark.parametrize(("width", "height"), [(80, 24), (140, 40)])
@pytest.mark.parametrize("steps", [1, 30])
def test_the_live_display_fits_the_terminal(width, height, steps):
    console = Console(file=io.StringIO(), width=width, height=height)
    progress = LiveProgress(console)
    progress.begin("Training", steps)
    for step in range(1, steps + 1):
        progress.step(
            {"step": step, "accuracy": step / steps, "call_rate": 1, "flat_share": 0.25, **SECONDS}, [episode(9)]
        )
    lines = shown(progress, console).splitlines()
    assert len(lines) < height and max(map(cell_len, lines)) <= width
    assert any("flat groups" in line and "25%" in line for line in lines) and any("100%┤" in line for line in lines)
