"""A dense decoder's layers in as few operations as they take, which is what a CPU spends its time on.

It computes what transformers does, from the same parameters. Projections that read the same input are one product.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.functional import embedding, linear, silu

from toolrl.modeling.tree_attention import TreeAttention

FusedLinear = Callable[[torch.Tensor], torch.Tensor]
MakeLinear = Callable[..., FusedLinear]
"""Takes linear layers, and returns the function that gives their outputs side by side.

With `gated`, that function first applies `gate` to its input.
"""

_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


def can_fuse(model: Any) -> bool:
    """Not with adapters or experts, which transformers' own layers then run."""
    if model.device.type != "cpu" or model.config.hidden_act != "silu" or hasattr(model, "peft_config"):
        return False
    return all(
        type(getattr(layer.self_attn, name, None) or getattr(layer.mlp, name, None)) is torch.nn.Linear
        for layer in model.get_decoder().layers
        for name in _PROJECTIONS
    )


def gate(both: torch.Tensor) -> torch.Tensor:
    gates, values = both.chunk(2, -1)
    return silu(gates).mul_(values)


def _scaled(states: torch.Tensor, weight: torch.Tensor, epsilon: float) -> tuple[torch.Tensor, torch.Tensor]:
    inverse = torch.linalg.vecdot(states, states)[..., None].div_(states.shape[-1]).add_(epsilon).rsqrt_()
    return (states * inverse).mul_(weight), inverse


class _Norm(torch.autograd.Function):
    """Autograd would keep three float32 copies of the input."""

    @staticmethod
    def forward(ctx: Any, states: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
        scaled, inverse = _scaled(states, weight, epsilon)
        ctx.save_for_backward(states, weight, inverse)
        return scaled

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None]:
        states, weight, inverse = ctx.saved_tensors
        unit = states * inverse
        both = (grad_output * unit).view(-1, len(weight))
        along = (both @ weight).view_as(inverse).div_(-len(weight))
        return unit.mul_(along).addcmul_(grad_output, weight).mul_(inverse), both.sum(0), None


def _normed(norm: Any, states: torch.Tensor) -> torch.Tensor:
    arguments = states.float(), norm.weight, norm.variance_epsilon
    return _Norm.apply(*arguments) if torch.is_grad_enabled() else _scaled(*arguments)[0]


