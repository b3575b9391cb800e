"""Turns a `tasks` section into tasks."""

import contextlib
import itertools
import json
import re
import sys
from collections.abc import Iterator
from typing import Any

from toolrl.episode import Cell, Message, Task
from toolrl.errors import InputError, ToolrlError, describe
from toolrl.runtime.workers.jobs import load_ref
from toolrl.tasks.decimals import doubt_about, with_decimal_point
from toolrl.tasks.function_calls import read_chain, read_expected_calls, read_tools
from toolrl.tasks.logs.tasks import conversation_tasks
from toolrl.tasks.python_calls import read_literal
from toolrl.tasks.readers.bfcl import bfcl_tasks
from toolrl.tasks.readers.files import label_names, read_rows
from toolrl.tasks.records import MISSING, LeftOut, Record, placeholders
from toolrl.tasks.references import read_reference, reference_columns
from toolrl.tasks.spec import GENERATORS, TasksSpec


def load_tasks(spec: TasksSpec, needs_answer: bool = False, left_out: LeftOut | None = None) -> list[Task]:
    """A bad row is an error, except in logs, which always have some. Those are counted in `left_out`."""
    left_out = LeftOut() if left_out is None else left_out
    if spec.conversations is not None:
        rows = itertools.islice(_rows(spec, left_out), spec.limit)
        if tasks_found := list(conversation_tasks(rows, spec, left_out)):
            return tasks_found
        raise InputError(f"{spec.path or spec.hub or spec.generator} holds no usable conversation. {left_out or ''}")
    if spec.bfcl is not None:
        tasks = bfcl_tasks(spec.bfcl)
    else:
        tasks = (_task(index, row, spec, needs_answer) for index, row in enumerate(_rows(spec)))
    loaded = list(itertools.islice(tasks, spec.limit))
    if not loaded:
        raise InputError(f"{spec.path or spec.hub or spec.generator or spec.bfcl} holds no tasks.")
    if spec.limit is None:
        _require_references(loaded, spec)
    return loaded


def tasks_of_rows(rows: list[dict[str, Any]], spec: TasksSpec) -> list[Task]:
    """For rows that another process has generated."""
    if not rows:
        raise InputError(f"{spec.generator} gave no tasks.")
    return [
        _task(n, Record(row, f"{spec.generator}, task {n}"), spec, False) for n, row in enumerate(rows[: spec.limit])
    ]


def _require_references(tasks: list[Task], spec: TasksSpec) -> None:
    if spec.reference is not None and not any(task.reference for task in tasks):
        for column in reference_columns(spec.reference):  # a misspelt one gets its suggestion
            Record(tasks[0].columns, tasks[0].origin).get(column)
        raise InputError(f"No task of {spec.path or spec.hub or spec.generator} has a reference.")


def _rows(spec: TasksSpec, left_out: LeftOut | None = None) -> Iterator[Record]:
    if spec.path is not None:
        wanted = [] if spec.convert else _wanted_columns(spec)
        rows = read_rows(spec.path, wanted, sheet=spec.sheet, encoding=spec.encoding, left_out=left_out)
    else:
        rows = _hub_rows(spec) if spec.hub is not None else _generated_rows(spec)
    return map(Record.with_label_names, rows) if spec.convert is None else _converted(rows, spec.convert)


def _converted(rows: Iterator[Record], ref: str) -> Iterator[Record]:
    for row in rows:
        try:
            with contextlib.redirect_stdout(sys.stderr):
                values = load_ref(ref)(dict(row.values))
        except Exception as error:
            raise row.error(f"{ref} failed: {describe(error)}") from error
        if values is not None and not isinstance(values, dict):
            raise row.error(f"{ref} must return a dict or None, not {type(values).__name__}.")
        if values is not None:
            yield Record(values, row.origin, padded=row.padded)


def _wanted_columns(spec: TasksSpec) -> list[str]:
    if spec.conversations is not None:
        return [spec.conversations]
    if isinstance(spec.prompt, str):
        in_prompt = placeholders(spec.prompt) or [spec.prompt]
    else:
        in_prompt = [column for message in spec.prompt for column in placeholders(message.content)]
    return [column for column in (*in_prompt, spec.answer, spec.tools, spec.calls) if column]


def _hub_rows(spec: TasksSpec) -> Iterator[Record]:
    import datasets

    try:
        rows = datasets.load_dataset(spec.hub, spec.subset, split=spec.split)
    except Exception as error:  # the library has no common base for a missing, gated or unreachable data set
        raise InputError(f"Could not load the data set {spec.hub}: {describe(error)}") from error
    labels = label_names(rows.features)
    for number, values in enumerate(rows, 1):
        yield Record(values, f"{spec.hub}, row {number}", padded=True, labels=labels)


