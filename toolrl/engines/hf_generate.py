"""Samples with transformers' own `generate`, for models that tree attention doesn't fit."""

from typing import Any

import torch
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from toolrl.engines.base import Completion, GenerationRequest
from toolrl.engines.batching import draw, uniforms_for
from toolrl.engines.inspection import InspectingEngine
from toolrl.modeling.fast_path import fast_path
from toolrl.modeling.hardware import computing_in

# A model's own generation settings would otherwise reshape the distribution.
_UNSHAPED = {
    "do_sample": False,
    "num_beams": 1,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "use_cache": True,
}


class _Batch:
    """Draws each token itself, and leaves `generate` no other to pick."""

    def __init__(self, requests: list[GenerationRequest]) -> None:
        self.requests = requests
        self.drawn: list[list[tuple[int, float]]] = [[] for _ in requests]
        self._uniforms = [uniforms_for(request) for request in requests]

    def stopped(self, row: int) -> bool:
        return bool(self.drawn[row]) and self.drawn[row][-1][0] in self.requests[row].stop_ids

    def _ended(self, row: int) -> bool:
        return self.stopped(row) or len(self.drawn[row]) == self.requests[row].max_tokens

    def choose(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        chosen = torch.zeros_like(scores)
        for row, (request, drawn) in enumerate(zip(self.requests, self.drawn, strict=True)):
            if not self._ended(row):
                uniform = self._uniforms[row][len(drawn)]
                drawn += draw(scores[row : row + 1], request, [[uniform]])[0]
            chosen[row, drawn[-1][0]] = 1
        return chosen

    def ended(self, input_ids: torch.Tensor, scores: torch.Tensor, **others: Any) -> torch.Tensor:
        return torch.tensor([self._ended(row) for row in range(len(self.requests))], device=input_ids.device)


class HFGenerateEngine(InspectingEngine):
    """Samples each batch to its end, padded, with no cache from one turn to the next."""

    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self._model, self._dtype, self.note = model, dtype, fast_path(model).note
        self._requests: dict[int, GenerationRequest] = {}

    def load_weights(self, model: Any, version: int) -> None:
        self._model = model
        self._start_version(version)

    def _admit(self, request: GenerationRequest) -> None:
        self._requests[request.episode] = request

    def _forget(self, episode: int) -> None:
        self._requests.pop(episode, None)

    def _last_states(self, sequences: list[tuple[list[int], int]]) -> list[torch.Tensor]:
        decoder, device = self._model.eval().get_decoder(), self._model.device
        with computing_in(self._dtype, device):
            return [
                decoder(torch.tensor([ids], device=device)).last_hidden_state[0, -count:] for ids, count in sequences
            ]

    def _last_logits(self, ids: list[int], count: int) -> torch.Tensor:
        with computing_in(self._dtype, self._model.device):
            return self._model.eval()(torch.tensor([ids], device=self._model.device)).logits[0, -count:]

    def _step(self) -> dict[int, Completion]:
        batch, self._requests = _Batch(list(self._requests.values())), {}
        prompts = [request.prompt_ids for request in batch.requests]
        width, device = max(map(len, prompts)), self._model.device
        cap = max(request.max_tokens for request in batch.requests)
        stop = min(batch.requests[0].stop_ids)
        settings = GenerationConfig(max_new_tokens=cap, pad_token_id=stop, eos_token_id=stop, **_UNSHAPED)
        settings.use_cache = True  # a checkpoint may have been saved with it off
        present = [[0] * (width - len(ids)) + [1] * len(ids) for ids in prompts]
        with computing_in(self._dtype, device):
            self._model.eval().generate(
                input_ids=torch.tensor([[stop] * (width - len(ids)) + ids for ids in prompts], device=device),
                attention_mask=torch.tensor(present, device=device),
                generation_config=settings,
                logits_processor=LogitsProcessorList([batch.choose]),
                stopping_criteria=StoppingCriteriaList([batch.ended]),
            )
        return {
            request.episode: Completion([t for t, _ in drawn], [p for _, p in drawn], batch.stopped(row), self.version)
            for row, (request, drawn) in enumerate(zip(batch.requests, batch.drawn, strict=True))
        }
