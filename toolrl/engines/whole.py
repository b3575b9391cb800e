"""A model's whole weights, whether or not they are sharded. With shards, every process must make the same calls."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch


def adapter_rank(model: Any) -> int | None:
    return model.peft_config["default"].r if hasattr(model, "peft_config") else None


def is_shard(tensor: Any) -> bool:
    return hasattr(tensor, "full_tensor")


def whole(tensor: Any) -> torch.Tensor:
    return tensor.full_tensor() if is_shard(tensor) else tensor


def whole_weights(model: Any, trained_only: bool = False) -> Iterator[tuple[str, torch.Tensor]]:
    """One at a time. A tied weight comes once."""
    for name, weight in model.named_parameters():
        if weight.requires_grad or not trained_only:
            yield name, whole(weight.detach())


def save_whole(model: Any, folder: Path | None, dtype: torch.dtype | None = None) -> None:
    """The adapter if there is one, else the model. A process with no folder only helps to gather."""
    options: dict[str, Any] = {"selected_adapters": ["default"]} if adapter_rank(model) else {}
    if dtype is not None or any(map(is_shard, model.parameters())):
        weights = whole_weights(model, trained_only=bool(options))
        options["state_dict"] = {name: weight.to("cpu", dtype) for name, weight in weights if folder}
    if folder is not None:
        model.save_pretrained(folder, **options)
