"""Writes tasks call first (AutoQA, arXiv 2010.04806): draw a call, run it if that is safe, and have it worded."""

import asyncio
import itertools
import random
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from toolrl.episode import WRITTEN_BY, Task, ToolCall
from toolrl.errors import WorkError
from toolrl.runs.observer import Observer
from toolrl.runtime.faults import is_outage
from toolrl.runtime.seeds import seed_of
from toolrl.runtime.workers.jobs import as_text
from toolrl.synthesis.recovery import LOST_VALUE, Dropped, Recovery, leaves, states
from toolrl.synthesis.task_file import CHAIN, NO_CALL, TaskFile
from toolrl.synthesis.values import MISSING, Lists, Values, fitted, found_in, is_a_choice, key_of, words_of
from toolrl.synthesis.writer import AT_ONCE, STYLES, TOPICS, Writer, about
from toolrl.tools.executor import Executor

_SHARES = {NO_CALL: 0.06, CHAIN: 0.15}
_TRIAL_CALLS, _LISTS_OF_IDEAS = 4, 4
_MISSES_TO_GIVE_UP = 48
_TAKE_CODE = ("sql", "python")
_WORD = re.compile(r"[A-Z]?[^\W_A-Z]+|[A-Z]+")


@dataclass(frozen=True)
class Link:
    """One tool returns, as `key`, what another takes as `argument`."""

    first: str
    key: str
    second: str
    argument: str


