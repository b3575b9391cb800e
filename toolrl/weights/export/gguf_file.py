"""The weights as GGUF, for the models that Ollama's own converter gets wrong.

It knows a tokenizer by its regular expression. GPT-2's, which SmolLM has too, is not spelled out in the file, so
Ollama would split punctuation its own way, and a model trained on `{"` would see `{` and `"`.
"""

import json
from pathlib import Path
from typing import Any

GGUF_FILE = "model.gguf"
_SPLITTERS = {("ByteLevel",): "gpt-2", ("Digits", "ByteLevel"): "smollm"}


def _description(tokenizer: Any) -> dict[str, Any]:
    return json.loads(tokenizer.backend_tokenizer.to_str()) if tokenizer.is_fast else {}


def _splitter(described: dict[str, Any]) -> str | None:
    first = described.get("pre_tokenizer") or {}
    return _SPLITTERS.get(tuple(each.get("type") for each in first.get("pretokenizers", [first])))


def needs_gguf(config: Any, tokenizer: Any) -> bool:
    plain_llama = config.model_type == "llama" and config.rope_parameters["rope_type"] == "default"
    return plain_llama and _splitter(_description(tokenizer)) is not None


def _add_tokenizer(writer: Any, tokenizer: Any, size: int) -> None:
    from gguf import TokenType

    described, added = _description(tokenizer), tokenizer.added_tokens_decoder
    tokens = {number: token for token, number in tokenizer.get_vocab().items()}

    def kind(number: int) -> int:
        if number in added:
            return TokenType.CONTROL if added[number].special else TokenType.USER_DEFINED
        return TokenType.NORMAL if number in tokens else TokenType.UNUSED

    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_splitter(described))
    writer.add_token_list([tokens.get(number, f"<|unused{number}|>") for number in range(size)])
    writer.add_token_types([kind(number) for number in range(size)])
    writer.add_token_merges([" ".join(pair) for pair in described["model"]["merges"]])
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)  # the template writes it, if there is one


def write_gguf(model: Any, tokenizer: Any, path: Path) -> None:
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_vocab_size(config.vocab_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    for add in (writer.add_key_length, writer.add_value_length, writer.add_rope_dimension_count):
        add(config.head_dim)
    writer.add_rope_freq_base(float(config.rope_parameters["rope_theta"]))
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    _add_tokenizer(writer, tokenizer, config.vocab_size)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if "q_proj" in name or "k_proj" in name:  # it rotates neighbouring pairs, where transformers rotates halves
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        values = (weight.half() if weight.dim() > 1 else weight.float()).detach().numpy()
        writer.add_tensor(str(names.get_name(name, try_suffixes=(".weight", ".bias"))), values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
