"""Makes a model's linear layers quick for sampling, without a second model."""

import functools
from typing import Any

import torch
from torch.nn.functional import linear

_TYPICAL_ROWS = 32


def _packed(weight: torch.Tensor, bias: torch.Tensor | None, dtype: torch.dtype, inputs: torch.Tensor) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs.to(dtype), weight, bias, "none", [], "")


def _plain(weight: torch.Tensor, bias: torch.Tensor | None, dtype: torch.dtype, inputs: torch.Tensor) -> torch.Tensor:
    return linear(inputs.to(dtype), weight, bias)


def _can_pack(weight: torch.Tensor) -> bool:
    if weight.device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    if not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return False
    return weight.dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()


class FrozenLinears:
    """Until `thaw`, each layer uses a copy of its weight that is cast once and, on a CPU, laid out once for oneDNN.

    A plain product lays the weight out anew on every call, which for a few rows takes longer than the arithmetic.
    """

    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        self._layers = [layer for layer in model.modules() if type(layer) is torch.nn.Linear]
        for layer in self._layers:
            weight, product = layer.weight.detach().to(dtype), _plain
            bias = None if layer.bias is None else layer.bias.detach().to(dtype)
            if _can_pack(weight):
                weight, product = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS), _packed
            layer.forward = functools.partial(product, weight, bias, dtype)  # type: ignore[method-assign]

    def thaw(self) -> None:
        while self._layers:
            del self._layers.pop().forward
