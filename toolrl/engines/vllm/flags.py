"""The `vllm serve` command for a server that training samples from."""

import json
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from toolrl.modeling.source import ModelSource
from toolrl.recipe.schema import Recipe

if TYPE_CHECKING:  # it imports torch
    from toolrl.modeling.hardware import Hardware

_SHARE_BESIDE_A_TRAINER = 0.3
_MARGIN_BYTES = 1.5e9  # for CUDA graphs, and for the trainer's fragments
QUIET_VLLM = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
SERVER_VARIABLES = QUIET_VLLM | {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)


def max_lora_rank(rank: int) -> int:
    """vLLM takes only these."""
    return next((allowed for allowed in _LORA_RANKS if allowed >= rank), rank)


def lora_flags(rank: int) -> list[str]:
    return ["--enable-lora", "--max-lora-rank", str(max_lora_rank(rank))]


def vllm_share(free: float, total: float, keeps_it: bool) -> float:
    """Its `gpu_memory_utilization`. An engine that `keeps_it` during the backward pass leaves half for that."""
    return round(min(max((free - _MARGIN_BYTES) / total / (1 + keeps_it), 0.01), 0.9), 3)


def place_vllm(free: float, total: float, needed: float, backward: float, may_sleep: bool) -> tuple[float, bool]:
    """Its share of the GPU, and whether it sleeps during the backward pass. All sizes are in bytes.

    `needed` is for its weights and a step's cache, and `backward` what the trainer's backward pass adds to its rest.
    """
    fits_beside = needed + backward + _MARGIN_BYTES <= free
    sleeps = may_sleep and not fits_beside
    most = vllm_share(free, total, keeps_it=bool(backward) and not (sleeps or fits_beside))
    return min(most, math.ceil(1000 * needed / total) / 1000), sleeps


def sampler_options(source: ModelSource, context: int, dtype: str, on_gpu: bool) -> dict[str, Any]:
    """What any vLLM needs to sample from just the distribution that is trained."""
    return {
        "revision": source.revision,
        "dtype": dtype,
        "max_model_len": context,
        "generation_config": "vllm",  # the model's own would add top-k or a repetition penalty
        "logprobs_mode": "processed_logprobs",  # the default ignores the temperature
        "enable_prefix_caching": True,
        "enforce_eager": not on_gpu,
        "trust_remote_code": source.trust_remote_code,
        **({"language_model_only": True} if source.is_multimodal else {}),
        # On a CPU, vLLM dies if it reads a prompt in two parts for a request that has a seed.
        **({} if on_gpu else {"enable_chunked_prefill": False}),
    }


def server_placement(recipe: Recipe, gpus: int, variables: Mapping[str, str]) -> tuple[dict[str, str], dict[str, Any]]:
    """Variables and options that leave room for a trainer on this machine, which starts from the first GPU."""
    needed = recipe.generation.vllm.get("tensor_parallel_size", 1)
    if not gpus or "CUDA_VISIBLE_DEVICES" in variables:
        return {}, {}
    if gpus > needed:
        return {"CUDA_VISIBLE_DEVICES": ",".join(map(str, range(gpus - needed, gpus)))}, {}
    return {}, {"gpu_memory_utilization": _SHARE_BESIDE_A_TRAINER} if gpus == 1 else {}


def server_command(
    recipe: Recipe, source: ModelSource, hardware: "Hardware", placed: dict[str, Any], host: str, port: int
) -> list[str]:
    lora, servers, context = recipe.model.lora, recipe.generation.server, source.context(recipe.generation.max_context)
    options = sampler_options(source, context, hardware.vllm_dtype(bool(lora)), hardware.is_cuda) | placed
    if servers.sync == "nccl":
        options["weight_transfer_config"] = {"backend": "nccl"}
    words = ["vllm", "serve", source.base, "--host", host, "--port", str(port)]
    words += lora_flags(source.lora_rank or lora.r) if lora else []
    for name, value in (options | recipe.generation.vllm).items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        elif value is not None:
            words += [f"--{flag}", value if isinstance(value, str) else json.dumps(value)]
    return words
