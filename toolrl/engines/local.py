"""Samples with the trainer's own transformers model, computing each distinct prefix once."""

import functools
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch

from toolrl.engines.base import Request, Sample, default_max_batch
from toolrl.engines.cache import ROOT, TrieCache
from toolrl.engines.drafts import Drafts, as_text
from toolrl.engines.frozen import Frozen, freeze
from toolrl.engines.sampling import draw, uniforms_for
from toolrl.engines.stepped import SteppedEngine
from toolrl.engines.tree_attention import Branch, Tree

_HEAD_ROWS = 128
# What a forward pass costs before its first token, in tokens. It decides how bold a guess is worth making.
_PASS_COST = {"cpu": 40, "accelerator": 1000}
_TOKENS_A_PASS = {"cpu": 512, "accelerator": 8192}


@dataclass
class _Row:
    request: Request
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


class LocalEngine(SteppedEngine):
    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype
        self._kind = "cpu" if model.device.type == "cpu" else "accelerator"
        self.max_batch = default_max_batch(self._kind != "cpu")
        self._rows: dict[int, _Row] = {}
        self._paths: dict[int, list[int]] = {}
        self._frozen: Frozen | None = None
        self._cache, self._drafts = TrieCache(), Drafts()
        self._model = model
        self.computed_tokens = 0

    def sync(self, model: Any, version: int) -> None:
        if version != self.version or model is not self._model:
            self.rest()
        self._model, self._cache, self._drafts = model, TrieCache(), Drafts()
        self._start_version(version)

    def rest(self) -> None:
        if self._frozen is not None:
            self._frozen.thaw()
        self._frozen, self._cache, self._drafts = None, TrieCache(), Drafts()

    def close(self) -> None:
        self.rest()

    def _admit(self, request: Request) -> None:
        self._rows[request.episode] = _Row(request, as_text(request.prompt_ids), uniforms_for(request))

    def _forget(self, episode: int) -> None:
        self._rows.pop(episode, None)
        self._paths.pop(episode, None)

    @torch.inference_mode()
    def _step(self) -> dict[int, Sample]:
        if self._frozen is None:
            self._frozen = freeze(self._model.eval(), self._dtype)
        rows = list(self._rows.values())
        self._cache.make_room(self._paths.values())
        self._draft(rows)
        self._compute(rows)
        drawn = self._draw(rows)
        for row in rows:
            self._accept(row, drawn[row.request.episode])
        ended = [self._rows.pop(row.request.episode) for row in rows if row.ended]
        return {row.request.episode: Sample(row.output, row.logprobs, row.stopped, self.version) for row in ended}

    def _draft(self, rows: list[_Row]) -> None:
        """A right guess saves its share of a pass, and a wrong one wastes a token."""
        distinct = len({(row.prompt, tuple(row.output)) for row in rows})
        least_chance = 1 / (1 + _PASS_COST[self._kind] / distinct)
        for row in rows:
            request = row.request
            room = request.max_tokens - len(row.output) - 1
            draft = self._drafts.propose(row.prompt, as_text(row.output), request.hints, room, least_chance)
            row.draft = draft[: next((n for n, token in enumerate(draft) if token in request.stop_ids), len(draft))]

    def _compute(self, rows: list[_Row]) -> None:
        """Give each row a node for every token, and run the model on the nodes that the cache lacks."""
        branches: list[Branch] = []
        tokens: list[int] = []
        for row in rows:
            known = len(row.path)
            ahead = row.output[known - len(row.prompt) :] if known else row.request.prompt_ids
            new = 0
            for token in ahead + row.draft:
                slot, is_new = self._cache.child(row.path[-1] if row.path else ROOT, token)
                row.path.append(slot)
                if is_new:
                    tokens.append(token)
                    new += 1
                if len(tokens) == _TOKENS_A_PASS[self._kind]:
                    self._forward([*branches, Branch(row.path, len(tokens) - new, new)], tokens)
                    branches, tokens, new = [], [], 0
            if new:
                branches.append(Branch(row.path, len(tokens) - new, new))
            self._paths[row.request.episode] = row.path
        if tokens:
            self._forward(branches, tokens)

    def _forward(self, branches: list[Branch], tokens: list[int]) -> None:
        device = self._model.device
        slots = torch.tensor([slot for branch in branches for slot in branch.path[-branch.new :]], device=device)
        positions = [n for branch in branches for n in range(len(branch.path) - branch.new, len(branch.path))]
        tree = Tree(branches, device, functools.partial(self._remember, slots))
        assert self._frozen is not None
        self._cache.write("hidden", slots, self._frozen.hidden(tree, tokens, positions))
        self.computed_tokens += len(tokens)

    def _remember(
        self, slots: torch.Tensor, layer: int, key: torch.Tensor, value: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return self._cache.write(("key", layer), slots, key), self._cache.write(("value", layer), slots, value)

    def _draw(self, rows: list[_Row]) -> dict[int, list[tuple[int, float]]]:
        """For each row, the token after its last one and after each of its draft's."""
        assert self._frozen is not None
        askers: dict[float, dict[int, list[tuple[_Row, int]]]] = defaultdict(lambda: defaultdict(list))
        for row in rows:
            for offset, slot in enumerate(row.path[row.length - 1 :]):
                askers[row.request.temperature][slot].append((row, offset))
        drawn = {row.request.episode: [(0, 0.0)] * (len(row.draft) + 1) for row in rows}
        for temperature, by_slot in askers.items():
            slots = list(by_slot)
            for start in range(0, len(slots), _HEAD_ROWS):
                some = slots[start : start + _HEAD_ROWS]
                logits = self._frozen.head(self._cache.read("hidden", some))
                uniforms = [[row.uniforms[len(row.output) + offset] for row, offset in by_slot[slot]] for slot in some]
                for slot, results in zip(some, draw(logits, temperature, uniforms), strict=True):
                    for (row, offset), result in zip(by_slot[slot], results, strict=False):
                        drawn[row.request.episode][offset] = result
        return drawn

    def _accept(self, row: _Row, drawn: list[tuple[int, float]]) -> None:
        """Keep draws up to and including the first that differs from the draft: the rest had the wrong context."""
        for (token, logprob), guess in zip(drawn, [*row.draft, None], strict=True):
            self._drafts.observe(row.prompt, as_text(row.output), row.request.hints, token)
            row.output.append(token)
            row.logprobs.append(logprob)
            if token != guess:
                break
        del row.path[row.length - 1 :]
