"""The `vllm serve` command for a server that training samples from."""

import json
from typing import Any

from toolrl.modeling.source import ModelSource
from toolrl.recipe.schema import Recipe

QUIET_VLLM = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
SERVER_VARIABLES = QUIET_VLLM | {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)


def max_lora_rank(rank: int) -> int:
    """vLLM takes only these."""
    return next((allowed for allowed in _LORA_RANKS if allowed >= rank), rank)


def lora_flags(rank: int) -> list[str]:
    return ["--enable-lora", "--max-lora-rank", str(max_lora_rank(rank))]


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
        # On a CPU, vLLM dies if it reads a prompt in two parts for a request that has a seed.
        **({} if on_gpu else {"enable_chunked_prefill": False}),
    }


def server_command(recipe: Recipe, source: ModelSource, dtype: str, on_gpu: bool, host: str, port: int) -> list[str]:
    lora, servers = recipe.model.lora, recipe.generation.server
    dtype = "bfloat16" if lora and dtype == "float32" else dtype  # vLLM's LoRA needs 16 bits
    options = sampler_options(source, source.context(recipe.generation.max_context), dtype, on_gpu)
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
