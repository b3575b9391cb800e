"""Feeds damaged input to the readers: `python -m tests.fuzz calls|recipes|tasks SECONDS [SEED]`.

A clear refusal is fine. Any other exception, or an input that takes seconds, is a fault.
"""

import contextlib
import faulthandler
import gzip
import io
import json
import random
import sys
import tempfile
import time
from pathlib import Path

from tests.support import logs
from toolrl.chat.calls import JSON_IN_TAGS, LLAMA_JSON, XML_PARAMETERS
from toolrl.errors import InputError
from toolrl.recipe.load import dump_recipe, load_recipe
from toolrl.recipe.shipped import shipped_recipes
from toolrl.tasks.load import load_tasks
from toolrl.tasks.spec import TasksSpec
from toolrl.tasks.split import split_tasks

PIECES = [
    *'{}[]":,\\\n\r\t -&*!#|>%;\0',
    "null",
    "1e999",
    "9" * 5000,
    "\\ud800",
    "\ufeff",
    "ø",
    "²",
    "<<: ",
    "&a ",
    "*a",
]
PIECES += [
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "<function=",
    "<parameter=",
    "${X}",
    "~",
    "../",
    "://[",
]
ODD = [
    None,
    True,
    0,
    -1,
    1.5,
    "",
    " ",
    "a:b",
    "{",
    "\0",
    "~nobody/x",
    "http://[",
    "x" * 5000,
    [],
    {},
    [None],
    [[]],
    {"type": []},
]
TURNS = [json.loads(line)["text"] for line in (Path(__file__).parent / "chat/toolcalls.jsonl").read_text().splitlines()]
TURNS += ["<tool_call>\n<function=weather>\n<parameter=city>\n[1]\n</parameter>\n</function>\n</tool_call>"] * 8
TURNS += ['<|python_tag|>{"name": "weather", "parameters": {"city": "Oslo"}}'] * 8


def damaged(rng, data):
    for _ in range(rng.choice([0, 1, 1, 2, 4, 8])):
        at, length = rng.randint(0, len(data)), rng.choice([0, 1, 1, 5, 40])
        new = rng.choice(
            [b"", rng.randbytes(1), data[at : at + length] * rng.choice([2, 300]), *[rng.choice(PIECES).encode()] * 3]
        )
        data = data[:at] + new + data[at + length * rng.randint(0, 1) :]
    return data


def reshaped(rng, value):
    """Well-formed, but with one value of the wrong kind."""
    if not (isinstance(value, dict | list) and value) or rng.random() < 0.1:
        return rng.choice([*ODD, [value], json.dumps(value)])
    key = rng.choice(list(value)) if isinstance(value, dict) else rng.randrange(len(value))
    value = value.copy()
    value[key] = reshaped(rng, value[key])
    return value


def calls(rng, folder):
    text = damaged(rng, "".join(rng.choices(TURNS, k=rng.randint(1, 2))).encode()).decode(errors="replace")
    for syntax in (JSON_IN_TAGS, XML_PARAMETERS, LLAMA_JSON):
        turn = syntax.parse(text, [{"function": logs.WEATHER}])
        json.dumps([each.to_json() for each in turn.calls], allow_nan=False, ensure_ascii=False).encode()
        if syntax is not LLAMA_JSON and "<tool_call>" in text and "think>" not in text:
            assert turn.calls or turn.malformed


def recipes(rng, folder):
    source, path = rng.choice(list(shipped_recipes().values())), folder / "recipe.yaml"
    if rng.random() < 0.5:
        path.write_bytes(damaged(rng, source.read_bytes()))
    else:
        path.write_text(json.dumps(reshaped(rng, load_recipe(source).model_dump(mode="json"))))
    override = damaged(rng, rng.choice([b"env.tools.0.timeout=5", b"model.lora={r: 8}"])).decode(errors="replace")
    recipe = load_recipe(path, [override] * (rng.random() < 0.2), check_files=rng.random() < 0.5)
    path.write_text(dump_recipe(recipe), encoding="utf-8")


def _table(suffix, rows):
    import openpyxl
    import pyarrow.parquet

    if suffix == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file := io.BytesIO())
    else:
        book = openpyxl.Workbook()
        for cells in (list(rows[0]), *(list(row.values()) for row in rows)):
            book.active.append(cells)
        book.save(file := io.BytesIO())
    return file.getvalue()


def tasks(rng, folder):
    kind = rng.choice(["csv", "json", "jsonl", "jsonl.gz", "logs", "logs", "calls", "xlsx", "parquet"])
    rows, settings = [{"prompt": f'Add "{n}", ø', "answer": n} for n in range(4)], {}
    if kind == "logs":
        rows, settings = [logs.openai(), logs.anthropic(), logs.sharegpt()], {"conversations": "messages"}
    elif kind == "calls":
        calling = {"tools": [logs.WEATHER], "calls": [{"name": "weather", "arguments": {"city": "Oslo"}}]}
        rows, settings = (
            [{"prompt": [{"role": "user", "content": "Hi"}]} | calling] * 2,
            {"tools": "tools", "calls": "calls"},
        )
    if kind in ("xlsx", "parquet"):
        data = _table(kind, rows)
    elif kind == "csv":
        data = 'Title\nprompt;answer\n"a;""b""";1,5\nø;2\n'.encode(rng.choice(["utf-8", "utf-16", "cp1252"]))
    else:
        rows = reshaped(rng, rows)
        data = "\n".join(map(json.dumps, rows if kind != "json" and isinstance(rows, list) else [rows])).encode()
    path = folder / f"tasks.{'jsonl' if settings else kind}"
    path.write_bytes(damaged(rng, gzip.compress(data, mtime=0) if kind.endswith("gz") else data))
    split_tasks(load_tasks(TasksSpec(path=str(path), **settings), needs_answer=not settings), 0.5)


TARGETS = {each.__name__: each for each in (calls, recipes, tasks)}


def accepted(target, seed, folder):
    with contextlib.suppress(InputError):
        TARGETS[target](random.Random(seed), folder)
        return True
    return False


if __name__ == "__main__":
    name, deadline, faults = sys.argv[1], time.monotonic() + float(sys.argv[2]), 0
    first = seed = int(sys.argv[3]) if sys.argv[3:] else 0
    with tempfile.TemporaryDirectory() as scratch:
        while time.monotonic() < deadline:
            faulthandler.dump_traceback_later(120, exit=True)
            started = time.thread_time()
            try:
                accepted(name, seed, Path(scratch))
                assert time.thread_time() - started < 5, "it was slow"
            except Exception as error:
                faults += 1
                print(f"seed {seed}: {error!r:.150}", flush=True)
            seed += 1
    print(f"{name}: {seed - first:,} inputs, {faults} faults")
    sys.exit(faults > 0)
