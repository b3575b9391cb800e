"""Samples with the trainer's own transformers model, computing each distinct prefix once."""

import itertools
from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import Any

import torch

from toolrl.engines.base import LOCAL_CACHE_PART, Completion, GenerationRequest, default_max_batch
from toolrl.engines.batching import draw, uniforms_for
from toolrl.engines.inspection import InspectingEngine
from toolrl.engines.local.kv_cache import ROOT, KVCache
from toolrl.engines.local.ngram import NgramProposer, as_text
from toolrl.modeling.forward_record import ForwardRecord
from toolrl.modeling.hardware import Hardware
from toolrl.modeling.inference import InferenceModel
from toolrl.modeling.prefix_tree import Branch, shared_length
from toolrl.modeling.shape import Shape
from toolrl.modeling.tiles import Bucket, GrowingPlan
from toolrl.modeling.tree_attention import TreeAttention

Rule = tuple[float, float, int | None, int | None]  # Requests with the same one are drawn together.
_HEAD_ROWS = 128
_INSPECTED_AT_ONCE = 32
_NO_EPISODE = -1
# What a forward pass costs before its first token, in tokens. It decides how bold a guess is worth making.
# A CPU's is set low, as only the longest sequence's guesses save a whole pass.
_PASS_COST = {"cpu": 16, "accelerator": 1000}
_TOKENS_A_PASS = {"cpu": 512, "accelerator": 8192}
# Planning a pass takes a GPU longer than computing it. On a CPU, the padding that a kept plan adds would cost more.
_KEEPS_PLANS = {"cpu": False, "accelerator": True}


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
    cached: int = 0  # How many of the prompt's tokens were in the cache already.

    @property
    def rule(self) -> Rule:
        request = self.request
        return request.temperature, request.top_p, request.banned, None if request.allowed is None else request.episode

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.output)

    @property
    def stopped(self) -> bool:
        return bool(self.output) and self.output[-1] in self.request.stop_ids

    @property
    def ended(self) -> bool:
        return self.stopped or len(self.output) == self.request.max_tokens


