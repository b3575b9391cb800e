"""The forward pass of training: from rows of token ids to the log-probabilities of the tokens that carry loss."""

import functools
import types
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch.utils.checkpoint import checkpoint
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func
from trl.trainer.utils import add_fused_lm_head

from toolrl.modeling.flex_tree import FlexTreeAttention
from toolrl.modeling.fused_training import FusedModel
from toolrl.modeling.prefix_tree import PrefixTree
from toolrl.modeling.tree_attention import TreeAttention
from toolrl.modeling.tree_cache import PrefixCache
from toolrl.modeling.tree_pass import Head, tree_hidden

_LOGITS_AT_ONCE = 2**26
_FITS_CPU_CACHE = 2**19
_NO_LABEL = -100


class Row(Protocol):
    """Token ids, and the positions of those to score."""

    ids: list[int]
    trained: list[int]


class TokenScores(NamedTuple):
    """Each is (tokens,): the scored tokens of the first row, then those of the second, and so on."""

    logprobs: torch.Tensor
    entropies: torch.Tensor
    is_top1: torch.Tensor
    aux_loss: torch.Tensor | None = None
    """One number for the pass: a mixture of experts' load-balancing loss."""


@dataclass(frozen=True)
class Prefix:
    """Tokens that have had their forward pass. Their backward pass waits for all the micro-batches that use them."""

    length: int
    cache: PrefixCache
    hidden: torch.Tensor

    def backward(self) -> None:
        """Takes the summed gradient of all its users back through the prefix."""
        self.cache.backward(self.hidden)


