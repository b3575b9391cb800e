"""Counts the kernels that a training pass would launch on a GPU, on any machine.

The model has Qwen3-1.7B's layers, LoRA and gradient checkpointing, as `gsm8k-gpu` does, and is narrow, which changes no
count. Its vocabulary and the head's chunks shrink alike. An operation that only views its input launches nothing.
"""

import json
import random
from typing import Annotated, Any
from unittest import mock

import typer

_LAYERS = 28
_VOCABULARY = 151_936
_SHRUNK = 128
_GROUPS = 4
_EPISODES = 8
_PROMPT = 250
_ALLOCATIONS = ("empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view", "lift_fresh")


def _rows() -> list[Any]:
    """One micro-batch: a few groups, whose episodes share their prompt and little else."""
    from toolrl.training.batch import TrainingSample

    rng = random.Random(0)
    vocabulary = range(_VOCABULARY // _SHRUNK)
    rows = []
    for _ in range(_GROUPS):
        prompt = rng.choices(vocabulary, k=_PROMPT)
        for _ in range(_EPISODES):
            ids = prompt + rng.choices(vocabulary, k=rng.randrange(120, 330))
            rows.append(TrainingSample(ids, list(range(_PROMPT, len(ids)))))
    return sorted(rows, key=lambda row: row.ids)


def _model() -> Any:
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
    sizes |= {"head_dim": 8, "num_hidden_layers": _LAYERS, "vocab_size": _VOCABULARY // _SHRUNK}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3", **sizes), dtype=torch.bfloat16)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return get_peft_model(model, LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")).train()


def _count(model: Any, rows: list[Any], uses_tree: bool) -> int:
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    from toolrl.modeling.hardware import computing_in
    from toolrl.modeling.logprobs import TokenScorer

    class Counter(TorchDispatchMode):
        total = 0

        def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
            name = operation.overloadpacket.__name__
            self.total += not (operation.is_view or name in _ALLOCATIONS)
            return operation(*arguments, **(keywords or {}))

    scorer = TokenScorer(1.0, uses_tree, entropy_has_gradient=False, recompute=True, uses_flex=uses_tree)
    scorer.attach(model)
    with Counter() as counter:
        with computing_in(torch.bfloat16, torch.device("cpu")):
            loss = scorer(model, rows).logprobs.sum()
        loss.backward()
    return counter.total


def count_launches() -> dict[str, Any]:
    import torch
    from torch.nn.functional import scaled_dot_product_attention

    from toolrl.modeling import flex_tree, logprobs
    from toolrl.modeling.loading import skip_adapter_casts
    from toolrl.modeling.tree_attention import ATTENTION_NAME
    from toolrl.training.micro_batches import computed_tokens

    def stand_in(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **_: Any) -> torch.Tensor:
        """Compiled FlexAttention launches one kernel forwards and two backwards. This counts one more each way."""
        return scaled_dot_product_attention(query, key[:, :, :1], value[:, :, :1], enable_gqa=True).neg()

    rows = _rows()
    plain = _count(_model(), rows, uses_tree=False)
    model = _model()
    model.set_attn_implementation(ATTENTION_NAME)
    skip_adapter_casts(model)
    with (
        mock.patch.object(flex_tree, "kernel", lambda device: stand_in),
        mock.patch.object(logprobs, "_LOGITS_AT_ONCE", logprobs._LOGITS_AT_ONCE // _SHRUNK),
        mock.patch.object(logprobs, "_FITS_CPU_CACHE", 2**40),  # a GPU takes each chunk whole
    ):
        ours = _count(model, rows, uses_tree=True)
    return {"tokens": computed_tokens(rows, shared=True), "toolrl": ours, "plain": plain, "ratio": ours / plain}


def launches(as_json: Annotated[bool, typer.Option("--json")] = False) -> None:
    """Count the operations of a training pass as set for CUDA, and of transformers' plain pass."""
    found = count_launches()
    text = "For {tokens:,} tokens, toolrl launches {toolrl:,} and the plain pass {plain:,}: a ratio of {ratio:.2f}."
    print(json.dumps(found) if as_json else text.format(**found))
