"""Linear layers for the fused decoder's backward pass, with each weight cast once a step."""

from typing import Any

import torch
from torch.nn.functional import linear

from toolrl.engines.fused import Product, side_by_side


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, *parameters: torch.Tensor
    ) -> torch.Tensor:
        """`parameters` are what the weight and the bias were made from, and get the gradient."""
        inputs = inputs.to(weight.dtype)
        ctx.save_for_backward(inputs, weight)
        ctx.heights = [len(each) for each in parameters if each.dim() == 2]
        ctx.has_bias = bias is not None
        return linear(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, wanted: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        of_biases = wanted.sum(0, dtype=torch.float32).split(ctx.heights) if ctx.has_bias else ()
        return wanted @ weight, None, None, *(wanted.T @ inputs).split(ctx.heights), *of_biases


def trained_product(layers: tuple[torch.nn.Linear, ...], dtype: torch.dtype) -> Product:
    weights, biases = [layer.weight for layer in layers], [layer.bias for layer in layers if layer.bias is not None]
    weight, bias = side_by_side(list(weights), dtype), side_by_side(list(biases), dtype) if biases else None
    return lambda inputs: _Product.apply(inputs, weight, bias, *weights, *biases)
