"""The two ways a command fails on purpose. Anything else is a bug and keeps its traceback."""

import difflib
import importlib
import logging
from collections.abc import Iterable
from types import ModuleType


class ToolrlError(Exception):
    """A failure whose message tells the user what to do."""

    exit_status = 1


class InputError(ToolrlError):
    """The recipe, data or command line is at fault."""

    exit_status = 2


class WorkError(ToolrlError):
    """The input was fine, but the work could not be finished."""


class OutageError(WorkError):
    """Something that the run depends on is away. The model is sound, so it is saved first."""


class ToolError(Exception):
    """A failed call. The model reads the message, and the episode goes on."""


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or lists them all."""
    choices = list(known)
    by_initials = [each for each in choices if len(word) > 1 and word == "".join(part[:1] for part in each.split("_"))]
    in_part = [each for each in choices if len(word) > 3 and (word in each or each in word.split("_"))]
    if close := by_initials or difflib.get_close_matches(word, choices, n=1) or in_part[: len(in_part) == 1]:
        return f"Did you mean `{close[0]}`?"
    return f"Choose from: {', '.join(choices)}." if choices else "There are none."


def install_hint(extra: str) -> str:
    return f'In your clone of toolrl, run: pip install ".[{extra}]"'


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to get it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(f"This recipe needs {module} ({error}). {install_hint(extra)}") from error


def describe(error: BaseException) -> str:
    """One line for the user. The traceback that it stands for goes to the debug log."""
    logging.getLogger(__name__).debug("An error was caught", exc_info=error)
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__
