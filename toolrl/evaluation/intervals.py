"""95% intervals. The unit is the task: samples of one task are averaged first, as they are not independent."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

_Z = statistics.NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class Estimate:
    mean: float
    low: float
    high: float


def share_interval(values: Sequence[float]) -> Estimate:
    """Agresti and Coull's, which holds near 0 and 1. For values between the two it errs on the wide side."""
    count = len(values) + _Z**2
    centre = (math.fsum(values) + _Z**2 / 2) / count
    half = _Z * math.sqrt(centre * (1 - centre) / count)
    return Estimate(statistics.fmean(values), max(0.0, centre - half), min(1.0, centre + half))


def mean_interval(values: Sequence[float], floor: float = -math.inf) -> Estimate:
    """Student's. A single value gives no spread to go by, so its interval is a point."""
    from scipy.special import stdtrit

    mean = statistics.fmean(values)
    if len(values) < 2:
        return Estimate(mean, mean, mean)
    half = float(stdtrit(len(values) - 1, 0.975)) * statistics.stdev(values) / math.sqrt(len(values))
    return Estimate(mean, max(floor, mean - half), mean + half)


def difference_interval(differences: Sequence[float]) -> Estimate:
    """For paired shares. As Bonett and Price do, it adds one flip each way, so that it holds when few tasks flip."""
    padded = [*differences, 1.0, -1.0]
    centre, half = statistics.fmean(padded), _Z * statistics.pstdev(padded) / math.sqrt(len(padded))
    mean = statistics.fmean(differences)
    return Estimate(mean, max(-1.0, min(mean, centre - half)), min(1.0, max(mean, centre + half)))
