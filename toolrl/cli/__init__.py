"""The `toolrl` command. Each command parses, calls and prints, and imports what is slow only when it runs."""

import errno
import io
import os
import re
import signal
import stat
import sys
from importlib.metadata import version
from typing import Annotated, NoReturn

import typer

from toolrl.cli.evaluate import evaluate, report
from toolrl.cli.experiments import merge, rounds, sweep
from toolrl.cli.rollout import chat, rollout
from toolrl.cli.serve import export, serve
from toolrl.cli.setup import doctor, init, list_things, schema
from toolrl.cli.tasks import tasks
from toolrl.cli.train import train
from toolrl.display.text import labelled, make_console
from toolrl.distributed.process_group import own_rank
from toolrl.errors import ToolrlError
from toolrl.runtime.workers.process import die_with

_QUIET_LIBRARIES = {
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_VERBOSITY": "error",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}
# safetensors and torch.save report a full disk only in words.
_NO_ROOM = re.compile("No space left on device|quota exceeded|unexpected pos|PytorchStreamWriter failed writing")

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode="markdown")
app.command("train")(train)
app.command("eval")(evaluate)
app.command("rollout")(rollout)
app.command("chat")(chat)
app.command("sweep")(sweep)
app.command("report")(report)
app.command("export")(export)
app.command("merge")(merge)
app.command("rounds")(rounds)
app.command("serve")(serve)
app.command("doctor")(doctor)
app.command("init")(init)
app.command("tasks")(tasks)
app.command("list")(list_things)
app.command("schema")(schema)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"toolrl {version('toolrl')}")
        raise typer.Exit


@app.callback()
def _toolrl(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Teach small language models to use tools. Start with: `toolrl train quickstart`"""


def _fail(message: object, status: int) -> NoReturn:
    make_console(stderr=True).print(labelled("Error", message, "bold red"), soft_wrap=True)
    sys.exit(status)


def _hang_up(*_: object) -> None:
    """The terminal is gone, and writing to it would fail before the run was saved."""
    for stream in (1, 2):
        if stat.S_ISCHR(os.fstat(stream).st_mode):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    signal.raise_signal(signal.SIGINT)


def main() -> None:
    if sys.platform == "win32":
        _fail("toolrl needs POSIX processes and signals, so it doesn't run on Windows itself. Run it in WSL.", 2)
    for variable, value in _QUIET_LIBRARIES.items():
        os.environ.setdefault(variable, value)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a pipe's encoding may lack a model's characters
    if own_rank():  # the first process speaks for all
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    if parent := os.environ.pop("TOOLRL_PARENT", None):
        die_with(int(parent))
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs start with it ignored
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        signal.signal(signal.SIGHUP, _hang_up)
    try:
        app(prog_name="toolrl")
    except ToolrlError as error:
        _fail(error, error.exit_status)
    except Exception as error:
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or _NO_ROOM.search(str(error)):
            _fail("The disk is full. Free some room, or set `train.keep_checkpoints`, and go on with --resume.", 1)
        if isinstance(error, OSError) and error.errno == errno.ENAMETOOLONG:
            _fail(f"This name is too long for a file or a folder: {error.filename!s:.80}…", 2)
        if isinstance(error, MemoryError) or "out of memory" in str(error) or "can't allocate memory" in str(error):
            _fail("Out of memory. Lower `train.micro_batch_tokens` or `generation.max_batch`, or set `model.lora`.", 1)
        raise
