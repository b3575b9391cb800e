"""A model made quick for sampling, for as long as its weights stay the same."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.functional import linear

from toolrl.modeling.fused import FusedDecoder, FusedLinear, can_fuse, concat_weights, gate
from toolrl.modeling.tree_attention import TreeAttention

_TYPICAL_ROWS = 32


@dataclass(frozen=True)
class InferenceModel:
    """A decoder and head whose weights are cast and packed once."""

    hidden: Callable[[TreeAttention, list[int], list[int]], torch.Tensor]
    """From a tree, its tokens and their positions, to each node's last hidden state."""
    head: FusedLinear
    restore: Callable[[], None]
    """Undoes what was done to the model."""


def _can_pack(weight: torch.Tensor) -> bool:
    on_x86 = weight.device.type == "cpu" and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    if not (on_x86 and torch.backends.mkldnn.is_available()):
        return False
    return weight.dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()


def _packed_linear(*layers: torch.nn.Linear, dtype: torch.dtype, gated: bool = False) -> FusedLinear:
    """The weight is cast once. A plain product on a CPU would also lay it out anew on every call."""
    if gated:
        plain = _packed_linear(*layers, dtype=dtype)
        return lambda inputs: plain(gate(inputs))
    weight = concat_weights([layer.weight for layer in layers], dtype)
    bias = None if layers[0].bias is None else concat_weights([layer.bias for layer in layers], dtype)
    if _can_pack(weight):
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)
        run = torch.ops.mkldnn._linear_pointwise.default
        return lambda inputs: run(inputs.to(dtype), packed, bias, "none", [], "")
    return lambda inputs: linear(inputs.to(dtype), weight, bias)


def for_inference(model: Any, dtype: torch.dtype) -> InferenceModel:
    head = model.get_output_embeddings()
    if can_fuse(model):
        decoder = FusedDecoder(model, functools.partial(_packed_linear, dtype=dtype))
        return InferenceModel(
            lambda tree, tokens, positions: decoder(tree, torch.tensor(tokens), torch.tensor(positions)),
            _packed_linear(head, dtype=dtype),
            lambda: None,
        )
    layers: list[Any] = [layer for layer in model.modules() if type(layer) is torch.nn.Linear]
    for layer in layers:
        layer.forward = _packed_linear(layer, dtype=dtype)

    def hidden(tree: TreeAttention, tokens: list[int], positions: list[int]) -> torch.Tensor:
        return model.get_decoder()(**tree.model_inputs(tokens, positions)).last_hidden_state[0]

    def restore() -> None:
        while layers:
            del layers.pop().forward

    return InferenceModel(hidden, head, restore)
