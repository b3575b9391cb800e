"""The endpoint's HTTP side: keys, the size limit, streams, and noticing a client that has gone."""

import asyncio
import contextlib
import functools
import json
import socket
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response as HttpResponse
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from toolrl.endpoint.chat_completions import ChatCompletion
from toolrl.endpoint.exchange import ApiError, Backend, Exchange, Reply
from toolrl.endpoint.responses import Response
from toolrl.errors import InputError

LARGEST_REQUEST = 4 * 2**20
Api = ChatCompletion | Response


def _json(body: Any, status: int = 200) -> HttpResponse:
    """In ASCII, as text that is echoed may hold half a surrogate pair."""
    return HttpResponse(json.dumps(body), status, media_type="application/json")


def _refusal(error: ApiError) -> HttpResponse:
    return _json({"error": error.to_json()}, error.status)


class _Answer(HttpResponse):
    """Writes an exchange's events as they come, and tells it whether they all arrived."""

    def __init__(self, api: Api, exchange: Exchange, linger: float) -> None:
        self._api, self._exchange, self._linger, self._is_whole = api, exchange, linger, False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The body has been read, so all that can still be received is that the client has gone.
        gone, writing = asyncio.ensure_future(receive()), asyncio.ensure_future(self._write(scope, receive, send))
        try:
            await asyncio.wait((gone, writing), return_when=asyncio.FIRST_COMPLETED)
            if self._is_whole or writing.done():
                await writing
        finally:
            gone.cancel()
            writing.cancel()
            self._exchange.received.set_result(self._is_whole)

    async def _write(self, scope: Scope, receive: Receive, send: Send) -> None:
        api, events = self._api, self._exchange.events
        event = await events.get()
        while isinstance(event, str) and not api.is_streamed:
            event = await events.get()
        if isinstance(event, ApiError):
            return await _refusal(event)(scope, receive, send)
        if isinstance(event, Reply) and not api.is_streamed:
            self._is_whole = True
            return await _json(api.whole(event))(scope, receive, send)

        async def write(found: Iterable[dict[str, Any]], last: bool = False) -> None:
            text = "".join(map(api.frame, found)) + api.last_frame * last
            await send({"type": "http.response.body", "body": text.encode(), "more_body": not last})

        headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await write(api.begin())
        while isinstance(event, str):
            await write(api.say(event))
            event = await events.get()
        if isinstance(event, ApiError):
            return await write(api.fail(event), last=True)
        await write(api.rest(event))
        await asyncio.sleep(self._linger)
        self._is_whole = True
        await write(api.end(event), last=True)


async def _body(request: Request) -> Any:
    """What is past the limit is read and thrown away, or the client would see a broken pipe and no reason."""
    body, size = bytearray(), 0
    async for chunk in request.stream():
        size += len(chunk)
        body += chunk if size <= LARGEST_REQUEST else b""
    if size > LARGEST_REQUEST:
        raise ApiError(f"The request is over {LARGEST_REQUEST:,} bytes.", code="request_too_large", status=413)
    try:
        return json.loads(body)
    except ValueError as error:
        raise ApiError(f"The body is not valid JSON: {error}") from None


def make_app(backend_for: Callable[[str], Backend], model: str) -> Starlette:
    """`backend_for` takes a request's key, and raises if that is not accepted."""

    def backend_of(request: Request) -> Backend:
        return backend_for(request.headers.get("authorization", "").partition(" ")[2].strip())

    async def answer(kind: type[Api], request: Request) -> HttpResponse:
        backend = backend_of(request)
        try:
            try:
                api = kind(await _body(request), backend.stored)
            except RecursionError:
                raise ApiError("The request is nested too deeply.") from None
        except ApiError as error:
            backend.refused(error)
            raise
        except ClientDisconnect:
            return HttpResponse(status_code=400)
        exchange = Exchange(api.request, request.headers.get("x-stainless-retry-count", "0") != "0")
        backend.submit(exchange)
        return _Answer(api, exchange, backend.linger)

    async def models(request: Request) -> HttpResponse:
        backend_of(request)
        found = {"id": request.path_params.get("name", model), "object": "model", "created": 0, "owned_by": "toolrl"}
        return _json(found if request.path_params else {"object": "list", "data": [found]})

    async def elsewhere(request: Request) -> HttpResponse:
        backend, asked = backend_of(request), f"{request.method} {request.url.path[:100]}"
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
