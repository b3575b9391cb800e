"""From logits to the log-probabilities of chosen tokens, without a float32 copy of all the logits."""

from typing import Any

import torch

_FITS_CPU_CACHE = 2**19


class _ChosenLogprobs(torch.autograd.Function):
    """Overwrites the logits with probabilities, and later those with the gradient."""

    @staticmethod
    def forward(
        ctx: Any, logits: torch.Tensor, rows: torch.Tensor, tokens: torch.Tensor, temperature: float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        chosen = logits[rows, tokens].float() / temperature
        height = max(1, _FITS_CPU_CACHE // logits.shape[1]) if logits.device.type == "cpu" else len(logits)
        normalisers, entropies = [], []
        probabilities = logits.detach()
        for block in probabilities.split(height):
            scaled = block.to(torch.float32, copy=True).div_(temperature)
            top = scaled.amax(-1, keepdim=True)
            weights = scaled.sub_(top).exp()
            total = weights.sum(-1, keepdim=True)
            block.copy_(weights.div_(total))
            normalisers.append(top + total.log())
            entropies.append(total.log() - weights.mul_(scaled).sum(-1, keepdim=True))
        logprobs, entropy = chosen - torch.cat(normalisers)[rows, 0], torch.cat(entropies)[rows, 0]
        ctx.save_for_backward(probabilities, rows, tokens, logprobs.clone())
        ctx.temperature = temperature
        ctx.mark_non_differentiable(entropy)
        return logprobs, entropy

    @staticmethod
    def backward(ctx: Any, wanted: torch.Tensor, _: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        gradient, rows, tokens, logprobs = ctx.saved_tensors
        wanted = wanted / ctx.temperature
        by_row = wanted.new_zeros(len(gradient)).index_add_(0, rows, wanted)
        gradient.mul_(-by_row[:, None].to(gradient.dtype))
        # A chosen token's entry is a difference such as 1 - 0.999, which needs float32.
        places, place_of = (rows * gradient.shape[1] + tokens).unique(return_inverse=True)
        exact = wanted.new_zeros(len(places)).index_put_((place_of,), -by_row[rows] * logprobs.exp())
        gradient.view(-1)[places] = exact.index_add_(0, place_of, wanted).to(gradient.dtype)
        return gradient, None, None, None


def token_logprobs(
    logits: torch.Tensor, rows: torch.Tensor, tokens: torch.Tensor, temperature: float, entropy_has_gradient: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """For each pair of a row and a token: its log-probability, and the row's entropy. The logits are used up."""
    if not entropy_has_gradient:
        return _ChosenLogprobs.apply(logits, rows, tokens, temperature)
    logprobs = (logits.float() / temperature).log_softmax(-1)
    return logprobs[rows, tokens], -(logprobs.exp() * logprobs).sum(-1)[rows]
