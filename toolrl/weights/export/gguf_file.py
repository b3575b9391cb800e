"""Writes a model as GGUF, for the architectures that Ollama's own converter refuses or gets wrong."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from toolrl.errors import InputError

GGUF_FILE = "model.gguf"
_ARCHITECTURES = {name: name for name in ("llama", "qwen3", "smollm3", "granite")} | {"granitemoehybrid": "granite"}
_OLLAMA_CONVERTS = ("llama", "mixtral", "qwen2", "gemma", "gemma2", "gemma3", "gemma3_text", "phi3", "gpt_oss")
# llama.cpp's names for ways to split text: by the steps, or by how many digits a regular expression takes at once.
_SPLITTERS = {("ByteLevel",): "gpt-2", ("Digits", "ByteLevel"): "smollm"}
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS|"
_WORDS += r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_PATTERNS = {_WORDS.replace("DIGITS", r"\p{N}"): "qwen2", _WORDS.replace("DIGITS", r"\p{N}{1,3}"): "dbrx"}


def _description(tokenizer: Any) -> dict[str, Any]:
    return json.loads(tokenizer.backend_tokenizer.to_str()) if tokenizer.is_fast else {}


def _splitter(described: dict[str, Any]) -> str | None:
    first = described.get("pre_tokenizer") or {}
    steps = first.get("pretokenizers", [first])
    name = _SPLITTERS.get(tuple(each.get("type") for each in steps))
    name = name or _PATTERNS.get(steps[0].get("pattern", {}).get("Regex"))
    return "llama-bpe" if name == "dbrx" and described["model"].get("ignore_merges") else name


def needs_gguf(config: Any, tokenizer: Any) -> bool:
    """Raises if Ollama would import the model neither way."""
    kind, splitter = config.model_type, _splitter(_description(tokenizer))
    is_plain = (
        (getattr(config, "rope_parameters", None) or {}).get("rope_type") == "default"
        and set(getattr(config, "layer_types", None) or ()) <= {"attention", "full_attention"}
        and not getattr(config, "num_local_experts", 0)
        and getattr(config, "position_embedding_type", "rope") == "rope"
        and all(bool(used) == bool(n % 4) for n, used in enumerate(getattr(config, "no_rope_layers", ()), 1))
    )
    if kind in _ARCHITECTURES and is_plain and splitter:
        return True
    if kind not in _OLLAMA_CONVERTS:
        raise InputError(f"Ollama can't import this {kind} model. Leave out --format, and serve it with vLLM.")
    return False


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


def _tensors(model: Any) -> Iterator[tuple[str, Any]]:
    """Granite 4 joins two of its MLP's weights, and names them otherwise."""
    for name, weight in model.named_parameters():
        if "shared_mlp.input_linear" in name:
            for part, half in zip(("gate_proj", "up_proj"), weight.chunk(2), strict=True):
                yield name.replace("shared_mlp.input_linear", f"mlp.{part}"), half
        else:
            yield name.replace("shared_mlp.output_linear", "mlp.down_proj"), weight


def write_gguf(model: Any, tokenizer: Any, path: Path) -> None:
    import gguf

    config, architecture = model.config, _ARCHITECTURES[model.config.model_type]
    writer, size = gguf.GGUFWriter(path, architecture), model.get_decoder().layers[0].self_attn.head_dim
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_vocab_size(config.vocab_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(getattr(config, "shared_intermediate_size", config.intermediate_size))
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    for add in (writer.add_key_length, writer.add_value_length, writer.add_rope_dimension_count):
        add(size)
    writer.add_rope_freq_base(float(config.rope_parameters["rope_theta"]))
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    if architecture == "granite":
        writer.add_attention_scale(config.attention_multiplier)
        writer.add_embedding_scale(float(config.embedding_multiplier))
        writer.add_residual_scale(config.residual_multiplier)
        writer.add_logit_scale(float(config.logits_scaling))
    _add_tokenizer(writer, tokenizer, config.vocab_size)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config.num_hidden_layers)
    for name, weight in _tensors(model):
        # For all but Qwen it rotates neighbouring pairs, where transformers rotates halves.
        if ("q_proj" in name or "k_proj" in name) and architecture != "qwen3":
            weight = weight.unflatten(0, (-1, 2, size // 2)).transpose(1, 2).flatten(0, 2)
        values = (weight.half() if weight.dim() > 1 else weight.float()).detach().numpy()
        writer.add_tensor(str(names.get_name(name, try_suffixes=(".weight", ".bias"))), values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
