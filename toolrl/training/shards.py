"""FSDP2. It is applied here and not by Accelerate, which would do so only on a GPU."""

from pathlib import Path
from typing import Any

import torch

from toolrl.engines.hardware import Hardware
from toolrl.engines.team import Team
from toolrl.engines.whole import is_shard, whole


def shard(model: Any, hardware: Hardware, team: Team) -> None:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(hardware.device.type, (team.size,))
    for layer in [each for each in model.modules() if type(each).__name__ in (model._no_split_modules or ())]:
        fully_shard(layer, mesh=mesh)
    fully_shard(model, mesh=mesh, reshard_after_forward=True)
    model._is_accelerate_prepared = True  # or it would be wrapped in DDP too


def save_optimizer(optimizer: Any, path: Path | None) -> None:
    """Whole, so that a run can go on with any number of processes."""
    saved = optimizer.state_dict()

    def gathered(value: torch.Tensor) -> torch.Tensor | None:
        value = whole(value)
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
