"""Linear layers for the fused decoder's backward pass, with each weight cast once a step."""

from typing import Any

import torch
from torch.nn.functional import linear, silu

from toolrl.engines.fused import gate, side_by_side

_ROWS_AT_ONCE = 2048


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: torch.Tensor, product: "TrainedProduct") -> torch.Tensor:
        inputs = inputs.to(product.weight.dtype)
        ctx.save_for_backward(inputs)
        ctx.product = product
        return linear(gate(inputs) if product.gated else inputs, product.weight, product.bias)

    @staticmethod
    def backward(ctx: Any, wanted: torch.Tensor) -> tuple[torch.Tensor, None]:
        (inputs,), product = ctx.saved_tensors, ctx.product
        of_inputs = wanted @ product.weight
        if product.gated:  # doing the gate again is cheap, and saves a quarter of a layer's activations
            (gates, values), of_both = inputs.chunk(2, -1), torch.empty_like(inputs)
            of_gates, of_values = of_both.chunk(2, -1)
            opened = silu(gates)
            torch.mul(of_inputs, opened, out=of_values)
            torch.ops.aten.silu_backward.grad_input(of_inputs.mul_(values), gates, grad_input=of_gates)
            inputs, of_inputs = opened.mul_(values), of_both
        product.add_gradient(wanted, inputs)
        return of_inputs, None


class TrainedProduct:
    """It writes gradients straight into tensors that outlive the step. New ones would fragment the heap."""

    def __init__(
        self, *layers: torch.nn.Linear, dtype: torch.dtype, kept: dict[torch.Tensor, torch.Tensor], gated: bool = False
    ) -> None:
        self._weights: list[torch.Tensor] = [layer.weight for layer in layers]
        self._biases: list[torch.Tensor] = [layer.bias for layer in layers if layer.bias is not None]
        self._kept = kept
        self.weight = side_by_side(self._weights, dtype)
        self.bias = side_by_side(self._biases, dtype) if self._biases else None
        self.gated = gated
        for parameter in (*self._weights, *self._biases):
            if parameter not in kept:
                kept[parameter] = torch.empty_like(parameter)

    def __call__(self, inputs: torch.Tensor) -> torch.Tensor:
        return _Product.apply(inputs, self)

    def add_gradient(self, wanted: torch.Tensor, inputs: torch.Tensor) -> None:
        heights = [len(weight) for weight in self._weights]
        of_biases = wanted.sum(0, dtype=torch.float32).split(heights) if self._biases else ()
        gradients = *(wanted.T @ inputs).split(heights), *of_biases
        for parameter, gradient in zip((*self._weights, *self._biases), gradients, strict=True):
            if parameter.grad is None:
                parameter.grad = self._kept[parameter].copy_(gradient)
            else:  # in parts, because adding makes a float32 copy
                for total, part in zip(parameter.grad.split(_ROWS_AT_ONCE), gradient.split(_ROWS_AT_ONCE), strict=True):
                    total.add_(part)
