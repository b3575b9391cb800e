"""Checks a call, runs it within its deadline, and turns whatever goes wrong into text for the model."""

import asyncio
import contextlib
import functools
import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any

import jsonschema
import referencing
import regex
from async_lru import alru_cache

from toolrl.episode import Fault, Task, ToolCall
from toolrl.errors import ToolError, describe, suggest
from toolrl.runtime.faults import Lost, Rejected, is_outage, names_an_address
from toolrl.runtime.secrets import Secrets
from toolrl.runtime.workers.pool import JobError
from toolrl.tools.base import CallPolicy, Mode, Tool, ToolSpec

CUT_MARK = " [cut]"
_ERRORS_SHOWN = 3
_MOST_CACHED = 10_000
_PATTERN_SECONDS = 1.0


@dataclass(frozen=True)
class _Call:
    """A call as the cache sees it: equal to any other with its key."""

    key: str
    arguments: dict[str, Any] = field(compare=False)
    task: Task = field(compare=False)


def _multiple_of(validator: Any, step: float, value: Any, schema: Any) -> Iterator[jsonschema.ValidationError]:
    """In decimals, as in binary 19.99 is no multiple of 0.01."""
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield jsonschema.ValidationError(f"{value!r} is not a multiple of {step}")


def _pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Iterator[jsonschema.ValidationError]:
    """Schemas are written for JavaScript, whose `\\p{L}` `re` lacks. One that can't be run is left to the tool."""
    with contextlib.suppress(regex.error, TimeoutError):
        if isinstance(value, str) and not regex.search(pattern, value, timeout=_PATTERN_SECONDS):
            yield jsonschema.ValidationError(f"{value!r} does not match {pattern!r}")


@functools.cache
def _exact(kind: Any) -> Any:
    return jsonschema.validators.extend(kind, {"multipleOf": _multiple_of, "pattern": _pattern})


class ArgumentCheck:
    """A tool's parameters, ready to check many calls against."""

    def __init__(self, parameters: dict[str, Any]) -> None:
        self._parameters = parameters

    @functools.cached_property
    def _validator(self) -> Any:
        parameters = self._parameters
        if "properties" in parameters and not parameters.keys() & {"allOf", "anyOf", "oneOf", "$ref"}:
            parameters = {"additionalProperties": False, **parameters}
        kind = jsonschema.validators.validator_for(parameters, jsonschema.Draft202012Validator)
        # With `$schema`, jsonschema would go back to its own class.
        parameters = {key: value for key, value in parameters.items() if key != "$schema"}
        # With an empty registry, a `$ref` to a URL fails instead of being fetched.
        return _exact(kind)(parameters, registry=referencing.Registry())

    def problems(self, arguments: dict[str, Any]) -> str | None:
        problems = [
            f"{'.'.join(map(str, error.absolute_path))}: {error.message}".removeprefix(": ")
            for error in itertools.islice(self._validator.iter_errors(arguments), _ERRORS_SHOWN)
        ]
        return f"bad arguments: {'; '.join(problems)}" if problems else None


def argument_problems(parameters: dict[str, Any], arguments: dict[str, Any]) -> str | None:
    return ArgumentCheck(parameters).problems(arguments)


def unknown_tool(name: str, known: list[str]) -> str:
    return f"there is no tool `{name[:80]}`. {suggest(name[:80], known)}"


