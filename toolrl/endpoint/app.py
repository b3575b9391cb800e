"""The endpoint's HTTP side: keys, the size limit, streams, and noticing a client that has gone."""

import asyncio
import contextlib
import functools
import json
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response as HttpResponse
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from toolrl.endpoint.chat_completions import ChatCompletion
from toolrl.endpoint.exchange import ANSWERED_BY, CONFIDENCE, Answered, ApiError, Backend, Exchange, Reply
from toolrl.endpoint.fallback import Fallback, end
from toolrl.endpoint.parameters import unsupported
from toolrl.endpoint.responses import Response
from toolrl.errors import InputError

LARGEST_REQUEST = 4 * 2**20
Api = ChatCompletion | Response
OnAnswer = Callable[[Answered], None]


def _json(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> HttpResponse:
    """In ASCII, as text that is echoed may hold half a surrogate pair."""
    return HttpResponse(json.dumps(body), status, headers, "application/json")


def _refusal(error: ApiError, headers: dict[str, str] | None = None) -> HttpResponse:
    return _json({"error": error.to_json()}, error.status, headers)


async def _while_connected(receive: Receive, work: Awaitable[None], is_done: Callable[[], bool] = bool) -> None:
    """The body has been read, so all that can still be received is that the client has gone."""
    gone = asyncio.ensure_future(receive())
    writing = asyncio.ensure_future(work)
    try:
        await asyncio.wait((gone, writing), return_when=asyncio.FIRST_COMPLETED)
        if is_done() or writing.done():
            await writing
    finally:
        gone.cancel()
        writing.cancel()


@dataclass
class _HandOver(HttpResponse):
    """Lets the fallback answer. `api` is None for a request that toolrl can't read."""

    fallback: Fallback
    kind: type[Api]
    sent: bytes
    stored: dict[str, Any]
    on_answer: OnAnswer
    api: Api | None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await _while_connected(receive, self.write(scope, receive, send))

    async def write(self, scope: Scope, receive: Receive, send: Send) -> None:
        changes = self.kind.for_fallback(json.loads(self.sent), self.stored)
        try:
            parts = await self.fallback.relay(self.kind, self.sent, changes, send)
        except ApiError as error:
            self.on_answer(Answered("fallback"))
            return await _refusal(error, {ANSWERED_BY: "fallback"})(scope, receive, send)
        answered = Answered("fallback")
        # An answer in an odd shape is still the client's, though it can't be logged.
        with contextlib.suppress(ApiError, LookupError, TypeError, AttributeError):
            if self.api and parts:
                answered = Answered("fallback", self.api.request, *self.api.read_answer(parts))
        self.on_answer(answered)
        await end(send)


class _Answer(HttpResponse):
    """Writes an exchange's events as they come, and tells it whether they all arrived."""

    def __init__(
        self, api: Api, exchange: Exchange, linger: float, on_answer: OnAnswer | None, otherwise: _HandOver | None
    ) -> None:
        self._api = api
        self._exchange = exchange
        self._linger = linger
        self._on_answer = on_answer
        self._otherwise = otherwise
        self._is_whole = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await _while_connected(receive, self._write(scope, receive, send), lambda: self._is_whole)
        finally:
            self._exchange.received.set_result(self._is_whole)

    def _headers_for(self, event: str | Reply) -> dict[str, str]:
        confidence = event.confidence if isinstance(event, Reply) else None
        by_model = {ANSWERED_BY: "model"} if self._on_answer else {}
        return by_model | ({} if confidence is None else {CONFIDENCE: f"{confidence:.4f}"})

    def _complete(self, reply: Reply) -> None:
        self._is_whole = True
        if self._on_answer:
            turn = reply.turn
            self._on_answer(Answered("model", self._api.request, turn.to_message(), turn.cut_off, reply.confidence))

    async def _write(self, scope: Scope, receive: Receive, send: Send) -> None:
        api = self._api
        events = self._exchange.events
        event = await events.get()
        while isinstance(event, str) and not api.is_streamed:
            event = await events.get()
        if isinstance(event, ApiError) and self._otherwise and event.code != "server_shutdown":
            return await self._otherwise.write(scope, receive, send)
        if isinstance(event, ApiError):
            return await _refusal(event)(scope, receive, send)
        if isinstance(event, Reply) and not api.is_streamed:
            self._complete(event)
            return await _json(api.whole(event), headers=self._headers_for(event))(scope, receive, send)

        async def write(found: Iterable[dict[str, Any]], last: bool = False) -> None:
            text = "".join(map(api.frame, found)) + api.last_frame * last
            await send({"type": "http.response.body", "body": text.encode(), "more_body": not last})

        headers = {"content-type": "text/event-stream", "cache-control": "no-cache"} | self._headers_for(event)
        pairs = [(name.encode(), value.encode()) for name, value in headers.items()]
        await send({"type": "http.response.start", "status": 200, "headers": pairs})
        await write(api.begin())
        while isinstance(event, str):
            await write(api.say(event))
            event = await events.get()
        if isinstance(event, ApiError):
            return await write(api.fail(event), last=True)
        await write(api.rest(event))
        await asyncio.sleep(self._linger)
        self._complete(event)
        await write(api.end(event), last=True)


async def _body(request: Request) -> tuple[bytes, dict[str, Any]]:
    """What is past the limit is read and thrown away, or the client would see a broken pipe and no reason."""
    body = bytearray()
    size = 0
    async for chunk in request.stream():
        size += len(chunk)
        body += chunk if size <= LARGEST_REQUEST else b""
    if size > LARGEST_REQUEST:
        raise ApiError(f"The request is over {LARGEST_REQUEST:,} bytes.", code="request_too_large", status=413)
    try:
        value = json.loads(body)
    except ValueError as error:
        raise ApiError(f"The body is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ApiError("The body must be a JSON object.")
    return bytes(body), value


def make_app(
    backend_for: Callable[[str], Backend],
    model: str,
    on_answer: OnAnswer | None = None,
    fallback: Fallback | None = None,
) -> Starlette:
    """`backend_for` takes a request's key, and raises if that is not accepted.

    The `fallback` gets every request that the backend refuses or can't read.
    """

    def backend_of(request: Request) -> Backend:
        return backend_for(request.headers.get("authorization", "").partition(" ")[2].strip())

    async def answer(kind: type[Api], request: Request) -> HttpResponse:
        backend = backend_of(request)
        hand_over = None
        try:
            try:
                sent, body = await _body(request)
                if fallback and on_answer:
                    hand_over = _HandOver(fallback, kind, sent, backend.stored, on_answer, None)
                api = kind(body, backend.stored)
            except RecursionError:
                raise ApiError("The request is nested too deeply.") from None
            if api.request.top_logprobs is not None and backend.why_no_logprobs:
                raise unsupported(api.logprobs_parameter, backend.why_no_logprobs)
        except ApiError as error:
            if hand_over:
                return hand_over
            backend.refused(error)
            raise
        except ClientDisconnect:
            return HttpResponse(status_code=400)
        exchange = Exchange(api.request, request.headers.get("x-stainless-retry-count", "0") != "0")
        backend.submit(exchange)
        if hand_over:
            hand_over.api = api
        return _Answer(api, exchange, backend.linger, on_answer, hand_over)

    async def models(request: Request) -> HttpResponse:
        backend_of(request)
        found = {"id": request.path_params.get("name", model), "object": "model", "created": 0, "owned_by": "toolrl"}
        return _json(found if request.path_params else {"object": "list", "data": [found]})

    async def elsewhere(request: Request) -> HttpResponse:
        backend = backend_of(request)
        asked = f"{request.method} {request.url.path[:100]}"
        message = f"There is no {asked} here. toolrl serves /v1/chat/completions, /v1/responses and /v1/models."
        backend.refused(error := ApiError(message, code="unknown_url", status=404))
        raise error

    async def refuse(request: Request, error: Any) -> HttpResponse:
        return _refusal(error)

    routes = [
        Route("/v1/chat/completions", functools.partial(answer, ChatCompletion), methods=["POST"]),
        Route("/v1/responses", functools.partial(answer, Response), methods=["POST"]),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", models),
        Route("/{path:path}", elsewhere, methods=["GET", "POST", "PUT", "DELETE"]),
    ]
    return Starlette(routes=routes, exception_handlers={ApiError: refuse})


@contextlib.asynccontextmanager
async def listening(
    app: ASGIApp, host: str = "127.0.0.1", port: int = 0, keep_alive: bool = True
) -> AsyncIterator[str]:
    """Serves on the running loop, which must not be the main thread's. Gives the base URL."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InputError(f"Can't listen on {host}:{port}: {error.strerror}.") from error
    headers = [] if keep_alive else [("connection", "close")]
    config = uvicorn.Config(
        app, log_config=None, access_log=False, lifespan="off", ws="none", headers=headers, timeout_graceful_shutdown=1
    )
    server = uvicorn.Server(config)
    serving = asyncio.create_task(server.serve([listener]))
    try:
        yield f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/v1"
    finally:
        server.should_exit = True
        await serving