class Drafter:
    """Fills a task file. `safe` names the tools that may be run."""

    def __init__(
        self, executors: dict[str, Executor], safe: set[str], lists: Lists, writer: Writer, file: TaskFile, seed: int
    ) -> None:
        self._executors, self._safe, self._writer, self._file, self._seed = executors, safe, writer, file, seed
        self._tools = {name: executor.tool for name, executor in executors.items()}
        self._values, self._links = Values(lists, {}), list[Link]()
        self._recovery = Recovery(self._tools, writer)
        self.errors: dict[str, str] = {}  # Each tool's first.

    async def fill(self, count: int, observer: Observer) -> None:
        file, by = self._file, {WRITTEN_BY: await self._writer.name()}
        self._values.ideas = file.progress.setdefault("ideas", {}).setdefault(by[WRITTEN_BY], {})
        await self._explore()
        misses, kinds = (
            Counter[str](),
            [*self._tools, *[CHAIN] * bool(self._links), *[NO_CALL] * (not file.runs_its_calls)],
        )
        observer.begin("Writing tasks", count, len(file.rows))
        while len(file.rows) < count and (kinds := [kind for kind in kinds if misses[kind] < _MISSES_TO_GIVE_UP]):
            if kinds == [NO_CALL]:
                break
            first, planned = file.progress.get("attempts", 0), self._plan(kinds, count)
            drafts = [asyncio.ensure_future(self._task(kind, first + n)) for n, kind in enumerate(planned)]
            for kind, found in zip(planned, await asyncio.gather(*drafts, return_exceptions=True), strict=True):
                if isinstance(found, BaseException) and not isinstance(found, Dropped):
                    file.save()
                    raise found
                if len(file.rows) < count:
                    problem = str(found) if isinstance(found, Dropped) else file.add(*found, by, kind == CHAIN)
                    misses[kind] = misses[kind] + 1 if problem else 0
                    file.dropped.update([problem]) if problem else observer.advance()
            file.progress["attempts"] = first + len(planned)
            file.save()

    def _plan(self, kinds: list[str], count: int) -> list[str]:
        """The next drafts, each of the kind that is furthest below its share."""
        have, planned = self._file.coverage(kinds), list[str]()
        for_a_tool = (1 - _SHARES[NO_CALL]) / len(self._tools)
        for _ in range(min(AT_ONCE, 2 * (count - len(self._file.rows)) + 4)):
            open_kinds = [kind for kind in kinds if kind != NO_CALL or have[kind] < _SHARES[kind] * count]
            planned.append(min(open_kinds, key=lambda kind: (have[kind] + 0.5) / _SHARES.get(kind, for_a_tool)))
            have[planned[-1]] += 1
        return planned

    async def _explore(self) -> None:
        """Tries the safe tools, for values and links. The writer is asked only for what their results don't supply."""
        rng, results = random.Random(self._seed), list[ToolCall]()
        for asks_writer in (False, False, True, False):
            if asks_writer:
                await self._gather_ideas(rng)
            for name in (name for name in self._tools if name in self._safe):
                tool = self._tools[name]
                drawn = [self._values.arguments(tool, rng) for _ in range(_TRIAL_CALLS)]
                for arguments in drawn if tool.parameters.get("required") else [dict[str, Any](), *drawn]:
                    if arguments is not None and not any((e.name, e.arguments) == (name, arguments) for e in results):
                        results.append(call := await self._run(ToolCall(name, arguments), whole=True))
                        self._values.remember(tool, call.result or "")
        links = (link for call in results if call.succeeded and call.arguments for link in self._links_from(call))
        self._links = list(dict.fromkeys(links))

    async def _gather_ideas(self, rng: random.Random) -> None:
        self._values.lacking.clear()
        for tool in [*self._tools.values()] * 4 * _TRIAL_CALLS:
            self._values.arguments(tool, rng)
        wanted = [(place, n) for place in self._values.lacking for n in range(_LISTS_OF_IDEAS)]
        asked = (self._writer.ideas(*self._values.lacking[place], seed_of(self._seed, place, n)) for place, n in wanted)
        for (place, _), ideas in zip(wanted, await asyncio.gather(*asked), strict=True):
            self._values.ideas[place] = list(dict.fromkeys([*self._values.ideas.get(place, ()), *ideas]))

    def _links_from(self, call: ToolCall) -> Iterator[Link]:
        """Only where the result holds one such value, or the request could not say which is meant."""
        found, given = found_in(self._tools[call.name], call.result or ""), [v for _, v in leaves(call.arguments)]
        for name, tool in self._tools.items():
            for argument in tool.parameters.get("required", ()) if name != call.name else ():
                key, schema = key_of(argument), tool.parameters.get("properties", {}).get(argument, {})
                # A bare `id` is that of the thing which the second tool is named for.
                keys = [f"{word}_id" for word in words_of(name)] if key == "id" else [key]
                for key in (key for key in keys if len(found.get(key, ())) == 1 and found[key][0] not in given):
                    if not is_a_choice(tool, argument) and fitted(tool, schema, found[key][0]) is not MISSING:
                        yield Link(call.name, key, name, argument)

    async def _run(self, call: ToolCall, whole: bool = False) -> ToolCall:
        """A `whole` result is not cut, so that a long list can still be read as JSON."""
        executor = self._executors[call.name].uncut() if whole else self._executors[call.name]
        if call.name in self._safe or executor.mode == "record":
            error = await executor.execute(call, Task(0, []))
            if error and is_outage(error) and executor.tool.remote:
                remedy = f"Run it again to go on, or leave that tool out with `modes: {{{call.name}: deny}}`."
                raise WorkError(f"The tool `{call.name}` is unavailable: {call.error}. {remedy}")
        if call.error:
            self.errors.setdefault(call.name, call.error[:200])
        return call

    async def _call(self, name: str, rng: random.Random, given: dict[str, Any] | None = None) -> ToolCall:
        if (arguments := self._values.arguments(self._tools[name], rng, given)) is None:
            raise Dropped(f"no values were found for `{name}`")
        return await self._checked(ToolCall(name, arguments))

    async def _checked(self, call: ToolCall) -> ToolCall:
        if (await self._run(call)).error:
            raise Dropped("its call fails")
        if self._file.runs_its_calls and not (call.ran and call.result):
            raise Dropped(f"`{call.name}` was not run, so its answer is unknown")
        return call

    async def _task(self, kind: str, attempt: int) -> tuple[str, list[ToolCall]]:
        request, calls = await self._draft(kind, attempt)
        return in_haste(request, calls) if seed_of(self._seed, attempt, "haste") % 2 else request, calls

    async def _draft(self, kind: str, attempt: int) -> tuple[str, list[ToolCall]]:
        rng, seed = random.Random(seed_of(self._seed, attempt)), seed_of(self._seed, attempt, "words")
        if kind == NO_CALL:
            request = _required(await self._writer.other_request(rng.choice(TOPICS), seed))
            await self._recovery.require_tool(request, [])
            return request, []
        if kind != CHAIN and self._executors[kind].kind in _TAKE_CODE:
            return await self._draft_code(kind, rng, seed)
        action, calls, stated = await (self._chain(rng) if kind == CHAIN else self._single(kind, rng))
        details = [(" ".join(_WORD.findall(name)).lower(), as_text(value)) for name, value in leaves(stated)]
        rng.shuffle(details)
        request, drawn = _required(await self._writer.request(action, details, rng.choice(STYLES), seed)), calls[0]
        if kind != CHAIN and (said := self._recovery.without_omitted(request, drawn)) != drawn.arguments:
            calls, stated = [await self._checked(ToolCall(kind, said))], {kind: said}
        omitted = [(drawn.name, name) for name in drawn.arguments if name not in calls[0].arguments]
        await self._recovery.require(request, calls, stated, omitted)
        return request, calls

    async def _draft_code(self, name: str, rng: random.Random, seed: int) -> tuple[str, list[ToolCall]]:
        """No request holds a query word for word. It is recovered if the writer's own gets the same result."""
        call = await self._call(name, rng)
        code = " ".join(as_text(value) for _, value in leaves(call.arguments))
        request = _required(await self._writer.question_for(self._tools[name], code, seed))
        again = [each for each in await self._writer.calls_for(request) or () if each.name == name]
        if states(request, code) or len(again) != 1:
            raise Dropped(LOST_VALUE)
        if again[0].arguments != call.arguments and not (
            call.ran and (await self._run(again[0])).result == call.result
        ):
            raise Dropped(LOST_VALUE)
        return request, [call]

    async def _single(self, name: str, rng: random.Random) -> tuple[str, list[ToolCall], dict[str, Any]]:
        call = await self._call(name, rng)
        return about(self._tools[name]), [call], {name: call.arguments}

    async def _chain(self, rng: random.Random) -> tuple[str, list[ToolCall], dict[str, Any]]:
        link = rng.choice(self._links)
        first, second = await self._call(link.first, rng), self._tools[link.second]
        found = found_in(self._tools[link.first], first.result or "").get(link.key, [])
        schema = second.parameters["properties"].get(link.argument, {})
        if len(found) != 1 or not first.arguments or (value := fitted(second, schema, found[0])) is MISSING:
            raise Dropped("its first call doesn't lead to the second")
        then = await self._call(link.second, rng, {link.argument: value})
        own = {name: each for name, each in then.arguments.items() if name != link.argument}
        action = f"{about(second)} Say which one by its {' and '.join(first.arguments).replace('_', ' ')}."
        return action, [first, then], {first.name: first.arguments, then.name: own}


def _required(request: str | None) -> str:
    if not request:
        raise Dropped("the writer gave no request, or spoke as the assistant")
    return request


def in_haste(request: str, calls: list[ToolCall]) -> str:
    """With no capital or end mark, unless a value needs it.

    A writer always puts both. A model that has seen nothing else takes the first words of a request without them for a
    tool's name.
    """
    values = [as_text(value) for call in calls for _, value in leaves(call.arguments)]
    first = "".join(itertools.takewhile(str.isalpha, request))
    if first.istitle() and not any(re.search(rf"\b{first}\b", value) for value in values):
        request = request[0].lower() + request[1:]
    ends_a_value = any(value.endswith(request[-1]) and states(request, value) for value in values)
    return request if ends_a_value else re.sub(r"(?<=[^.?!])[.?!]$", "", request)
