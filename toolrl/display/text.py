"""Text from tasks, tools and models, made safe to show: it is never markup, and never moves the cursor."""

import os
import re

from rich.console import Console
from rich.text import Text

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def safe(text: object, style: str = "") -> Text:
    escaped = _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), str(text).replace("\r\n", "\n"))
    return Text(escaped, style)


def one_line(text: object, style: str = "") -> Text:
    line = safe(" ".join(str(text).split()), style)
    line.no_wrap, line.overflow = True, "ellipsis"
    return line


class _LastingConsole(Console):
    """Rich would exit when its reader is gone, as `tee` is after Ctrl-C. A run has first to be saved."""

    def on_broken_pipe(self) -> None:
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


def make_console(stderr: bool = False) -> Console:
    console = _LastingConsole(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = max(console.width, 120)
    return console


def labelled(label: str, text: object, style: str = "bold") -> Text:
    return Text.assemble(safe(f"{label}: ", style), safe(text))


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"
