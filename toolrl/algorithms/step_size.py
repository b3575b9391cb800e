"""`learning_rate: auto`: a trust region on how far one update may move the policy.

The same learning rate moves one model a hundred times as far as another, so no number is a safe default. The distance
is `update_kl`. It grows with the square of a step's size, which is what turns a measured KL into a better size.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

TARGET_KL = 0.02
MAX_KL = 0.08
_WIDEST = 10  # times those, for a model that has nothing to lose
_OF_THE_ENTROPY = 0.03
_LEAST_KL = 2e-4  # well above what rounding to bfloat16 adds
_TRIES = 4
# From one step to the next, as one batch's KL is noisy.
_MOST_SHRINKING = 0.7
_MOST_GROWTH = 2.0
_WARM_UP = 4
_COOLING = 0.35  # of the steps
_OF_THE_PEAK = 0.5  # the warm start's mean, as its rate falls linearly


def imitation_rate(peak_rate: float, imitation: float, steps_done: int) -> float:
    """The least rate of a step that imitates. A new call is far from the policy, so no trust region applies to it.

    It fades with the share of tasks that need help. Adam's first steps move every weight by the whole rate, so they
    take less.
    """
    return _OF_THE_PEAK * peak_rate * imitation * min(1.0, (steps_done + 1) / _WARM_UP)


def cooled(steps_done: int, last_step: int) -> float:
    """The share of its rate that a step takes. It falls at the run's end, or the last few batches would decide it."""
    return min(1.0, (last_step - steps_done) / (_COOLING * last_step))


def region_width(competence: float, entropy: float = math.inf) -> float:
    """The factor on `TARGET_KL` and `MAX_KL`.

    `competence` is the share of episodes that call a tool or are correct. A model that does neither has far to go, and
    may go faster. Most tokens of a call are certain, so a KL that is small for the mean token can overturn the few that
    choose. Those tokens dilute the `entropy` just as much, so the target is at most a share of that.
    """
    target = min(TARGET_KL, max(_LEAST_KL, _OF_THE_ENTROPY * entropy))
    return _WIDEST ** (1 - competence) * target / TARGET_KL


@dataclass
class TrustRegion:
    """`scale` is the share of the highest learning rate that the next update takes."""

    scale: float = 1.0

    def enforce(
        self, kl: float, resize: Callable[[float], float], width: float, may_grow: bool = True
    ) -> tuple[float, float]:
        """Takes an update that went too far back, to a share of itself. Returns the share kept, and its KL.

        `resize(share)` makes the update that share of what it first was, and measures it again.
        """
        share = 1.0
        tries = 0
        target = TARGET_KL * width
        while not kl <= MAX_KL * width and share:  # a NaN is too far as well
            tries += 1
            # Far out the KL grows more slowly than a square, so the first guess may not be enough.
            shrink = max(0.1, math.sqrt(target / kl)) if math.isfinite(kl) else 0.1
            self.scale *= shrink
            share = share * shrink if tries <= _TRIES else 0.0
            kl = resize(share)
        change = (target / kl) ** 0.25 if kl > 0 else _MOST_GROWTH
        self.scale = min(1.0, self.scale * min(max(change, _MOST_SHRINKING), _MOST_GROWTH if may_grow else 1.0))
        return share, kl
