"""How a tool's return value reads to the model."""

import dataclasses
import json
from typing import Any

LONGEST_RESULT = 1_000_000


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    if hasattr(value, "tolist"):
        return value.tolist()
    return sorted(value, key=str) if isinstance(value, set | frozenset) else str(value)


def as_text(value: Any) -> str:
    if not isinstance(value, str):
        try:
            value = json.dumps(value, ensure_ascii=False, default=_plain)
        except (TypeError, ValueError):  # keys that JSON lacks, or a cycle
            value = repr(value)
    return value[:LONGEST_RESULT]
