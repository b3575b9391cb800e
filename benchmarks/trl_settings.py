"""What every benchmark gives TRL's trainers, so that they spend their time on training alone."""

import dataclasses
from typing import Any

import torch


def fastest(config: type[Any]) -> dict[str, Any]:
    """For that class of configuration. Recomputing activations is TRL's default, under one of two names."""
    known = {field.name for field in dataclasses.fields(config)}
    return {
        "optim": "adamw_torch_fused",
        "use_cpu": not torch.cuda.is_available(),
        "save_strategy": "no",
        "report_to": "none",
        **dict.fromkeys(known & {"activation_checkpointing", "gradient_checkpointing"}, False),
    }
