"""Labels requests with a teacher's calls. Those on which its samples disagree go to a file for a person."""

import asyncio
import csv
import io
import json
import re
from collections import Counter
from pathlib import Path

from toolrl.episode import BY_A_PERSON, LABELLED_BY, ToolCall
from toolrl.errors import InputError
from toolrl.runs.observer import Observer
from toolrl.runtime.files import write_atomically
from toolrl.runtime.seeds import seed_of
from toolrl.synthesis.task_file import TaskFile
from toolrl.synthesis.writer import AT_ONCE, NO_TOOL, Writer
from toolrl.tasks.function_calls import read_expected_calls
from toolrl.tasks.readers.files import read_rows
from toolrl.tasks.readers.text import read_text
from toolrl.tasks.records import PROMPT_NAMES, Record, loose, plain_words
from toolrl.tools.base import Tool
from toolrl.tools.executor import argument_problems, unknown_tool

_SAMPLES, _TEMPERATURE = 3, 0.7
_COLUMNS, _ACCEPT = ("request", "correction", "guess", "other_guesses"), "ok"
_FORMULA = re.compile(r"'*[=+\-@\t\r]")


def _as_cell(text: str) -> str:
    """A spreadsheet would run it as a formula."""
    return f"'{text}" if _FORMULA.match(text) else text


def _request_in(row: Record) -> str:
    columns = {loose(column): column for column in row.values}
    names = [columns[name] for name in ("request", *PROMPT_NAMES, "sentence", "utterance") if name in columns]
    if not names and len(columns) > 1:
        raise row.error(f"can't tell which column holds the requests. Call it `request`: {', '.join(row.values)}")
    text = row.values[(names or [*row.values])[0]]
    if isinstance(text, dict | list):
        raise row.error("a request must be text.")
    text = "" if text is None else str(text).strip()
    return text[1:] if "correction" in columns and text.startswith("'") and _FORMULA.match(text) else text


def read_requests(path: Path) -> list[tuple[str, Record]]:
    """A table, or a text file with one on each line."""
    if path.suffix.lower() in (".csv", ".tsv", ".json", ".jsonl", ".parquet", ".xlsx", ".gz"):
        rows = list(read_rows(str(path), []))
    else:
        lines = enumerate(read_text(path, in_lines=True).splitlines(), 1)
        rows = [Record({"request": line}, f"{path.name}, line {number}") for number, line in lines]
    if not (requests := [(text, row) for row in rows if (text := _request_in(row))]):
        raise InputError(f"{path} holds no requests.")
    return requests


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

    def take_corrections(self, requests: list[tuple[str, Record]]) -> list[str]:
        """Adds those that a person has filled in. Returns those that still need the teacher."""
        corrected = []
        for request, row in requests:
            said = row.values.get("correction")
            said = row.values.get("guess") if str(said).strip().lower() == _ACCEPT else said
            if said is not None and str(said).strip():
                listed = [] if str(said).strip().lower() == NO_TOOL else read_expected_calls(said, row)
                if problem := self._problem(calls := [each.as_call() for each in listed]):
                    raise row.error(problem)
                corrected.append((request, calls))
        for request, calls in corrected:
            self._file.add(request, calls, {LABELLED_BY: BY_A_PERSON})
        self._file.save()
        waiting = {plain_words(text) for text, _ in read_requests(self.doubtful)} if self.doubtful.exists() else set()
        skipped = waiting | self._file.held_out
        distinct = {plain_words(text): text for text, _ in reversed(requests)}
        return [text for key, text in reversed(distinct.items()) if key not in skipped and not self._file.has(text)]

    async def label(self, requests: list[str], count: int | None, writer: Writer, observer: Observer) -> None:
        file, by = self._file, {LABELLED_BY: await writer.name()}
        observer.begin("Labelling requests", len(requests))
        for start in range(0, len(requests), AT_ONCE // _SAMPLES):
            if count is not None and len(file.rows) >= count:
                break
            some, doubtful = requests[start : start + AT_ONCE // _SAMPLES], []
            asked = (writer.calls_for(each, _TEMPERATURE, seed_of(each, n)) for each in some for n in range(_SAMPLES))
            samples = await asyncio.gather(*asked)
            for number, request in enumerate(some):
                own = samples[number * _SAMPLES : (number + 1) * _SAMPLES]
                valid = [calls for calls in own if calls is not None and not self._problem(calls)]
                votes = Counter(map(_spelled, valid))
                if [*votes.values()] != [_SAMPLES]:
                    guesses = [guess for guess, _ in votes.most_common()] or [""]
                    doubtful.append([_as_cell(request), "", guesses[0], " ; ".join(guesses[1:])])
                    file.dropped["the teacher's samples disagree" if valid else "the teacher's calls are broken"] += 1
                elif count is None or len(file.rows) < count:
                    file.add(request, valid[0], by)
                observer.advance()
            self._add_doubtful(doubtful)
            file.save()

    def _add_doubtful(self, rows: list[list[str]]) -> None:
        """After what is there, which a person may have begun to correct."""
        if rows:
            csv.writer(added := io.StringIO()).writerows(rows if self.doubtful.exists() else [_COLUMNS, *rows])
            old = read_text(self.doubtful).rstrip("\r\n") + "\r\n" if self.doubtful.exists() else ""
            write_atomically(self.doubtful, "\ufeff" + old + added.getvalue())  # the mark tells Excel the encoding


def _spelled(calls: list[ToolCall]) -> str:
    listed = [{"name": call.name, "arguments": dict(sorted(call.arguments.items()))} for call in calls]
    return json.dumps(sorted(listed, key=str), ensure_ascii=False) if calls else NO_TOOL
