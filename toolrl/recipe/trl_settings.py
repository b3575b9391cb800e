"""Which of TRL's settings a recipe may pass on."""

from typing import Any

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
_REFUSED |= dict.fromkeys(
    ("top_k", "top_p", "min_p", "repetition_penalty", "generation_kwargs"),
    WHOLE_DISTRIBUTION,
)
_REFUSED |= dict.fromkeys(
    (
        *("num_iterations", "use_liger_kernel", "mask_truncated_completions", "logging_steps", "eval_strategy"),
        *("sync_ref_model", "cast_lm_head_to_fp32", "use_adaptive_entropy"),
    ),
    "toolrl's training step has no use for this. Remove this key",
)


def check_trl_settings(settings: dict[str, Any]) -> dict[str, Any]:
    for key in settings:
        if key in _REFUSED:
            refuse(key, _REFUSED[key])
    if settings.get("loss_type", "dapo") not in _LOSS_TYPES:
        refuse("loss_type", f"only losses that average over a whole step's tokens work: {', '.join(_LOSS_TYPES)}")
    return settings
