"""Files and folders that get their names only when they are whole, so a crash leaves none half written."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from toolrl.errors import InputError, describe

PARTIAL = ".partial-"


def read_json(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        return {**json.loads(path.read_bytes())} if path.is_file() else {}
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is damaged: {describe(error)}") from None


def write_atomically(path: Path, text: str) -> None:
    partial = path.with_name(PARTIAL + path.name)
    try:
        partial.write_text(text, encoding="utf-8")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def require_free(path: Path) -> None:
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"{path} is not an empty folder. Choose another --out.")


@contextlib.contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """A folder to fill, which gets its name only when it is complete and on the disk. Nothing is overwritten."""
    require_free(path)
    path = path.resolve()
    partial = path.with_name(PARTIAL + path.name)
    try:
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
    except (PermissionError, NotADirectoryError, FileExistsError) as error:
        raise InputError(f"Can't write to {path}: {error.strerror}.") from error
    try:
        yield partial
        flush(*partial.rglob("*"))
        partial.replace(path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def flush(*paths: Path) -> None:
    for path in filter(Path.is_file, paths):
        with path.open("rb") as file:
            os.fsync(file.fileno())
