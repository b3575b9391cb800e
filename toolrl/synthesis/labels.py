"""Labels requests with a teacher's calls. Those on which its samples disagree go to a file for a person."""

import asyncio
import csv
import io
import json
import re
import statistics
import time
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from toolrl.episode import BY_A_PERSON, LABELLED_BY, ToolCall
from toolrl.errors import InputError
from toolrl.runs.observer import Observer
from toolrl.runtime.files import write_atomically
from toolrl.runtime.seeds import seed_of
from toolrl.synthesis.agreement import agreed_calls
from toolrl.synthesis.task_file import TaskFile, spelling
from toolrl.synthesis.writer import AT_ONCE, NO_TOOL, Writer
from toolrl.tasks.function_calls import read_expected_calls
from toolrl.tasks.readers.files import read_rows
from toolrl.tasks.readers.text import read_text, unfenced
from toolrl.tasks.records import PROMPT_NAMES, Record, loose, plain_words
from toolrl.tools.base import Tool
from toolrl.tools.executor import argument_problems, unknown_tool
from toolrl.yaml_document import Document

_SAMPLES, _TEMPERATURE = 3, 0.3  # any hotter, and a small teacher invents values in most samples
_COLUMNS, _ACCEPT = ("request", "correction", "guess", "other_guesses"), "ok"
_NAMES = ("request", "requests", *PROMPT_NAMES, "sentence", "utterance")
_SEPARATOR, _MOST_TITLE_LINES = re.compile("[,;\t|]"), 10
_HEADING = re.compile(
    r"#* ?(?:(?:user|customer|client|support|sample|example|test|raw)s?'?s?[ _-]?)?(?:requests?|prompts?|questions?"
    r"|quer(?:y|ies)|inputs?|instructions?|problems?|messages?|tasks?|texts?|sentences?|utterances?|commands?"
    r"|tickets?|examples?|content|body)(?:[ _-]?text)?:?|[a-z]+(?:_[a-z0-9]+)+",
    re.IGNORECASE,
)
_WORK_FOR_A_SAVE = 20  # Saving rewrites the files, so after every batch it would take quadratic time.
_FORMULA = re.compile(r"'*[=+\-@\t\r]")


def _as_cell(text: str) -> str:
    """A spreadsheet would run it as a formula."""
    return f"'{text}" if _FORMULA.match(text) else text


def _request_in(row: Record) -> str:
    columns = {loose(column): column for column in row.values}
    names = [columns[name] for name in _NAMES if name in columns]
    if not names and len(columns) > 1:
        raise row.error(f"can't tell which column holds the requests. Call it `request`: {', '.join(row.values)}")
    text = row.values[(names or [*row.values])[0]]
    if isinstance(text, dict | list):
        raise row.error("a request must be text.")
    text = "" if text is None else str(text).strip()
    return text[1:] if "correction" in columns and text.startswith("'") and _FORMULA.match(text) else text


def _title_lines(lines: list[str]) -> int:
    """How many stand above the header. A list needs none, so a column's name alone doesn't make a line one."""
    for number, line in enumerate(lines[:_MOST_TITLE_LINES]):
        cells, above = _SEPARATOR.split(line), lines[number - 1].strip() if number else ""
        if any(loose(cell.strip('"')) in _NAMES for cell in cells):
            widths = [len(_SEPARATOR.split(row)) for row in lines[number + 1 :] if row.strip()]
            if statistics.median_low(widths or [0]) >= len(cells) if cells[1:] else above[:1] in ("", "#"):
                return number
    return 0


def _below_heading(lines: list[str]) -> list[str]:
    """A list needs no heading, so its first line is one only if it reads as a name for requests."""
    top = next((n for n, line in enumerate(lines) if line.strip()), 0)
    return [""] * (top + 1) + lines[top + 1 :] if lines and _HEADING.fullmatch(lines[top].strip()) else lines


def _rows_of(path: Path) -> list[Record]:
    suffix = path.suffix.lower()
    if suffix in (".parquet", ".xlsx", ".gz"):
        return list(read_rows(str(path), _NAMES))
    text = unfenced(read_text(path))
    lines: Any = text.splitlines()
    if suffix in (".yaml", ".yml") or (suffix == ".json" and re.match(r'\s*\[\s*"', text)):
        if not isinstance(lines := Document.parse(text, str(path)).value, list):
            raise InputError(f"{path} must hold a list of requests.")
    elif suffix in (".csv", ".tsv") and lines and not _SEPARATOR.search(lines[top := _title_lines(lines)]):
        lines = _below_heading([""] * top + [",".join(cells) for cells in csv.reader(f"{n}\n" for n in lines[top:])])
    elif suffix in (".csv", ".tsv", ".json", ".jsonl", ".ndjson"):
        return list(read_rows(str(path), _NAMES))
    else:
        lines = _below_heading(lines)
    return [
        Record(each if isinstance(each, dict) else {"request": each}, f"{path.name}, line {n}")
        for n, each in enumerate(lines, 1)
    ]


def read_requests(path: Path) -> list[tuple[str, Record]]:
    """A table, a list, or a text file with one on each line."""
    if not (requests := [(text, row) for row in _rows_of(path) if (text := _request_in(row))]):
        raise InputError(f"{path} holds no requests.")
    return requests


@dataclass(frozen=True)
class _Label:
    """A request's calls, or why they are in doubt."""

    calls: list[ToolCall]
    guesses: list[str]
    doubt: str | None = None


