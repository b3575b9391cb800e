"""Tasks that are only a seed, for environments that write their own opening."""

from collections.abc import Iterator
from typing import Any

_SEEDS_APART = 10**6  # so that sets of different sizes, with different seeds, share no task


def generate(count: int, seed: int, prompt: str = "") -> Iterator[dict[str, Any]]:
    for number in range(count):
        yield {"prompt": prompt, "seed": seed * max(count, _SEEDS_APART) + number}
