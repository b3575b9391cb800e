"""A dense decoder's layers in as few operations as they take, which is what a CPU spends its time on.

It computes what transformers does, from the same parameters. Projections that read the same input are one product.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import embedding, silu

from toolrl.engines.tree_attention import Tree

Product = Callable[[torch.Tensor], torch.Tensor]
MakeProduct = Callable[..., Product]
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
    def backward(ctx: Any, wanted: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None]:
        states, weight, inverse = ctx.saved_tensors
        unit = states * inverse
        both = (wanted * unit).view(-1, len(weight))
        along = (both @ weight).view_as(inverse).div_(-len(weight))
        return unit.mul_(along).addcmul_(wanted, weight).mul_(inverse), both.sum(0), None


def _normed(norm: Any, states: torch.Tensor) -> torch.Tensor:
    arguments = states.float(), norm.weight, norm.variance_epsilon
    return _Norm.apply(*arguments) if torch.is_grad_enabled() else _scaled(*arguments)[0]


class _Layer:
    def __init__(self, layer: Any, product: MakeProduct) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self._before_attention, self._before_mlp = layer.input_layernorm, layer.post_attention_layernorm
        self._query_key_value = product(attention.q_proj, attention.k_proj, attention.v_proj)
        self._gate_up = product(mlp.gate_proj, mlp.up_proj)
        self._output, self._down = product(attention.o_proj), product(mlp.down_proj, gated=True)
        self._number, self._size, self._scale = attention.layer_idx, attention.head_dim, attention.scaling
        self._heads = [each.out_features // self._size for each in (attention.q_proj, attention.k_proj)]
        self._head_norms = (attention.q_norm, attention.k_norm) if hasattr(attention, "q_norm") else None
        self._rotates = getattr(attention, "use_rope", True)

    def __call__(self, hidden: torch.Tensor, tree: Tree, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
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
    def __init__(self, model: Any, product: MakeProduct) -> None:
        self._decoder = model.get_decoder()
        # A tied embedding adds its few rows to the head's gradient, instead of making a second whole one.
        self._tied = model.get_output_embeddings().weight is self._decoder.embed_tokens.weight
        self._layers = [_Layer(layer, product) for layer in self._decoder.layers]

    def __call__(self, tree: Tree, tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """The last hidden state of each node."""
        hidden = embedding(tokens, self._decoder.embed_tokens.weight, sparse=self._tied).float()
        cos, sin = (each[0, :, None] for each in self._decoder.rotary_emb(hidden, positions[None]))
        sin[..., : sin.shape[-1] // 2] *= -1  # so that a roll does the work of transformers' `rotate_half`
        for layer in self._layers:
            hidden = layer(hidden, tree, cos, sin)
        return _normed(self._decoder.norm, hidden)


def side_by_side(tensors: list[torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
    """Joined and cast in one copy."""
    if len(tensors) == 1:
        return tensors[0].detach().to(dtype)
    joined = tensors[0].new_empty(sum(map(len, tensors)), *tensors[0].shape[1:], dtype=dtype)
    for part, tensor in zip(joined.split([len(tensor) for tensor in tensors]), tensors, strict=True):
        part.copy_(tensor.detach())
    return joined
