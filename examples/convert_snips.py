"""Turns a split of SNIPS into function-calling tasks for the tools in snips_tools.py.

    python examples/convert_snips.py JointBERT/data/snips/train > snips-train.jsonl

The sentences are by crowd workers for Snips (CC0). The split is that of github.com/monologg/JointBERT (Apache 2.0).
"""

import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def snake_case(name: str) -> str:
    return re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower()


def arguments(words: list[str], tags: list[str]) -> dict[str, str]:
    """In the sentence's order. The few slots that come twice are joined by a comma."""
    found: dict[str, str] = {}
    for word, tag in zip(words, tags, strict=True):
        if tag != "O":
            name, gap = snake_case(tag[2:]), ", " if tag.startswith("B") else " "
            found[name] = f"{found[name]}{gap}{word}" if name in found else word
    return found


def tasks(folder: Path) -> Iterator[dict[str, Any]]:
    files = ((folder / name).read_text(encoding="utf-8").splitlines() for name in ("seq.in", "seq.out", "label"))
    for sentence, tags, intent in zip(*files, strict=True):
        call = {"name": snake_case(intent.strip()), "arguments": arguments(sentence.split(), tags.split())}
        yield {"prompt": " ".join(sentence.split()), "calls": [call]}


if __name__ == "__main__":
    for task in tasks(Path(sys.argv[1])):
        print(json.dumps(task, ensure_ascii=False))
