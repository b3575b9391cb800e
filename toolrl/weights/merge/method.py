"""How a merge is to be made, and what came of it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from toolrl.errors import InputError, suggest

METHODS = ("average", "task_arithmetic", "ties", "dare")


@dataclass(frozen=True)
class Method:
    """A way to merge, with its settings."""

    name: str = "average"
    density: float = 0.5  # The share of each update that `ties` and `dare` keep.
    seed: int = 0

    def __post_init__(self) -> None:
        if self.name not in METHODS:
            raise InputError(f"There is no merge method `{self.name}`. {suggest(self.name, METHODS)}")
        if not 0 < self.density <= 1:
            raise InputError(f"The density is a share, above 0 and at most 1, not {self.density}.")


@dataclass(frozen=True)
class Merge:
    """A merged model, and what it was made of."""

    path: Path
    method: str
    base: str | None
    models: dict[str, str]
    """Each one's folder or hub id, by a short name."""
    weights: list[float]
    orthogonality: list[dict[str, Any]]
    """For each two models: the cosine of their updates and their share of sign conflicts, in all and by layer."""

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"path": str(self.path)}
