"""Whose fault a failed call was, which decides what is learned from it. An error's wording never decides.

The model's mistake is scored, and is never better than an honest wrong answer. The world's fault is waited out
(`rollout/outages.py`), or else leaves the episode unscored. A tool, world or grader only says what happened, by the
error that it raises:

    Unavailable     The world's: a refused connection, a 429 or a 503. But not if the model chose the address.
    Rejected        The model's: a 404, or a ValueError from the user's function.
    Lost            A process died or hung. For a world, that is the model's doing if another instance still starts.
    anything else   In doubt. It is the world's if the call works a second time, or one that used to work fails too.

A grader that fails, in whatever way, has judged nothing, so that is the world's.
"""

import logging
import sqlite3
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from toolrl.errors import ToolError

# By name, as the libraries need not be installed, and a program that has ended leaves only its error's name.
_UNREACHABLE = {
    *("ConnectionError", "ConnectError", "ConnectTimeout", "ClientConnectorError", "APIConnectionError", "gaierror"),
    *("RateLimitError", "ServiceUnavailable", "ConnectionRefusedError", "APITimeoutError"),
}
# Not their subclasses: JSONDecodeError, say, is what a backend's error page causes.
_BAD_INPUT = (ValueError, TypeError, LookupError, KeyError, IndexError, ZeroDivisionError, SyntaxError, NameError)
_DATABASE_AWAY = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN)
_ADDRESSES = ("url", "uri", "host", "hostname", "domain", "endpoint")
BUSY_STATUSES = (408, 429, 502, 503, 504, 529)
"""A 500 is left out, as odd arguments often cause one."""


class Unavailable(ToolError):
    """A service is down or busy, and will probably be back."""


class Rejected(ToolError):
    """The tool works, and won't take these arguments."""


class Lost(ToolError):
    """A process or a session has died or hung, and its state is gone."""


@dataclass(frozen=True)
class Patience:
    """How long a command waits for a service that is away, and how it tells the user."""

    seconds: float
    warn: Callable[[str], None] = logging.getLogger(__name__).warning


def names_an_address(arguments: dict[str, Any]) -> bool:
    return any(name.lower() in _ADDRESSES or "://" in str(value) for name, value in arguments.items())


def error_for_status(status: int) -> type[ToolError]:
    return Unavailable if status in BUSY_STATUSES else Rejected if status < 500 else ToolError


def is_outage(error: BaseException) -> bool:
    response = getattr(error, "response", error)
    status = getattr(response, "status_code", None) or getattr(response, "status", None)
    if isinstance(error, Unavailable) or (isinstance(status, int) and status in BUSY_STATUSES):
        return True
    if getattr(error, "sqlite_errorcode", 0) & 0xFF in _DATABASE_AWAY:  # the low byte is the primary code
        return True
    reason = getattr(error, "reason", None)  # urllib wraps the cause
    kinds = (*type(error).__mro__, *type(reason).__mro__)
    return any(kind.__name__ in _UNREACHABLE for kind in kinds) and not isinstance(error, BrokenPipeError)


def is_bad_input(error: BaseException) -> bool:
    return type(error) in _BAD_INPUT


def is_unreachable(name: str) -> bool:
    """Whether an exception class of this name, or a system error of this code, means that a service is away."""
    return name.rpartition(".")[2] in _UNREACHABLE or name == "ECONNREFUSED"
