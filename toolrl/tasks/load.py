"""Turns a `tasks` section into tasks, and holds a share of them out.

That share depends on what a task says, so it survives added, removed and reordered rows.
"""

import contextlib
import hashlib
import heapq
import itertools
import json
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

from toolrl.episode import Message, Task
from toolrl.errors import InputError, ToolrlError, describe
from toolrl.runtime.workers.jobs import load_ref
from toolrl.tasks.function_calls import bfcl_tasks, read_expected_calls, read_tools
from toolrl.tasks.logs import conversation_tasks
from toolrl.tasks.readers.files import read_rows
from toolrl.tasks.records import MISSING, LeftOut, Record, placeholders, plain_words
from toolrl.tasks.spec import GENERATORS, TasksSpec

_NUMBER_WITH_COMMA = re.compile(r"[-+]?\d[\d. \u00a0\u202f]*,\d+")
_NUMBER_WITH_DOTS = re.compile(r"[-+]?\d{1,3}(\.\d{3})+")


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
    return loaded


def _rows(spec: TasksSpec, left_out: LeftOut | None = None) -> Iterator[Record]:
    if spec.path is not None:
        return read_rows(spec.path, _wanted_columns(spec), sheet=spec.sheet, encoding=spec.encoding, left_out=left_out)
    return _hub_rows(spec) if spec.hub is not None else _generated_rows(spec)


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
    for number, values in enumerate(rows, 1):
        yield Record(values, f"{spec.hub}, row {number}")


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
        tools=read_tools(row.get(spec.tools), row) if spec.tools else None,
        expected_calls=read_expected_calls(row.get(spec.calls), row) if spec.calls else None,
    )


def _messages(row: Record, spec: TasksSpec) -> list[Message]:
    if not isinstance(spec.prompt, str):
        return [{"role": message.role, "content": row.fill(message.content)} for message in spec.prompt]
    prompt = row.fill(spec.prompt) if placeholders(spec.prompt) else row.get(spec.prompt)
    if isinstance(prompt, list) and prompt:
        return [_message(message, row) for message in prompt]
    if isinstance(prompt, dict | list):
        raise row.error(f"`{spec.prompt}` must be text or a list of messages.")
    if prompt is None or (not str(prompt).strip() and spec.generator != "seeds"):
        raise row.error(f"the prompt (`{spec.prompt}`) is empty. Fill it in or remove the row.")
    return [{"role": "user", "content": str(prompt).strip()}]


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
    if isinstance(answer, str):
        answer = answer.strip()
    if answer is MISSING or answer is None or answer in ("", []) or answer != answer:  # pandas writes NaN
        if needed:
            raise row.error(f"the answer (`{spec.answer}`) is empty. Fill it in or remove the row.")
        return None
    if spec.answer_pattern is not None:
        found = [
            _extracted(each, spec.answer_pattern, row) for each in (answer if isinstance(answer, list) else [answer])
        ]
        answer = found if isinstance(answer, list) else found[0]
    return _with_decimal_point(answer, row, spec) if isinstance(answer, str) else answer


def _extracted(answer: Any, pattern: str, row: Record) -> str:
    match = re.search(pattern, str(answer))
    if not (found := match and match[1 if match.re.groups else 0]):
        raise row.error(f"`answer_pattern` finds nothing in the answer: {str(answer)[-80:]!r}")
    return found


def _with_decimal_point(answer: str, row: Record, spec: TasksSpec) -> str:
    has_comma = _NUMBER_WITH_COMMA.fullmatch(answer)
    if spec.decimal == "," and (has_comma or _NUMBER_WITH_DOTS.fullmatch(answer)):
        return re.sub(r"[.\s]", "", answer).replace(",", ".")
    if spec.decimal is None and has_comma and row.decimal_comma_likely:
        raise row.error(
            f'the comma in the answer `{answer}` may be a decimal mark. Under `tasks`, set `decimal: ","` if it is, '
            'or `decimal: "."` if it is not.'
        )
    return answer


def wording(task: Task) -> str:
    """What a task asks. One from a log goes by its conversation."""
    if task.conversation is not None:
        return task.conversation
    return plain_words(" ".join(message["content"] for message in task.messages if message["role"] != "system"))


def _columns(task: Task) -> str:
    return json.dumps(task.columns, sort_keys=True, default=str)


def identity(tasks: list[Task]) -> Callable[[Task], str]:
    """What tells these tasks apart: their wording, or their columns where all share one prompt."""
    first = wording(tasks[0])
    return wording if any(wording(task) != first for task in tasks) else _columns


def _place(key: str) -> float:
    return int.from_bytes(hashlib.sha256(key.encode(errors="replace")).digest()[:8]) / 2**64


def split_tasks(tasks: list[Task], share: float) -> tuple[list[Task], list[Task]]:
    """Training and held-out tasks. The latter are in hash order, so that their first n are a fair sample."""
    key = identity(tasks)
    places = [_place(key(task)) for task in tasks]
    lowest, highest = min(places), max(places)
    # However few the tasks, each side gets one.
    held = [(place < share or place == lowest) and place != highest for place in places]
    held_out = sorted((n for n in range(len(tasks)) if held[n]), key=places.__getitem__)
    return [task for task, out in zip(tasks, held, strict=True) if not out], [tasks[n] for n in held_out]


def set_aside(tasks: list[Task], count: int) -> tuple[list[Task], list[Task]]:
    """The tasks left to train on, and up to `count` for validation. Those are never over a fifth."""
    key = identity(tasks)
    keys = [key(task) for task in tasks]
    distinct = dict(zip(keys, tasks, strict=True))
    if len(distinct) < 2:
        raise InputError("There are too few tasks to set some aside for validation. Remove `eval.every`.")
    chosen = heapq.nsmallest(min(count, max(1, len(distinct) // 5)), distinct, key=lambda each: _place(f"v {each}"))
    aside = {each: distinct[each] for each in chosen}
    return [task for task, each in zip(tasks, keys, strict=True) if each not in aside], list(aside.values())
