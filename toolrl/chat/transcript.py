"""An episode's context as token ids. It grows by the ids that were sampled, and is rendered anew only to forget."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Literal

from toolrl.chat.format import ChatFormat
from toolrl.episode import ChatRequest, Message, ToolSchema, Turn

History = Literal["template", "keep", "drop"]

SHORTENED = "[result removed]"
_SENTINEL = "zQ7toolrlQ7z"
_OWN_TEXT = "zQ7turnQ7z"


def _only_thinks(turn: Turn) -> bool:
    return turn.without_thoughts() is None


class Transcript:
    """The token ids of the next turn's prompt, kept up to date as turns are added."""

    def __init__(
        self,
        chat: ChatFormat,
        opening: list[Message],
        tools: list[ToolSchema],
        history: History = "template",
        before: list[int] | None = None,
        shorten_to: int | None = None,
    ) -> None:
        """`before` is put ahead of everything, such as whole conversations to learn from.

        Past `shorten_to` tokens, old tool results are removed.
        """
        self._chat = chat
        self._opening = opening
        self._tools = tools
        self._history = history
        self._before = before or []
        self._shorten_to = shorten_to
        self._turns: list[Turn] = []
        """What the context still holds of each turn."""
        self.ids = self._rendered()
        """The prompt for the next turn."""

    def _messages(self, turns: list[Turn]) -> list[Message]:
        return [*self._opening, *(said for turn in turns for said in (turn.to_message(), *turn.observations))]

    def _rendered(self) -> list[int]:
        return self._before + self._chat.encode(self._chat.render(self._messages(self._turns), self._tools))

    def add(self, turn: Turn) -> None:
        turns = [*self._turns, turn]
        self._turns = self._remembered(turns)
        bridge = self._bridge(turn) if self._turns == turns and not turn.cut_off else None
        self.ids = self._rendered() if bridge is None else self.ids + turn.output_ids + bridge
        if self._shorten_to is not None:
            self._shorten(self._shorten_to)

    def followed_by(self, turn: Turn, added: list[Message]) -> "Transcript":
        """A copy with one more turn, as several of an agent's requests may go on from one."""
        other = copy.copy(self)
        turn = replace(turn, observations=added)
        if turn.cut_off and not turn.reasoning:
            turn = replace(turn, cut_off=False, output_ids=[*turn.output_ids, self._chat.end_of_turn])
        # One that ended at a stop sequence has tokens that the agent never saw, so it is rendered anew.
        other.add(replace(turn, cut_off=turn.output_ids[-1] not in self._chat.stop_ids))
        return other

    def _remembered(self, turns: list[Turn]) -> list[Turn]:
        if self._history == "drop":
            # A turn that only thinks stays until the next one acts, or the thought would be of no use.
            acted = max((n + 1 for n, turn in enumerate(turns) if not _only_thinks(turn)), default=0)
            return [*filter(None, map(Turn.without_thoughts, turns[:acted])), *turns[acted:]]
        if self._history == "keep" or not any(turn.reasoning for turn in turns):
            return turns
        probes = [
            replace(turn, reasoning=f"{_SENTINEL}{n}z") if turn.reasoning else turn for n, turn in enumerate(turns)
        ]
        text = self._chat.render(self._messages(probes), self._tools)
        return [
            turn if probe.reasoning in text else replace(turn, reasoning="")
            for turn, probe in zip(turns, probes, strict=True)
        ]

    def _bridge(self, turn: Turn) -> list[int] | None:
        """What the template writes between a turn's stop token and the next turn."""
        first, *rest = turn.observations
        marked = replace(turn, observations=[first | {"content": _SENTINEL + first["content"]}, *rest])
        marked.content = turn.content if turn.calls else _OWN_TEXT  # or an earlier turn's stop could pass for its own
        before, found, after = self._chat.render(self._messages([marked]), self._tools).partition(_SENTINEL)
        lead = self._chat.after_last_stop(before.rpartition(_OWN_TEXT)[2]) if found else None
        return None if lead is None else self._chat.encode(lead + after)

    def _shorten(self, limit: int) -> None:
        """Remove tool results, oldest first and never the latest, until the context is within `limit` tokens."""
        for position, turn in enumerate(self._turns[:-1]):
            if len(self.ids) <= limit:
                return
            long = [each for each in turn.observations if each["role"] == "tool" and each["content"][len(SHORTENED) :]]
            said = [each | {"content": SHORTENED} if each in long else each for each in turn.observations]
            if said != turn.observations:
                self._turns[position] = replace(turn, observations=said)
                self.ids = self._rendered()


class RequestTranscripts:
    """The prompts for an agent's requests. Each extends the turn that it follows, which need not be the latest."""

    def __init__(self, start: Callable[[ChatRequest], Transcript]) -> None:
        self._start = start
        self._by_turn: dict[int, Transcript] = {}

    def prompt(self, request: ChatRequest, turns: list[Turn]) -> list[int]:
        """For the turn that comes after `turns`."""
        if request.follows is None:
            transcript = self._start(request)
        else:
            transcript = self._by_turn[request.follows].followed_by(turns[request.follows], request.added)
        self._by_turn[len(turns)] = transcript
        return transcript.ids
