"""HTTP requests that stay on one host, keep to a rate, and are repeated only where that is safe."""

import asyncio
import contextlib
import email.utils
import ipaddress
import math
import time
from dataclasses import dataclass
from http.cookiejar import CookieJar, DefaultCookiePolicy
from typing import Any

import httpx
import tenacity

from toolrl.errors import InputError, ToolError, describe
from toolrl.runtime.faults import BUSY_STATUSES, Unavailable
from toolrl.runtime.resources import Resources

_LARGEST_BODY = 2_000_000
_MOST_REDIRECTS = 5
_WORTH_RETRYING = (500, *BUSY_STATUSES)
_LONGEST_RETRY_AFTER = 120.0
_FIRST_BACKOFF = 0.25


@dataclass(frozen=True)
class Reply:
    """An HTTP response, read up to a limit."""

    status: int
    text: str
    retry_after: float | None


def checked_url(url: str, resources: Resources) -> httpx.URL:
    with contextlib.suppress(httpx.InvalidURL):
        if (parsed := httpx.URL(url)).scheme in ("http", "https") and parsed.host:
            return parsed
    raise InputError(f"{resources.secrets.hide(url)} is not an http:// or https:// URL.")


def require_same_host(url: Any, home: httpx.URL) -> None:
    if (url.scheme, url.host, url.port) != (home.scheme, home.host, home.port):
        raise ToolError("the server redirected to another host, which is not allowed")


def _retry_after(header: str) -> float | None:
    try:
        return max(0.0, float(header)) if math.isfinite(float(header)) else None
    except ValueError:
        date = email.utils.parsedate_tz(header)
        return max(0.0, email.utils.mktime_tz(date) - time.time()) if date else None


class WebClient:
    """The client of one HTTP tool."""

    def __init__(self, resources: Resources, url: str, timeout: float, retries: int, per_second: float | None) -> None:
        self._home, self._timeout, self._retries = checked_url(url, resources), timeout, retries
        self._gap, self._not_before, self._turn = 1 / per_second if per_second else 0.0, 0.0, asyncio.Lock()
        no_cookies = CookieJar(DefaultCookiePolicy(allowed_domains=[]))  # or one episode's would reach the next
        self._client = httpx.AsyncClient(timeout=None, cookies=no_cookies)
        resources.stack.push_async_callback(self._client.aclose)

    async def send(self, method: str, url: str, headers: dict[str, str], body: Any, repeatable: bool) -> Reply:
        """`timeout` is for each attempt. Waiting for the rate limit is not held against it."""
        retrying = tenacity.AsyncRetrying(
            # A request that found no connection has sent nothing.
            retry=tenacity.retry_if_exception_type(httpx.HTTPError if repeatable else httpx.ConnectError)
            | tenacity.retry_if_result(lambda reply: repeatable and self._is_busy(reply)),
            stop=tenacity.stop_after_attempt(self._retries + 1),
            wait=tenacity.wait_exponential(_FIRST_BACKOFF),
            retry_error_callback=lambda state: state.outcome and state.outcome.result(),
        )
        try:
            return await retrying(self._attempt, method, url, headers, body, repeatable)
        except TimeoutError:
            raise ToolError(f"timed out after {self._timeout:g} s") from None
        except httpx.HTTPError as error:
            kind = Unavailable if isinstance(error, httpx.ConnectError) else ToolError
            raise kind(f"the request failed: {describe(error)}") from None

    def _is_busy(self, reply: Reply) -> bool:
        return reply.status in _WORTH_RETRYING and (reply.retry_after or 0) <= max(self._timeout, _LONGEST_RETRY_AFTER)

    async def _attempt(self, method: str, url: str, headers: dict[str, str], body: Any, repeatable: bool) -> Reply:
        await self._wait_for_turn()
        async with asyncio.timeout(self._timeout):
            sent: dict[str, Any] = {"content" if isinstance(body, bytes) else "json": body}
            reply = await self._follow(self._client.build_request(method, url, headers=headers, **sent), repeatable)
        if reply.retry_after and self._is_busy(reply):  # it speaks for every episode's calls
            self._not_before = max(self._not_before, time.monotonic() + reply.retry_after)
        return reply

    async def _wait_for_turn(self) -> None:
        async with self._turn:
            while (wait := self._not_before - time.monotonic()) > 0:
                await asyncio.sleep(wait)
            self._not_before = time.monotonic() + self._gap

    async def _follow(self, request: httpx.Request, repeatable: bool) -> Reply:
        for _ in range(_MOST_REDIRECTS + 1):
            require_same_host(request.url, self._home)
            response = await self._client.send(request, stream=True)
            try:
                onward = response.next_request
                if onward is None or not (repeatable or onward.method == "GET"):
                    retry_after = _retry_after(response.headers.get("retry-after", ""))
                    return Reply(response.status_code, await _text(response), retry_after)
                request = onward
            finally:
                await response.aclose()
        raise ToolError("too many redirects")


async def _text(response: httpx.Response) -> str:
    body = bytearray()
    async for chunk in response.aiter_bytes():
        body += chunk
        if len(body) >= _LARGEST_BODY:
            break
    return body[:_LARGEST_BODY].decode(response.encoding or "utf-8", errors="replace")


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
