"""An estimate of a run's peak memory, from the model's configuration alone."""

from dataclasses import dataclass
from typing import Any

from toolrl.recipe.schema import Recipe

_RUNTIME_BYTES = 0.7e9


@dataclass(frozen=True)
class Shape:
    """A decoder's size, from its configuration alone."""

    layers: int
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
        return cls(text.num_hidden_layers, width, mlp, heads * head, keys, text.vocab_size, experts, tied)

    @property
    def parameters(self) -> int:
        layer = self.width * (2 * self.query_width + 2 * self.key_width + 3 * self.mlp_width * self.experts)
        return self.layers * layer + self.vocabulary * self.width * (1 if self.tied else 2)


def estimate_memory(
    recipe: Recipe, shape: Shape, on_gpu: bool, value_bytes: int, longest_row: int, cached_tokens: int
) -> dict[str, float]:
    """Bytes at the peak, by use. Sampling and the backward pass take turns, so only the larger counts."""
    if lora := recipe.model.lora:
        sides = 7 * shape.width + 2 * shape.query_width + 2 * shape.key_width + 3 * shape.mlp_width
        trained = shape.layers * lora.r * sides
        weights = shape.parameters * value_bytes + trained * 4
    else:
        trained, weights = shape.parameters, shape.parameters * 4
    tokens, recomputes = max(recipe.train.token_budget(on_gpu), longest_row), recipe.train.recomputes(on_gpu)
    layer = 20 * shape.width + value_bytes * (4 * shape.mlp_width + 3 * shape.query_width + 10 * shape.key_width)
    kept = layer + 4 * shape.width * shape.layers if recomputes else layer * shape.layers
    logits = min(tokens * shape.vocabulary, 2**26 if recomputes else 2**40) * value_bytes
    copy = shape.parameters * value_bytes
    backward = trained * 4 + tokens * kept + logits + (0 if recomputes or lora else copy)
    sampling = copy + cached_tokens * shape.layers * 2 * shape.key_width * value_bytes
    parts = {"weights": weights, "optimizer": trained * 8, "libraries": _RUNTIME_BYTES}
    if recipe.train.trl.get("beta") and not lora:
        parts["reference model"] = weights
    return parts | ({"backward pass": backward} if backward > sampling else {"sampling": sampling})


def vllm_problem(shape: Shape, memory: dict[str, float], share: float, available: int, context: int) -> str | None:
    """While it samples, vLLM holds its share of the GPU beside the trainer's weights and optimizer."""
    needed = 2 * (shape.parameters + context * shape.layers * 2 * shape.key_width) + _RUNTIME_BYTES
    resting = sum(size for use, size in memory.items() if use not in ("backward pass", "sampling"))
    if needed > share * available:
        return f"vLLM needs about {needed / 1e9:.1f} GB, and its share of the GPU is {share * available / 1e9:.1f} GB."
    if resting > (1 - share) * available:
        return f"The trainer keeps about {resting / 1e9:.1f} GB, which doesn't fit beside vLLM's {share:.0%} share."
    return None
