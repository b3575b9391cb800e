"""Gets a file's text: downloaded once if it is a URL, unzipped, and decoded."""

import gzip
import hashlib
import itertools
import logging
import re
import tempfile
import zlib
from pathlib import Path
from typing import Any

import chardet
import platformdirs

from toolrl.errors import InputError, describe
from toolrl.settings import is_url
from toolrl.tasks.records import LARGEST_ROW

LARGEST_FILE = 4 * 10**9
_LONGEST_LINE = 6 * LARGEST_ROW  # JSON may spell a character in six bytes
_BLOCK = 2**20
_GZIP = b"\x1f\x8b"
_FENCE = re.compile(r"^```\w*[ \t,;]*(?=\r?$)", re.MULTILINE)
_LINES_ABOVE_A_FENCE = 5
_DETECTION: dict[str, Any] = {"encoding_era": chardet.EncodingEra.MODERN_WEB, "prefer_superset": True}
detected: dict[Path, str] = {}
"""The encoding that each file was found to have, for the dry run to report."""


def _check_size(path: Path, in_lines: bool) -> None:
    """Nothing is kept, as a small gzip file can hold more than memory does."""
    with path.open("rb") as file:
        packed = file.read(len(_GZIP)) == _GZIP
    size, line = 0 if packed else path.stat().st_size, 0
    with gzip.open(path) if packed else path.open("rb") as stream:
        in_lines = in_lines and not stream.peek(1).startswith(b"[")  # a JSON list, whatever the file's name
        while size <= LARGEST_FILE and (block := stream.read(_BLOCK)):
            size += len(block) * packed
            line = 0 if b"\n" in block or b"\r" in block else line + len(block)
            if in_lines and line > _LONGEST_LINE:
                raise InputError(f"{path.name}: a row is over {LARGEST_ROW:,} characters. Shorten or remove it.")
    if size > LARGEST_FILE:
        raise InputError(f"{path.name} holds over {LARGEST_FILE / 1e9:g} GB. Split it, or drop the unused columns.")


def read_text(path: Path, encoding: str | None = None, in_lines: bool = False) -> str:
    """A file `in_lines` has a row on each, so a line that is too long can be refused before it is read."""
    try:
        if path.is_file():  # a pipe can be read only once
            _check_size(path, in_lines)
        data = path.read_bytes()
        if data.startswith(_GZIP):
            data = gzip.decompress(data)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path}: can't be read: {describe(error)}") from error
    if data.startswith(b"PK\x03\x04"):
        raise InputError(f"{path.name} is a zip archive or an Excel workbook. If it is a workbook, name it .xlsx.")
    if encoding is None:
        encoding = chardet.detect(data, max_bytes=len(data) + 1, **_DETECTION)["encoding"] or "utf-8"
        detected[path] = "ascii" if data.isascii() and b"\0" not in data else encoding
    logging.getLogger(__name__).info("%s is read as %s", path, encoding)
    try:
        return data.decode(encoding).removeprefix("\ufeff")
    except LookupError:
        raise InputError(f"{path.name}: there is no encoding called `{encoding}`.") from None
    except UnicodeError as error:
        line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise InputError(
            f"{path.name}, line {line}: the text is not valid {encoding}. Save the file as UTF-8, or set `encoding`."
        ) from None


def unfenced(text: str) -> str:
    """Rows copied from a chat, without their Markdown fence or the words around it. Lines keep their numbers."""
    fences = list(itertools.islice(_FENCE.finditer(text), 3)) if "```" in text else []
    if (
        len(fences) == 2
        and '"' not in (before := text[: fences[0].end()])
        and before.count("\n") < _LINES_ABOVE_A_FENCE
    ):
        return "\n" * before.count("\n") + text[fences[0].end() : fences[1].start()]
    return text[: fences[0].start()] if len(fences) == 1 and not text[fences[0].end() :].strip() else text


def local_copy(location: str, refresh: bool = False) -> Path:
    if not is_url(location):
        return Path(location)
    folder = platformdirs.user_cache_path("toolrl") / hashlib.sha256(location.encode()).hexdigest()[:16]
    path = folder / (re.split("[?#]", location)[0].rpartition("/")[2] or "data")
    if refresh or not path.exists():
        _download(location, path)
    return path


def _download(url: str, path: Path) -> None:
    import httpx

    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with (
            httpx.stream("GET", url, follow_redirects=True, timeout=30) as response,
            tempfile.TemporaryDirectory(dir=path.parent) as scratch,
        ):
            if not response.is_success:
                raise httpx.HTTPError(f"status {response.status_code}")
            partial = Path(scratch) / path.name
            with partial.open("wb") as file:
                file.writelines(response.iter_bytes())
            partial.replace(path)
    except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
        raise InputError(
            f"Could not download {url} ({describe(error)}).\n"
            "Fetch it another way and point the recipe at your copy, as in --set env.tasks.path=FILE."
        ) from error
