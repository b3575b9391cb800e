"""Finds the tasks that a model's context or template can't take, before any sampling, and without rendering them all.

The tasks of a long conversation share their messages, so each message is measured once.
"""

import json
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from toolrl.envs.environment import Environment
from toolrl.episode import Message, Task
from toolrl.errors import InputError

if TYPE_CHECKING:  # it calls this module
    from toolrl.rollout.context import RolloutContext

# No text averages more characters a token. Encoding one that long would take gigabytes.
_LONGEST_TOKEN = 100
_TOKENS_AROUND, _TOOL_INSTRUCTIONS = 24, 600  # that a template may add to a message or a call, and for any tools
_INDENTED = 4  # how many times as long a template may print a schema
_REMEDY = "Shorten or remove it, or raise `generation.max_context`."


class _Lengths:
    """Bounds on a prompt's length, from the cheapest to the exact."""

    def __init__(self, context: "RolloutContext", env: Environment) -> None:
        self._context, self._env, self._limit = context, env, context.max_context
        self._alive = [*env.tasks, *env.eval_tasks]  # so that no id below is used again
        self._bytes: dict[int, int] = {}
        self._tokens: dict[int, int] = {}
        self._frames: dict[str, int] = {}
        self._tools: dict[int, str] = {}
        self._shapes: set[object] = set()

    def _frame(self, task: Task, tools: str) -> int:
        """The system prompt and the schemas."""
        if tools not in self._frames:
            bare = replace(task, messages=[{"role": "user", "content": "."}], tools=task.tools if tools else None)
            self._frames[tools] = len(self._context.prompt_ids(self._env, bare))
        return self._frames[tools]

    def _sum(self, messages: list[Message], known: dict[int, int], measure: Any) -> int:
        for message in (each for each in messages if id(each) not in known):
            calls = message.get("tool_calls") or ()
            text = message["content"] + (json.dumps(calls, default=str) if calls else "")
            known[id(message)] = measure(text.encode(errors="replace")) + _TOKENS_AROUND * (1 + len(calls))
        return sum(map(known.__getitem__, map(id, messages)))

    def _has_a_new_shape(self, task: Task) -> bool:
        """A template refuses a message for what stands next to it."""
        roles = ["", *((each["role"], min(2, len(each.get("tool_calls") or ()))) for each in task.messages), ""]
        count = len(self._shapes)
        self._shapes.update(zip(roles, roles[1:], roles[2:], strict=False))
        return len(self._shapes) > count

    def check(self, task: Task) -> None:
        limit, encode = self._limit, self._context.chat.encode
        if (size := self._sum(task.messages, self._bytes, len)) > _LONGEST_TOKEN * limit:
            letters = sum(len(message["content"]) for message in task.messages)
            problem = f"this task is {letters:,} characters, and the context holds {limit:,} tokens"
            raise InputError(f"{task.origin}: {problem}. {_REMEDY}")
        if id(task.tools) not in self._tools:
            self._tools[id(task.tools)] = json.dumps(task.tools, default=str) if task.tools else ""
        tools = self._tools[id(task.tools)]
        if not self._has_a_new_shape(task):
            # A token is at least a byte.
            if self._frame(task, "") + (_INDENTED * len(tools) + _TOOL_INSTRUCTIONS) * bool(tools) + size < limit:
                return
            tokens = self._sum(task.messages, self._tokens, lambda text: len(encode(text.decode())))
            if self._frame(task, tools) + tokens < limit:
                return
            if tokens - 2 * _TOKENS_AROUND * len(task.messages) > 2 * limit:
                problem = f"this task is about {tokens:,} tokens, and the context holds {limit:,}"
                raise InputError(f"{task.origin}: {problem}. {_REMEDY}")
        if (length := len(self._context.prompt_ids(self._env, task))) >= limit:
            problem = f"this task is {length:,} tokens, and the context holds {limit:,}"
            raise InputError(f"{task.origin}: with the system prompt and tool schemas, {problem}. {_REMEDY}")


def drop_unplayable(context: "RolloutContext", env: Environment) -> None:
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

    for tasks in (env.train_tasks, env.validation_tasks, env.eval_tasks):
        tasks[:] = filter(fits, tasks)
    if not env.train_tasks and env.left_out:
        raise InputError(f"No task is left to train on. {env.left_out}")
