"""Seeded sampling by inverse CDF. A request's seed alone fixes its draws, whatever else is in the batch."""

import random

import torch

from toolrl.engines.base import Request
from toolrl.errors import WorkError


def uniforms_for(request: Request) -> list[float]:
    rng = random.Random(request.seed)
    return [rng.random() for _ in range(request.max_tokens)]


def draw(logits: torch.Tensor, temperature: float, uniforms: list[list[float]]) -> list[list[tuple[int, float]]]:
    """For each row of logits, a token and its log-probability for each of that row's uniform numbers."""
    logits = logits.float()
    probabilities = (logits if temperature in (0, 1) else logits / temperature).softmax(-1)
    width = max(map(len, uniforms))
    if temperature == 0:
        tokens = logits.max(-1, keepdim=True).indices.expand(-1, width)
    else:
        cumulative = probabilities.cumsum(-1)
        padded = torch.tensor([row + [0.0] * (width - len(row)) for row in uniforms], device=logits.device)
        # Kept below the total, so that rounding can't land on a token of probability 0.
        targets = padded.clamp_(max=1 - 2**-23) * cumulative[:, -1:]
        tokens = torch.searchsorted(cumulative, targets, right=True).clamp_(max=logits.shape[-1] - 1)
    logprobs = probabilities.gather(1, tokens).log()
    if logprobs.isnan().any():
        raise WorkError("The model's output is NaN. If it was training, lower `train.learning_rate`.")
    return [list(zip(*row, strict=True)) for row in zip(tokens.tolist(), logprobs.tolist(), strict=True)]
