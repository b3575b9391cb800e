"""HTTP requests that stay on one host, keep to a rate, and are repeated only where that is safe."""

import asyncio
import email.utils
import math
import time
from dataclasses import dataclass
from http.cookiejar import CookieJar, DefaultCookiePolicy
from typing import Any

import httpx

from toolrl.errors import InputError, ToolError, describe
from toolrl.runtime.resources import Resources, Secrets

_LARGEST_BODY = 2_000_000
_MOST_REDIRECTS = 5
WORTH_RETRYING = (408, 429, 500, 502, 503, 504)
_FIRST_BACKOFF = 0.25


@dataclass(frozen=True)
class Reply:
    """An HTTP response, read up to a limit."""

    status: int
    text: str
    retry_after: float | None


def _origin(url: httpx.URL) -> tuple[str, str, int | None]:
    return url.scheme, url.host, url.port


def _retry_after(header: str) -> float | None:
    try:
        return max(0.0, float(header)) if math.isfinite(float(header)) else None
    except ValueError:
        date = email.utils.parsedate_tz(header)
        return max(0.0, email.utils.mktime_tz(date) - time.time()) if date else None


class WebClient:
    """The client of one HTTP tool."""

    def __init__(
        self, client: httpx.AsyncClient, home: httpx.URL, timeout: float, retries: int, gap: float, secrets: Secrets
    ) -> None:
        self._client, self._home, self._timeout, self._retries, self._gap = client, home, timeout, retries, gap
        self._secrets, self._turn = secrets, asyncio.Lock()
        self._not_before = 0.0

    @classmethod
    async def open(
        cls, resources: Resources, url: str, timeout: float, retries: int = 2, per_second: float | None = None
    ) -> "WebClient":
        try:
            home = httpx.URL(url)
        except httpx.InvalidURL:
            home = httpx.URL()
        if home.scheme not in ("http", "https") or not home.host:
            raise InputError(f"{resources.secrets.hide(url)} is not an http:// or https:// URL.")
        no_cookies = CookieJar(DefaultCookiePolicy(allowed_domains=[]))  # or one episode's would reach the next
        client = await resources.stack.enter_async_context(httpx.AsyncClient(timeout=None, cookies=no_cookies))
        return cls(client, home, timeout, retries, 1 / per_second if per_second else 0.0, resources.secrets)

    async def send(self, method: str, url: str, headers: dict[str, str], body: Any, repeatable: bool) -> Reply:
        """`timeout` is for each attempt. Waiting for the rate limit is not held against it."""
        for attempt in range(self._retries + 1):
            last, backoff = attempt == self._retries, _FIRST_BACKOFF * 2**attempt
            await self._wait_for_turn()
            request = self._client.build_request(method, url, headers=headers, json=body)
            try:
                async with asyncio.timeout(self._timeout):
                    reply = await self._follow(request, repeatable)
            except TimeoutError:
                raise ToolError(f"timed out after {self._timeout:g} s") from None
            except httpx.HTTPError as error:
                if last or not (repeatable or isinstance(error, httpx.ConnectError)):  # which sent nothing
                    raise ToolError(f"the request failed: {describe(error)}") from None
            else:
                if reply.status not in WORTH_RETRYING or (reply.retry_after or 0) > self._timeout:
                    return reply
                if reply.retry_after is not None:  # it speaks for every episode's calls
                    self._not_before, backoff = max(self._not_before, time.monotonic() + reply.retry_after), 0.0
                if last or not repeatable:
                    return reply
            await asyncio.sleep(backoff)
        raise AssertionError("the last attempt returns or raises")

    def summary(self, reply: Reply) -> str:
        """Secrets go before it is cut, as half of one would not be known."""
        return f"HTTP {reply.status}: {self._secrets.hide(reply.text)[:300]}"

    async def _wait_for_turn(self) -> None:
        async with self._turn:
            while (wait := self._not_before - time.monotonic()) > 0:
                await asyncio.sleep(wait)
            self._not_before = time.monotonic() + self._gap

    async def _follow(self, request: httpx.Request, repeatable: bool) -> Reply:
        for _ in range(_MOST_REDIRECTS + 1):
            if _origin(request.url) != _origin(self._home):
                raise ToolError("the server redirected to another host, which is not allowed")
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
