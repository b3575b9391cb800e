"""What `serve --fallback` keeps of some requests, with a mock for the large model that answers from their labels."""

import json
import sys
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

Row = dict[str, Any]
_CLIENTS = 32


def _share(values: list[bool]) -> str:
    if not values:
        return ""
    found = share_interval(values)
    return f"{found.mean:.1%} ({100 * found.low:.1f} to {100 * found.high:.1f})"


def _ask(client: openai.OpenAI, interface: Row, row: Row) -> bool | None:
    """Whether the model's calls were right, or None if it handed over."""
    system = [{"role": "system", "content": interface["system"]}] if interface["system"] else []
    messages: Any = [*system, {"role": "user", "content": row["prompt"]}]
    reply = client.chat.completions.with_raw_response.create(model="any", messages=messages, tools=interface["tools"])
    if reply.headers["x-toolrl-answered-by"] != "model":
        return None
    made: Any = reply.parse().choices[0].message.tool_calls or []
    calls = [ToolCall(each.function.name, json.loads(each.function.arguments)) for each in made]
    expected = [ExpectedCall.of(ToolCall(each["name"], each["arguments"])) for each in row.get("calls", ())]
    return match_calls(calls, expected, interface["tools"]) == 1


def handover(
    run: Annotated[Path, typer.Argument(help="A run that `eval --precision` has calibrated.")],
    files: Annotated[list[Path], typer.Argument(help="JSON Lines, with `prompt` and any right `calls`.")],
    log: Annotated[Path | None, typer.Option(help="For `serve --log`.")] = None,
) -> None:
    """The share of each file's requests that a served model keeps, and how many of those are right."""
    rows = {file: list(map(json.loads, file.read_text().splitlines())) for file in files}
    labels = {row["prompt"]: row.get("calls", ()) for own in rows.values() for row in own}
    interface = next(iter(json.loads((run / "tools.json").read_text()).values()))

    def from_the_labels(request: Any, number: int) -> Any:
        calls = [
            (each["name"], json.dumps(each["arguments"])) for each in labels[request.body["messages"][-1]["content"]]
        ]
        return completion(None if calls else "I can't help with that.", *calls)

    table = Table("Requests", "Count", "Kept", "Right, of those")
    port = free_port()
    command = [
        sys.executable,
        "-m",
        "toolrl",
        "serve",
        "--model",
        run,
        "--port",
        port,
        *(["--log", log] if log else []),
    ]
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    with (
        web_server(from_the_labels) as (url, _),
        listening([*command, "--fallback", url], port),
        ThreadPoolExecutor(_CLIENTS) as clients,
    ):
        for file, own in rows.items():
            verdicts = list(clients.map(lambda row: _ask(client, interface, row), own))
            kept = [each for each in verdicts if each is not None]
            table.add_row(file.stem, str(len(own)), _share([each is not None for each in verdicts]), _share(kept))
    make_console().print(table)
