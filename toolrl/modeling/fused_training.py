"""The fused layers' linear maps for training, which write their weights' gradients themselves."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

from toolrl.modeling.forward_record import ForwardRecord
from toolrl.modeling.fused import FusedDecoder, gate, joined_weights, lora_of

_ROWS_AT_ONCE = 2048


class _LinearFunction(torch.autograd.Function):
    """The forward and backward pass of a `TrainedLinear`."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, layer: "TrainedLinear", _: Tensor) -> Tensor:
        inputs = inputs.to(layer.weight.dtype)
        ctx.save_for_backward(inputs)
        ctx.layer = layer
        return layer.outputs(inputs)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        (inputs,), layer = ctx.saved_tensors, ctx.layer
        grad_input = grad_output @ layer.weight
        if layer.gated:  # doing the gate again is cheap, and saves a quarter of a layer's activations
            (gates, values), grad_gate_up = inputs.chunk(2, -1), torch.empty_like(inputs)
            grad_gates, grad_values = grad_gate_up.chunk(2, -1)
            opened = silu(gates)
            torch.mul(grad_input, opened, out=grad_values)
            torch.ops.aten.silu_backward.grad_input(grad_input.mul_(values), gates, grad_input=grad_gates)
            inputs, grad_input = opened.mul_(values), grad_gate_up
        layer.add_gradient(grad_output, inputs)
        return grad_input, None, None


class TrainedLinear:
    """It writes gradients straight into tensors that outlive the step. New ones would fragment the heap."""

    def __init__(
        self,
        *layers: Any,
        dtype: torch.dtype,
        kept: dict[Tensor, Tensor],
        record: ForwardRecord | None,
        gated: bool = False,
    ) -> None:
        self._layers, self._kept, self._record, self.gated = layers, kept, record, gated
        self.weight, self.bias = joined_weights(layers, dtype)
        self._anchor = torch.empty(0, requires_grad=True)  # under LoRA, the first layer's input needs no gradient
        for parameter in (each for layer in layers for each in layer.parameters() if each.requires_grad):
            if parameter not in kept:
                kept[parameter] = torch.empty_like(parameter)

    def __call__(self, inputs: Tensor) -> Tensor:
        return _LinearFunction.apply(inputs, self, self._anchor)

    def outputs(self, inputs: Tensor) -> Tensor:
        return self._record.read(self._layers[0], inputs, self._multiply) if self._record else self._multiply(inputs)

    def _multiply(self, inputs: Tensor) -> Tensor:
        return linear(gate(inputs) if self.gated else inputs, self.weight, self.bias)

    def add_gradient(self, grad_output: Tensor, inputs: Tensor) -> None:
        """`grad_output` is (nodes, all the layers' outputs), and `inputs` (nodes, inputs)."""
        parts = grad_output.split([len(layer.weight) for layer in self._layers], dim=1)
        for layer, part in zip(self._layers, parts, strict=True):
            if lora := lora_of(layer):
                down, up, scale = lora
                self._add_product(up, part.T, linear(inputs, down).mul_(scale))
                self._add_product(down, (part @ up).mul_(scale).T, inputs)
            if layer.weight.requires_grad:
                self._add_product(layer.weight, part.T, inputs)
            if layer.bias is not None and layer.bias.requires_grad:
                total = part.sum(0, dtype=torch.float32)
                layer.bias.grad = total if layer.bias.grad is None else layer.bias.grad.add_(total)

    def _add_product(self, parameter: Tensor, left: Tensor, right: Tensor) -> None:
        is_first = parameter.grad is None
        total = parameter.grad = self._kept[parameter] if parameter.grad is None else parameter.grad
        if left.dtype == total.dtype:
            total.addmm_(left, right, beta=0 if is_first else 1)
        else:  # in parts, because adding makes a float32 copy
            for rows, part in zip(total.split(_ROWS_AT_ONCE), (left @ right).split(_ROWS_AT_ONCE), strict=True):
                rows.copy_(part) if is_first else rows.add_(part)


class FusedModel:
    """A model's fused decoder and head, for training. They hold copies of its weights, so they last for one step."""

    def __init__(
        self, model: Any, dtype: torch.dtype, gradients: dict[Tensor, Tensor], record: ForwardRecord | None = None
    ) -> None:
        self.record = record
        make_linear = functools.partial(TrainedLinear, dtype=dtype, kept=gradients, record=record)
        self.decoder, self.head = FusedDecoder(model, make_linear), make_linear(model.get_output_embeddings())
