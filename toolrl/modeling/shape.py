"""A decoder's size, from its configuration alone."""

from dataclasses import dataclass
from typing import Any

SCORES_KEPT = {2: 2**25, 4: 0}
"""Of attention in a layer on a CPU, by a value's bytes. Beyond that the backward pass computes them again.

In float32 they would take gigabytes for a long prompt, and save a twentieth of its step.
"""


@dataclass(frozen=True)
class Shape:
    """Widths are of one token."""

    layers: int
    heads: int
    width: int
    mlp_width: int
    query_width: int
    key_width: int
    vocabulary: int
    experts: int
    tied: bool

    @classmethod
    def of(cls, config: Any) -> "Shape":
        text = config.get_text_config()
        width, heads = text.hidden_size, getattr(text, "num_attention_heads", 1)
        head = getattr(text, "head_dim", None) or width // heads
        experts = getattr(text, "num_experts", None) or getattr(text, "num_local_experts", None) or 1
        mlp = (experts > 1 and getattr(text, "moe_intermediate_size", None)) or getattr(text, "intermediate_size", None)
        keys = (getattr(text, "num_key_value_heads", None) or heads) * head
        mlp = max(mlp) if isinstance(mlp, list) else mlp or 4 * width
        tied = bool(getattr(text, "tie_word_embeddings", False))
        return cls(text.num_hidden_layers, heads, width, mlp, heads * head, keys, text.vocab_size, experts, tied)

    @property
    def parameters(self) -> int:
        layer = self.width * (2 * self.query_width + 2 * self.key_width + 3 * self.mlp_width * self.experts)
        return self.layers * layer + self.vocabulary * self.width * (1 if self.tied else 2)

    @property
    def linear_outputs(self) -> int:
        """How many values all the layers' projections give for a token."""
        return self.layers * (self.query_width + 2 * self.key_width + 2 * self.mlp_width + 2 * self.width)

    def cached_bytes(self, value_bytes: int) -> int:
        """For a token's keys and values, and its last hidden state."""
        return self.layers * 2 * self.key_width * value_bytes + 4 * self.width
