"""Writes a model as GGUF, for llama.cpp, and for the architectures that Ollama's converter refuses or gets wrong."""

import json
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from toolrl.chat.calls import CLOSE_CALL, CLOSE_THINK, OPEN_CALL, OPEN_THINK
from toolrl.chat.format import ChatFormat
from toolrl.errors import InputError, WorkError, suggest

GGUF_FILE = "model.gguf"
_ARCHITECTURES = {name: name for name in ("llama", "qwen2", "qwen3", "smollm3", "granite")}
_ARCHITECTURES |= {"granitemoehybrid": "granite"}
# The `gguf` library writes the first kinds itself. The others take llama.cpp's own program.
_TYPES = ("F32", "F16", "BF16", "Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0")
_FURTHER_TYPES = (
    "Q6_K",
    "Q5_K_M",
    "Q5_K_S",
    "Q4_K_M",
    "Q4_K_S",
    "Q3_K_L",
    "Q3_K_M",
    "Q3_K_S",
    "Q2_K",
    "IQ4_NL",
    "IQ4_XS",
)
_QUANTIZER = "llama-quantize"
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


def why_no_gguf(config: Any, tokenizer: Any) -> str | None:
    """A file that llama.cpp would compute or split otherwise is worse than none."""
    if config.model_type not in _ARCHITECTURES:
        return f"it writes only {', '.join(_ARCHITECTURES)} models, and this one is {config.model_type}"
    if not _splitter(_description(tokenizer)):
        return "it knows no name in llama.cpp for the way this tokenizer splits text"
    is_plain = (
        (getattr(config, "rope_parameters", None) or {}).get("rope_type") == "default"
        and set(getattr(config, "layer_types", None) or ()) <= {"attention", "full_attention"}
        and not getattr(config, "num_local_experts", 0)
        and getattr(config, "position_embedding_type", "rope") == "rope"
        and all(bool(used) == bool(n % 4) for n, used in enumerate(getattr(config, "no_rope_layers", ()), 1))
    )
    return None if is_plain else "the model has scaled positions, experts, or layers other than plain attention"


def checked_type(quantize: str | None) -> str:
    if (kind := (quantize or "F16").upper()) not in (*_TYPES, *_FURTHER_TYPES):
        raise InputError(f"There is no quantization `{quantize}`. {suggest(kind, (*_TYPES, *_FURTHER_TYPES))}")
    if kind in _FURTHER_TYPES and not shutil.which(_QUANTIZER):
        raise InputError(f"{kind} needs llama.cpp's `{_QUANTIZER}` on the PATH. These don't: {', '.join(_TYPES)}.")
    return kind


def needs_gguf(config: Any, tokenizer: Any) -> bool:
    """Raises if Ollama would import the model neither way."""
    if (kind := config.model_type) != "qwen2" and not why_no_gguf(config, tokenizer):
        return True
    if kind not in _OLLAMA_CONVERTS:
        raise InputError(f"Ollama can't import this {kind} model. Leave out --format, and serve it with vLLM.")
    return False


def _add_tokenizer(writer: Any, chat: ChatFormat, size: int) -> None:
    from gguf import TokenType

    tokenizer = chat.tokenizer
    described, added = _description(tokenizer), tokenizer.added_tokens_decoder
    tokens = {number: token for token, number in tokenizer.get_vocab().items()}

    def kind(number: int) -> int:
        if number in added:  # a control token decodes to nothing, and the server has to see a call's tags
            is_tag = added[number].content in (OPEN_CALL, CLOSE_CALL, OPEN_THINK, CLOSE_THINK)
            return TokenType.CONTROL if added[number].special and not is_tag else TokenType.USER_DEFINED
        return TokenType.NORMAL if number in tokens else TokenType.UNUSED

    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_splitter(described))
    writer.add_token_list([tokens.get(number, f"<|unused{number}|>") for number in range(size)])
    writer.add_token_types([kind(number) for number in range(size)])
    writer.add_token_merges([" ".join(pair) for pair in described["model"]["merges"]])
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_eot_token_id(chat.end_of_turn)
    if tokenizer.bos_token_id is not None:
        writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_add_bos_token(False)  # the template writes it, if there is one


def _tensors(model: Any) -> Iterator[tuple[str, Any]]:
    """Granite 4 joins two of its MLP's weights, and names them otherwise."""
    for name, weight in model.named_parameters():
        if "shared_mlp.input_linear" in name:
            for part, half in zip(("gate_proj", "up_proj"), weight.chunk(2), strict=True):
                yield name.replace("shared_mlp.input_linear", f"mlp.{part}"), half
        else:
            yield name.replace("shared_mlp.output_linear", "mlp.down_proj"), weight


def _stored_as(name: str, shape: tuple[int, ...], kind: str) -> Any:
    import gguf

    if len(shape) == 1:
        return gguf.GGMLQuantizationType.F32
    # The output layer suffers most from rounding, and a small model's embedding is that layer too.
    wanted = gguf.GGMLQuantizationType["Q8_0" if kind[0] == "Q" and not name.startswith("blk.") else kind]
    return gguf.GGMLQuantizationType.F16 if shape[-1] % gguf.GGML_QUANT_SIZES[wanted][0] else wanted


def write_gguf(model: Any, chat: ChatFormat, path: Path, kind: str = "F16", with_template: bool = True) -> None:
    if kind in _TYPES:
        return _write(model, chat, path, kind, with_template)
    _write(model, chat, whole := path.with_suffix(".f16"), "F16", with_template)
    ended = subprocess.run([_QUANTIZER, str(whole), str(path), kind], capture_output=True, text=True, errors="replace")
    whole.unlink()
    if ended.returncode:
        raise WorkError(f"{_QUANTIZER} failed: {ended.stderr[-400:]}")


def _write(model: Any, chat: ChatFormat, path: Path, kind: str, with_template: bool) -> None:
    import gguf

    config, architecture = model.config, _ARCHITECTURES[model.config.model_type]
    writer, size = gguf.GGUFWriter(path, architecture), model.get_decoder().layers[0].self_attn.head_dim
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if kind == "F32" else f"MOSTLY_{kind}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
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
    _add_tokenizer(writer, chat, config.vocab_size)
    if with_template:
        writer.add_chat_template(chat.tokenizer.chat_template)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config.num_hidden_layers)
    for name, weight in _tensors(model):
        # For all but Qwen it rotates neighbouring pairs, where transformers rotates halves.
        if ("q_proj" in name or "k_proj" in name) and not architecture.startswith("qwen"):
            weight = weight.unflatten(0, (-1, 2, size // 2)).transpose(1, 2).flatten(0, 2)
        name = str(names.get_name(name, try_suffixes=(".weight", ".bias")))
        stored = _stored_as(name, tuple(weight.shape), kind)
        writer.add_tensor(name, gguf.quantize(weight.detach().float().numpy(), stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
