"""Loads a model's weights."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM

from toolrl.modeling.hardware import tune_memory
from toolrl.modeling.source import ModelSource, load_failure


def load_model(source: ModelSource, device: torch.device, dtype: torch.dtype | str, trainable: bool = False) -> Any:
    """An adapter is merged in, unless it is to be trained further."""
    tune_memory()
    try:
        model = AutoModelForCausalLM.from_pretrained(
            source.base,
            revision=source.revision,
            dtype=dtype,
            trust_remote_code=source.trust_remote_code,
            use_kernels=False,  # they would be downloaded, and swapped in after the fast path has been checked
        )
        if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
            model.set_attn_implementation("eager")  # transformers 5.17 would take SDPA, which drops the cap
        if source.adapter is not None:
            from peft import PeftModel

            model = PeftModel.from_pretrained(model, source.adapter, is_trainable=trainable)
            model = model if trainable else model.merge_and_unload().requires_grad_()
    except Exception as error:
        raise load_failure(source.adapter or source.base, error) from error
    return model.to(device)


def skip_adapter_casts(model: Any) -> None:
    """PEFT casts each input to its adapter's float32. Under autocast, the product then only casts it back."""
    for module in model.modules():
        if hasattr(module, "cast_input_dtype_enabled"):
            module.cast_input_dtype_enabled = False
