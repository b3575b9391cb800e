"""Holds a sampled turn to what its request asks for: a required or strict call, a schema, one call, stop sequences.

A grammar is enforced by rejection. The model samples freely, and only a token that breaks the grammar is drawn again,
from those that fit. That is an exact sample of the constrained model, with any engine. The free tokens keep their own
log-probabilities and are trained; the redrawn ones count as forced, and carry no loss.
"""

from dataclasses import dataclass, replace

import numpy as np

from toolrl.chat.calls import CLOSE_THINK, OPEN_THINK
from toolrl.chat.format import ChatFormat
from toolrl.chat.grammar import Grammar, grammar_for
from toolrl.engines.base import Engine, GenerationRequest
from toolrl.episode import ChatRequest, Turn
from toolrl.runtime.seeds import seed_of
from toolrl.tools.executor import argument_problems

_SHORTEST_RUN = 4


def _breaks_its_terms(turn: Turn, request: ChatRequest) -> bool:
    """Whether it calls a tool that is not allowed, or a strict one with arguments that don't fit."""
    if turn.malformed:
        return bool(request.strict) and not turn.cut_off
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in request.tools}
    if (request.allowed or request.strict) and any(c.name not in (request.allowed or schemas) for c in turn.calls):
        return True
    try:
        return any(argument_problems(schemas[c.name], c.arguments) for c in turn.calls if c.name in request.strict)
    except Exception:  # the client's schema is not valid JSON Schema, so there is nothing to hold it to
        return False


@dataclass
class Draft:
    """A turn while it is being sampled. `generation` has its prompt, its cap and how to sample."""

    chat: ChatFormat
    engine: Engine
    generation: GenerationRequest
    request: ChatRequest
    ids: list[int]
    logprobs: list[float | None]
    cached_tokens: int = 0

    @property
    def has_stopped(self) -> bool:
        return bool(self.ids) and self.ids[-1] in self.chat.stop_ids

    @property
    def room(self) -> int:
        return 0 if self.has_stopped else self.generation.max_tokens - len(self.ids)

    async def extend(self, count: int, allowed: list[int] | None = None) -> None:
        seed = seed_of(self.generation.seed, len(self.ids), bool(allowed))
        prompt = self.generation.prompt_ids + self.ids
        rest = replace(self.generation, prompt_ids=prompt, max_tokens=min(count, self.room), seed=seed, allowed=allowed)
        completion = await self.engine.generate(replace(rest, hints=()) if self.ids else rest)
        self.cached_tokens = self.cached_tokens if self.ids else completion.cached_tokens
        self.ids = self.ids + completion.ids
        self.logprobs = [*self.logprobs, *([None] if allowed else completion.logprobs)]

    def _cut(self, length: int, forced: int | None = None) -> None:
        added = [] if forced is None else [forced]
        self.ids = self.ids[:length] + added
        self.logprobs = [*self.logprobs[:length], *[None] * len(added)]

    def _read(self) -> Turn:
        return self.chat.read(self.ids, self.has_stopped, self.request.tools)

    def _length_with(self, text: str, start: int = 0) -> int:
        """How many tokens it takes to hold this text."""
        return next(n for n in range(start + 1, len(self.ids) + 1) if text in self.chat.decode(self.ids[start:n]))

    def after_thinking(self) -> int | None:
        """Where the reply proper starts. None while the model is still thinking."""
        text = self.chat.with_open_thinking(self.chat.decode(self.ids)).lstrip()
        if not text.startswith(OPEN_THINK):
            return 0
        return self._length_with(CLOSE_THINK) if CLOSE_THINK in text else None

    def stop_sequence(self) -> str | None:
        """The first that the reply holds."""
        if not self.request.stop or (start := self.after_thinking()) is None:
            return None
        text = self.chat.decode(self.ids[start:])
        return min((stop for stop in self.request.stop if stop in text), key=text.find, default=None)

    async def finish(self) -> Turn:
        request = self.request
        turn = self._read()
        may_call = request.tools and (turn.calls or turn.malformed)
        is_broken = may_call and not request.required and _breaks_its_terms(turn, request)
        if is_broken:
            names = tuple(tool["function"]["name"] for tool in request.tools)
            request = replace(request, required=request.allowed or names)
        if self.engine.can_constrain and (request.required or (request.schema and not may_call)):
            if self.after_thinking() is None and self.has_stopped:  # it ended inside its thinking
                kept = len(self.ids) - 1
                self.ids = self.ids[:kept] + self.chat.close_thinking
                self.logprobs = self.logprobs[:kept] + [None] * len(self.chat.close_thinking)
            if (start := self.after_thinking()) is not None:
                # Words before the call stay, as they may have been streamed already.
                spoken = turn.content.partition("<")[0].strip() if is_broken else ""
                start = (
                    self._length_with(spoken, start)
                    if spoken and spoken in self.chat.decode(self.ids[start:])
                    else start
                )
                await self._enforce(grammar_for(self.chat, request), start)
        if request.tools and not request.parallel_calls and len(self._read().calls) > 1:
            self._keep_first_call()
        if stop := self.stop_sequence():
            start = self.after_thinking() or 0
            self._cut(self._length_with(stop, start))
            said = self.chat.decode(self.ids[:start]) + self.chat.decode(self.ids[start:]).partition(stop)[0]
            turn = self.chat.read([*self.chat.encode(said), self.chat.end_of_turn], True, request.tools)
        else:
            turn = self._read()
        if not request.tools and (turn.calls or turn.malformed):  # with nothing to call, it is only text
            turn = Turn(turn.text, turn.text.rpartition(CLOSE_THINK)[2].strip(), turn.reasoning, cut_off=turn.cut_off)
        turn.prompt_ids = self.generation.prompt_ids
        turn.output_ids = self.ids
        turn.logprobs = self.logprobs
        return turn

    async def _enforce(self, grammar: Grammar, position: int) -> None:
        matcher = grammar.matcher
        stops = self.chat.stop_ids
        run = _SHORTEST_RUN
        while position < self.generation.max_tokens and not matcher.is_error():
            if matcher.is_stopped() and not grammar.is_whole:
                return await self.extend(self.room) if self.room > 0 else None
            if position == len(self.ids):
                await self.extend(run)
                run *= 2
            token = self.ids[position]
            if token in stops and matcher.is_accepting():
                return
            if matcher.is_stopped():
                turn = self.chat.read([*self.ids[:position], self.chat.end_of_turn], True, self.request.tools)
                return self._cut(position, self.chat.stop_for(turn))
            if token in stops or token >= grammar.vocabulary or not matcher.try_consume_tokens([token]):
                allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8).nonzero()[0].tolist()
                self._cut(position, allowed[0] if len(allowed) == 1 else None)
                if len(allowed) != 1:
                    await self.extend(1, allowed)
                if self.has_stopped:
                    return
                matcher.consume_token(self.ids[-1])
                run = _SHORTEST_RUN
            position += 1

    def _keep_first_call(self) -> None:
        for length in range(1, len(self.ids)):
            turn = self.chat.read([*self.ids[:length], self.chat.end_of_turn], True, self.request.tools)
            if len(turn.calls) == 1 and not turn.malformed:
                return self._cut(length, self.chat.stop_for(turn))
        first = replace(turn := self._read(), calls=turn.calls[:1])  # a syntax that lists its calls between two tags
        self.ids = self.chat.ids_of(first, self.request.tools)
        self.logprobs = [None] * len(self.ids)
