"""Samples with the trainer's own transformers model, computing each distinct prefix once."""

import functools
import heapq
import itertools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from toolrl.engines.base import Completion, GenerationRequest, default_max_batch
from toolrl.engines.batching import BatchingEngine, draw, uniforms_for
from toolrl.engines.local.ngram import NgramProposer, as_text
from toolrl.modeling.fused import InferenceModel, for_inference
from toolrl.modeling.prefix_tree import Branch
from toolrl.modeling.tree_attention import TreeAttention

_HEAD_ROWS = 128
# What a forward pass costs before its first token, in tokens. It decides how bold a guess is worth making.
_PASS_COST = {"cpu": 40, "accelerator": 1000}
_TOKENS_A_PASS = {"cpu": 512, "accelerator": 8192}


@dataclass
class _Sequence:
    """A request that is being decoded."""

    request: GenerationRequest
    prompt: str
    uniforms: list[float]
    path: list[int] = field(default_factory=list)
    """The cache slot of each token that has been looked up, the draft's included."""
    output: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    draft: list[int] = field(default_factory=list)

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.output)

    @property
    def stopped(self) -> bool:
        return bool(self.output) and self.output[-1] in self.request.stop_ids

    @property
    def ended(self) -> bool:
        return self.stopped or len(self.output) == self.request.max_tokens


