"""What `serve --fallback` keeps of some requests, with a mock for the large model that answers from their labels."""

import contextlib
import json
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any

import openai
import typer
from rich.table import Table

from tests.support.servers import completion, free_port, listening, web_server
from toolrl.display.text import make_console
from toolrl.episode import ExpectedCall, ToolCall
from toolrl.evaluation.metrics import share_interval
from toolrl.rewards.calls import match_calls
from toolrl.runs.folder import TOOLS_FILE

Row = dict[str, Any]
_Run = Annotated[Path, typer.Argument(help="A run that `eval --precision` has calibrated.")]
_FILE_HELP = "JSON Lines, with `prompt` and any right `calls`."
_CLIENTS = 32


def _share(values: list[bool]) -> str:
    if not values:
        return ""
    found = share_interval(values)
    return f"{found.mean:.1%} ({100 * found.low:.1f} to {100 * found.high:.1f})"


def _read(file: Path) -> list[Row]:
    return list(map(json.loads, file.read_text().splitlines()))


def _interface(run: Path) -> Row:
    return next(iter(json.loads((run / TOOLS_FILE).read_text()).values()))


@contextlib.contextmanager
def _served(run: Path, *options: Any) -> Iterator[openai.OpenAI]:
    port = free_port()
    with listening([sys.executable, "-m", "toolrl", "serve", "--model", run, "--port", port, *options], port):
        yield openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)


@contextlib.contextmanager
def _large_model(rows: list[Row]) -> Iterator[str]:
    """The URL of a mock that answers at once, from the labels."""
    labels = {row["prompt"]: row.get("calls", ()) for row in rows}

    def answer(request: Any, number: int) -> Any:
        labelled = labels[request.body["messages"][-1]["content"]]
        calls = [(each["name"], json.dumps(each["arguments"])) for each in labelled]
        return completion(None if calls else "I can't help with that.", *calls)

    with web_server(answer) as (url, _):
        yield url


def _ask(client: openai.OpenAI, interface: Row, row: Row) -> bool | None:
    """Whether the model's calls were right, or None if it handed over."""
    system = [{"role": "system", "content": interface["system"]}] if interface["system"] else []
    messages: Any = [*system, {"role": "user", "content": row["prompt"]}]
    reply = client.chat.completions.with_raw_response.create(model="any", messages=messages, tools=interface["tools"])
    if reply.headers.get("x-toolrl-answered-by") == "fallback":
        return None
    made: Any = reply.parse().choices[0].message.tool_calls or []
    calls = [ToolCall(each.function.name, json.loads(each.function.arguments)) for each in made]
    expected = [ExpectedCall.of(ToolCall(each["name"], each["arguments"])) for each in row.get("calls", ())]
    return match_calls(calls, expected, interface["tools"]) == 1


def handover(
    run: _Run,
    files: Annotated[list[Path], typer.Argument(help=_FILE_HELP)],
    log: Annotated[Path | None, typer.Option(help="For `serve --log`.")] = None,
) -> None:
    """The share of each file's requests that a served model keeps, and how many of those are right."""
    rows = {file: _read(file) for file in files}
    interface = _interface(run)
    table = Table("Requests", "Count", "Kept", "Right, of those")
    with (
        _large_model([row for own in rows.values() for row in own]) as url,
        _served(run, "--fallback", url, *(["--log", log] if log else [])) as client,
        ThreadPoolExecutor(_CLIENTS) as clients,
    ):
        for file, own in rows.items():
            verdicts = list(clients.map(lambda row: _ask(client, interface, row), own))
            kept = [each for each in verdicts if each is not None]
            table.add_row(file.stem, str(len(own)), _share([each is not None for each in verdicts]), _share(kept))
    make_console().print(table)


def handover_time(
    run: _Run,
    file: Annotated[Path, typer.Argument(help=_FILE_HELP)],
    count: Annotated[int, typer.Option(min=1, help="Requests to time.")] = 60,
) -> None:
    """What the confidence adds to a request's time. Each goes to a server with a fallback and to one without."""
    rows = _read(file)[: count + 1]
    interface = _interface(run)

    def timed(client: openai.OpenAI, row: Row) -> tuple[float, bool]:
        started = time.perf_counter()
        is_kept = _ask(client, interface, row) is not None
        return time.perf_counter() - started, is_kept

    with _large_model(rows) as url, _served(run, "--fallback", url) as gated, _served(run) as plain:
        _, *pairs = [(*timed(gated, row), timed(plain, row)[0]) for row in rows]  # the first fills the caches
    table = Table("Requests", "Count", "With a fallback", "The model alone", "Ratio")
    for name, is_kept in (("Kept", True), ("Handed over", False)):
        if own := [(ours, alone) for ours, kept, alone in pairs if kept == is_kept]:
            ours, alone = (sum(side) / len(own) for side in zip(*own, strict=True))
            table.add_row(name, str(len(own)), f"{ours:.3f} s", f"{alone:.3f} s", f"{ours / alone:.2f}")
    make_console().print(table)
