"""Tasks that are only a seed, for environments that write their own opening."""

from collections.abc import Iterator
from typing import Any


def generate(count: int, seed: int, prompt: str = "") -> Iterator[dict[str, Any]]:
    for number in range(count):
        yield {"prompt": prompt, "seed": seed * count + number}
