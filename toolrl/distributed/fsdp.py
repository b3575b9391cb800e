"""FSDP2, and full state dicts whether or not a model is sharded. With shards, every rank must make the same calls.

Sharding is applied here and not by Accelerate, which would do so only on a GPU.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch


def adapter_rank(model: Any) -> int | None:
    return model.peft_config["default"].r if hasattr(model, "peft_config") else None


def is_shard(tensor: Any) -> bool:
    return hasattr(tensor, "full_tensor")


def full_tensor(tensor: Any) -> torch.Tensor:
    return tensor.full_tensor() if is_shard(tensor) else tensor


def full_state_dict(model: Any, trained_only: bool = False) -> Iterator[tuple[str, torch.Tensor]]:
    """One at a time. A tied weight comes once."""
    for name, weight in model.named_parameters():
        if weight.requires_grad or not trained_only:
            yield name, full_tensor(weight.detach())


def save_model(model: Any, folder: Path | None, dtype: torch.dtype | None = None) -> None:
    """The adapter if there is one, else the model. A process with no folder only helps to gather."""
    options: dict[str, Any] = {"selected_adapters": ["default"]} if adapter_rank(model) else {}
    if dtype is not None or any(map(is_shard, model.parameters())):
        weights = full_state_dict(model, trained_only=bool(options))
        options["state_dict"] = {name: weight.to("cpu", dtype) for name, weight in weights if folder}
    if folder is not None:
        model.save_pretrained(folder, **options)


def shard(model: Any, device_type: str, size: int) -> None:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(device_type, (size,))
    for layer in [each for each in model.modules() if type(each).__name__ in (model._no_split_modules or ())]:
        fully_shard(layer, mesh=mesh)
    fully_shard(model, mesh=mesh, reshard_after_forward=True)
    model._is_accelerate_prepared = True  # or it would be wrapped in DDP too


def save_optimizer(optimizer: Any, path: Path | None) -> None:
    """Unsharded, so that a run can go on with any number of processes.

    torch's `get_optimizer_state_dict` would name the entries otherwise than format 1 does, and steps a new optimizer.
    """
    saved = optimizer.state_dict()

    def gathered(value: torch.Tensor) -> torch.Tensor | None:
        value = full_tensor(value)
        return value.cpu() if path else None

    state = {n: {key: gathered(value) for key, value in each.items()} for n, each in saved["state"].items()}
    if path is not None:
        torch.save(saved | {"state": state}, path)


def load_optimizer(optimizer: Any, path: Path) -> None:
    from torch.distributed.tensor import distribute_tensor

    saved = torch.load(path, "cpu", weights_only=True, mmap=True)
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    for number, state in saved["state"].items():
        weight = weights[number]
        for key, value in state.items():
            if is_shard(weight) and value.dim():
                value = distribute_tensor(value, weight.device_mesh, weight.placements, src_data_rank=None)
            state[key] = value.clone()  # or it would stay mapped to a file that gets pruned
    optimizer.load_state_dict(saved)
