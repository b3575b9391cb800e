"""The kinds of loss that a token can carry. Every way of learning is one of them, with a weight on each token.

A step minimises the sum of its tokens' losses, divided by `TrainingBatch.total_tokens`. With π the policy's
probability of the token and w its weight:

    POLICY_GRADIENT   -w π / π_old, clipped and corrected for the sampler. w is the advantage. TRL computes it.
    IMITATION         -w log π, which is cross-entropy.

Distillation is the policy gradient with the teacher's log-probability less the sampler's added to w.

A new kind is a member here, a function in `TOKEN_LOSSES`, and a case of `token_losses` in `training/batch.py`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # the dry run builds batches without torch
    from torch import Tensor


class LossKind(IntEnum):
    """What a token's weight means."""

    POLICY_GRADIENT = 0
    IMITATION = 1


@dataclass(frozen=True)
class LossInputs:
    """A micro-batch's trained tokens. Each tensor is (rows, tokens), with a row's tokens at its left."""

    mask: "Tensor"  # False for padding.
    kinds: "Tensor"
    weights: "Tensor"
    logprobs: "Tensor"  # log π, which carries the gradient.
    entropies: "Tensor"
    sampler_logprobs: "Tensor"  # NaN where the token was not sampled in this context.
    versions: "Tensor"  # Of the weights that sampled each.

    def weights_of(self, kind: LossKind) -> "Tensor":
        """0 for padding, and for tokens of other kinds."""
        return self.weights * (self.kinds == kind)


def imitation_loss(inputs: LossInputs) -> "Tensor":
    return -inputs.weights_of(LossKind.IMITATION) * inputs.logprobs


TOKEN_LOSSES: list[Callable[[LossInputs], "Tensor"]] = [imitation_loss]
"""What the learner adds to TRL's loss. Each gives (rows, tokens)."""
