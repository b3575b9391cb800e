"""Which of TRL's settings work in a recipe. Any other is refused, with the reason."""

from typing import Any

from toolrl.errors import suggest
from toolrl.settings import refuse

WHOLE_DISTRIBUTION = "training samples from the whole distribution, or its gradient is biased. Remove this key"
# The others divide by a micro-batch's size, so the gradient would depend on how a step happened to be cut up.
_LOSS_TYPES = ("dapo", "cispo")
_INSTEAD = {
    "train.steps": ("max_steps", "num_train_epochs"),
    "train.learning_rate": ("learning_rate",),
    "train.group_size": ("num_generations",),
    "train.tasks_per_step": ("generation_batch_size", "steps_per_generation"),
    "train.micro_batch_tokens": ("per_device_train_batch_size", "gradient_accumulation_steps"),
    "train.gradient_checkpointing": ("gradient_checkpointing", "activation_checkpointing"),
    "train.scale_advantages": ("scale_rewards",),
    "train.save_every": ("save_steps", "save_strategy"),
    "train.keep_checkpoints": ("save_total_limit",),
    "train.seed": ("seed", "data_seed"),
    "generation.temperature": ("temperature",),
    "generation.max_new_tokens": ("max_completion_length",),
    "generation.engine": ("use_vllm", "vllm_mode"),
    "generation.vllm": ("vllm_gpu_memory_utilization", "vllm_max_model_length", "vllm_enable_sleep_mode"),
    "model.dtype": ("bf16", "fp16"),
    "model.template_options": ("chat_template_kwargs",),
    "env.max_turns": ("max_tool_calling_iterations",),
    "env.rewards": ("reward_weights",),
    "train.sharding": ("fsdp", "fsdp_config", "deepspeed"),
    "--out": ("output_dir",),
}
_REFUSED = {key: f"toolrl sets this. Use `{instead}`" for instead, keys in _INSTEAD.items() for key in keys}
_REFUSED |= dict.fromkeys(("top_k", "top_p", "min_p", "repetition_penalty", "generation_kwargs"), WHOLE_DISTRIBUTION)
_REFUSED |= dict.fromkeys(
    (
        *("num_iterations", "use_liger_kernel", "mask_truncated_completions", "logging_steps", "eval_strategy"),
        *("sync_ref_model", "cast_lm_head_to_fp32", "use_adaptive_entropy"),
    ),
    "toolrl's training step has no use for this. Remove this key",
)


OPTIMIZER_KEYS = (
    *("optim", "optim_args", "optim_target_modules", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon"),
    *("lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "max_grad_norm"),
)
"""These work in `warm_start.trl` too."""
_SCHEDULE_KEYS = ("lr_scheduler_type", "lr_scheduler_kwargs")
_CLIPPING_KEYS = ("epsilon", "epsilon_high", "delta")
RL_KEYS = (
    *OPTIMIZER_KEYS,
    *_CLIPPING_KEYS,
    *("loss_type", "beta", "use_bias_correction_kl", "entropy_coef", "router_aux_loss_coef", "disable_dropout"),
    *(f"vllm_importance_sampling_{end}" for end in ("correction", "mode", "clip_max", "clip_min", "cap")),
    *("off_policy_mask_threshold", "tf32", "full_determinism", "log_level", "log_level_replica"),
    *("gradient_checkpointing_kwargs", "ddp_find_unused_parameters", "ddp_bucket_cap_mb", "ddp_broadcast_buffers"),
    *("report_to", "run_name", "project", "trackio_space_id", "trackio_bucket_id", "trackio_static_space_id"),
)
_WHY_UNUSED = {
    "importance_sampling_level": "ratios are taken by token, as one for a sequence would erase the turns' credit",
    "top_entropy_quantile": "its quantile would be of a micro-batch, so the gradient would depend on how a step is cut",
    "shuffle_dataset": "tasks are always shuffled, by `train.seed`",
    "vllm_": "toolrl starts vLLM itself, with `generation.vllm` and `generation.server`",
    "gradient_accumulation_steps": "an update takes `warm_start.batch_size` rows",
}


def our_name(key: str) -> str | None:
    """What a recipe calls a setting that other trainers know by this name."""
    others = {"lr": "train.learning_rate", "epochs": "train.steps", "batch_size": "train.tasks_per_step"}
    others |= {"max_tokens": "generation.max_new_tokens", "kl_coef": "train.trl.beta"}
    known = {theirs: ours for ours, keys in _INSTEAD.items() for theirs in keys}
    return (others | {each: f"train.trl.{each}" for each in RL_KEYS} | known).get(key)


def without_effect(settings: dict[str, Any], keys: tuple[str, ...], is_async: bool = False) -> dict[str, str]:
    """Those of the settings that would do nothing, each with the reason. `keys` are the ones that can work."""
    reasons = {}
    for key in (key for key in settings if key not in keys):
        known = (reason for start, reason in _WHY_UNUSED.items() if key.startswith(start))
        reasons[key] = next(known, "toolrl has its own training loop, which doesn't read it")
    if settings.get("lr_scheduler_type") in ("reduce_lr_on_plateau", "greedy"):
        reasons |= dict.fromkeys(_SCHEDULE_KEYS, "this schedule waits for a validation loss, and there is none")
    if settings.get("loss_type") == "cispo":
        reasons |= dict.fromkeys(("epsilon", "delta"), "`cispo` clips at `epsilon_high` alone")
    elif not is_async:
        reasons = dict.fromkeys(_CLIPPING_KEYS, "the ratio is 1 while `train.max_staleness` is 0") | reasons
    return {key: reason for key, reason in reasons.items() if key in settings}


def require_effect(settings: dict[str, Any], keys: tuple[str, ...], is_async: bool = False) -> None:
    for key, reason in without_effect(settings, keys, is_async).items():
        hint = "" if key in keys or not (near := suggest(key, keys)).startswith("Did") else f" {near}"
        refuse(("trl", key), f"this would have no effect, as {reason}. Remove it.{hint}".removesuffix("."))


def check_trl_settings(settings: dict[str, Any]) -> dict[str, Any]:
    for key in settings:
        if key in _REFUSED:
            refuse(key, _REFUSED[key])
    if settings.get("loss_type", "dapo") not in _LOSS_TYPES:
        refuse("loss_type", f"only losses that average over a whole step's tokens work: {', '.join(_LOSS_TYPES)}")
    return settings
