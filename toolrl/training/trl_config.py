"""A recipe as TRL's settings."""

import importlib.util
import statistics
from pathlib import Path
from typing import Any

from transformers.integrations import get_reporting_integration_callbacks
from trl import GRPOConfig

from toolrl.errors import InputError, describe
from toolrl.modeling.hardware import Hardware
from toolrl.recipe.schema import Recipe, WarmStart

_TRACKERS = {"tensorboard", "wandb", "trackio"}
# The warm start's rates, as shares of a typical weight.
_RATE = 1.5e-3
_LORA_RATE = 1e-2
_HIGHEST_LORA_RATE = 5e-4
_WARM_UP = 12
_IF_IT_CALLS = 1 / 3  # A model that was trained to call tools has less to learn, and more to lose.


def weight_size(model: Any) -> float:
    """The median matrix's root mean square. Adam moves a weight by about the rate, however large that weight is."""
    matrices = [weight.detach() for name, weight in model.named_parameters() if weight.ndim > 1 and "lora_" not in name]
    return statistics.median(float(each[:64].float().square().mean().sqrt()) for each in matrices)


def auto_warm_start_rate(model: Any, lora: bool, calls_natively: bool) -> float:
    size = weight_size(model) * (_IF_IT_CALLS if calls_natively else 1)
    return min(_HIGHEST_LORA_RATE, _LORA_RATE * size) if lora else _RATE * size


def _config(ours: dict[str, Any], place: str, recipe: Recipe, hardware: Hardware, folder: Path | None) -> GRPOConfig:
    shared = {
        "output_dir": folder and str(folder),
        "optim": "adamw_torch_fused",
        "bf16": False,  # the passes choose their own precision, the same way as the sampler
        "use_cpu": hardware.device.type == "cpu",
        "seed": recipe.train.seed,
        "loss_type": "dapo",
        "vllm_importance_sampling_mode": "token_truncate",
        "num_generations": recipe.train.group_size,
        "per_device_train_batch_size": recipe.train.group_size,
        "disable_dropout": True,  # the sampler has none
        "ddp_find_unused_parameters": False,
        "disable_tqdm": True,
        "report_to": "none",
    }
    try:
        betas = {key: float(ours[key]) for key in ("adam_beta1", "adam_beta2") if key in ours}  # torch refuses a 0
        config = GRPOConfig(**shared | ours | betas)
        get_reporting_integration_callbacks(config.report_to)
    except (ValueError, TypeError) as error:
        raise InputError(f"{place}: {describe(error)}") from error
    for tracker in _TRACKERS & set(config.report_to):
        if importlib.util.find_spec(tracker) is None:
            raise InputError(f"{place}.report_to: {tracker} is not installed. Run: pip install {tracker}")
    config._n_gpu = min(config.n_gpu, 1)  # TRL refuses a process that sees several
    return config


def rl_config(recipe: Recipe, hardware: Hardware, folder: Path | None) -> GRPOConfig:
    ours = {
        "max_steps": max(1, recipe.train.most_steps),
        "learning_rate": recipe.learning_rate,
        "lr_scheduler_type": "constant",
        "temperature": recipe.generation.temperature,
        "delta": 3.0,  # PPO's clip leaves the ratio unbounded where the advantage is negative
        "epsilon_high": 5.0 if recipe.train.trl.get("loss_type") == "cispo" else None,  # TRL would cap at 0.2
    }
    return _config(ours | recipe.train.trl, "train.trl", recipe, hardware, folder)


def warm_start_config(
    recipe: Recipe, settings: WarmStart, hardware: Hardware, folder: Path | None, updates: int, auto_rate: float
) -> GRPOConfig:
    rate = auto_rate if settings.learning_rate == "auto" else settings.learning_rate
    ours = {"max_steps": updates, "learning_rate": rate, "lr_scheduler_type": "linear"}
    if settings.learning_rate == "auto":  # Adam's first steps move every weight by the whole rate
        ours["warmup_steps"] = min(_WARM_UP, updates // 4)
    return _config(ours | settings.trl, "warm_start.trl", recipe, hardware, folder)
