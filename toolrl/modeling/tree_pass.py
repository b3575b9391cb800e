"""A model's two halves over a prefix tree: from nodes to hidden states, and from those to logits."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from toolrl.modeling.fused import FusedDecoder
from toolrl.modeling.tree_attention import TreeAttention


def tree_hidden(
    model: Any, tree: TreeAttention, tokens: list[int], positions: list[int], fused: FusedDecoder | None, **options: Any
) -> tuple[Tensor, Any]:
    """Each new node's last hidden state, (nodes, width), and any routers' logits. `fused` stands in for the layers."""
    if fused is not None:
        with torch.autocast("cpu", enabled=False):  # it chooses each operation's precision itself
            return fused(tree, torch.tensor(tokens), torch.tensor(positions)), None
    found = model.get_decoder()(**tree.model_inputs(tokens, positions), **options)
    return found.last_hidden_state[0], found.get("router_logits")


class Head:
    """The output layer, with what some architectures do to its logits: Granite's scale and Gemma's soft cap."""

    def __init__(self, model: Any, linear: Callable[[Tensor], Tensor] | None = None) -> None:
        config = model.config.get_text_config()
        self._linear = linear or model.get_output_embeddings()
        self.vocabulary = config.vocab_size
        self._cap = getattr(config, "final_logit_softcapping", None)
        self._scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)

    def __call__(self, hidden: Tensor) -> Tensor:
        """(nodes, width) to (nodes, vocabulary). The input is scaled, as it is far smaller than the output."""
        logits = self._linear(hidden if self._scale == 1 else hidden * self._scale)
        return (logits / self._cap).tanh() * self._cap if self._cap else logits
