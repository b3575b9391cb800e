"""The trainer's weights under the names that vLLM knows them by."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from toolrl.distributed.fsdp import full_state_dict, save_model
from toolrl.modeling.source import ModelSource


def served_name(name: str, model: Any, source: ModelSource) -> str:
    """transformers loads Qwen3.5's language model alone, but vLLM loads the whole and nests its names."""
    if not source.is_multimodal or model.config.get_text_config() is not model.config:
        return name
    return re.sub(r"^((?:base_model\.model\.)?model\.)(?!language_model\.)", r"\1language_model.", name)


def served_weights(model: Any, source: ModelSource) -> Iterator[tuple[str, torch.Tensor]]:
    return ((served_name(name, model, source), weight) for name, weight in full_state_dict(model))


def save_for_vllm(model: Any, source: ModelSource, folder: Path | None, dtype: torch.dtype | None = None) -> None:
    save_model(model, folder, dtype)
    for file in folder.glob("*.safetensors") if folder and source.is_multimodal else ():
        renamed = {served_name(name, model, source): weight.clone() for name, weight in load_file(file).items()}
        save_file(renamed, file, {"format": "pt"})
