"""What a finished run gives back."""

from dataclasses import dataclass
from pathlib import Path

from toolrl.evaluation.evaluate import Evaluation


@dataclass(frozen=True)
class TrainResult:
    """A run's folder, and its evaluations."""

    run: Path
    before: Evaluation
    after: Evaluation
    seconds: float
    best_step: int | None = None
    """With `eval.every`: the step whose model is in the run's `best/`."""
    warm_start: Evaluation | None = None
    """With `warm_start`: the evaluation between the two stages."""
