"""A run's `debug.log`: the libraries' warnings, and the traceback of every error, even one that the run survives."""

import contextlib
import importlib
import logging
import warnings
from collections.abc import Callable, Iterator
from logging.handlers import MemoryHandler, RotatingFileHandler
from pathlib import Path

from toolrl.runtime.secrets import Secrets

DEBUG_LOG = "debug.log"
_LARGEST_BYTES = 10**7  # a tool can fail in every episode
_LIBRARIES = ("transformers", "huggingface_hub", "datasets")  # each sets up its own logger when it is imported


class _Formatter(logging.Formatter):
    """Strikes out secrets, which a traceback can hold."""

    def format(self, record: logging.LogRecord) -> str:
        return Secrets().hide(super().format(record))


_FORMATTER = _Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s")


@contextlib.contextmanager
def logging_to(handler: logging.Handler) -> Iterator[None]:
    """Gives the handler toolrl's own records, and every library's warnings."""
    handler.setFormatter(_FORMATTER)
    for library in _LIBRARIES:
        importlib.import_module(library)
    with contextlib.ExitStack() as undo:
        for name in ("", "toolrl", "mcp", *_LIBRARIES):
            logger = logging.getLogger(name)
            undo.callback(logger.setLevel, logger.level)
            undo.callback(setattr, logger, "propagate", logger.propagate)
            for own in (each for each in logger.handlers if name in _LIBRARIES and each.formatter is not _FORMATTER):
                undo.callback(own.setLevel, own.level)
                own.setLevel(max(own.level, logger.level))  # so that the terminal shows no more than it did
            logger.setLevel(logging.DEBUG if name == "toolrl" else min(logger.getEffectiveLevel(), logging.WARNING))
            logger.propagate = False
            logger.addHandler(handler)
            undo.callback(logger.removeHandler, handler)
        undo.enter_context(warnings.catch_warnings())
        warnings.showwarning = lambda *given: logging.getLogger().warning(warnings.formatwarning(*given[:4]))
        yield


@contextlib.contextmanager
def debug_log() -> Iterator[Callable[[Path], None]]:
    """Gives the function that names the file. Records wait until then, as a refused run must leave no folder."""
    waiting = MemoryHandler(capacity=1)  # it passes each record on, once it has a target

    def open_file(path: Path) -> None:
        file = RotatingFileHandler(path, "a", _LARGEST_BYTES, 1, "utf-8", errors="backslashreplace")
        file.setFormatter(_FORMATTER)
        stack.callback(file.close)
        waiting.setTarget(file)
        waiting.flush()

    with contextlib.ExitStack() as stack, logging_to(waiting):
        try:
            yield open_file
        except BaseException:
            logging.getLogger(__name__).debug("The run has stopped", exc_info=True)
            raise