@dataclass
class TokenScorer:
    """Scores rows in one pass: over their prefix tree if the model allows that, and else as a padded batch."""

    temperature: float
    uses_tree: bool
    entropy_has_gradient: bool
    recompute: bool  # Keep no logits for the backward pass.
    with_aux_loss: bool = False
    uses_flex: bool = False

    def attach(self, model: Any) -> None:
        """Scoring has to go through `forward`, or wrappers such as PEFT's, DDP's and FSDP's would be bypassed."""
        model = model.get_base_model() if hasattr(model, "peft_config") else model
        add_fused_lm_head(model, temperature=self.temperature, outputs=("log_probs", "entropy", "is_top1"))
        padded = model.forward

        @functools.wraps(type(model).forward)
        def forward(own: Any, *arguments: Any, run: Any = None, **keywords: Any) -> Any:
            return run(own) if run else padded(*arguments, **keywords)

        model.forward = types.MethodType(forward, model)

    def __call__(
        self, model: Any, rows: Sequence[Row], fused: FusedModel | None = None, prefix: Prefix | None = None
    ) -> TokenScores:
        """`rows` are sorted, and all start with `prefix`. `fused` stands in for the model's own layers."""
        if not self.uses_tree:
            return _score_padded(model, rows, **self._router_options)
        # `attach` has taught `forward` to call `run`.
        return TokenScores(*model(input_ids=None, run=functools.partial(self._score_tree, rows, fused, prefix)))

    def share(self, model: Any, ids: list[int], fused: FusedModel | None, parent: Prefix | None) -> Prefix:
        """Compute a prefix once, for several micro-batches to go on from."""
        tree, cache = _empty_tree_below(parent, shared=True)
        tree.add(ids)
        return Prefix(len(ids), cache, model(input_ids=None, run=lambda own: self._hidden(own, tree, cache, fused)[0]))

    @property
    def _router_options(self) -> dict[str, bool]:
        return {"output_router_logits": True} if self.with_aux_loss else {}

    def _score_tree(
        self, rows: Sequence[Row], fused: FusedModel | None, prefix: Prefix | None, model: Any
    ) -> tuple[torch.Tensor, ...]:
        # One node for each distinct prefix, which attends only to its own ancestors.
        (tree, cache) = _empty_tree_below(prefix)
        nodes = []
        for row in rows:
            path = tree.add(row.ids[:-1])  # nothing is predicted from the last token
            nodes += [path[position - 1] for position in row.trained]
        targets = [row.ids[position] for row in rows for position in row.trained]
        hidden, routers = self._hidden(model, tree, cache, fused, **self._router_options)
        scores = self._score_targets(hidden, Head(model, fused.head if fused else None), nodes, targets)
        if not routers:
            return scores
        chosen = model.config.get_text_config().num_experts_per_tok
        return *scores, load_balancing_loss_func(routers, routers[0].shape[-1], chosen)

    def _hidden(
        self, model: Any, tree: PrefixTree, cache: PrefixCache, fused: FusedModel | None, **options: Any
    ) -> tuple[torch.Tensor, Any]:
        """The last hidden state of every node, those of earlier passes included."""
        attention = (FlexTreeAttention if self.uses_flex else TreeAttention)(tree.branches, model.device, cache)
        decoder = fused.decoder if fused else None
        if fused and fused.record:
            fused.record.begin_reading(tree)
        hidden, routers = tree_hidden(model, attention, tree.tokens, tree.positions, decoder, **options)
        return cache.extend("hidden", hidden), routers

    def _score_targets(
        self, hidden: torch.Tensor, head: Head, nodes: list[int], targets: list[int]
    ) -> tuple[torch.Tensor, ...]:
        """`hidden` is (nodes, width), and node `nodes[n]` predicts `targets[n]`. The head runs once on each."""
        distinct, logit_index = torch.tensor(nodes, device=hidden.device).unique(return_inverse=True)
        tokens = torch.tensor(targets, device=hidden.device)

        def score(states: torch.Tensor, rows: torch.Tensor, wanted: torch.Tensor) -> tuple[torch.Tensor, ...]:
            return token_logprobs(head(states), rows, wanted, self.temperature, self.entropy_has_gradient)

        if self.recompute:
            score = functools.partial(checkpoint, score, use_reentrant=False)
        height = max(1, _LOGITS_AT_ONCE // head.vocabulary)
        logprobs, entropies = (hidden.new_zeros(len(tokens), dtype=torch.float32) for _ in range(2))
        is_top1 = torch.zeros_like(tokens, dtype=torch.bool)
        for number, states in enumerate(hidden[distinct].split(height)):
            here = (logit_index // height == number).nonzero()[:, 0]
            logprobs[here], entropies[here], is_top1[here] = score(states, logit_index[here] % height, tokens[here])
        return logprobs, entropies, is_top1


def _empty_tree_below(prefix: Prefix | None, shared: bool = False) -> tuple[PrefixTree, PrefixCache]:
    return PrefixTree(prefix.length if prefix else 0), PrefixCache(prefix.cache if prefix else None, shared)


def _score_padded(model: Any, rows: Sequence[Row], **options: Any) -> TokenScores:
    """transformers' own pass, with TRL's chunked head."""
    device = next(model.parameters()).device
    width = max(len(row.ids) for row in rows)
    ids = torch.tensor([row.ids + [0] * (width - len(row.ids)) for row in rows], device=device)
    present = torch.arange(width, device=device) < torch.tensor([[len(row.ids)] for row in rows], device=device)
    scored = torch.zeros_like(present)
    scored[[n for n, row in enumerate(rows) for _ in row.trained], [p for row in rows for p in row.trained]] = True
    labels = ids.masked_fill(~scored, _NO_LABEL)
    found = model(input_ids=ids, attention_mask=present.long(), labels=labels, fused_lm_head=True, **options)
    logprobs, entropies, is_top1 = (each[scored[:, 1:]] for each in (found.log_probs, found.entropy, found.is_top1))
    return TokenScores(logprobs, entropies, is_top1.bool(), found.aux_loss)


class _ChosenLogprobs(torch.autograd.Function):
    """Overwrites the logits with probabilities, and later those with the gradient."""

    @staticmethod
    def forward(
        ctx: Any, logits: torch.Tensor, rows: torch.Tensor, tokens: torch.Tensor, temperature: float
    ) -> tuple[torch.Tensor, ...]:
        chosen = logits[rows, tokens].float() / temperature
        height = max(1, _FITS_CPU_CACHE // logits.shape[1]) if logits.device.type == "cpu" else len(logits)
        tops = []
        normalisers = []
        entropies = []
        probabilities = logits.detach()
        for block in probabilities.split(height):
            scaled = block.to(torch.float32, copy=True).div_(temperature)
            top = scaled.amax(-1, keepdim=True)
            weights = scaled.sub_(top).exp()
            total = weights.sum(-1, keepdim=True)
            block.copy_(weights.div_(total))
            tops.append(top)
            normalisers.append(top + total.log())
            entropies.append(total.log() - weights.mul_(scaled).sum(-1, keepdim=True))
        logprobs = chosen - torch.cat(normalisers)[rows, 0]
        entropy = torch.cat(entropies)[rows, 0]
        ctx.save_for_backward(probabilities, rows, tokens, logprobs.clone())
        ctx.temperature = temperature
        is_top1 = chosen >= torch.cat(tops)[rows, 0]
        ctx.mark_non_differentiable(entropy, is_top1)
        return logprobs, entropy, is_top1

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor, *_: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        gradient, rows, tokens, logprobs = ctx.saved_tensors
        grad_output = grad_output / ctx.temperature
        by_row = grad_output.new_zeros(len(gradient)).index_add_(0, rows, grad_output)
        gradient.mul_(-by_row[:, None].to(gradient.dtype))
        # A chosen token's entry is a difference such as 1 - 0.999, which needs float32.
        places, place_of = (rows * gradient.shape[1] + tokens).unique(return_inverse=True)
        exact = grad_output.new_zeros(len(places)).index_put_((place_of,), -by_row[rows] * logprobs.exp())
        gradient.view(-1)[places] = exact.index_add_(0, place_of, grad_output).to(gradient.dtype)
        return gradient, None, None, None


def token_logprobs(
    logits: torch.Tensor, rows: torch.Tensor, tokens: torch.Tensor, temperature: float, entropy_has_gradient: bool
) -> tuple[torch.Tensor, ...]:
    """The log-probability of `tokens[n]` in row `rows[n]` of `logits`, that row's entropy, and whether it is the top.

    `logits` is (rows, vocabulary), and is used up. The others, and the results, are (tokens,).
    """
    if not entropy_has_gradient:
        return _ChosenLogprobs.apply(logits, rows, tokens, temperature)
    logprobs = (logits.float() / temperature).log_softmax(-1)
    entropies = -(logprobs.exp() * logprobs).sum(-1)
    return logprobs[rows, tokens], entropies[rows], logprobs.argmax(-1)[rows] == tokens
