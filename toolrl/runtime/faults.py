"""Whose fault a failed call was, which decides what is learned from it.

The model's mistake is scored, and is never better than an honest wrong answer. The world's fault leaves the episode
unscored. Every kind of tool, world and grader only says what happened, by the error that it raises:

    Unavailable     The world's: a refused connection, a 429 or a 503. But not if the model chose the address.
    Lost            A world's instance died or hung in a call. The model's, if another instance still starts.
    anything else   The model's, unless a call that used to work fails too (`rollout/outages.py`).

A grader that fails, in whatever way, has judged nothing, so that is the world's.
"""

import re
from typing import Any

from toolrl.errors import ToolError

# What users' own code raises when its backend is away, by class name, as it comes from a worker.
_UNREACHABLE = {
    *("ConnectionError", "ConnectError", "ConnectTimeout", "ClientConnectorError", "APIConnectionError", "gaierror"),
    *("RateLimitError", "ServiceUnavailable"),
}
_SAYS_UNREACHABLE = re.compile(r"\w*Error: (?:connect ECONNREFUSED|fetch failed)|[\w.]*URLError: .*Connection refused")
_ADDRESSES = ("url", "uri", "host", "hostname", "domain", "endpoint")
BUSY_STATUSES = (408, 429, 502, 503, 504, 529)
"""A 500 is left out, as odd arguments often cause one."""


class Unavailable(ToolError):
    """A service is down or busy, and will probably be back."""


class Lost(ToolError):
    """A process or a session has died or hung, and its state is gone."""


def names_an_address(arguments: dict[str, Any]) -> bool:
    return any(name.lower() in _ADDRESSES or "://" in str(value) for name, value in arguments.items())


def is_outage(error: BaseException) -> bool:
    response = getattr(error, "response", error)
    status = getattr(response, "status_code", None) or getattr(response, "status", None)
    if isinstance(error, Unavailable) or (isinstance(status, int) and status in BUSY_STATUSES):
        return True
    reason = getattr(error, "reason", None)  # urllib wraps the cause
    kinds = (*type(error).__mro__, *type(reason).__mro__)
    return any(kind.__name__ in _UNREACHABLE for kind in kinds) and not isinstance(error, BrokenPipeError)


def reports_an_outage(line: str) -> bool:
    """For a program that has ended, of which only its last error's line is known."""
    kind = line.partition(":")[0].rpartition(".")[2]
    return kind in (*_UNREACHABLE, "ConnectionRefusedError", "APITimeoutError") or bool(_SAYS_UNREACHABLE.match(line))
