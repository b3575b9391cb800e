"""A dense decoder's layers in as few operations as they take, which is what a CPU spends its time on.

It computes what transformers does, from the same parameters. Projections that read the same input are one product.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import embedding, silu

from toolrl.modeling.tree_attention import TreeAttention

FusedLinear = Callable[[torch.Tensor], torch.Tensor]
MakeLinear = Callable[..., FusedLinear]
"""Takes linear layers, and returns the function that gives their outputs side by side.

With `gated`, that function first applies `gate` to its input.
"""

# Each architecture's names for the projections that read one input, and for the one that follows them.
_ATTENTIONS = (("q_proj", "k_proj", "v_proj", "o_proj"), ("qkv_proj", "o_proj"))
_MLPS = (("gate_proj", "up_proj", "down_proj"), ("gate_up_proj", "down_proj"), ("input_linear", "output_linear"))


def _projections(module: Any, namings: tuple[tuple[str, ...], ...]) -> list[Any]:
    names = next((names for names in namings if hasattr(module, names[0])), namings[0])
    return [getattr(module, name) for name in names]


def lora_of(layer: Any) -> tuple[torch.Tensor, torch.Tensor, float] | None:
    """A (rank, inputs), B (outputs, rank) and their scale."""
    if not hasattr(layer, "lora_A"):
        return None
    return layer.lora_A["default"].weight, layer.lora_B["default"].weight, layer.scaling["default"]


def can_fuse(model: Any) -> bool:
    """What the comparison with transformers can't see, as a new adapter adds nothing: any but plain LoRA."""

    def is_plain(layer: Any) -> bool:
        if not hasattr(layer, "base_layer"):
            return not hasattr(layer, "original_module")  # PEFT's wrapper of a module that is trained whole
        return type(layer.base_layer) is torch.nn.Linear and not layer.lora_variant and not layer.lora_bias["default"]

    return model.device.type == "cpu" and all(map(is_plain, model.modules()))


def gate(both: torch.Tensor) -> torch.Tensor:
    gates, values = both.chunk(2, -1)
    return silu(gates).mul_(values)


def _scaled(states: torch.Tensor, weight: torch.Tensor, epsilon: float) -> tuple[torch.Tensor, torch.Tensor]:
    length = torch.linalg.vector_norm(states, dim=-1, keepdim=True)
    inverse = torch.full_like(length, epsilon).addcmul_(length, length, value=1 / states.shape[-1]).rsqrt_()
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

    def __init__(self, layer: Any, config: Any, make_linear: MakeLinear) -> None:
        attention, mlp = layer.self_attn, getattr(layer, "mlp", None) or layer.shared_mlp
        *query_key_value, output = _projections(attention, _ATTENTIONS)
        *gate_up, down = _projections(mlp, _MLPS)
        self._before_attention, self._before_mlp = layer.input_layernorm, layer.post_attention_layernorm
        self._query_key_value, self._output = make_linear(*query_key_value), make_linear(output)
        self._gate_up, self._down = make_linear(*gate_up), make_linear(down, gated=True)
        self._number, self._size, self._scale = attention.layer_idx, attention.head_dim, attention.scaling
        self._heads = [config.num_attention_heads, config.num_key_value_heads]
        self._head_norms = (attention.q_norm, attention.k_norm) if hasattr(attention, "q_norm") else None
        self._rotates = getattr(attention, "use_rope", True)
        self._window = getattr(attention, "sliding_window", getattr(config, "sliding_window", None))
        self._residual_scale = getattr(layer, "residual_multiplier", 1.0)

    def __call__(self, hidden: torch.Tensor, tree: TreeAttention, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        heads = self._query_key_value(_normed(self._before_attention, hidden)).view(len(hidden), -1, self._size)
        both, value = heads.split([sum(self._heads), self._heads[1]], dim=1)
        if self._head_norms:
            both = torch.cat(list(map(_normed, self._head_norms, both.split(self._heads, dim=1))), dim=1)
        if self._rotates:
            both = both.float()
            both = (both * cos).addcmul_(both.roll(self._size // 2, -1), sin)
        query, key = both.split(self._heads, dim=1)
        attended = tree.attend(self._number, query, key, value, self._scale, self._window).flatten(1)
        hidden = hidden.add(self._output(attended), alpha=self._residual_scale)
        return hidden.add(self._down(self._gate_up(_normed(self._before_mlp, hidden))), alpha=self._residual_scale)


class FusedDecoder:
    """A model's embedding and layers, over a prefix tree."""

    def __init__(self, model: Any, make_linear: MakeLinear) -> None:
        self._decoder = model.get_decoder()
        # A tied embedding adds its few rows to the head's gradient, instead of making a second whole one.
        self._tied = model.get_output_embeddings().weight is self._decoder.embed_tokens.weight
        self._layers = [_Layer(layer, self._decoder.config, make_linear) for layer in self._decoder.layers]

    def __call__(self, tree: TreeAttention, tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """The last hidden state of each node."""
        table, scale = self._decoder.embed_tokens, getattr(self._decoder, "embedding_multiplier", 1)
        hidden = embedding(tokens, table.weight, table.padding_idx, sparse=self._tied).float() * scale
        cos, sin = (each[0, :, None] for each in self._decoder.rotary_emb(hidden, positions[None]))
        sin[..., : sin.shape[-1] // 2] *= -1  # so that a roll does the work of transformers' `rotate_half`
        for layer in self._layers:
            hidden = layer(hidden, tree, cos, sin)
        return _normed(self._decoder.norm, hidden)


def plain_linear(*layers: Any, gated: bool = False) -> FusedLinear:
    """It copies no weights, which suits a single small pass."""

    def apply(inputs: torch.Tensor) -> torch.Tensor:
        inputs = (gate(inputs) if gated else inputs).to(layers[0].weight.dtype)
        return torch.cat([layer(inputs) for layer in layers], -1) if layers[1:] else layers[0](inputs)

    return apply


def concat_weights(tensors: list[torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
    """Joined and cast in one copy."""
    if len(tensors) == 1:
        return tensors[0].detach().to(dtype)
    joined = tensors[0].new_empty(sum(map(len, tensors)), *tensors[0].shape[1:], dtype=dtype)
    for part, tensor in zip(joined.split([len(tensor) for tensor in tensors]), tensors, strict=True):
        part.copy_(tensor.detach())
    return joined


@torch.no_grad()
def joined_weights(layers: tuple[Any, ...], dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The weight and bias of some layers side by side, with any adapter multiplied out."""

    def weight(layer: Any) -> torch.Tensor:
        lora = lora_of(layer)
        return torch.addmm(layer.weight.float(), lora[1], lora[0], alpha=lora[2]) if lora else layer.weight

    bias = None if layers[0].bias is None else concat_weights([layer.bias for layer in layers], dtype)
    return concat_weights(list(map(weight, layers)), dtype), bias