class Labeller:
    """Adds labelled requests to a task file."""

    def __init__(self, tools: list[Tool], file: TaskFile) -> None:
        self._tools, self._file = {tool.name: tool for tool in tools}, file
        self.doubtful = file.path.with_suffix(".doubtful.csv")

    def _problem(self, calls: list[ToolCall]) -> str | None:
        for call in calls:
            if call.name not in self._tools:
                return unknown_tool(call.name, list(self._tools))
            if problem := argument_problems(self._tools[call.name].parameters, call.arguments):
                return f"`{call.name}` has {problem}"
        return None

    def take_corrections(self, requests: list[tuple[str, Record]], observer: Observer) -> list[str]:
        """Adds those that a person has filled in, in the place of any label. Returns those that need the teacher."""
        corrected = []
        for request, row in requests:
            said = row.values.get("correction")
            if str(said).strip().lower() == _ACCEPT and not (said := row.values.get("guess")):
                raise row.error(f"there is no guess to accept. Write the call, or `{NO_TOOL}`.")
            if said is not None and str(said).strip():
                listed = [] if str(said).strip().lower() == NO_TOOL else read_expected_calls(said, row)
                if problem := self._problem(calls := [each.as_call() for each in listed]):
                    raise row.error(problem)
                corrected.append((request, calls))
        self._file.forget([request for request, _ in corrected])
        for request, calls in {spelling(request): (request, calls) for request, calls in corrected}.values():
            self._file.add(request, calls, {LABELLED_BY: BY_A_PERSON})
        self._file.save()
        if corrected:
            self._save_doubtful([], {spelling(request) for request, _ in corrected})
        distinct = {spelling(text): text for text, _ in reversed(requests)}
        own = [text for text in reversed(distinct.values()) if plain_words(text) not in self._file.held_out]
        if len(own) < len(requests):
            observer.note("Passed over", f"{len(requests) - len(own):,} requests that are repeated, or held out")
        waiting = {spelling(text) for text, _ in self._waiting()}
        return [text for text in own if spelling(text) not in waiting and not self._file.has(text)]

    def _waiting(self) -> list[tuple[str, Record]]:
        return read_requests(self.doubtful) if self.doubtful.exists() else []

    async def label(self, requests: list[str], count: int | None, writer: Writer, observer: Observer) -> None:
        file, by, size = self._file, {LABELLED_BY: await writer.name()}, AT_ONCE // _SAMPLES
        observer.begin("Labelling requests", len(requests))
        asked: dict[str, asyncio.Future[_Label]] = {}
        doubtful: list[dict[str, str]] = []
        save_at = 0.0
        try:
            for start in range(0, len(requests), size):
                if count is not None and len(file.rows) >= count:
                    break
                # The next batch is asked for too, or the teacher would idle through this one's longest reply.
                for request in (each for each in requests[start : start + 2 * size] if each not in asked):
                    asked[request] = asyncio.ensure_future(self._label(request, writer))
                labels = [await asked.pop(each) for each in requests[start : start + size]]
                for request, label in zip(requests[start : start + size], labels, strict=True):
                    if label.doubt:
                        cells = _as_cell(request), "", "".join(label.guesses[:1]), " ; ".join(label.guesses[1:])
                        doubtful.append(dict(zip(_COLUMNS, cells, strict=True)))
                        file.dropped[label.doubt] += 1
                    elif count is None or len(file.rows) < count:
                        file.add(request, label.calls, by)
                    observer.advance()
                if (started := time.monotonic()) >= save_at:
                    self._save(doubtful)
                    save_at = time.monotonic() + _WORK_FOR_A_SAVE * (time.monotonic() - started)
        finally:
            self._save(doubtful)
            for each in asked.values():
                each.cancel()
            await asyncio.gather(*asked.values(), return_exceptions=True)

    def _save(self, doubtful: list[dict[str, str]]) -> None:
        if doubtful:
            self._save_doubtful(doubtful)
        doubtful.clear()
        self._file.save()

    async def _label(self, request: str, writer: Writer) -> _Label:
        asked = (writer.calls_for(request, _TEMPERATURE, seed_of(request, n)) for n in range(_SAMPLES))
        valid = [calls for calls in await asyncio.gather(*asked) if calls is not None and not self._problem(calls)]
        guesses = [guess for guess, _ in Counter(map(_spelled, valid)).most_common()]
        calls = agreed_calls(request, valid) if len(valid) == _SAMPLES else None
        if calls is None or self._problem(calls):
            return _Label([], guesses, "the teacher's samples disagree" if valid else "the teacher's calls are broken")
        return _Label(calls, guesses)

    def _save_doubtful(self, added: list[dict[str, str]], settled: Collection[str] = ()) -> None:
        """The others stay as a person has left them, whatever a spreadsheet has done to the separators."""
        waiting = [(text, row.values) for text, row in self._waiting() if spelling(text) not in settled]
        if not (rows := [values | {"request": _as_cell(text)} for text, values in waiting] + added):
            return self.doubtful.unlink(missing_ok=True)
        table = csv.DictWriter(written := io.StringIO(), list(dict.fromkeys([*_COLUMNS, *rows[0]])))
        table.writeheader()
        table.writerows(rows)
        write_atomically(self.doubtful, "\ufeff" + written.getvalue())  # the mark tells Excel the encoding


def _spelled(calls: list[ToolCall]) -> str:
    listed = [{"name": call.name, "arguments": dict(sorted(call.arguments.items()))} for call in calls]
    return json.dumps(sorted(listed, key=str), ensure_ascii=False) if calls else NO_TOOL