class LocalEngine(InspectingEngine):
    """Decodes all requests over one prefix tree, with a shared KV cache and speculative drafts."""

    def __init__(self, model: Any, dtype: torch.dtype, cache_bytes: int | None = None) -> None:
        super().__init__()
        cache_bytes = cache_bytes or Hardware(model.device, dtype).free_memory // LOCAL_CACHE_PART
        self._dtype, self._slots = dtype, cache_bytes // Shape.of(model.config).cached_bytes(dtype.itemsize)
        self._kind = "cpu" if model.device.type == "cpu" else "accelerator"
        self.max_batch = default_max_batch(model.device.type == "cuda")
        self._sequences: dict[int, _Sequence] = {}
        self._queue: dict[int, _Sequence] = {}  # Those that wait for room in the cache.
        self._paths: dict[int, list[int]] = {}
        self._ended_paths: deque[list[int]] = deque(maxlen=0)
        self._inference: InferenceModel | None = None
        self._record: ForwardRecord | None = None
        self._plan: GrowingPlan | None = None
        self._cache, self._proposer = KVCache(self._slots), NgramProposer()
        self._expected: list[list[int]] = []
        self._model = model
        self.computed_tokens = self._reported = 0

    def load_weights(self, model: Any, version: int) -> None:
        if version != self.version or model is not self._model:
            self.sleep()
        self._model, self._cache, self._proposer = model, KVCache(self._slots), NgramProposer()
        self._expected = []
        self._reported = self.computed_tokens  # an evaluation's are no part of the next step
        self._start_version(version)

    def record_into(self, record: ForwardRecord) -> None:
        self.sleep()  # the record must see every node, and the layers are made to write to it
        self._record = record

    def expect(self, outputs: list[list[int]]) -> None:
        self._expected = outputs

    def start_afresh(self) -> None:
        if not (self._paths or self._sequences or self._queue or self._ended_paths):
            self._cache = KVCache(self._slots)
            self._proposer = NgramProposer(self._expected)
            if self._record:  # or the rounding of an attempt that an outage ended would reach the gradient
                self._record.clear()

    def sleep(self) -> None:
        if self._inference is not None:
            self._inference.restore()
        self._record = None
        self._inference, self._cache, self._proposer = None, KVCache(self._slots), NgramProposer()

    def close(self) -> None:
        self.sleep()

    def _admit(self, request: GenerationRequest) -> None:
        self._queue[request.episode] = _Sequence(request, as_text(request.prompt_ids), uniforms_for(request))

    def _forget(self, episode: int) -> None:
        self._sequences.pop(episode, None)
        self._queue.pop(episode, None)
        if path := self._paths.pop(episode, None):
            self._ended_paths.append(path)

    def keep_prompts(self, count: int) -> None:
        self._ended_paths = deque(maxlen=count)

    def _wake(self) -> InferenceModel:
        if self._inference is None:
            self._inference = InferenceModel(self._model.eval(), self._dtype, self._record)
        return self._inference

    def _last_states(self, sequences: list[tuple[list[int], int]]) -> list[torch.Tensor]:
        """What has just been sampled is still in the cache, and costs nothing."""
        self._wake()
        found = []
        for start in range(0, len(sequences), _INSPECTED_AT_ONCE):
            some = sequences[start : start + _INSPECTED_AT_ONCE]
            if not self._cache.make_room(0, list(self._paths.values()), list(self._ended_paths)):
                self._ended_paths.clear()
            lookups = [_Sequence(GenerationRequest(_NO_EPISODE, ids, 0, frozenset(), 0, 0), "", []) for ids, _ in some]
            self._compute(lookups)
            del self._paths[_NO_EPISODE]
            found += [self._cache.read("hidden", each.path[-n:]) for each, (_, n) in zip(lookups, some, strict=True)]
        return found

    def _last_logits(self, ids: list[int], count: int) -> torch.Tensor:
        return self._wake().head(self._last_states([(ids, count)])[0])

    @torch.inference_mode()
    def _step(self) -> dict[int, Completion]:
        self._wake()
        self._make_room()
        sequences = list(self._sequences.values())
        self._draft(sequences)
        self._compute(sequences)
        drawn = self._draw(sequences)
        for sequence in sequences:
            self._accept(sequence, drawn[sequence.request.episode])
        ended = [self._sequences.pop(sequence.request.episode) for sequence in sequences if sequence.ended]
        return {
            each.request.episode: Completion(each.output, each.logprobs, each.stopped, self.version, each.cached)
            for each in ended
        }

    def _make_room(self) -> None:
        """Start queued sequences while the running ones, at their longest, fit in two thirds of the cache."""
        reserved, incoming, last = 0, 0, list[int]()
        for episode, sequence in (self._sequences | self._queue).items() if self._queue else ():
            prompt, is_new = sequence.request.prompt_ids, episode in self._queue
            own = len(prompt) - shared_length(prompt, last)
            reserved, last = reserved + own + sequence.request.max_tokens, prompt
            if is_new and self._sequences and reserved > self._slots * 2 // 3:
                break
            if is_new:
                self._sequences[episode] = self._queue.pop(episode)
                incoming += min(own, max(0, len(prompt) - len(self._paths.get(episode, ()))))
        running = {episode: path for episode, path in self._paths.items() if episode in self._sequences}
        waiting = [path for episode, path in self._paths.items() if episode not in running]
        if not self._cache.make_room(incoming, list(running.values()), [*waiting, *self._ended_paths]):
            self._paths = running  # the others are computed again in their next turn
            self._ended_paths.clear()

    def metrics(self) -> dict[str, float]:
        count, self._reported = self.computed_tokens - self._reported, self.computed_tokens
        return {"tokens_decoded": count}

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
        stems = [len(each.path) for each in sequences]
        for sequence in sequences:
            known = len(sequence.path)
            ahead = sequence.output[known - len(sequence.prompt) :] if known else sequence.request.prompt_ids
            new = 0
            for token in ahead + sequence.draft:
                slot, is_new = self._cache.child(sequence.path[-1] if sequence.path else ROOT, token)
                sequence.path.append(slot)
                sequence.cached += not is_new and len(sequence.path) <= len(sequence.prompt)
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
            self._forward(branches, tokens, self._kept_buckets(sequences, stems, branches))

    def _kept_buckets(
        self, sequences: list[_Sequence], stems: list[int], branches: list[Branch]
    ) -> list[Bucket] | None:
        """None for a pass that computes a prompt."""
        if not (_KEEPS_PLANS[self._kind] and all(stems)):
            return None
        paths = [each.path for each in sequences]
        if self._plan is None or not self._plan.suits(paths):
            self._plan = GrowingPlan(paths, stems, self._model.device)
        return self._plan.buckets(branches)

    def _forward(self, branches: list[Branch], tokens: list[int], buckets: list[Bucket] | None = None) -> None:
        device = self._model.device
        slots = [slot for branch in branches for slot in branch.path[-branch.new :]]
        positions = [n for branch in branches for n in range(len(branch.path) - branch.new, len(branch.path))]
        self._cache.new_slots = torch.tensor(slots, device=device)
        tree = TreeAttention(branches, device, self._cache, buckets)
        assert self._inference is not None
        self._cache.extend("hidden", self._inference.hidden(tree, tokens, positions))
        self.computed_tokens += len(tokens)

    def _draw(self, sequences: list[_Sequence]) -> dict[int, list[tuple[int, float]]]:
        """For each sequence, the token after its last one and after each of its draft's."""
        assert self._inference is not None
        askers: dict[Rule, dict[int, list[tuple[_Sequence, int]]]] = defaultdict(lambda: defaultdict(list))
        for sequence in sequences:
            for offset, slot in enumerate(sequence.path[sequence.length - 1 :]):
                askers[sequence.rule][slot].append((sequence, offset))
        drawn = {sequence.request.episode: [(0, 0.0)] * (len(sequence.draft) + 1) for sequence in sequences}
        for by_slot in askers.values():
            slots = list(by_slot)
            rule = by_slot[slots[0]][0][0].request
            for start in range(0, len(slots), _HEAD_ROWS):
                some = slots[start : start + _HEAD_ROWS]
                logits = self._inference.head(self._cache.read("hidden", some))
                uniforms = [
                    [sequence.uniforms[len(sequence.output) + offset] for sequence, offset in by_slot[slot]]
                    for slot in some
                ]
                for slot, results in zip(some, draw(logits, rule, uniforms), strict=True):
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
