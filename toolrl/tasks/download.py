"""Fetches a data file that a recipe names by URL, once."""

import hashlib
import os
import re
import tempfile
from pathlib import Path

from toolrl.errors import InputError, describe
from toolrl.settings import is_url


def local_copy(location: str) -> Path:
    if not is_url(location):
        return Path(location)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "toolrl"
    path = (
        cache
        / hashlib.sha256(location.encode()).hexdigest()[:16]
        / (re.split("[?#]", location)[0].rpartition("/")[2] or "data")
    )
    if not path.exists():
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
