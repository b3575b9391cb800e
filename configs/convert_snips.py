"""Turns a split of SNIPS into function-calling tasks for the tools in snips_tools.py."""

import re
from collections.abc import Iterator
from typing import Any

from toolrl import local_copy


def snake_case(name: str) -> str:
    return re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower()


def arguments(words: list[str], tags: list[str]) -> dict[str, str]:
    """The few slots that come twice are joined by a comma."""
    found: dict[str, str] = {}
    for word, tag in zip(words, tags, strict=True):
        if tag != "O":
            name, gap = snake_case(tag[2:]), ", " if tag.startswith("B") else " "
            found[name] = f"{found[name]}{gap}{word}" if name in found else word
    return found


def _lines(location: str) -> list[str]:
    return local_copy(location).read_text(encoding="utf-8").splitlines()


def tasks(count: int, seed: int, folder: str, split: str) -> Iterator[dict[str, Any]]:
    """`folder` is a path or a URL. The few training sentences that the test split repeats are left out."""
    in_test = {" ".join(line.split()) for line in _lines(f"{folder}/test/seq.in")} if split == "train" else set()
    files = (_lines(f"{folder}/{split}/{name}") for name in ("seq.in", "seq.out", "label"))
    for sentence, tags, intent in zip(*files, strict=True):
        call = {"name": snake_case(intent.strip()), "arguments": arguments(sentence.split(), tags.split())}
        if (prompt := " ".join(sentence.split())) not in in_test:
            yield {"prompt": prompt, "calls": [call]}
