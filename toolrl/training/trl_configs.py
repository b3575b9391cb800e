"""A recipe as TRL's settings."""

import dataclasses
import importlib.util
import math
from pathlib import Path
from typing import Any

from transformers.integrations import get_reporting_integration_callbacks
from trl import GRPOConfig

from toolrl.engines.hardware import Hardware
from toolrl.errors import InputError, WorkError, describe, suggest
from toolrl.recipe.schema import Recipe
from toolrl.training.sizing import Sizing

_TRACKERS = {"tensorboard", "wandb", "trackio"}


def trl_config(
    kind: Any, ours: dict[str, Any], theirs: dict[str, Any], place: str, recipe: Recipe, hardware: Hardware
) -> Any:
    """`theirs` is what the recipe passes on, from `place`."""
    known = [field.name for field in dataclasses.fields(kind)]
    if unknown := next((key for key in theirs if key not in known), None):
        raise InputError(f"{place}.{unknown}: TRL's {kind.__name__} has no such setting. {suggest(unknown, known)}")
    checkpointing = next(name for name in ("activation_checkpointing", "gradient_checkpointing") if name in known)
    shared = {
        "optim": "adamw_torch_fused",
        checkpointing: Sizing.of(recipe, hardware.is_cuda).gradient_checkpointing,
        "bf16": False,  # the passes choose their own precision, the same way as the sampler
        "use_cpu": hardware.device.type == "cpu",
        "seed": recipe.train.seed,
        "logging_steps": 1,
        "logging_nan_inf_filter": False,
        "ddp_find_unused_parameters": False,
        "disable_tqdm": True,
        "report_to": "none",
    }
    try:
        config = kind(**shared | ours | theirs)
        get_reporting_integration_callbacks(config.report_to)
    except (ValueError, TypeError) as error:
        raise InputError(f"{place}: {describe(error)}") from error
    for tracker in _TRACKERS & set(config.report_to):
        if importlib.util.find_spec(tracker) is None:
            raise InputError(f"{place}.report_to: {tracker} is not installed. Run: pip install {tracker}")
    config._n_gpu = min(config.n_gpu, 1)  # TRL refuses a process that sees several
    return config


def grpo_config(recipe: Recipe, hardware: Hardware, folder: Path | None) -> GRPOConfig:
    train = recipe.train
    ours = {
        "output_dir": folder and str(folder),
        "max_steps": train.steps,
        "learning_rate": recipe.learning_rate,
        "lr_scheduler_type": "constant",
        "loss_type": "dapo",
        "vllm_importance_sampling_mode": "token_truncate",
        "temperature": recipe.generation.temperature,
        "num_generations": train.group_size,
        "per_device_train_batch_size": train.group_size,
        "disable_dropout": True,  # the sampler has none
        "save_steps": train.save_every,
        "ignore_data_skip": True,
    }
    return trl_config(GRPOConfig, ours, train.trl, "train.trl", recipe, hardware)


def require_finite(value: float, what: str, setting: str = "train.learning_rate") -> None:
    if not math.isfinite(value):
        raise WorkError(f"The {what} is {value}, so nothing was saved from it. Lower `{setting}`, and use --resume.")