class _Layer:
    """One pre-norm decoder layer: attention, and then the gated MLP."""

    def __init__(self, layer: Any, make_linear: MakeLinear) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self._before_attention, self._before_mlp = layer.input_layernorm, layer.post_attention_layernorm
        self._query_key_value = make_linear(attention.q_proj, attention.k_proj, attention.v_proj)
        self._gate_up = make_linear(mlp.gate_proj, mlp.up_proj)
        self._output, self._down = make_linear(attention.o_proj), make_linear(mlp.down_proj, gated=True)
        self._number, self._size, self._scale = attention.layer_idx, attention.head_dim, attention.scaling
        self._heads = [each.out_features // self._size for each in (attention.q_proj, attention.k_proj)]
        self._head_norms = (attention.q_norm, attention.k_norm) if hasattr(attention, "q_norm") else None
        self._rotates = getattr(attention, "use_rope", True)

    def __call__(self, hidden: torch.Tensor, tree: TreeAttention, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        heads = self._query_key_value(_normed(self._before_attention, hidden)).view(len(hidden), -1, self._size)
        both, value = heads.split([sum(self._heads), self._heads[1]], dim=1)
        if self._head_norms:
            both = torch.cat(list(map(_normed, self._head_norms, both.split(self._heads, dim=1))), dim=1)
        if self._rotates:
            both = both.float()
            both = (both * cos).addcmul_(both.roll(self._size // 2, -1), sin)
        query, key = both.split(self._heads, dim=1)
        hidden = hidden + self._output(tree.attend(self._number, query, key, value, self._scale).flatten(1))
        return hidden + self._down(self._gate_up(_normed(self._before_mlp, hidden)))


class FusedDecoder:
    """A model's embedding and layers, over a prefix tree."""

    def __init__(self, model: Any, make_linear: MakeLinear) -> None:
        self._decoder = model.get_decoder()
        # A tied embedding adds its few rows to the head's gradient, instead of making a second whole one.
        self._tied = model.get_output_embeddings().weight is self._decoder.embed_tokens.weight
        self._layers = [_Layer(layer, make_linear) for layer in self._decoder.layers]

    def __call__(self, tree: TreeAttention, tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """The last hidden state of each node."""
        hidden = embedding(tokens, self._decoder.embed_tokens.weight, sparse=self._tied).float()
        cos, sin = (each[0, :, None] for each in self._decoder.rotary_emb(hidden, positions[None]))
        sin[..., : sin.shape[-1] // 2] *= -1  # so that a roll does the work of transformers' `rotate_half`
        for layer in self._layers:
            hidden = layer(hidden, tree, cos, sin)
        return _normed(self._decoder.norm, hidden)


def concat_weights(tensors: list[torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
    """Joined and cast in one copy."""
    if len(tensors) == 1:
        return tensors[0].detach().to(dtype)
    joined = tensors[0].new_empty(sum(map(len, tensors)), *tensors[0].shape[1:], dtype=dtype)
    for part, tensor in zip(joined.split([len(tensor) for tensor in tensors]), tensors, strict=True):
        part.copy_(tensor.detach())
    return joined


_ROWS_AT_ONCE = 2048


class _LinearFunction(torch.autograd.Function):
    """The forward and backward pass of a `TrainedLinear`."""

    @staticmethod
    def forward(ctx: Any, inputs: torch.Tensor, layer: "TrainedLinear") -> torch.Tensor:
        inputs = inputs.to(layer.weight.dtype)
        ctx.save_for_backward(inputs)
        ctx.layer = layer
        return linear(gate(inputs) if layer.gated else inputs, layer.weight, layer.bias)

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor, None]:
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
        return grad_input, None


class TrainedLinear:
    """It writes gradients straight into tensors that outlive the step. New ones would fragment the heap."""

    def __init__(
        self, *layers: torch.nn.Linear, dtype: torch.dtype, kept: dict[torch.Tensor, torch.Tensor], gated: bool = False
    ) -> None:
        self._weights: list[torch.Tensor] = [layer.weight for layer in layers]
        self._biases: list[torch.Tensor] = [layer.bias for layer in layers if layer.bias is not None]
        self._kept = kept
        self.weight = concat_weights(self._weights, dtype)
        self.bias = concat_weights(self._biases, dtype) if self._biases else None
        self.gated = gated
        for parameter in (*self._weights, *self._biases):
            if parameter not in kept:
                kept[parameter] = torch.empty_like(parameter)

    def __call__(self, inputs: torch.Tensor) -> torch.Tensor:
        return _LinearFunction.apply(inputs, self)

    def add_gradient(self, grad_output: torch.Tensor, inputs: torch.Tensor) -> None:
        heights = [len(weight) for weight in self._weights]
        grad_biases = grad_output.sum(0, dtype=torch.float32).split(heights) if self._biases else ()
        gradients = *(grad_output.T @ inputs).split(heights), *grad_biases
        for parameter, gradient in zip((*self._weights, *self._biases), gradients, strict=True):
            if parameter.grad is None:
                parameter.grad = self._kept[parameter].copy_(gradient)
            else:  # in parts, because adding makes a float32 copy
                for total, part in zip(parameter.grad.split(_ROWS_AT_ONCE), gradient.split(_ROWS_AT_ONCE), strict=True):
                    total.add_(part)


class FusedModel:
    """A model's fused decoder and head, for training. They hold copies of its weights, so they last for one step."""

    def __init__(self, model: Any, dtype: torch.dtype, gradients: dict[torch.Tensor, torch.Tensor]) -> None:
        make_linear = functools.partial(TrainedLinear, dtype=dtype, kept=gradients)
        self.decoder, self.head = FusedDecoder(model, make_linear), make_linear(model.get_output_embeddings())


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
