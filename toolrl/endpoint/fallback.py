"""Passes a request on to another OpenAI-compatible server, and its answer or its error back."""

import asyncio
import contextlib
import json
import re
from typing import Any, Protocol

import httpx
from starlette.types import Send

from toolrl.endpoint.exchange import ANSWERED_BY, ApiError
from toolrl.errors import describe

Body = dict[str, Any]
_END_OF_EVENT = re.compile(rb"\r\n\r\n|\n\n|\r\r")
_LARGEST_ANSWER = 64 * 2**20
_SHORTEST_KEY = 8
_HEADERS_PASSED_BACK = ("content-type", "retry-after", "x-request-id")


class Wire(Protocol):
    """What the fallback must know of one of the two APIs."""

    path: str

    def is_last(self, event: Body) -> bool:
        """Whether a stream is whole once it has had this event."""

    def error_frame(self, error: ApiError) -> str: ...


def _events(block: bytes) -> list[Body]:
    """The JSON objects in one server-sent event."""
    data = b"\n".join(line[5:] for line in block.splitlines() if line.startswith(b"data:"))
    with contextlib.suppress(ValueError, RecursionError):
        return [event] if isinstance(event := json.loads(data), dict) else []
    return []


class Fallback:
    """The client's headers are never sent on, so neither is its key."""

    def __init__(self, url: str, model: str | None, key: str, timeout: float) -> None:
        """`timeout` is the longest that the server may be silent."""
        self._url = httpx.URL(url)
        self._model = model
        self._key = key
        self._timeout = timeout
        headers = {"content-type": "application/json"} | ({"authorization": f"Bearer {key}"} if key else {})
        self._client = httpx.AsyncClient(headers=headers, timeout=timeout, limits=httpx.Limits(max_connections=None))

    async def close(self) -> None:
        await self._client.aclose()

    def _request(self, wire: Wire, sent: bytes, changes: Body) -> httpx.Request:
        """The client's very bytes, unless something must change. A change to None removes that member."""
        changes = changes | ({"model": self._model} if self._model else {})
        if changes:
            body = json.loads(sent) | changes
            sent = json.dumps({key: body[key] for key in body if changes.get(key, True) is not None}).encode()
        path = (self._url.path.rstrip("/") or "/v1") + wire.path
        request = self._client.build_request("POST", self._url.copy_with(path=path), content=sent)
        request.headers.pop("cookie", None)  # one client's must not go with another's request
        return request

    def _hidden(self, data: bytes) -> bytes:
        """An error may quote the key. A short one is a placeholder, which an answer may hold by chance."""
        return data.replace(self._key.encode(), b"[hidden]") if len(self._key) >= _SHORTEST_KEY else data

    def _failure(self, error: Exception) -> ApiError:
        if isinstance(error, httpx.TimeoutException | TimeoutError):
            return ApiError(f"The fallback was silent for {self._timeout:g} s.", code="fallback_timeout", status=504)
        cause = self._hidden(describe(error).encode(errors="replace")).decode()
        return ApiError(f"The fallback failed: {cause}", code="fallback_failed", status=502)

    async def relay(self, wire: Wire, sent: bytes, changes: Body, send: Send) -> list[Body]:
        """Returns the answer's body or its events, and none if it was an error. The last bytes are left to `end`.

        Raises `ApiError` if nothing has been sent to the client.
        """
        try:
            response = await self._client.send(self._request(wire, sent, changes), stream=True)
        except httpx.HTTPError as error:
            raise self._failure(error) from None
        headers = {name: response.headers[name] for name in _HEADERS_PASSED_BACK if name in response.headers}
        pairs = [(name.encode(), value.encode()) for name, value in (headers | {ANSWERED_BY: "fallback"}).items()]
        start = {"type": "http.response.start", "status": response.status_code, "headers": pairs}
        async with contextlib.aclosing(response):
            if response.is_success and "text/event-stream" in headers.get("content-type", ""):
                await send(start)
                return await self._relay_stream(wire, response, send)
            body = await self._whole(response)
        found = _events(b"data:" + body.replace(b"\n", b" ").replace(b"\r", b" "))
        if response.is_redirect or (response.is_success and not found):
            raise ApiError(
                f"The fallback's answer ({response.status_code}) is no JSON object.", None, "fallback_failed", 502
            )
        await send(start)
        await _write(send, self._hidden(body))
        return found if response.is_success else []

    async def _whole(self, response: httpx.Response) -> bytes:
        body = bytearray()
        try:
            async with asyncio.timeout(self._timeout):
                async for chunk in response.aiter_bytes():
                    body += chunk
                    if len(body) > _LARGEST_ANSWER:
                        raise ValueError("its answer is too large")
        except (httpx.HTTPError, TimeoutError, ValueError) as error:
            raise self._failure(error) from None
        return bytes(body)

    async def _relay_stream(self, wire: Wire, response: httpx.Response, send: Send) -> list[Body]:
        """Only whole events are passed on, so that an error can follow a stream that breaks off."""
        events: list[Body] = []
        pending = b""
        problem: Exception = EOFError("its stream ended early")
        try:
            async for chunk in response.aiter_bytes():
                *blocks, pending = _END_OF_EVENT.split(pending + chunk)
                events += [event for block in blocks for event in _events(block)]
                await _write(send, self._hidden(b"".join(block + b"\n\n" for block in blocks)))
        except httpx.HTTPError as error:
            problem = error
        if any(event.get("error") or event.get("type") == "error" for event in events):
            return []
        if any(map(wire.is_last, events)):
            return events
        await _write(send, wire.error_frame(self._failure(problem)).encode())
        return []


async def _write(send: Send, data: bytes) -> None:
    await send({"type": "http.response.body", "body": data, "more_body": True})


async def end(send: Send) -> None:
    await send({"type": "http.response.body", "body": b""})
