"""An estimate of a run's peak memory, from the model's configuration alone."""

import contextlib
import importlib.util
from typing import TYPE_CHECKING

import psutil

from toolrl.engines.base import LOCAL_CACHE_PART, default_max_batch
from toolrl.engines.vllm.flags import vllm_share
from toolrl.envs.environment import Environment
from toolrl.findings import Finding
from toolrl.modeling.shape import SCORES_KEPT, Shape
from toolrl.recipe.schema import Recipe
from toolrl.rollout.context import RolloutContext
from toolrl.training.teacher_sources import teacher_source

if TYPE_CHECKING:  # it imports torch
    from toolrl.modeling.hardware import Hardware

_RUNTIME_BYTES = 0.7e9
_TASKS_MEASURED = 200


def trained_parameters(recipe: Recipe, shape: Shape) -> int:
    sides = 7 * shape.width + 2 * shape.query_width + 2 * shape.key_width + 3 * shape.mlp_width
    return shape.layers * recipe.model.lora.r * sides if recipe.model.lora else shape.parameters


def _workers_bytes(agents: int) -> int:
    """Of the workers and servers that have started so far, or of that many `agents` as large as the largest."""
    sizes = [0]
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            sizes.append(child.memory_info().rss)
    return max(sum(sizes), agents * max(sizes))


def estimate_memory(
    recipe: Recipe, shape: Shape, on_gpu: bool, value_bytes: int, longest_row: int, cache_bytes: int
) -> dict[str, float]:
    """Bytes at the peak, by use. Sampling and the backward pass take turns, so only the larger counts."""
    lora, trained = recipe.model.lora, trained_parameters(recipe, shape)
    weights = trained * 4 + (shape.parameters * value_bytes if lora else 0)
    tokens = max(recipe.train.token_budget(on_gpu, value_bytes), longest_row)
    recomputes = recipe.train.recomputes(on_gpu)
    layer = 20 * shape.width + value_bytes * (4 * shape.mlp_width + 3 * shape.query_width + 10 * shape.key_width)
    if not on_gpu:
        layer += value_bytes * min(shape.heads * longest_row // 2, SCORES_KEPT[value_bytes] // tokens)
    kept = layer + 4 * shape.width * shape.layers if recomputes else layer * shape.layers
    logits = min(tokens * shape.vocabulary, 2**26 if recomputes else 2**40) * value_bytes
    copy = shape.parameters * value_bytes
    backward = trained * 4 + tokens * kept + logits + (0 if recomputes or lora else copy)
    sampling = copy + cache_bytes
    parts = {"weights": weights, "optimizer": trained * 8, "libraries": _RUNTIME_BYTES}
    if recipe.train.trl.get("beta") and not lora:
        parts["reference model"] = weights
    return parts | ({"backward pass": backward} if backward > sampling else {"sampling": sampling})


def vllm_problem(shape: Shape, memory: dict[str, float], share: float, available: int, context: int) -> str | None:
    """While it samples, vLLM holds its share of the GPU beside the trainer's weights and optimizer."""
    needed = 2 * (shape.parameters + context * shape.layers * 2 * shape.key_width) + _RUNTIME_BYTES
    resting = _resting(memory)
    if needed > share * available:
        return f"vLLM needs about {needed / 1e9:.1f} GB, and its share of the GPU is {share * available / 1e9:.1f} GB."
    if resting > (1 - share) * available:
        return f"The trainer keeps about {resting / 1e9:.1f} GB, which doesn't fit beside vLLM's {share:.0%} share."
    return None


def _longest_row(context: RolloutContext, env: Environment) -> int:
    """A long prompt, what the examples' results add to theirs, and every turn at its cap."""
    prompt = max(len(context.prompt_ids(env, task)) for task in env.train_tasks[:_TASKS_MEASURED])
    examples = [context.with_tokens(env, example).turns for example in env.examples]
    grown = max((len(turn.prompt_ids) - len(turns[0].prompt_ids) for turns in examples for turn in turns), default=0)
    return min(context.max_context, prompt + grown + env.spec.max_turns * context.recipe.generation.max_new_tokens)


def check_memory(context: RolloutContext, hardware: "Hardware") -> tuple[dict[str, float], list[Finding]]:
    """The estimate, and whether it fits. Both the dry run and `train` ask."""
    recipe, shape, free = context.recipe, Shape.of(context.source.config), hardware.free_memory
    longest, size = max(_longest_row(context, env) for env in context.envs), hardware.dtype.itemsize
    episodes = max(recipe.eval.tasks, recipe.train.tasks_per_step * recipe.train.group_size)
    in_flight = min(episodes, recipe.generation.max_batch or default_max_batch(hardware.is_cuda))
    cache = min(in_flight * longest * shape.cached_bytes(size), free // LOCAL_CACHE_PART)
    uses_vllm = hardware.is_cuda and recipe.generation.engine != "local" and importlib.util.find_spec("vllm")
    # vLLM fits its cache to what is left, and `vllm_problem` says if that is too little.
    memory = estimate_memory(recipe, shape, hardware.is_cuda, size, longest, 0 if uses_vllm else cache)
    if hardware.forward_record_bytes and not recipe.train.recomputes(hardware.is_cuda):
        tokens = recipe.train.tasks_per_step * recipe.train.group_size * longest
        memory["sampler's forward pass"] = min(hardware.forward_record_bytes, tokens * shape.linear_outputs * size)
    for teacher in {env.spec.teacher for env in context.envs if env.spec.teacher}:
        copies = 1 if hardware.is_cuda else 2  # the fused layers hold their own
        count = Shape.of(teacher_source(context, teacher).config).parameters
        memory["teachers"] = memory.get("teachers", 0) + copies * size * count
    agents = sum(min(env.agent.spec.workers, in_flight) for env in context.envs if env.agent)
    memory |= {"workers": size} if not hardware.is_cuda and (size := _workers_bytes(agents)) else {}
    findings = [memory_finding(recipe, hardware.is_cuda, memory, free)]
    if uses_vllm and recipe.generation.engine != "server":
        share = vllm_share(free - _resting(memory), hardware.memory, keeps_it=recipe.train.max_staleness > 0)
        share = recipe.generation.vllm.get("gpu_memory_utilization", share)
        if problem := vllm_problem(shape, memory, share, hardware.memory, context.max_context):
            lora = "`model.lora: true`, " * (not recipe.model.lora)
            remedy = f"Try {lora}a lower `generation.max_context`, or vLLM servers on other GPUs."
            findings.append(Finding("memory", "warning", f"{problem} {remedy}"))
    return memory, findings


def _resting(memory: dict[str, float]) -> float:
    return sum(size for use, size in memory.items() if use not in ("backward pass", "sampling"))


def memory_finding(recipe: Recipe, on_gpu: bool, memory: dict[str, float], available: int) -> Finding:
    parts = ", ".join(f"{use} {size / 1e9:.1f}" for use, size in memory.items())
    message = f"Peak memory: about {sum(memory.values()) / 1e9:.1f} GB of {available / 1e9:.1f} GB ({parts})."
    if sum(memory.values()) <= available:
        return Finding("memory", "info", message)
    switches = "`model.lora: true`, " * (not recipe.model.lora)
    switches += "`train.gradient_checkpointing: true`, " * (not recipe.train.recomputes(on_gpu))
    remedy = f"Try {switches}a lower `train.micro_batch_tokens` or a smaller model."
    return Finding("memory", "warning", f"{message} It won't fit here. {remedy}")
