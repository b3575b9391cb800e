"""How a merge is to be made, and what came of it."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from toolrl.errors import InputError, suggest

METHODS = ("average", "task_arithmetic", "ties", "dare", "distill")
Scale = float | Literal["auto"]
OVERLAPPING = 0.05  # a cosine that unrelated updates don't reach


@dataclass(frozen=True)
class Method:
    """A way to merge, with its settings."""

    name: str = "average"
    density: float = 0.5  # The share of each update that `ties` and `dare` keep.
    seed: int = 0
    scale: float = 1.0  # Multiplies what the merge adds to its base.

    def __post_init__(self) -> None:
        if self.name not in METHODS:
            raise InputError(f"There is no merge method `{self.name}`. {suggest(self.name, METHODS)}")
        if not 0 < self.density <= 1:
            raise InputError(f"The density is a share, above 0 and at most 1, not {self.density}.")
        if not 0 < self.scale < math.inf:
            raise InputError(f"The scale is `auto` or a number above 0, not {self.scale}.")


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
    scale: float = 1.0

    @property
    def warning(self) -> str | None:
        """Where the updates overlap, no weights suit both the part that they share and the part that is their own."""
        worst = max(self.orthogonality, key=lambda pair: abs(pair["cosine"] or 0), default=None)
        if worst is None or abs(worst["cosine"] or 0) < OVERLAPPING:
            return None
        harm = "counts what they share several times, which can leave a model that does nothing"
        harm = "dilutes what is each one's own, which can lose a skill" if self.method == "average" else harm
        relation = "overlap"
        if worst["cosine"] < 0:
            relation, harm = "conflict", "lets them cancel in part, which can lose a skill"
        return (
            f"The updates of {' and '.join(worst['models'])} {relation}, with a cosine of {worst['cosine']:.2f}. "
            f"`{self.method}` then {harm}. Evaluate the merge, or use --scale auto or --method distill."
        )

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"path": str(self.path)}
