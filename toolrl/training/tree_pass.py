"""Log-probabilities of many rows from one pass over their trie, with the head run only where there is loss."""

import functools
import types
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from toolrl.engines.fused import FusedDecoder, Product
from toolrl.engines.prefixes import shared_length
from toolrl.engines.tree_attention import Branch, Tree
from toolrl.training.head import token_logprobs
from toolrl.training.products import TrainedProduct
from toolrl.training.rows import Row

_LOGITS_AT_ONCE = 2**26


@dataclass(frozen=True)
class Targets:
    """The tokens to score. Rows that share a prefix share its node, so a node can have several."""

    nodes: list[int]
    tokens: list[int]
    temperature: float
    entropy_has_gradient: bool
    recompute: bool
    """Keep no logits for the backward pass."""
    fused: "Fused | None"


def trie_inputs(rows: list[Row], device: torch.device) -> tuple[dict[str, Any], list[int]]:
    """The model's inputs for these sorted rows, and the node that predicts each trained token."""
    tokens: list[int] = []
    positions: list[int] = []
    branches: list[Branch] = []
    nodes: list[int] = []
    last_ids: list[int] = []
    path: list[int] = []
    for row in rows:
        ids = row.ids[:-1]  # nothing is predicted from the last token
        shared = shared_length(ids, last_ids)
        path = [*path[:shared], *range(len(tokens), len(tokens) + len(ids) - shared)]
        if shared < len(ids):
            branches.append(Branch(path, len(tokens), len(ids) - shared))
        tokens += ids[shared:]
        positions += range(shared, len(ids))
        nodes += [path[position - 1] for position in row.trained]
        last_ids = ids
    return Tree(branches, device).model_inputs(tokens, positions), nodes


@dataclass(frozen=True)
class Fused:
    """A model's fused decoder and head. They hold copies of its weights, so they last for one step."""

    decoder: FusedDecoder
    head: Product

    @classmethod
    def of(cls, model: Any, dtype: torch.dtype, gradients: dict[torch.Tensor, torch.Tensor]) -> "Fused":
        product = functools.partial(TrainedProduct, dtype=dtype, kept=gradients)
        return cls(FusedDecoder(model, product), product(model.get_output_embeddings()))


def _score(model: Any, targets: Targets, inputs: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
    if targets.fused is None:
        return _chosen(
            model.get_decoder()(**inputs).last_hidden_state[0], model.get_output_embeddings(), model, targets
        )
    with torch.autocast("cpu", enabled=False):  # it chooses each operation's precision itself
        hidden = targets.fused.decoder(inputs["tree"], inputs["input_ids"][0], inputs["position_ids"][0])
        return _chosen(hidden, targets.fused.head, model, targets)


def _chosen(hidden: torch.Tensor, head: Product, model: Any, targets: Targets) -> tuple[torch.Tensor, torch.Tensor]:
    nodes, row_of = torch.tensor(targets.nodes, device=hidden.device).unique(return_inverse=True)
    tokens = torch.tensor(targets.tokens, device=hidden.device)

    def score(states: torch.Tensor, rows: torch.Tensor, wanted: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return token_logprobs(head(states), rows, wanted, targets.temperature, targets.entropy_has_gradient)

    if targets.recompute:
        score = functools.partial(checkpoint, score, use_reentrant=False)
    height = max(1, _LOGITS_AT_ONCE // model.config.vocab_size)
    logprobs, entropies = (hidden.new_zeros(len(tokens), dtype=torch.float32) for _ in range(2))
    for number, states in enumerate(hidden[nodes].split(height)):
        here = (row_of // height == number).nonzero()[:, 0]
        logprobs[here], entropies[here] = score(states, row_of[here] % height, tokens[here])
    return logprobs, entropies


def add_tree_head(model: Any) -> None:
    """Let `forward` take `targets`. It has to be `forward`, or wrappers such as PEFT's and DDP's are bypassed."""
    plain = model.forward

    @functools.wraps(type(model).forward)
    def forward(self: Any, *arguments: Any, targets: Targets | None = None, **keywords: Any) -> Any:
        if targets is None:
            return plain(*arguments, **keywords)
        names = ("input_ids", "position_ids", "attention_mask", "use_cache", "tree")
        return _score(self, targets, {name: keywords[name] for name in names})

    model.forward = types.MethodType(forward, model)
