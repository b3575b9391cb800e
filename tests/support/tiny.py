"""Tiny models and a tokenizer, made on the spot, so that most tests download nothing."""

import functools
import itertools
import json
import random
from pathlib import Path

import pytest
import torch
import trl
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from toolrl.chat.format import ChatFormat
from toolrl.chat.transcript import Transcript
from toolrl.episode import ToolCall, Turn
from toolrl.tools.base import Tool, one_text
from toolrl.training.batch import episode_samples

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m['role'] }}\n{{ m['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
CALCULATOR = Tool("calculator", "Evaluate an arithmetic expression.", one_text("expression"), None).schema


_SLIDING = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
_GRANITE = {"embedding_multiplier": 3.0, "logits_scaling": 2.0, "residual_multiplier": 0.3, "attention_multiplier": 0.1}
_DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 16}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 8, "mamba_chunk_size": 16}
_GRANITE_4 = _GRANITE | _MAMBA | {"num_local_experts": 0, "shared_intermediate_size": 96}
_GRANITE_4 |= {"position_embedding_type": "rope"}
FAST = {
    "llama": {"tie_word_embeddings": True},
    "qwen2": {},
    "qwen3": {},
    "mistral": {"sliding_window": 8},
    "smollm3": {"no_rope_layers": [1, 0]},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "router_aux_loss_coef": 0.0},
    "granite": _GRANITE,
    "granitemoehybrid": _GRANITE_4 | {"layer_types": ["attention"] * 2, "router_aux_loss_coef": 0.0},
    "gemma2": _SLIDING | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "gemma3_text": _SLIDING,
    "phi": {},
    "phi3": {},
    "olmo2": {},
    "olmo3": _SLIDING,
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": _DELTA | {"layer_types": ["linear_attention", "full_attention"]},
}
"""What makes a tiny model of each family show that family's quirks."""
PLAIN = {
    "granitemoehybrid": _GRANITE_4 | {"layer_types": ["mamba", "attention"], "router_aux_loss_coef": 0.0},
    "bloom": {"head_dim": None},
}


def bundled_template(name):
    return (Path(trl.__file__).parent / "chat_templates" / f"{name}.jinja").read_text(encoding="utf-8")


def downloaded_tokenizer(name):
    try:
        return AutoTokenizer.from_pretrained(name)
    except OSError:
        pytest.skip(f"{name} can't be downloaded here")


@functools.cache
def _vocabulary():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=600, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    backend.train_from_iterator([bundled_template("qwen3"), *[json.dumps(CALCULATOR)] * 20], trainer)
    return backend.to_str()


def tokenizer(template=CHATML, special=("<|im_start|>",), eos="<|im_end|>", **others):
    made = PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(_vocabulary()), eos_token=eos, **others)
    made.add_tokens(list(special), special_tokens=True)
    made.add_tokens(TAGS)
    made.chat_template = template
    return made


def model(kind="llama", seed=0, **changes):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 640, "head_dim": 32}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 2048}
    tokens = {"pad_token_id": None, "bos_token_id": None, "eos_token_id": 600, "initializer_range": 0.1}
    settings = {key: value for key, value in (sizes | tokens | changes).items() if value or key != "head_dim"}
    config = AutoConfig.for_model(kind, **settings)
    attention = "eager" if changes.get("attn_logit_softcapping") else None  # as `load_model` chooses
    made = AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()
    for weight in (each for each in made.parameters() if each.dim() == 1):  # ones and zeros would hide mistakes
        weight.data += 0.1 * torch.randn_like(weight)
    return made


def save(folder, made, its_tokenizer):
    made.save_pretrained(folder)
    its_tokenizer.save_pretrained(folder)
    return str(folder)


def plain_logprobs(made, ids, temperature=1.0):
    """The reference: transformers' own pass over one row. Entry n is for token n + 1."""
    logits = made(input_ids=torch.tensor([ids])).logits[0, :-1].float() / temperature
    return logits.log_softmax(-1).gather(1, torch.tensor(ids[1:])[:, None])[:, 0]


def question(number):
    return f"Question {number}"


def taught_caller():
    made, chat = model("qwen3", initializer_range=0.02), ChatFormat(tokenizer(bundled_template("qwen3")))
    rng, optimizer = random.Random(0), torch.optim.AdamW(made.parameters(), 4e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.05, 150)
    for _ in range(150):
        opening, history = [{"role": "user", "content": question(rng.randrange(40))}], rng.choice(["keep", "drop"])
        for expression, result in (("2+2", "4"), ("2+3", "5")):
            transcript = Transcript(chat, opening, [CALCULATOR], history)
            call = Turn(
                "", reasoning=rng.choice(["add", "sum"]), calls=[ToolCall("calculator", {"expression": expression})]
            )
            call.observations = [{"role": "tool", "content": result}]
            for turn in (call, Turn("", content=result, reasoning="done")):
                turn.output_ids = chat.ids_of(turn, [CALCULATOR])
                (-plain_logprobs(made, transcript.ids + turn.output_ids)[-len(turn.output_ids) :].sum()).backward()
                if turn.observations:
                    transcript.add(turn)
        torch.nn.utils.clip_grad_norm_(made.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return made, chat.tokenizer


def taught(folder, start, examples, steps):
    """The model at `start`, after it has imitated these episodes, which have their tokens."""
    made = AutoModelForCausalLM.from_pretrained(start)
    optimizer, rows = torch.optim.AdamW(made.parameters(), 3e-3), [r for e in examples for r in episode_samples(e)]
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, steps)
    for _, row in zip(range(steps), itertools.cycle(rows)):
        (-plain_logprobs(made, row.ids)[[position - 1 for position in row.trained]].mean()).backward()
        torch.nn.utils.clip_grad_norm_(made.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return save(folder, made, AutoTokenizer.from_pretrained(start))
