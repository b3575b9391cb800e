"""`--min` and `--max`: the figures that a result must reach."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from toolrl.errors import InputError, suggest
from toolrl.evaluation.evaluate import HANDICAPS
from toolrl.evaluation.intervals import Estimate
from toolrl.evaluation.metrics import METRICS

# Accuracy leaves unscored episodes out, so without this a broken grader could pass.
_MOST_UNSCORED = 0.05


@dataclass(frozen=True)
class Bound:
    metric: str
    end: str
    """`mean`, or the interval's `low` or `high`."""
    value: float
    is_minimum: bool

    @classmethod
    def parse(cls, text: str, is_minimum: bool) -> "Bound":
        flag = f"--{'min' if is_minimum else 'max'} {text}"
        match = re.fullmatch(r"\s*([\w@^]+)(?:\.(mean|low|high))?\s*=\s*(-?\d*\.?\d+)(%?)\s*", text)
        if not match:
            raise InputError(f"{flag}: expected a metric and a number, as in accuracy=0.9 or accuracy.low=0.8")
        name, value = match[1], float(match[3]) / (100 if match[4] else 1)
        known = [*METRICS, *HANDICAPS.values(), "difference"]
        if name not in known and not re.fullmatch(r"pass[@^]\d+", name):
            raise InputError(f"{flag}: there is no metric `{name}`. {suggest(name, known)}")
        if value > 1 and (name not in METRICS or METRICS[name].is_share):
            raise InputError(f"{flag}: `{name}` is a share, from 0 to 1.")
        return cls(name, match[2] or "mean", value, is_minimum)

    def missed(self, metrics: dict[str, Estimate]) -> str | None:
        if self.metric not in metrics and not (self.metric in METRICS and METRICS[self.metric].only_if_seen):
            return f"{self.metric} was not measured"
        found = getattr(metrics[self.metric], self.end) if self.metric in metrics else 0.0
        if math.isclose(found, self.value) or (found > self.value) == self.is_minimum:
            return None
        name = self.metric if self.end == "mean" else f"{self.metric}.{self.end}"
        return f"{name} is {found:.4g}, {'under' if self.is_minimum else 'over'} {self.value:g}"


def read_bounds(minimums: Sequence[str], maximums: Sequence[str]) -> list[Bound]:
    bounds = [*(Bound.parse(text, True) for text in minimums), *(Bound.parse(text, False) for text in maximums)]
    if bounds and not any(bound.metric == "unscored_rate" for bound in bounds):
        bounds.append(Bound("unscored_rate", "mean", _MOST_UNSCORED, False))
    return bounds
