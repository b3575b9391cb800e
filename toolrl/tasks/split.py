"""Holds tasks out, by what they say, so that a split survives added, removed and reordered rows."""

import hashlib
import heapq
import itertools
import json
from collections.abc import Callable

from toolrl.episode import Task
from toolrl.tasks.records import plain_words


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


def without_held_out(tasks: list[Task], held_out: list[Task]) -> list[Task]:
    """The tasks that are not also held out. Where most are, the two sets are not meant to differ, and all stay."""
    key = identity([*tasks, *held_out])
    held = set(map(key, held_out))
    unseen = [task for task in tasks if key(task) not in held]
    return unseen if 2 * len(unseen) >= len(tasks) else list(tasks)


def set_aside(tasks: list[Task], count: int) -> tuple[list[Task], list[Task]]:
    """The tasks left to train on, and up to `count` for validation. Those are never over a fifth."""
    key = identity(tasks)
    keys = [key(task) for task in tasks]
    alike: dict[str, list[Task]] = {}
    for each, task in zip(keys, tasks, strict=True):  # a repeated task counts once, and a conversation stays whole
        alike[each] = [*alike.get(each, ()), task] if task.conversation is not None else [task]
    if len(alike) < 2:
        return tasks, []
    aside: dict[str, list[Task]] = {}
    for each in heapq.nsmallest(min(count, max(1, len(alike) // 5)), alike, key=lambda each: _place(f"v {each}")):
        if not aside or len(alike[each]) <= count:
            aside[each], count = alike[each], count - len(alike[each])
    left = [task for task, each in zip(tasks, keys, strict=True) if each not in aside]
    return left, list(itertools.chain(*aside.values()))


def stable_sample(tasks: list[Task], count: int) -> list[Task]:
    """Of the whole list, as files are often sorted. Adding or reordering rows changes as little of it as can be."""
    if len(tasks) <= count:
        return tasks
    key = identity(tasks)
    return heapq.nsmallest(count, tasks, key=lambda task: _place(key(task)))
