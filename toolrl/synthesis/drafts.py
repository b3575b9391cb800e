"""Writes tasks call first (AutoQA, arXiv 2010.04806): draw a call, run it if that is safe, and have it worded."""

import asyncio
import random
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from toolrl.episode import WRITTEN_BY, Task, ToolCall
from toolrl.errors import WorkError
from toolrl.rewards.matching import same_json
from toolrl.runs.observer import Observer
from toolrl.runtime.faults import is_outage
from toolrl.runtime.seeds import seed_of
from toolrl.runtime.workers.jobs import as_text
from toolrl.synthesis.task_file import CHAIN, NO_CALL, TaskFile
from toolrl.synthesis.values import MISSING, Lists, Values, fitted, found_in, key_of, words_of
from toolrl.synthesis.writer import AT_ONCE, NO_TOOL, STYLES, TOPICS, Writer, about
from toolrl.tools.executor import Executor

_SHARES = {NO_CALL: 0.06, CHAIN: 0.15}
_TRIAL_CALLS, _LISTS_OF_IDEAS = 4, 4
_MISSES_TO_GIVE_UP = 48


class Dropped(Exception):
    """Why a draft is no task."""


@dataclass(frozen=True)
class Link:
    """One tool returns, as `key`, what another takes as `argument`."""

    first: str
    key: str
    second: str
    argument: str


def leaves(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list):
        for key, member in value.items() if isinstance(value, dict) else ((name, each) for each in value):
            yield from leaves(member, key)
    else:
        yield name, value


def states(request: str, value: Any) -> bool:
    """Whether it holds the value whole, in any case. A number that is part of a longer one doesn't count."""
    if isinstance(value, bool) or value is None:
        return False
    text = as_text(int(value) if isinstance(value, float) and value.is_integer() else value)
    pattern = r"[\s_]+".join(map(re.escape, re.split(r"[\s_]+", text.strip())))
    return re.search(rf"(?<!\w)(?<!\d[.,]){pattern}(?!\w|[.,]\d)", request, re.IGNORECASE) is not None


class Drafter:
    """Fills a task file. `safe` names the tools that may be run."""

    def __init__(
        self, executors: dict[str, Executor], safe: set[str], lists: Lists, writer: Writer, file: TaskFile, seed: int
    ) -> None:
        self._executors, self._safe, self._writer, self._file, self._seed = executors, safe, writer, file, seed
        self._tools = {name: executor.tool for name, executor in executors.items()}
        self._values, self._links = Values(lists, file.progress.setdefault("ideas", {})), list[Link]()

    async def fill(self, count: int, observer: Observer) -> None:
        file, by = self._file, {WRITTEN_BY: await self._writer.name()}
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
            drafts = [asyncio.ensure_future(self._draft(kind, first + n)) for n, kind in enumerate(planned)]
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
                        results.append(call := await self._run(ToolCall(name, arguments)))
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
                    if not schema.get("enum") and fitted(tool, schema, found[key][0]) is not MISSING:
                        yield Link(call.name, key, name, argument)

    async def _run(self, call: ToolCall) -> ToolCall:
        executor = self._executors[call.name]
        if call.name in self._safe or executor.mode == "record":
            error = await executor.execute(call, Task(0, []))
            if error and is_outage(error) and executor.tool.remote:
                raise WorkError(f"The tool `{call.name}` is unavailable: {call.error}. Run it again to go on.")
        return call

    async def _call(self, name: str, rng: random.Random, given: dict[str, Any] | None = None) -> ToolCall:
        if (arguments := self._values.arguments(self._tools[name], rng, given)) is None:
            raise Dropped(f"no values were found for `{name}`")
        return await self._checked(ToolCall(name, arguments))

    async def _checked(self, call: ToolCall) -> ToolCall:
        if (await self._run(call)).error:
            raise Dropped("its call fails")
        if self._file.runs_its_calls and not call.result:
            raise Dropped(f"`{call.name}` was not run, so its answer is unknown")
        return call

    async def _draft(self, kind: str, attempt: int) -> tuple[str, list[ToolCall]]:
        rng, seed = random.Random(seed_of(self._seed, attempt)), seed_of(self._seed, attempt, "words")
        if kind == NO_CALL:
            request, calls, stated = (
                await self._writer.other_request(rng.choice(TOPICS), seed),
                list[ToolCall](),
                dict[str, Any](),
            )
        else:
            action, calls, stated = await (self._chain(rng) if kind == CHAIN else self._single(kind, rng))
            details = [
                (" ".join(re.findall(r"[A-Z]?[^\W_A-Z]+|[A-Z]+", name)).lower(), as_text(v))
                for name, v in leaves(stated)
            ]
            rng.shuffle(details)
            request = await self._writer.request(action, details, rng.choice(STYLES), seed)
        if not request:
            raise Dropped("the writer gave no request, or spoke as the assistant")
        if len(calls) == 1 and (said := self._without_omitted(request, calls[0])) != calls[0].arguments:
            calls, stated = [await self._checked(ToolCall(kind, said))], {kind: said}
        await self._require_recoverable(request, calls, stated)
        return request, calls

    def _without_omitted(self, request: str, call: ToolCall) -> dict[str, Any]:
        """A writer often leaves an optional name out altogether. The request is then right for the call without it."""
        required = self._tools[call.name].parameters.get("required", ())
        kept = {
            name: value
            for name, value in call.arguments.items()
            if name in required
            or not self._is_a_name(call.name, name, value)
            or states(request, value)
            or any(word[:5] in request.lower() for word in re.findall(r"\w{4,}", value.lower()))
        }
        return kept or call.arguments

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

    async def _require_recoverable(self, request: str, calls: list[ToolCall], stated: dict[str, Any]) -> None:
        """A value is in the request, or the writer gets it back from there. So must it get the tool."""
        unsaid = [
            (name, argument, value)
            for name, arguments in stated.items()
            for argument, value in arguments.items()
            if not all(states(request, each) for _, each in leaves(value))
        ]
        if calls[1:] and any(
            states(request, v) for k, v in calls[1].arguments.items() if k not in stated[calls[1].name]
        ):
            raise Dropped("its request gives away what the first call is to find")
        # A name that is not there can't be guessed, so only a choice, a number or a longer expression is asked back.
        if any(self._is_a_name(name, argument, value) for name, argument, value in unsaid):
            raise Dropped("a value can't be recovered from its request")
        if unsaid:
            again = {call.name: call.arguments for call in await self._writer.calls_for(request) or ()}
            if not all(same_json(again.get(name, {}).get(argument), value) for name, argument, value in unsaid):
                raise Dropped("a value can't be recovered from its request")
        elif await self._writer.tool_for(request) not in ([call.name for call in calls] or [NO_TOOL]):
            raise Dropped("its tool can't be recovered from its request" if calls else "a tool seems to fit it")

    def _is_a_name(self, tool: str, argument: str, value: Any) -> bool:
        is_choice = "enum" in as_text(self._tools[tool].parameters.get("properties", {}).get(argument))
        return isinstance(value, str) and not is_choice and re.fullmatch(r"[^\W\d][\w '&.-]*", value) is not None
