"""The commands that serve an export in vLLM and Ollama."""

import json
import re
import shlex
from pathlib import Path

from toolrl.chat.calls import JSON_IN_TAGS, LLAMA_JSON, OPEN_THINK, XML_PARAMETERS
from toolrl.chat.format import ChatFormat
from toolrl.chat.templates import is_toolrl_format
from toolrl.engines.vllm.flags import lora_flags
from toolrl.modeling.source import ModelSource

_PARSERS = {JSON_IN_TAGS.name: "hermes", XML_PARAMETERS.name: "qwen3_coder", LLAMA_JSON.name: "llama3_json"}
# For the families whose calls TRL's response templates read: the tool parser, and the reasoning parser.
_FAMILIES = {"glm4_moe": ("glm45", "glm45"), "gpt_oss": ("openai", None), "gemma4": ("gemma4", "gemma4")}
_FAMILIES |= {"lfm2": ("lfm2", None), "deepseek_v3": ("deepseek_v3", None)}


def served_name(out: Path) -> str:
    return re.sub(r"[^a-z0-9._-]+", "-", out.resolve().name.lower()).strip("-._") or "model"


def _parsers(source: ModelSource, chat: ChatFormat) -> tuple[str, str | None]:
    if chat.syntax.name in _PARSERS:
        thinks = OPEN_THINK in chat.tokenizer.get_added_vocab() and OPEN_THINK in chat.template
        return _PARSERS[chat.syntax.name], "qwen3" if thinks and not is_toolrl_format(chat.template) else None
    kind = source.config.model_type
    return next((pair for family, pair in _FAMILIES.items() if kind.startswith(family)), ("PARSER", None))


def vllm_command(folder: Path, name: str, source: ModelSource, chat: ChatFormat, context: int, adapter: bool) -> str:
    tools, reasoning = _parsers(source, chat)
    words = ["vllm", "serve", str(folder), "--served-model-name", name]
    if adapter:
        words[2:] = [source.base, *(["--revision", source.revision] if source.revision else [])]
        words += [*lora_flags(source.lora_rank or 1), "--lora-modules", f"{name}={folder}"]
        words += ["--chat-template", str(folder / "chat_template.jinja"), "--generation-config", "vllm"]
    words += ["--host", "127.0.0.1", "--max-model-len", str(context)]
    words += ["--enable-auto-tool-choice", "--tool-call-parser", tools, "--chat-template-content-format", "string"]
    if reasoning:
        words += ["--reasoning-parser", reasoning]
        words += ["--default-chat-template-kwargs", json.dumps(chat.options)] if chat.options else []
    return shlex.join(words)


def ollama_command(folder: Path, name: str) -> str:
    return shlex.join(["ollama", "create", name, "-f", str(folder / "Modelfile")])
