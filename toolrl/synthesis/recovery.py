"""Whether a request still says its call. A task that it doesn't would teach the model to guess."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from toolrl.episode import ToolCall
from toolrl.rewards.matching import same_json
from toolrl.runtime.workers.jobs import as_text
from toolrl.synthesis.values import is_a_choice
from toolrl.synthesis.writer import NO_TOOL, Writer
from toolrl.tools.base import Tool

LOST_VALUE = "a value can't be recovered from its request"


class Dropped(Exception):
    """Why a draft is no task."""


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
    return re.search(rf"(?<!\w)(?<!\d[.,])(?<!(?<!\w)-){pattern}(?!\w|[.,]\d)", request, re.IGNORECASE) is not None


def _alike(one: Any, other: Any) -> bool:
    return same_json(one, other) or as_text(one).casefold() == as_text(other).casefold()


@dataclass(frozen=True)
class Recovery:
    """Reads what it can off the request, and asks the writer for the rest."""

    tools: dict[str, Tool]
    writer: Writer

    def _is_a_name(self, tool: str, argument: str, value: Any) -> bool:
        """One that a request lacks can't be guessed, as a choice, a number or an expression might be."""
        is_text = isinstance(value, str) and re.fullmatch(r"[^\W\d][\w '&.-]*", value) is not None
        return is_text and not is_a_choice(self.tools[tool], argument)

    def without_omitted(self, request: str, call: ToolCall) -> dict[str, Any]:
        """A writer often leaves an optional name out altogether. The request is then right for the call without it."""
        required = self.tools[call.name].parameters.get("required", ())
        kept = {
            name: value
            for name, value in call.arguments.items()
            if name in required
            or not self._is_a_name(call.name, name, value)
            or states(request, value)
            or any(word[:5] in request.lower() for word in re.findall(r"\w{4,}", value.lower()))
        }
        return kept or call.arguments

    async def require(
        self, request: str, calls: list[ToolCall], stated: dict[str, dict[str, Any]], omitted: list[tuple[str, str]]
    ) -> None:
        """`stated` are the arguments that it must say, by tool, and `omitted` those that it must not."""
        found = [value for call in calls for name, value in call.arguments.items() if name not in stated[call.name]]
        if any(states(request, value) for value in found):
            raise Dropped("its request gives away what the first call is to find")
        wanted = [(tool, name, value) for tool, own in stated.items() for name, value in own.items()]
        unsaid = [each for each in wanted if not all(states(request, value) for _, value in leaves(each[2]))]
        if any(itertools.starmap(self._is_a_name, unsaid)):
            raise Dropped(LOST_VALUE)
        pairs = itertools.permutations(wanted, 2)
        swappable = [(a, b) for a, b in pairs if a[0] == b[0] and type(a[2]) is type(b[2]) and a[2] != b[2]]
        asked = await self.writer.calls_for(request) if unsaid or omitted or swappable else None
        again = {(call.name, name): value for call in asked or () for name, value in call.arguments.items()}
        if not all(same_json(again.get((tool, name)), value) for tool, name, value in unsaid):
            raise Dropped(LOST_VALUE)
        if any(each in again and states(request, again[each]) for each in omitted):  # it is there in other words
            raise Dropped(LOST_VALUE)
        if any(_alike(again.get(a[:2]), b[2]) and _alike(again.get(b[:2]), a[2]) for a, b in swappable):
            raise Dropped("its request swaps two values")
        if not any(call.name in stated for call in asked or ()):
            await self.require_tool(request, calls)

    async def require_tool(self, request: str, calls: list[ToolCall]) -> None:
        if await self.writer.tool_for(request) not in ([call.name for call in calls] or [NO_TOOL]):
            raise Dropped("its tool can't be recovered from its request" if calls else "a tool seems to fit it")
