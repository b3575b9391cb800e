"""How long each phase of a run goes on: for a number of steps, or for its part of `train.minutes`."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from toolrl.distributed.process_group import ProcessGroup

_STEPS_AVERAGED = 50
_STEPS_RECALLED = 3  # few, as a run may resume on another machine
_VALIDATIONS = 8
_WORK_FOR_A_VALIDATION = 6
_SLIVER = 0.04  # of the budget


class Budget:
    """The clock of `train.minutes`. It runs only between `start` and `stop`, and every rank reads the first one's."""

    def __init__(self, minutes: float, lines: list[dict[str, Any]], ranks: ProcessGroup) -> None:
        """`lines` are the run's metrics so far, which say how much is spent."""
        self.seconds = 60 * minutes
        self._ranks = ranks
        self._before = max((line.get("seconds_spent", 0.0) for line in lines), default=0.0)
        self._since: float | None = None
        ends = [line["seconds_spent"] for line in lines if "seconds_spent" in line and "loss" in line]
        self.earlier_step_seconds = [end - start for start, end in itertools.pairwise(ends)]
        validations = [line for line in lines if "seconds/validation" in line]
        self.validation_seconds = validations[-1]["seconds/validation"] if validations else 0.0
        self.validated_at = validations[-1]["seconds_spent"] if validations else 0.0

    def start(self) -> None:
        self._since = time.monotonic()

    def stop(self) -> None:
        self._before = self.spent()
        self._since = None

    def spent(self) -> float:
        return self._ranks.broadcast(lambda: self._before + (time.monotonic() - self._since if self._since else 0.0))

    def metrics(self) -> dict[str, float]:
        spent = self.spent()
        return {"seconds_spent": spent, "seconds_left": max(0.0, self.seconds - spent)}

    def validation_is_due(self) -> bool:
        gap = max(self.seconds / _VALIDATIONS, _WORK_FOR_A_VALIDATION * self.validation_seconds)
        spent = self.spent()
        return spent - self.validated_at >= gap and self.seconds - spent >= gap / 2


@dataclass
class Phase:
    """The numbers of a phase's steps. Under a budget, `fit` hears before each which one is now expected to be last."""

    done: int
    most: int
    budget: Budget | None = None
    share: float = 1.0  # Of the budget, by which it ends, with its last validation.
    fit: Callable[[int], None] = lambda last: None

    def seconds_left(self) -> float:
        budget = self.budget
        return self.share * budget.seconds - budget.validation_seconds - budget.spent() if budget else math.inf

    def has_time(self) -> bool:
        """For more than a sliver of work, which could gain nothing that validation would see."""
        return self.budget is None or self.seconds_left() > _SLIVER * self.budget.seconds

    def __iter__(self) -> Iterator[int]:
        if self.budget is None:
            yield from range(self.done + 1, self.most + 1)
            return
        # Without these, a run that resumes near its end would take one step at the rate of its start.
        recalled = min(_STEPS_RECALLED, self.done - 1)
        times = self.budget.earlier_step_seconds[-recalled:] if recalled > 0 else []
        left = self.seconds_left()
        last = self.most
        while self.done < last:
            self.done += 1
            # The median leaves out the steps that also saved or validated.
            fitting = round(left / max(statistics.median(times[-_STEPS_AVERAGED:]), 1e-3)) if times else self.most
            last = self.done if left <= 0 else min(self.most, self.done - 1 + max(1, fitting))
            self.fit(last)
            yield self.done
            times.append(left - (left := self.seconds_left()))
