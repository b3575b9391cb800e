"""Chooses the engine that samples from a model, and opens it."""

import importlib.util
from dataclasses import dataclass
from typing import Any

import torch

from toolrl.engines.base import Engine
from toolrl.engines.hf_generate import HFGenerateEngine
from toolrl.engines.local.engine import LocalEngine
from toolrl.errors import InputError, install_hint
from toolrl.modeling.hardware import Hardware
from toolrl.modeling.loading import load_model
from toolrl.modeling.source import ModelSource
from toolrl.modeling.tree_attention import why_not_tree
from toolrl.recipe.schema import Recipe


@dataclass(frozen=True)
class EngineChoice:
    """An engine, and why it was chosen."""

    name: str
    note: str


def choose_engine(wanted: str, hardware: Hardware, config: Any, training: bool = False) -> EngineChoice:
    """Servers are for training. Other commands would have to change their weights, and so choose as `auto` does."""
    wanted = "auto" if wanted == "server" and not training else wanted
    has_vllm = importlib.util.find_spec("vllm") is not None
    if wanted == "vllm" and not has_vllm:
        raise InputError(f"`generation.engine` is vllm, which is not installed. {install_hint('vllm')}")
    name = wanted if wanted != "auto" else "vllm" if hardware.is_cuda and has_vllm else "local"
    note = f"vLLM servers, and training on {hardware}" if name == "server" else f"{name} on {hardware}"
    if wanted == "auto" and name == "local":
        note += f". vLLM would be faster. {install_hint('vllm')}" if hardware.is_cuda else ", as there is no NVIDIA GPU"
    if config is not None and (why := why_not_tree(config)):
        note += f". This model takes the plain path, without shared prefixes, because {why}"
    return EngineChoice(name, note)


def open_engine(
    name: str, recipe: Recipe, source: ModelSource, context: int, hardware: Hardware, trained: Any = None
) -> Engine:
    """`trained` is the trainer's model, which the local engine shares. Without one, the source is loaded."""
    if name == "vllm":
        from toolrl.engines.vllm.colocated import VllmEngine

        # An engine that samples while the trainer steps can't sleep.
        settings = {"enable_sleep_mode": False} if recipe.train.max_staleness else {}
        return VllmEngine(source, settings | recipe.generation.vllm, context, hardware, trained)
    if trained is None:
        # On a CPU, float32 weights stay so, to give just the figures that the evaluation after training gave.
        saved_in_full = hardware.device.type == "cpu" and getattr(source.config, "dtype", None) == torch.float32
        trained = load_model(source, hardware.device, torch.float32 if saved_in_full else hardware.dtype)
    return (HFGenerateEngine if why_not_tree(trained.config) else LocalEngine)(trained, hardware.dtype)
