"""Answers served requests with the model, or refuses those that it is not sure of."""

import asyncio
import itertools
import json
import secrets
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from toolrl.chat.calls import LLAMA_JSON
from toolrl.chat.format import thinking_tokens
from toolrl.chat.grammar import token_bytes
from toolrl.chat.transcript import Transcript
from toolrl.endpoint.exchange import ApiError, Exchange, Reply
from toolrl.endpoint.histories import Histories
from toolrl.endpoint.parameters import unsupported
from toolrl.engines.base import Engine, GenerationRequest
from toolrl.episode import ChatRequest, Turn
from toolrl.errors import InputError, describe
from toolrl.evaluation.confidence import Gate
from toolrl.rollout.context import RolloutContext
from toolrl.rollout.replies import Draft
from toolrl.runtime.event_loop import EventLoopThread

CONVERSATIONS_KEPT = 256
_DEFAULT_MAX_TOKENS = 1024
_TOKENS_A_PIECE = 8
_LEAST_LOGPROB = -9999.0  # as OpenAI writes an impossible token's
_MOST_CHARACTERS_A_TOKEN = 32  # on average, over a whole prompt


def _unsure() -> ApiError:
    return ApiError("The model is not sure of its answer.", code="unsure", status=503)


def _without_oldest(request: ChatRequest) -> ChatRequest | None:
    """Less the oldest quarter of its exchanges. None if there is only one."""
    starts = [n for n, message in enumerate(request.messages) if message["role"] == "user"]
    if len(starts) < 2:
        return None
    kept = request.messages[starts[max(1, len(starts) // 4)] :]
    return replace(request, messages=request.messages[: starts[0]] + kept)


def _text_so_far(draft: Draft) -> str:
    """The start of the reply's text that no later token can turn into a call, a thought or a stop sequence."""
    if draft.chat.syntax.knows_prompt or draft.chat.reasons or draft.request.required or draft.request.schema:
        return ""
    text = draft.chat.decode(draft.ids).partition("<")[0].partition("\ufffd")[0]
    text = text.partition("{")[0] if draft.chat.syntax is LLAMA_JSON and draft.request.tools else text
    return text[: max(0, len(text) - max(map(len, draft.request.stop), default=0))].strip()


class ModelBackend:
    """Answers every client. Requests are decoded in one batch, and a conversation keeps its tokens as in training."""

    linger = 0.0

    def __init__(
        self, context: RolloutContext, engine: Engine, engine_loop: EventLoopThread, gate: Gate | None = None
    ) -> None:
        """With a `gate`, it says nothing until its turn is whole, and refuses one that it doubts."""
        self._gate = gate
        self.why_no_logprobs = None if engine.can_inspect else "Serve it with `--set generation.engine=local`."
        self.stored: dict[str, Any] = {}
        self._context = context
        self._engine = engine
        self._engine_loop = engine_loop
        self._histories = Histories[tuple[Transcript, Turn]](CONVERSATIONS_KEPT)
        self._places = asyncio.Semaphore(context.recipe.generation.max_batch or engine.max_batch)
        self._numbers = itertools.count()
        self._open: dict[int, Exchange] = {}
        self._refusal: ApiError | None = None

    async def shut_down(self) -> None:
        """Each open request gets an error that its client can read, and retry elsewhere."""
        self._refusal = ApiError("The server is shutting down.", code="server_shutdown", status=503)
        for exchange in self._open.values():
            exchange.events.put_nowait(self._refusal)

    def refused(self, error: ApiError) -> None:
        pass

    def submit(self, exchange: Exchange) -> None:
        if self._refusal:
            raise self._refusal
        if refusal := self._refusal_of(exchange.request):
            return exchange.events.put_nowait(refusal)
        loop = asyncio.get_running_loop()

        async def answer() -> None:
            event: Reply | ApiError
            try:
                event = await self._reply(
                    exchange.request, lambda text: loop.call_soon_threadsafe(exchange.events.put_nowait, text)
                )
            except ApiError as error:
                event = error
            except InputError as error:  # the template refuses the conversation
                event = ApiError(str(error), "messages")
            except Exception as error:
                event = ApiError(describe(error), status=500)
            loop.call_soon_threadsafe(exchange.events.put_nowait, event)

        work = self._engine_loop.start(answer())
        self._open[id(exchange)] = exchange
        exchange.received.add_done_callback(lambda _: (work.cancel(), self._open.pop(id(exchange))))

    def _refusal_of(self, request: ChatRequest) -> ApiError | None:
        if others := request.sampling.keys() - {"temperature", "top_p", "seed"}:
            return unsupported(min(others), "It samples by `temperature` and `top_p` alone.")
        if self._gate and (self._gate.promised is None or not self._gate.calibration.knows(request.tools)):
            return _unsure()
        return None

    def _is_familiar(self, gate: Gate, request: ChatRequest, prompt: list[int]) -> bool:
        """By the user's last message, which a turn after a call's result still answers."""
        messages = request.opening
        if (place := max((n for n, each in enumerate(messages) if each["role"] == "user"), default=None)) is None:
            return False
        if messages[place + 1 :]:
            prompt = self._context.transcript_with(messages[: place + 1], request.tools).ids
        return gate.calibration.is_familiar(self._engine.final_states([prompt])[0])

    def _confidence(self, gate: Gate, draft: Draft, turn: Turn) -> float:
        """Raises if it is too low. Greedy tokens come with the model's own log-probabilities, and others don't."""
        logprobs = [each for each in turn.logprobs if each is not None]
        if draft.generation.temperature or len(logprobs) < len(turn.logprobs):
            logprobs = [each.logprob for each in self._engine.token_logprobs(turn.prompt_ids, turn.output_ids)]
        if (confidence := gate.calibration.confidence(turn, logprobs, draft.request.tools)) < gate.threshold:
            raise _unsure()
        return confidence

    def _logprobs(self, draft: Draft, turn: Turn, top: int) -> list[dict[str, Any]]:
        """Of what it wrote after any thinking, without its stop token."""
        chat = self._context.chat

        def written(token: int, logprob: float) -> dict[str, Any]:
            raw = token_bytes(chat, token)
            return {"token": raw.decode(errors="replace"), "logprob": max(logprob, _LEAST_LOGPROB), "bytes": list(raw)}

        start = draft.after_thinking()
        tokens = [] if start is None else self._engine.token_logprobs(turn.prompt_ids, turn.output_ids, top)[start:]
        return [
            written(each.token, each.logprob) | {"top_logprobs": list(itertools.starmap(written, each.top))}
            for each in tokens
            if each.token not in chat.stop_ids
        ]

    def _fitting(self, request: ChatRequest) -> tuple[ChatRequest, Transcript]:
        """A text that can't fit is not even tokenized, as that would hold up every client."""
        limit = self._context.max_context
        room = limit - min(request.max_tokens or self._context.recipe.generation.max_new_tokens, limit // 2)
        while True:
            size = len(json.dumps([request.messages, request.tools, request.schema], ensure_ascii=False))
            transcript = self._transcript(request) if size < _MOST_CHARACTERS_A_TOKEN * limit else None
            shorter = _without_oldest(request) if request.truncates else None
            if transcript and (len(transcript.ids) <= room or not shorter):
                return request, transcript
            if not shorter:
                message = (
                    f"The model's maximum context length is {limit} tokens, and the request is {size:,} characters."
                )
                raise ApiError(message, "messages", "context_length_exceeded")
            request = shorter

    def _transcript(self, request: ChatRequest) -> Transcript:
        if found := self._histories.find(request):
            (earlier, turn), added = found
            return earlier.followed_by(turn, added)
        return self._context.transcript_with(request.opening, request.tools)

    def _generation(self, request: ChatRequest, prompt: list[int]) -> GenerationRequest:
        limit = self._context.max_context
        sampling = request.sampling
        if len(prompt) >= limit:
            message = f"The model's maximum context length is {limit} tokens, and the messages take {len(prompt)}."
            raise ApiError(message, "messages", "context_length_exceeded")
        recipe = self._context.recipe
        cap = request.max_tokens or max(recipe.generation.max_new_tokens, _DEFAULT_MAX_TOKENS)
        if self._gate:  # a longer turn than any that was calibrated on is not worth waiting for
            cap = min(cap, recipe.generation.max_new_tokens)
        temperature = recipe.eval.temperature if sampling["temperature"] is None else sampling["temperature"]
        seed = secrets.randbits(31) if sampling["seed"] is None else sampling["seed"]
        found = GenerationRequest(
            next(self._numbers), prompt, min(cap, limit - len(prompt)), self._context.chat.stop_ids, temperature, seed
        )
        is_greedy = not sampling["top_p"] or temperature < 1e-4  # dividing by less would overflow
        return replace(found, temperature=0.0) if is_greedy else replace(found, top_p=sampling["top_p"])

    async def _reply(self, request: ChatRequest, say: Callable[[str], object]) -> Reply:
        chat = self._context.chat
        request, transcript = self._fitting(request)
        draft = Draft(chat, self._engine, self._generation(request, transcript.ids), request, [], [])
        said = ""
        is_constrained = bool(request.required or (request.schema and not request.tools))
        speaks_early = self._gate is None and request.top_logprobs is None
        if speaks_early:
            say("")
        async with self._places:
            with self._engine.episode(draft.generation.episode):
                if self._gate and not self._is_familiar(self._gate, request, transcript.ids):
                    raise _unsure()
                while draft.room and not draft.stop_sequence():
                    if text := _text_so_far(draft)[len(said) :] if speaks_early else "":
                        say(text)
                        said += text
                    # Off the fast path there is no cache, and each piece would compute the prompt again.
                    await draft.extend(draft.room if self._engine.note else _TOKENS_A_PIECE)
                    if is_constrained and draft.after_thinking() is not None:
                        break
                turn = await draft.finish()
                confidence = self._confidence(self._gate, draft, turn) if self._gate else None
                logprobs = None if request.top_logprobs is None else self._logprobs(draft, turn, request.top_logprobs)
        if not turn.content.startswith(said):  # a stray `</think>` can't make a thought of what has been sent
            turn.content = said if turn.calls else turn.text.strip()
            turn.reasoning = ""
        turn.thinking_tokens = thinking_tokens(chat, turn, request.tools, has_scratchpad=False)
        self._histories.remember(request, turn, (transcript, turn))
        return Reply(turn, secrets.token_hex(), draft.cached_tokens, logprobs, confidence)
