"""The file that tasks are written to. It is whole after any stop, and only a correction replaces a task."""

import json
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from toolrl.episode import LABELLED_BY, WRITTEN_BY, ToolCall
from toolrl.errors import InputError
from toolrl.runtime.files import read_json, write_atomically
from toolrl.tasks.function_calls import RETURNS
from toolrl.tasks.readers.text import read_text
from toolrl.tasks.records import placeholders, plain_words
from toolrl.tasks.spec import TasksSpec

NO_CALL, CHAIN = "(no tool)", "(chain)"
_ALIKE = 0.85  # the share of their words that two near-duplicates have in common


@dataclass(frozen=True)
class Written:
    """What `toolrl tasks` has made of a file so far."""

    path: Path
    tasks: int
    coverage: dict[str, int]
    """How many tasks call each tool, are chains, or need no tool."""
    dropped: dict[str, int]
    """By reason."""
    doubtful: Path | None = None
    """The requests that wait for a person."""

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"path": str(self.path), "doubtful": self.doubtful and str(self.doubtful)}


@dataclass
class TaskFile:
    """Its columns have the names that the recipe reads. What a resume needs is kept beside it."""

    path: Path
    spec: TasksSpec
    held_out: set[str]
    rows: list[dict[str, Any]] = field(default_factory=list)
    progress: dict[str, Any] = field(default_factory=dict)
    dropped: Counter[str] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        prompt, calls = self.spec.prompt, self.spec.calls or self.spec.reference
        self.prompt_column = prompt if isinstance(prompt, str) and not placeholders(prompt) else "prompt"
        self.calls_column = calls if isinstance(calls, str) else "calls"
        if self.path.suffix != ".jsonl":
            raise InputError(
                f"Tasks are written as JSON Lines, so {self.path} won't do. Name a .jsonl file with --out."
            )
        try:
            text = read_text(self.path, "utf-8") if self.path.exists() else ""
            self.rows = [json.loads(line) for line in text.split("\n") if line.strip()]
            is_ours = not self.rows or any(WRITTEN_BY in row or LABELLED_BY in row for row in self.rows)
            self._said = {spelling(row[self.prompt_column]) for row in self.rows}
            self._wordings: dict[str, list[set[str]]] = defaultdict(list)  # by their calls
            for row in self.rows:
                self._wordings[_key(row[self.calls_column])].append(_words(row[self.prompt_column]))
            self.coverage([])
        except (ValueError, LookupError, TypeError, AttributeError):
            is_ours = False
        if not is_ours:
            raise InputError(f"{self.path} holds something else than `toolrl tasks` writes. Name another with --out.")
        self.progress = read_json(self._progress_path) if self.path.exists() else {}
        self.dropped.update(self.progress.get("dropped", {}))

    @property
    def _progress_path(self) -> Path:
        return self.path.with_suffix(".progress.json")

    @property
    def runs_its_calls(self) -> bool:
        """The recipe reads them as references, and so checks an answer."""
        return isinstance(self.spec.reference, str)

    def has(self, request: str) -> bool:
        return spelling(request) in self._said

    def add(self, request: str, calls: list[ToolCall], about: dict[str, Any], is_chain: bool = False) -> str | None:
        """Returns why it is dropped, if it is. Requests that differ in a value are no duplicates."""
        listed: list[dict[str, Any]] = [{"name": call.name, "arguments": call.arguments} for call in calls]
        for entry, call in zip(listed[:-1] if is_chain else (), calls, strict=False):
            entry[RETURNS] = call.result
        words = _words(request)
        if plain_words(request) in self.held_out:
            return "it is a held-out task"
        alike = (len(words & other) / len(words | other or {0}) for other in self._wordings[_key(listed)])
        if self.has(request) or (WRITTEN_BY in about and any(share >= _ALIKE for share in alike)):
            return "it is nearly the same as another"
        answer = (
            {self.spec.answer or "answer": calls[-1].result}
            if self.runs_its_calls and calls and calls[-1].result
            else {}
        )
        self.rows.append({self.prompt_column: request, self.calls_column: listed, **answer, **about})
        self._said.add(spelling(request))
        self._wordings[_key(listed)].append(words)
        return None

    def forget(self, requests: list[str]) -> None:
        if gone := self._said.intersection(map(spelling, requests)):
            self.rows = [row for row in self.rows if spelling(row[self.prompt_column]) not in gone]
            self._said -= gone

    def coverage(self, tools: list[str]) -> Counter[str]:
        counts = Counter(dict.fromkeys(tools, 0))
        for calls in (row[self.calls_column] for row in self.rows):
            counts.update({call["name"] for call in calls} or [NO_CALL])
            counts.update([CHAIN] * any(RETURNS in call for call in calls))
        return counts

    def save(self) -> None:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self.path, "".join(_line(row) for row in self.rows))
            write_atomically(
                self._progress_path, json.dumps(self.progress | {"dropped": self.dropped}, indent=1) + "\n"
            )
        except (PermissionError, NotADirectoryError, FileExistsError) as error:
            raise InputError(f"Can't write {self.path}: {error.strerror}.") from error

    def summary(self, tools: list[str], doubtful: Path | None = None) -> Written:
        return Written(
            self.path, len(self.rows), dict(self.coverage(tools)), dict(self.dropped.most_common()), doubtful
        )


def spelling(request: str) -> str:
    """The same for requests that differ only in case, spacing or their last mark."""
    return " ".join(request.casefold().split()).rstrip(".!? ")


def _key(calls: Any) -> str:
    return json.dumps(calls, sort_keys=True)


def _line(row: dict[str, Any]) -> str:
    return json.dumps(row, ensure_ascii=False).encode(errors="replace").decode() + "\n"


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.casefold()))
