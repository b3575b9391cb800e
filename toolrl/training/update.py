"""One optimizer step as a thing that can be measured, and made smaller afterwards."""

from typing import Any

import torch
from torch import Tensor

_LEAST_REST = 1e-6  # 1 - p is rounding below this


class Update:
    """Makes the optimizer's step, at `scale` times its learning rate."""

    def __init__(self, optimizer: Any, scale: float, resizable: bool) -> None:
        self._inner = getattr(optimizer, "optimizer", optimizer)
        self._share = 1.0
        rates = [group["lr"] for group in optimizer.param_groups]
        self._moved = [
            (weight, group, rate * scale)
            for group, rate in zip(optimizer.param_groups, rates, strict=True)
            for weight in group["params"]
            if weight.grad is not None
        ]
        # AdamW's step can be worked out again from its moments, which saves a copy of the weights.
        needs_copy = resizable and type(self._inner) is not torch.optim.AdamW
        self._before = {weight: weight.detach().clone() for weight, *_ in self._moved if needs_copy}
        for group in optimizer.param_groups:
            group["lr"] *= scale
        optimizer.step()
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = rate

    @torch.no_grad()
    def resize(self, share: float) -> None:
        """Put the weights where that share of the step would have."""
        for weight, group, rate in self._moved:
            if self._before:
                weight.lerp_(self._before[weight], 1 - share / self._share)
                continue
            state = self._inner.state[weight]
            (first, second) = group["betas"]
            decay = rate * group["weight_decay"]
            count = float(state["step"])
            spread = (state["exp_avg_sq"] / (1 - second**count)).sqrt_().add_(group["eps"])
            step = (state["exp_avg"] / spread).mul_(-rate / (1 - first**count))
            weight.sub_(step, alpha=self._share).mul_((1 - share * decay) / (1 - self._share * decay))
            weight.add_(step, alpha=share)
        self._share = share


def token_kl(old: Tensor, new: Tensor) -> Tensor:
    """KL(old ‖ new) of the choice between each token and all others, from its two log-probabilities. All are (tokens,).

    It is a lower bound of the KL over the vocabulary, and close to it where the model is sure, as it is in a call.
    Unlike the usual estimators it holds for an imitated token too, which the policy did not sample.
    """
    old_rest, new_rest = ((-each.expm1()).clamp(min=_LEAST_REST) for each in (old, new))
    return (old.exp() * (old - new) + old_rest * (old_rest / new_rest).log()).clamp(min=0)
