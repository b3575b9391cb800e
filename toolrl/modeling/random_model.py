"""A model with random weights and a tokenizer, made offline, for the self-test and the benchmarks."""

import json
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

_CHATML = (
    "{% for m in messages %}<|im_start|>{{ m['role'] }}\n{{ m['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_MARKERS = ["<|im_start|>", "<|im_end|>", "<|pad|>"]
_KEYS = "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"
SIZES = {  # those keys, and the vocabulary
    "tiny": (2, 128, 192, 2, 1, 512),
    "135m": (30, 576, 1536, 9, 3, 49152),
    "360m": (32, 960, 2560, 15, 5, 49152),
    "1.7b": (28, 2048, 6144, 16, 8, 151936),
    "8b": (36, 4096, 12288, 32, 8, 151936),
}


def _tokenizer(size: int, texts: list[str]) -> Any:
    """It has learned the words of `texts`, so that prompts are about as long as a real tokenizer makes them."""
    backend, alphabet = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel.alphabet()
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    options: dict[str, Any] = {"initial_alphabet": alphabet, "special_tokens": _MARKERS, "show_progress": False}
    backend.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=size, **options))
    described = json.loads(backend.to_str())
    vocabulary = described["model"]["vocab"]
    vocabulary |= {f"Ġw{number}": number for number in range(len(vocabulary), size)}
    backend = Tokenizer.from_str(json.dumps(described))
    special = {"eos_token": _MARKERS[1], "pad_token": _MARKERS[2]}
    return PreTrainedTokenizerFast(tokenizer_object=backend, **special, chat_template=_CHATML)


def save_random_model(folder: Path, size: str, texts: list[str], kind: str = "llama", **changes: Any) -> str:
    *sizes, vocabulary = SIZES[size]
    settings: dict[str, Any] = {"vocab_size": vocabulary, "max_position_embeddings": 32768}
    settings |= dict(zip(_KEYS, sizes, strict=True))
    settings |= {"pad_token_id": 2, "bos_token_id": None, "eos_token_id": 1, "tie_word_embeddings": size != "8b"}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **settings | changes))
    model.to(torch.bfloat16).save_pretrained(folder)  # so that every dtype reads the same values
    _tokenizer(model.config.vocab_size, texts).save_pretrained(folder)
    return str(folder)
