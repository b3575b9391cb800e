"""What an engine that runs a transformers model can tell beyond its samples: hidden states and log-probabilities."""

from abc import abstractmethod
from typing import Any

import torch
from numpy.typing import NDArray

from toolrl.engines.base import TokenLogprob
from toolrl.engines.batching import BatchingEngine


class InspectingEngine(BatchingEngine):
    """Its methods must be called on the loop that its requests come from, or while there are none."""

    can_inspect = True

    @abstractmethod
    def _last_states(self, sequences: list[tuple[list[int], int]]) -> list[torch.Tensor]:
        """For each sequence and count, the last hidden states of so many of its last tokens: (count, width)."""

    @abstractmethod
    def _last_logits(self, ids: list[int], count: int) -> torch.Tensor:
        """After each of its last `count` tokens: (count, vocabulary)."""

    @torch.inference_mode()
    def final_states(self, prompts: list[list[int]]) -> NDArray[Any]:
        return torch.cat(self._last_states([(ids, 1) for ids in prompts])).float().cpu().numpy()

    @torch.inference_mode()
    def token_logprobs(self, prompt_ids: list[int], output_ids: list[int], top: int = 0) -> list[TokenLogprob]:
        logprobs = self._last_logits(prompt_ids + output_ids[:-1], len(output_ids)).float().log_softmax(-1)
        own = logprobs[range(len(output_ids)), output_ids].tolist()
        values, tokens = (each.tolist() for each in logprobs.topk(top))
        likeliest = [list(zip(*row, strict=True)) for row in zip(tokens, values, strict=True)]
        return list(map(TokenLogprob, output_ids, own, likeliest))