class Executor:
    """One tool under its recipe's policy."""

    def __init__(self, tool: Tool, policy: CallPolicy, secrets: Secrets, cache: bool = False) -> None:
        self.tool = tool
        self.mode: Mode = policy.mode_of(tool.name) or tool.default_mode
        self._policy = policy
        self._check = ArgumentCheck(tool.parameters)
        self._secrets = secrets
        # A group makes the same call at the same moment, so one in flight is shared too. Failures are forgotten.
        self._cached = alru_cache(_MOST_CACHED)(self._run_call) if cache else None

    @property
    def is_safe(self) -> bool:
        """Whether it is known only to read or compute."""
        if (stated := self._policy.side_effects) is not None:
            return not stated and not self.tool.destructive
        return isinstance(self._policy, ToolSpec) and self._policy.knows_its_writes and not self.tool.side_effects

    @property
    def is_local(self) -> bool:
        return isinstance(self._policy, ToolSpec) and self._policy.is_local

    @property
    def has_side_effects(self) -> bool:
        """Whether a call may change something, for all that toolrl knows. It then makes up no calls of its own."""
        return self.mode == "live" and not self.is_safe

    @property
    def may_repeat(self) -> bool:
        """Whether toolrl may make again a call that an episode made. A function named alone was asked for."""
        is_named_alone = isinstance(self._policy, ToolSpec) and self.kind == "function" and not self._policy.needs_mode
        return not self.has_side_effects or (is_named_alone and not self._policy.side_effects)

    @property
    def kind(self) -> str | None:
        return getattr(self._policy, "type", None)

    @property
    def only_reads(self) -> bool:
        """Live and safe. The recipe's word counts for a server's write only if the entry is of that tool alone."""
        return self.mode == "live" and self.is_safe and (not self.tool.side_effects or self._policy.is_of_one_tool)

    def uncut(self) -> "Executor":
        return Executor(self.tool, self._policy.model_copy(update={"max_result_chars": 10**6}), self._secrets)

    def uncached(self) -> "Executor":
        return Executor(self.tool, self._policy, self._secrets)

    def rehearsed(self, known: list[ToolCall]) -> "Executor":
        """A stand-in that runs nothing. It repeats the result of a known call, and records any other."""

        async def run(arguments: dict[str, Any], task: Task) -> str:
            same = (call for call in known if (call.name, call.arguments) == (self.tool.name, arguments))
            return next((call.result for call in same if call.result is not None), self._policy.reply)

        return Executor(replace(self.tool, run=run), self._policy, self._secrets)

    async def execute(self, call: ToolCall, task: Task) -> Exception | None:
        """Fills in the call's result or error. Returns what went wrong, for the session to judge."""
        try:
            call.result = self._for_model(await self._result(call, task))
        except Exception as error:  # a packaged tool's bug spoils only its own call
            call.error = self._for_model(str(error) if isinstance(error, ToolError | JobError) else describe(error))
            call.fault = self._fault(call, error)
            return error
        return None

    def _fault(self, call: ToolCall, error: Exception) -> Fault:
        if is_outage(error):  # a server's tool has no argument that can change its host
            return Fault.WORLD if self.tool.remote or not names_an_address(call.arguments) else Fault.MODEL
        has_backend = isinstance(self._policy, ToolSpec) and (self.kind == "function" or not self.is_local)
        return Fault.IN_DOUBT if has_backend and call.ran and not isinstance(error, Rejected) else Fault.MODEL

    async def _result(self, call: ToolCall, task: Task) -> str:
        if self.mode == "deny":
            raise ToolError(f"`{self.tool.name}` is not allowed")
        if problems := self._check.problems(arguments := call.arguments):
            raise ToolError(problems)
        call.ran = self.mode == "live"
        if self.mode == "record":
            return self._policy.reply
        if self._cached is None:
            return await self._run(arguments, task)
        key = json.dumps([arguments, task.columns if self.tool.reads_task else None], sort_keys=True, default=str)
        return await self._cached(_Call(key, arguments, task))

    async def _run_call(self, call: _Call) -> str:
        return await self._run(call.arguments, call.task)

    async def _run(self, arguments: dict[str, Any], task: Task) -> str:
        try:
            async with asyncio.timeout(None if self.tool.keeps_time else self._policy.timeout):
                return self._for_model(await self.tool.run(arguments, task))
        except TimeoutError:
            raise Lost(f"timed out after {self._policy.timeout:g} s") from None

    def _for_model(self, text: str) -> str:
        text = self._secrets.hide(text)  # before the cut, which could leave half a secret
        limit = self._policy.max_result_chars
        text = text if len(text) <= limit else text[:limit] + CUT_MARK
        return text.encode(errors="replace").decode()  # a lone surrogate would stop the tokenizer
