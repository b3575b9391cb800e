"""Finds the tasks that a model's context or template can't take, before any sampling, and without rendering them all.

The tasks of a logged conversation are prefixes of one another, so each message is measured once.
"""

import bisect
import json
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Protocol

from toolrl.chat.format import ChatFormat
from toolrl.envs.environment import Environment
from toolrl.episode import Message, Task
from toolrl.errors import InputError

# No text averages more characters a token. Encoding one that long would take gigabytes.
_LONGEST_TOKEN = 100
_TOKENS_AROUND = 24  # that a template may add to a message or a call
_TOOL_INSTRUCTIONS = 600  # that it may add for any tools
_INDENTED = 4  # how many times as long a template may print a schema
_REMEDY = "Shorten or remove it, or raise `generation.max_context`."


class Prompts(Protocol):
    """How a model sees tasks."""

    @property
    def chat(self) -> ChatFormat: ...

    @property
    def max_context(self) -> int: ...

    def prompt_ids(self, env: Environment, task: Task) -> list[int]: ...


@dataclass
class _Conversation:
    """Its tasks, and what is known of its first so many messages."""

    tasks: list[Task] = field(default_factory=list)
    bytes: list[int] = field(default_factory=lambda: [0])
    tokens: list[int] = field(default_factory=lambda: [0])
    rendered: int = 0  # The template takes this many.
    fitting: int | None = None  # The context holds this many.


def _size(messages: list[Message], totals: list[int], measure: Callable[[bytes], int]) -> int:
    """`totals` has the size of each prefix so far, and is extended."""
    for message in messages[len(totals) - 1 :]:
        calls = message.get("tool_calls") or ()
        text = message["content"] + (json.dumps(calls, default=str) if calls else "")
        totals.append(totals[-1] + measure(text.encode(errors="replace")) + _TOKENS_AROUND * (1 + len(calls)))
    return totals[len(messages)]


def _shapes(messages: list[Message], known: int) -> set[object]:
    """A template refuses a message for what stands next to it. The first `known` have been looked at."""
    start = min(known, len(messages)) - 2
    kinds = [(each["role"], min(2, len(each.get("tool_calls") or ()))) for each in messages[max(0, start) :]]
    roles = [*[""] * (start < 0), *kinds, ""]
    return set(zip(roles, roles[1:], roles[2:], strict=False))


class _Lengths:
    """Bounds on a prompt's length, from the cheapest to the exact."""

    def __init__(self, context: Prompts, env: Environment) -> None:
        self._context = context
        self._env = env
        self._limit = context.max_context
        self._alive = [*env.train_tasks, *env.unseen_tasks]  # so that no id below is used again
        self._conversations: dict[int, _Conversation] = defaultdict(_Conversation)
        for task in (each for each in self._alive if each.logged):
            self._conversations[id(task.messages[0])].tasks.append(task)
        self._frames: dict[str, int] = {}
        self._tools: dict[int, str] = {}
        self._shapes: set[object] = set()

    def _exact(self, task: Task) -> int:
        return len(self._context.prompt_ids(self._env, task))

    def _frame(self, task: Task, tools: str) -> int:
        """The system prompt and the schemas."""
        if tools not in self._frames:
            bare = replace(task, messages=[{"role": "user", "content": "."}], tools=task.tools if tools else None)
            self._frames[tools] = self._exact(bare)
        return self._frames[tools]

    def _fitting(self, conversation: _Conversation) -> int:
        """By bisection, as a conversation only grows. What the template refuses is of no use either."""

        def is_too_long(task: Task) -> bool:
            try:
                return self._exact(task) >= self._limit
            except InputError:
                return True

        if conversation.fitting is None:
            tasks = sorted(conversation.tasks, key=lambda task: len(task.messages))
            count = bisect.bisect_left(tasks, True, key=is_too_long)
            conversation.fitting = len(tasks[count - 1].messages) if count else 0
        return conversation.fitting

    def check(self, task: Task) -> None:
        limit = self._limit
        messages = task.messages
        encode = self._context.chat.encode
        known = self._conversations[id(messages[0])] if task.logged else _Conversation()
        if (size := _size(messages, known.bytes, len)) > _LONGEST_TOKEN * limit:
            raise self._too_long(task, f"this task is {sum(len(each['content']) for each in messages):,} characters")
        if id(task.tools) not in self._tools:
            self._tools[id(task.tools)] = json.dumps(task.tools, default=str) if task.tools else ""
        tools = self._tools[id(task.tools)]
        shapes = _shapes(messages, known.rendered)
        if not shapes <= self._shapes:
            self._exact(task)  # it raises if the template refuses them
            self._shapes |= shapes
        known.rendered = max(known.rendered, len(messages))
        # A token is at least a byte.
        if self._frame(task, "") + (_INDENTED * len(tools) + _TOOL_INSTRUCTIONS) * bool(tools) + size < limit:
            return
        tokens = _size(messages, known.tokens, lambda text: len(encode(text.decode())))
        if self._frame(task, tools) + tokens < limit:
            return
        if tokens - 2 * _TOKENS_AROUND * len(messages) > 2 * limit:
            raise self._too_long(task, f"this task is about {tokens:,} tokens")
        if task.logged and len(messages) > self._fitting(known):
            raise self._too_long(task, f"this task is {len(messages):,} messages")
        if not task.logged and (length := self._exact(task)) >= limit:
            raise self._too_long(task, f"with the system prompt and tool schemas, this task is {length:,} tokens")

    def _too_long(self, task: Task, size: str) -> InputError:
        return InputError(f"{task.origin}: {size}, and the context holds {self._limit:,} tokens. {_REMEDY}")


def drop_unplayable(context: Prompts, env: Environment) -> None:
    """A task from a log is left out, and counted. Any other is an error."""
    lengths = _Lengths(context, env)

    def fits(task: Task) -> bool:
        try:
            lengths.check(task)
        except InputError as error:
            if not task.logged:
                raise
            too_long = "max_context" in str(error)
            env.left_out.add("it is longer than the context" if too_long else "the template refuses it", task.origin)
            return False
        return True

    for tasks in (env.train_tasks, env.validation_tasks, env.calibration_tasks, env.eval_tasks):
        tasks[:] = filter(fits, tasks)
    if not env.train_tasks and env.left_out:
        raise InputError(f"No task is left to train on. {env.left_out}")