class LocalEngine(BatchingEngine):
    """Decodes all requests over one prefix tree, with a shared KV cache and speculative drafts."""

    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype
        self._kind = "cpu" if model.device.type == "cpu" else "accelerator"
        self.max_batch = default_max_batch(self._kind != "cpu")
        self._sequences: dict[int, _Sequence] = {}
        self._paths: dict[int, list[int]] = {}
        self._inference: InferenceModel | None = None
        self._cache, self._proposer = KVCache(), NgramProposer()
        self._model = model
        self.computed_tokens = 0

    def load_weights(self, model: Any, version: int) -> None:
        if version != self.version or model is not self._model:
            self.sleep()
        self._model, self._cache, self._proposer = model, KVCache(), NgramProposer()
        self._start_version(version)

    def sleep(self) -> None:
        if self._inference is not None:
            self._inference.restore()
        self._inference, self._cache, self._proposer = None, KVCache(), NgramProposer()

    def close(self) -> None:
        self.sleep()

    def _admit(self, request: GenerationRequest) -> None:
        self._sequences[request.episode] = _Sequence(request, as_text(request.prompt_ids), uniforms_for(request))

    def _forget(self, episode: int) -> None:
        self._sequences.pop(episode, None)
        self._paths.pop(episode, None)

    @torch.inference_mode()
    def _step(self) -> dict[int, Completion]:
        if self._inference is None:
            self._inference = for_inference(self._model.eval(), self._dtype)
        sequences = list(self._sequences.values())
        self._cache.make_room(self._paths.values())
        self._draft(sequences)
        self._compute(sequences)
        drawn = self._draw(sequences)
        for sequence in sequences:
            self._accept(sequence, drawn[sequence.request.episode])
        ended = [self._sequences.pop(sequence.request.episode) for sequence in sequences if sequence.ended]
        return {
            sequence.request.episode: Completion(sequence.output, sequence.logprobs, sequence.stopped, self.version)
            for sequence in ended
        }

    def _draft(self, sequences: list[_Sequence]) -> None:
        """A right guess saves its share of a pass, and a wrong one wastes a token."""
        distinct = len({(sequence.prompt, tuple(sequence.output)) for sequence in sequences})
        least_chance = 1 / (1 + _PASS_COST[self._kind] / distinct)
        for sequence in sequences:
            request = sequence.request
            room = request.max_tokens - len(sequence.output) - 1
            draft = self._proposer.propose(sequence.prompt, as_text(sequence.output), request.hints, room, least_chance)
            sequence.draft = list(itertools.takewhile(lambda token: token not in request.stop_ids, draft))  # noqa: B023

    def _compute(self, sequences: list[_Sequence]) -> None:
        """Give each sequence a node for every token, and run the model on the nodes that the cache lacks."""
        branches: list[Branch] = []
        tokens: list[int] = []
        for sequence in sequences:
            known = len(sequence.path)
            ahead = sequence.output[known - len(sequence.prompt) :] if known else sequence.request.prompt_ids
            new = 0
            for token in ahead + sequence.draft:
                slot, is_new = self._cache.child(sequence.path[-1] if sequence.path else ROOT, token)
                sequence.path.append(slot)
                if is_new:
                    tokens.append(token)
                    new += 1
                if len(tokens) == _TOKENS_A_PASS[self._kind]:
                    self._forward([*branches, Branch(sequence.path, len(tokens) - new, new)], tokens)
                    branches, tokens, new = [], [], 0
            if new:
                branches.append(Branch(sequence.path, len(tokens) - new, new))
            self._paths[sequence.request.episode] = sequence.path
        if tokens:
            self._forward(branches, tokens)

    def _forward(self, branches: list[Branch], tokens: list[int]) -> None:
        device = self._model.device
        slots = torch.tensor([slot for branch in branches for slot in branch.path[-branch.new :]], device=device)
        positions = [n for branch in branches for n in range(len(branch.path) - branch.new, len(branch.path))]
        tree = TreeAttention(branches, device, functools.partial(self._update_kv_cache, slots))
        assert self._inference is not None
        self._cache.write("hidden", slots, self._inference.hidden(tree, tokens, positions))
        self.computed_tokens += len(tokens)

    def _update_kv_cache(
        self, slots: torch.Tensor, layer: int, key: torch.Tensor, value: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return self._cache.write(("key", layer), slots, key), self._cache.write(("value", layer), slots, value)

    def _draw(self, sequences: list[_Sequence]) -> dict[int, list[tuple[int, float]]]:
        """For each sequence, the token after its last one and after each of its draft's."""
        assert self._inference is not None
        askers: dict[float, dict[int, list[tuple[_Sequence, int]]]] = defaultdict(lambda: defaultdict(list))
        for sequence in sequences:
            for offset, slot in enumerate(sequence.path[sequence.length - 1 :]):
                askers[sequence.request.temperature][slot].append((sequence, offset))
        drawn = {sequence.request.episode: [(0, 0.0)] * (len(sequence.draft) + 1) for sequence in sequences}
        for temperature, by_slot in askers.items():
            slots = list(by_slot)
            for start in range(0, len(slots), _HEAD_ROWS):
                some = slots[start : start + _HEAD_ROWS]
                logits = self._inference.head(self._cache.read("hidden", some))
                uniforms = [
                    [sequence.uniforms[len(sequence.output) + offset] for sequence, offset in by_slot[slot]]
                    for slot in some
                ]
                for slot, results in zip(some, draw(logits, temperature, uniforms), strict=True):
                    for (sequence, offset), result in zip(by_slot[slot], results, strict=False):
                        drawn[sequence.request.episode][offset] = result
        return drawn

    def _accept(self, sequence: _Sequence, drawn: list[tuple[int, float]]) -> None:
        """Keep draws up to and including the first that differs from the draft: the rest had the wrong context."""
        for (token, logprob), guess in zip(drawn, [*sequence.draft, None], strict=True):
            self._proposer.observe(sequence.prompt, as_text(sequence.output), sequence.request.hints, token)
            sequence.output.append(token)
            sequence.logprobs.append(logprob)
            if token != guess:
                break
        del sequence.path[sequence.length - 1 :]


ROOT = -1
_FIRST_SLOTS = 4096


class KVCache:
    """A trie of tokens, so that sequences and turns share whatever they have in common.

    Each node has a slot in preallocated tensors. When room runs out, those that no episode needs are freed.
    """

    def __init__(self) -> None:
        self._children: dict[tuple[int, int], int] = {}
        self._free: list[int] = []
        self._slots = 0
        self._stores: dict[object, torch.Tensor] = {}

    def child(self, parent: int, token: int) -> tuple[int, bool]:
        """The slot of a node, and whether it is new and so has yet to be computed."""
        slot = self._children.get((parent, token))
        if slot is not None:
            return slot, False
        if not self._free:
            self._grow()
        # Low slots first: untouched pages cost nothing.
        slot = self._children[parent, token] = heapq.heappop(self._free)
        return slot, True

    def make_room(self, live_paths: Iterable[list[int]]) -> None:
        if len(self._free) < self._slots // 4:
            live = set().union(*live_paths)
            self._children = {edge: slot for edge, slot in self._children.items() if slot in live}
            self._free = [slot for slot in range(self._slots) if slot not in live]
            if len(self._free) < self._slots // 3:  # or every step would sweep
                self._grow()

    def _grow(self) -> None:
        larger = max(_FIRST_SLOTS, self._slots * 3 // 2)
        self._free += range(self._slots, larger)
        self._slots = larger

    def write(self, name: object, slots: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        """Store one row of `values` in each slot. Returns the whole store."""
        store = self._stores.get(name)
        if store is None or len(store) < self._slots:
            larger = values.new_empty(self._slots, *values.shape[1:])
            if store is not None:
                larger[: len(store)] = store
            store = self._stores[name] = larger
        return store.index_copy_(0, slots, values)

    def read(self, name: object, slots: list[int]) -> torch.Tensor:
        return self._stores[name][slots]
