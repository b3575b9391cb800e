"""Middleware for `toolrl serve`. vLLM's own key guards sampling, but not the routes that load weights."""

import os
import secrets
from collections.abc import Awaitable, Callable
from typing import Any


class RequireKey:
    """Refuses every request that lacks the key, but for the health check."""

    def __init__(self, app: Callable[..., Awaitable[None]]) -> None:
        self._app, self._expected = app, f"Bearer {os.environ['VLLM_API_KEY']}".encode()

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Callable[[Any], Awaitable[None]]) -> None:
        given = dict(scope.get("headers", ())).get(b"authorization", b"")
        if scope["type"] != "http" or scope["path"] == "/health" or secrets.compare_digest(given, self._expected):
            await self._app(scope, receive, send)
        else:
            await send({"type": "http.response.start", "status": 401, "headers": []})
            await send({"type": "http.response.body", "body": b"Unauthorized"})