def _generated_rows(spec: TasksSpec) -> Iterator[Record]:
    assert spec.generator is not None
    options = spec.options | ({"database": spec.database} if spec.database else {})
    try:
        with contextlib.redirect_stdout(sys.stderr):  # standard output may be promised to --json
            generate = load_ref(GENERATORS.get(spec.generator, spec.generator))
            rows = list(itertools.islice(generate(count=spec.count, seed=spec.seed, **options), spec.count))
    except ToolrlError:
        raise
    except Exception as error:
        raise InputError(f"The generator {spec.generator} failed: {describe(error)}") from error
    for index, values in enumerate(rows):
        if not isinstance(values, dict):
            raise InputError(f"The generator {spec.generator} must yield dicts, not {type(values).__name__}.")
        yield Record(values, f"{spec.generator}, task {index}")


def _task(index: int, row: Record, spec: TasksSpec, needs_answer: bool) -> Task:
    return Task(
        index=index,
        messages=_messages(row, spec),
        answer=_answer(row, spec, needs_answer),
        columns=row.values,
        origin=row.origin,
        tools=(tools := read_tools(row.get(spec.tools), row) if spec.tools else None),
        expected_calls=(calls := read_expected_calls(row.get(spec.calls), row, tools) if spec.calls else None),
        logged=read_chain(row.get(spec.calls), row, calls) if spec.calls and calls and calls[1:] else None,
        reference=read_reference(spec.reference, row, spec.decimal) if spec.reference else None,
    )


def _written_list(value: Any) -> list[Any] | None:
    """A list that was saved as text, in JSON or as Python prints it."""
    if isinstance(value, str) and value.lstrip()[:1] == "[" and value.rstrip()[-1:] == "]":
        for read in (json.loads, read_literal):
            with contextlib.suppress(ValueError, RecursionError):
                return found if isinstance(found := read(value), list) else None
    return None


def _messages(row: Record, spec: TasksSpec) -> list[Message]:
    if not isinstance(spec.prompt, str):
        return [{"role": message.role, "content": row.fill(message.content)} for message in spec.prompt]
    prompt = row.fill(spec.prompt) if placeholders(spec.prompt) else row.get(spec.prompt)
    listed = _written_list(prompt) if row.separator or not placeholders(spec.prompt) else None
    if listed and all(isinstance(each, dict) and "role" in each for each in listed):
        prompt = listed
    if isinstance(prompt, list) and prompt:
        return [_message(message, row) for message in row.unpadded(prompt)]
    if isinstance(prompt, dict | list):
        raise row.error(f"`{spec.prompt}` must be text or a list of messages.")
    if prompt is None or (not str(prompt).strip() and spec.generator != "seeds"):
        raise row.error(f"the prompt (`{spec.prompt}`) is empty. Fill it in or remove the row.")
    return [{"role": "user", "content": (getattr(prompt, "shown", None) or str(prompt)).strip()}]


def _message(message: Any, row: Record) -> Message:
    if not isinstance(message, dict) or message.get("role") not in ("system", "user", "assistant", "tool"):
        raise row.error("each message needs a `role`: system, user, assistant or tool.")
    if not isinstance(message.get("content") or "", str):
        raise row.error("a message's `content` must be text.")
    return {key: each for key, each in message.items() if each is not None} | {"content": message.get("content") or ""}


def _answer(row: Record, spec: TasksSpec, needed: bool) -> Any:
    if spec.answer is None:
        return None
    answer = row.get(spec.answer) if needed else row.find(spec.answer)
    if isinstance(answer, str) and not isinstance(answer, Cell):
        answer = answer.strip()
    listed = None if spec.generator or spec.answer_pattern else _written_list(answer)
    if listed and all(isinstance(each, str) for each in listed):  # `[1, 2, 3]` is more likely one answer
        answer = listed
    if answer is MISSING or answer is None or answer in ("", []) or answer != answer:  # pandas writes NaN
        if needed:
            raise row.error(f"the answer (`{spec.answer}`) is empty. Fill it in or remove the row.")
        return None
    if spec.answer_pattern is not None:
        found = [
            _extracted(each, spec.answer_pattern, row) for each in (answer if isinstance(answer, list) else [answer])
        ]
        answer = found if isinstance(answer, list) else found[0]
    if not isinstance(answer, str):
        return answer
    if doubt := doubt_about(answer, row, spec.decimal):
        raise row.error(doubt)
    return with_decimal_point(answer, spec.decimal)


def _extracted(answer: Any, pattern: str, row: Record) -> str:
    match = re.search(pattern, str(answer))
    if not (found := match and match[1 if match.re.groups else 0]):
        raise row.error(f"`answer_pattern` finds nothing in the answer: {str(answer)[-80:]!r}")
    return found
