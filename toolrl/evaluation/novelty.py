"""How unlike a model's own tasks a request is, by the hidden state from which the model starts its answer.

That state tells off-topic text apart better than a mean over the request's words, or than nearest neighbours.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
_SHRINKAGE = 0.1  # towards a sphere, as there are about as many dimensions as requests
_FOLDS = 10


@dataclass(frozen=True)
class Novelty:
    """The Mahalanobis distance from some requests. It keeps their mean and spread, and none of them."""

    mean: Array  # (width,)
    axes: Array  # (directions, width), each scaled by how much nearer it is than a direction that no request took

    @classmethod
    def fit(cls, states: Array) -> "Novelty":
        """`states` is (requests, width)."""
        mean = states.mean(0)
        _, spreads, directions = np.linalg.svd((states - mean) / np.sqrt(len(states)), full_matrices=False)
        variances = spreads**2
        floor = _SHRINKAGE * variances.sum() / states.shape[1] + 1e-12
        return cls(mean, directions * np.sqrt(variances / (variances + floor))[:, None])

    def of(self, states: Array) -> Array:
        """Squared, and up to a factor that is the same for all."""
        offsets = states - self.mean
        return np.square(offsets).sum(-1) - np.square(offsets @ self.axes.T).sum(-1)


def novelty_when_unseen(states: Array, groups: list[int]) -> Array:
    """Each request's, from the requests of other groups. A request is always near to what was fitted on it."""
    folds = np.array(groups) % _FOLDS
    found = np.zeros(len(states))
    for fold in np.unique(folds):
        found[folds == fold] = Novelty.fit(states[folds != fold]).of(states[folds == fold])
    return found
