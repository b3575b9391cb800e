"""Gives about one in 64 of the `search` recipe's questions a reference, as for a user who has only a few."""

import zlib
from typing import Any


def convert(row: dict[str, Any]) -> dict[str, Any]:
    is_solved = zlib.crc32(row["question"].encode()) % 64 == 0
    return row | {"reference": [{"name": "search", "arguments": {"query": row["question"]}}] if is_solved else None}
