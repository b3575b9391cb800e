"""A model made ready for sampling, with its weights cast and packed once."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from toolrl.modeling.fast_path import fast_path
from toolrl.modeling.forward_record import ForwardRecord
from toolrl.modeling.fused import FusedDecoder, FusedLinear, gate, joined_weights
from toolrl.modeling.tree_attention import TreeAttention
from toolrl.modeling.tree_pass import Head, tree_hidden

_TYPICAL_ROWS = 32


def _can_pack(weight: Tensor) -> bool:
    on_x86 = weight.device.type == "cpu" and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    if not (on_x86 and torch.backends.mkldnn.is_available()):
        return False
    return weight.dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()


def _packed_linear(*layers: torch.nn.Linear, dtype: torch.dtype, gated: bool = False) -> FusedLinear:
    """The weight is cast once. A plain product on a CPU would also lay it out anew on every call."""
    if gated:
        plain = _packed_linear(*layers, dtype=dtype)
        return lambda inputs: plain(gate(inputs))
    weight, bias = joined_weights(layers, dtype)
    if _can_pack(weight):
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)
        run = torch.ops.mkldnn._linear_pointwise.default
        return lambda inputs: run(inputs.to(dtype), packed, bias, "none", [], "")
    return lambda inputs: linear(inputs.to(dtype), weight, bias)


def _recorded_linear(*layers: torch.nn.Linear, record: ForwardRecord, **options: Any) -> FusedLinear:
    packed = _packed_linear(*layers, **options)

    def run(inputs: Tensor) -> Tensor:
        record.write(layers[0], outputs := packed(inputs))
        return outputs

    return run


class InferenceModel:
    """It holds copies of the weights, so it lasts until they change."""

    def __init__(self, model: Any, dtype: torch.dtype, record: ForwardRecord | None = None) -> None:
        pack = functools.partial(_packed_linear, dtype=dtype)
        make_linear = functools.partial(_recorded_linear, record=record, dtype=dtype) if record else pack
        self._model, self._patched = model, list[Any]()
        self._fused = FusedDecoder(model, make_linear) if fast_path(model).fuses(model, dtype) else None
        self._record = record if self._fused else None
        if self._fused is None:
            self._patched = [layer for layer in model.modules() if type(layer) is torch.nn.Linear]
            for layer in self._patched:
                layer.forward = pack(layer)
        self.head = Head(model, pack(model.get_output_embeddings()) if self._fused else None)

    def hidden(self, tree: TreeAttention, tokens: list[int], positions: list[int]) -> Tensor:
        if self._record:
            self._record.begin_writing(tree.branches, tokens)
        return tree_hidden(self._model, tree, tokens, positions, self._fused)[0]

    def restore(self) -> None:
        """Undoes what was done to the model."""
        while self._patched:
            del self._patched.pop().forward
