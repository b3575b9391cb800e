"""For tests only: plain PyTorch for the native CPU operations that the official (CUDA) vLLM wheel lacks.

`install` copies this in as vllm/_C.py. It covers eager mode, one rank, dense causal decoders and a plain KV cache.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention, silu

# With AMX, vLLM would ask for further kernels in bfloat16.
torch.cpu._is_amx_tile_supported = lambda: False


def operation(function: Callable[..., Any]) -> Callable[..., Any]:
    setattr(torch.ops._C, function.__name__, function)
    return function


@operation
def init_cpu_memory_env(node_ids: list[int]) -> None:
    """Binding memory to NUMA nodes is only for speed."""


@operation
def get_scheduler_metadata(*unused: Any) -> Tensor:
    return torch.empty(0)


@operation
def compute_slot_mapping_kernel_impl(
    starts: Tensor, positions: Tensor, block_table: Tensor, slot_mapping: Tensor, block_size: int
) -> None:
    requests = torch.repeat_interleave(starts.diff().long())
    used = positions[: len(requests)]
    slot_mapping[: len(requests)] = block_table[requests, used // block_size].long() * block_size + used % block_size


@operation
def cpu_attn_reshape_and_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor, *unused: Any
) -> None:
    block_size = key_cache.shape[2]  # a cache is (blocks, key heads, block size, head size)
    key_cache[slots // block_size, :, slots % block_size] = key[: len(slots)]
    value_cache[slots // block_size, :, slots % block_size] = value[: len(slots)]


@operation
def cpu_attention_with_kv_cache(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    output: Tensor,
    starts: Tensor,
    lengths: Tensor,
    scale: float,
    causal: bool,
    alibi: Tensor | None,
    window: int,
    block_table: Tensor,
    softcap: float,
    metadata: Tensor,
    sinks: Tensor | None,
    *unused: Any,
) -> None:
    if not causal or alibi is not None or window != -1 or softcap or sinks is not None:
        raise NotImplementedError("only plain causal attention is supported")
    _, key_heads, block_size, head_size = key_cache.shape
    bounds = starts.tolist()
    for request, length in enumerate(lengths.tolist()):
        start, end = bounds[request : request + 2]
        blocks = block_table[request, : -(-length // block_size)].tolist()
        keys, values = (
            torch.cat([cache[n] for n in blocks], 1)[None, :, :length] for cache in (key_cache, value_cache)
        )
        if end - start == 1:  # a key head's query heads stand in as its query positions
            folded = query[start].view(1, key_heads, -1, head_size)
            output[start] = scaled_dot_product_attention(folded, keys, values, scale=scale).reshape(-1, head_size)
        else:
            mask = torch.ones(end - start, length, dtype=torch.bool).tril(length - (end - start))
            queries = query[None, start:end].transpose(1, 2)
            attended = scaled_dot_product_attention(queries, keys, values, mask, scale=scale, enable_gqa=True)
            output[start:end] = attended[0].transpose(0, 1)


@operation
def silu_and_mul(output: Tensor, both: Tensor) -> None:
    gate, up = both.chunk(2, -1)
    torch.mul(silu(gate), up, out=output)


@operation
def rotary_embedding(
    positions: Tensor, query: Tensor, key: Tensor | None, head_size: int, cos_sin: Tensor, is_neox: bool, *others: Any
) -> None:
    if not is_neox or any(others):
        raise NotImplementedError("only NeoX-style rotary embeddings are supported")
    cos, sin = cos_sin[positions.flatten()].float()[:, None].chunk(2, -1)
    half = cos.shape[-1]
    for states in (query,) if key is None else (query, key):
        heads = states.view(len(cos), -1, head_size)
        first, second = heads[..., :half], heads[..., half : 2 * half]
        heads[..., : 2 * half] = torch.cat((first * cos - second * sin, second * cos + first * sin), -1)


@operation
def greedy_argmax(logits: Tensor) -> Tensor:
    return logits.argmax(-1)


@operation
def fused_gumbel_argmax(logits: Tensor, seeds: Tensor) -> Tensor:
    """By the inverse CDF, which gives the same distribution."""
    generators = (torch.Generator().manual_seed(seed) for seed in seeds.tolist())
    uniforms = torch.cat([torch.rand(1, dtype=torch.float64, generator=each) for each in generators])
    cumulative = logits.softmax(-1).cumsum(-1, dtype=torch.float64)
    return torch.searchsorted(cumulative, uniforms[:, None] * cumulative[:, -1:], right=True)[:, 0]
