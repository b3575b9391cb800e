"""`toolrl serve --model`: a trained model on the endpoint that its agent trained through."""

import asyncio
import contextlib
import hmac
import itertools
import json
import secrets
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from starlette.types import ASGIApp

from toolrl.chat.calls import LLAMA_JSON
from toolrl.chat.format import ChatFormat, thinking_tokens
from toolrl.chat.transcript import Transcript
from toolrl.endpoint.app import listening, make_app
from toolrl.endpoint.exchange import ApiError, Exchange, Reply
from toolrl.endpoint.histories import Histories
from toolrl.endpoint.local_only import LocalOnly
from toolrl.endpoint.parameters import unsupported
from toolrl.engines.base import Engine, GenerationRequest
from toolrl.episode import ChatRequest, Turn
from toolrl.errors import InputError, describe
from toolrl.evaluation.subjects import open_sampler
from toolrl.modeling.source import ModelSource
from toolrl.recipe.load import load_recipe, read_recipe
from toolrl.rollout.context import RolloutContext
from toolrl.rollout.replies import Draft
from toolrl.runs.names import find_checkpoint
from toolrl.runs.observer import Observer
from toolrl.runs.trust import require_trust
from toolrl.runtime.event_loop import EventLoopThread
from toolrl.runtime.http import is_loopback

_DEFAULT_MAX_TOKENS, _TOKENS_A_PIECE, _CONVERSATIONS_KEPT = 1024, 8, 256
_MOST_CHARACTERS_A_TOKEN = 32  # on average, over a whole prompt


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

    def __init__(self, context: RolloutContext, engine: Engine, engine_loop: EventLoopThread) -> None:
        self.stored: dict[str, Any] = {}
        self._context, self._engine, self._engine_loop = context, engine, engine_loop
        self._histories = Histories[tuple[Transcript, Turn]](_CONVERSATIONS_KEPT)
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
        if others := exchange.request.sampling.keys() - {"temperature", "top_p", "seed"}:
            raise unsupported(min(others), "It samples by `temperature` and `top_p` alone.")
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
        limit, sampling = self._context.max_context, request.sampling
        if len(prompt) >= limit:
            message = f"The model's maximum context length is {limit} tokens, and the messages take {len(prompt)}."
            raise ApiError(message, "messages", "context_length_exceeded")
        recipe = self._context.recipe
        cap = request.max_tokens or max(recipe.generation.max_new_tokens, _DEFAULT_MAX_TOKENS)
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
        draft, said = Draft(chat, self._engine, self._generation(request, transcript.ids), request, [], []), ""
        is_constrained = bool(request.required or (request.schema and not request.tools))
        say("")
        async with self._places:
            with self._engine.episode(draft.generation.episode):
                while draft.room and not draft.stop_sequence():
                    if text := _text_so_far(draft)[len(said) :]:
                        say(text)
                        said += text
                    # Off the fast path there is no cache, and each piece would compute the prompt again.
                    await draft.extend(draft.room if self._engine.note else _TOKENS_A_PIECE)
                    if is_constrained and draft.after_thinking() is not None:
                        break
                turn = await draft.finish()
        if not turn.content.startswith(said):  # a stray `</think>` can't make a thought of what has been sent
            turn.content, turn.reasoning = said if turn.calls else turn.text.strip(), ""
        turn.thinking_tokens = thinking_tokens(chat, turn, request.tools, has_scratchpad=False)
        self._histories.remember(request, turn, (transcript, turn))
        return Reply(turn, secrets.token_hex(), draft.cached_tokens)


def _open_context(checkpoint: str | Path, overrides: Sequence[str], trust: bool, observer: Observer) -> RolloutContext:
    """Of the model's recipe, only how it samples is used. No tool, agent or task file is opened."""
    found = find_checkpoint(checkpoint, observer)
    if found.recipe:
        recipe = load_recipe(found.recipe, overrides, check_files=False)
        own = load_recipe(found.recipe, check_files=False)
        if own.model.trust_remote_code or own.generation.vllm:
            require_trust(found.recipe, trust)
    else:
        recipe = read_recipe("{model: any, env: {tasks: {generator: seeds}}}", Path("recipe.yaml"), overrides)
    source = ModelSource.find(found.model, None, recipe.model.trust_remote_code)
    chat = ChatFormat(source.tokenizer, source.stop_ids, recipe.model.tool_format, recipe.model.template_options, None)
    return RolloutContext(recipe, source, chat, [], source.context(recipe.generation.max_context))


@contextlib.contextmanager
def serve_model(
    checkpoint: str | Path,
    host: str = "127.0.0.1",
    port: int = 0,
    key: str = "",
    overrides: Sequence[str] = (),
    trust: bool = False,
    observer: Observer | None = None,
) -> Iterator[str]:
    """Serves on threads of its own, and gives the base URL."""
    if not key and not is_loopback(host):
        raise InputError(
            f"Anyone who can reach {host} could use the model. Give it a key, with --api-key-env VARIABLE."
        )
    observer = observer or Observer()
    context = _open_context(checkpoint, overrides, trust, observer)
    with contextlib.ExitStack() as stack:
        engine = stack.enter_context(open_sampler(context, observer)).engine
        engine.keep_prompts(_CONVERSATIONS_KEPT)
        # A forward pass holds up its loop, so connections are served on another.
        backend = ModelBackend(context, engine, stack.enter_context(contextlib.closing(EventLoopThread())))
        http, opened = stack.enter_context(contextlib.closing(EventLoopThread())), contextlib.AsyncExitStack()

        def backend_for(sent: str) -> ModelBackend:
            if key and not hmac.compare_digest(sent.encode(errors="replace"), key.encode(errors="replace")):
                raise ApiError("That is not this server's key.", code="invalid_api_key", status=401)
            return backend

        app: ASGIApp = make_app(backend_for, Path(checkpoint).name or "toolrl")
        stack.callback(lambda: http.wait_for(opened.aclose()))
        stack.callback(lambda: http.wait_for(backend.shut_down()))
        yield http.wait_for(opened.enter_async_context(listening(app if key else LocalOnly(app), host, port)))
