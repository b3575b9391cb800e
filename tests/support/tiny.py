"""Tiny models and a tokenizer, made on the spot, so that most tests download nothing."""

import functools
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
from toolrl.modeling.tree_attention import ATTENTION_NAME, why_not_tree
from toolrl.tools.base import Tool, one_text

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m['role'] }}\n{{ m['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
CALCULATOR = Tool("calculator", "Evaluate an arithmetic expression.", one_text("expression"), None).schema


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
    config = AutoConfig.for_model(kind, **sizes | tokens | changes)
    attention = {} if why_not_tree(config) else {"attn_implementation": ATTENTION_NAME}
    made = AutoModelForCausalLM.from_config(config, **attention).eval()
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
