"""Keeps web pages away from a server that has no key. A browser on the same machine can reach loopback."""

from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from toolrl.endpoint.exchange import ApiError
from toolrl.runtime.http import is_loopback

_REMEDY = "To serve others, such as a container, start it with a key: --api-key-env VARIABLE."


def _is_local(address: str) -> bool:
    try:
        return is_loopback(urlsplit(address).hostname or "")
    except ValueError:
        return False


class LocalOnly:
    """A page shows itself by its `Origin`, or by its own `Host` if it has pointed that name at this machine."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        if not _is_local(f"//{headers.get('host', 'localhost')}"):
            error = ApiError(f"Without a key, this server answers only as localhost. {_REMEDY}", code="invalid_host")
        elif not _is_local(headers.get("origin", "//localhost")):
            error = ApiError(f"Without a key, this server answers no web page. {_REMEDY}", None, "invalid_origin", 403)
        else:
            return await self._app(scope, receive, send)
        await JSONResponse({"error": error.to_json()}, error.status)(scope, receive, send)
