"""The layers of hybrid models over a prefix tree: LFM2's short convolutions, and Qwen3.5's gated delta rule.

transformers' own would read the flat sequence of nodes as one text. These follow each node's path instead.
"""

import functools
import sys
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from toolrl.modeling.tree_attention import TreeAttention

_BLOCK = 64  # the delta rule's kernel works in chunks of this length, so going over one again costs nothing extra


def _convolve(tree: TreeAttention, layer: int, conv: torch.nn.Conv1d, inputs: Tensor) -> Tensor:
    """A causal depthwise convolution. Takes and returns (nodes, channels)."""
    table, size = tree.cache.extend(("conv", layer), inputs), conv.kernel_size[0]
    tails = (([-1] * size + branch.path)[1 - size - branch.new :] for branch in tree.branches)
    windows = torch.cat([torch.tensor(tail).unfold(0, size, 1) for tail in tails]).to(tree.device)  # (nodes, size)
    taken = torch.where(windows[..., None] >= 0, table[windows], 0)
    outputs = (taken * conv.weight[:, 0].T).sum(1)
    return (outputs if conv.bias is None else outputs + conv.bias).to(inputs.dtype)


def _recur(tree: TreeAttention, layer: int, inputs: Tensor, rule: Callable[..., tuple[Tensor, Tensor]]) -> Tensor:
    """Runs `rule(inputs, state)` along every path, a block at a time, and keeps the state after each whole block."""
    table = tree.cache.extend(("recurrent", layer), inputs)
    by_depth = defaultdict(list)
    for branch in tree.branches:
        for start in range((len(branch.path) - branch.new) // _BLOCK * _BLOCK, len(branch.path), _BLOCK):
            by_depth[start].append(branch)
    states: dict[int, Tensor] = {}
    outputs: list[tuple[int, Tensor]] = []
    for start, branches in sorted(by_depth.items()):
        blocks = [branch.path[start : start + _BLOCK] for branch in branches]
        width = max(map(len, blocks))
        nodes = torch.tensor([block + block[-1:] * (width - len(block)) for block in blocks], device=tree.device)
        ends = [branch.path[start - 1] for branch in branches] if start else []
        before = [states[node] if node in states else tree.cache.load_state(layer, node) for node in ends]
        results, after = rule(table[nodes], torch.stack(before) if before else None)
        for branch, block, result, state in zip(branches, blocks, results, after, strict=True):
            known = len(branch.path) - branch.new - start
            outputs.append((branch.first_query + max(0, -known), result[max(0, known) : len(block)]))
            if len(block) == _BLOCK:
                states[block[-1]] = state
                tree.cache.save_state(layer, block[-1], state)
    return torch.cat([result for _, result in sorted(outputs, key=lambda each: each[0])])


def _short_conv(module: Any, tree: TreeAttention, hidden: Tensor) -> Tensor:
    gate_in, gate_out, values = module.in_proj(hidden).chunk(3, -1)
    return module.out_proj(gate_out * _convolve(tree, module.layer_idx, module.conv, gate_in * values))


def _gated_delta_net(module: Any, tree: TreeAttention, hidden: Tensor) -> Tensor:
    heads, kernel = module.num_v_heads, sys.modules[type(module).__module__].torch_chunk_gated_delta_rule
    mixed = silu(_convolve(tree, module.layer_idx, module.conv1d, module.in_proj_qkv(hidden)))

    def rule(inputs: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        query, key, value, a, b = inputs.split([module.key_dim, module.key_dim, module.value_dim, heads, heads], -1)
        query, key = (each.unflatten(-1, (module.num_k_heads, -1)) for each in (query, key))
        query, key = (each.repeat_interleave(heads // module.num_k_heads, 2) for each in (query, key))
        decay = -module.A_log.float().exp() * softplus(a.float() + module.dt_bias)
        options = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
        return kernel(query, key, value.unflatten(-1, (heads, -1)), g=decay, beta=b.sigmoid(), **options)

    inputs = torch.cat([mixed, module.in_proj_a(hidden), module.in_proj_b(hidden)], -1)
    outputs, gates = _recur(tree, module.layer_idx, inputs, rule), module.in_proj_z(hidden)
    return module.out_proj(module.norm(outputs.flatten(0, 1), gates.view(-1, module.head_v_dim)).view_as(gates))


_MIXERS = {"ShortConv": _short_conv, "GatedDeltaNet": _gated_delta_net}


def _forward(mixer: Callable[..., Tensor], module: Any, hidden_states: Tensor, **options: Any) -> Tensor:
    if isinstance(tree := options.get("attention_mask"), TreeAttention):
        return mixer(module, tree, hidden_states[0])[None]
    return type(module).forward(module, hidden_states, **options)


def _tree_as_mask(layer: Any, arguments: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A decoder layer always hands its mask to its mixer, but not always its other options."""
    return arguments, options | ({"attention_mask": options["tree"]} if "tree" in options else {})


def patch_recurrent_layers(decoder: Any) -> int:
    """Returns how many layers now follow a tree when they are given one."""
    count = 0
    for layer in getattr(decoder, "layers", ()):
        for module in layer.children():
            if mixer := next((each for end, each in _MIXERS.items() if type(module).__name__.endswith(end)), None):
                module.forward, count = functools.partial(_forward, mixer, module), count + 1
                layer.register_forward_pre_hook(_tree_as_mask, with_kwargs=True)
    return count
