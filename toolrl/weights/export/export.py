"""Writes a model folder that needs neither toolrl nor the run."""

import json
import os
import re
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from toolrl.chat.calls import JSON_IN_TAGS, LLAMA_JSON, OPEN_THINK, XML_PARAMETERS
from toolrl.chat.format import ChatFormat
from toolrl.chat.templates import is_toolrl_format
from toolrl.engines.vllm.flags import lora_flags
from toolrl.envs.environment import open_environments
from toolrl.errors import InputError
from toolrl.evaluation.metrics import METRICS
from toolrl.modeling.source import ADAPTER_CONFIG, ModelSource, weight_files
from toolrl.recipe.document import to_yaml
from toolrl.recipe.load import load_recipe, shareable_yaml
from toolrl.recipe.schema import Recipe
from toolrl.runs.folder import TOOLS_FILE, Checkpoint, RunFolder, find_checkpoint
from toolrl.runs.trust import require_trust
from toolrl.runtime.files import new_folder, read_json
from toolrl.weights.export.gguf_file import GGUF_FILE, needs_gguf, write_gguf
from toolrl.weights.export.ollama import modelfile

FORMATS = ("transformers", "ollama")


@dataclass(frozen=True)
class Export:
    """An exported model."""

    path: Path
    commands: dict[str, str]
    """What serves it, by server."""


def _prompts(found: Checkpoint, recipe: Recipe | None, named: bool, trust: bool) -> dict[str, Any]:
    """Each environment's system prompt and tools. A run keeps them, so that its data and code need not be at hand."""
    if not named and found.run and (saved := found.run.path / TOOLS_FILE).is_file():
        return read_json(saved)
    if recipe is None:
        return {}
    if not named and found.recipe:
        require_trust(found.recipe, trust)
    with open_environments(recipe.environments) as envs:
        return {env.name: env.interface() for env in envs}


def _copy_adapter(adapter: str, folder: Path) -> None:
    for file in (*weight_files(adapter), Path(adapter) / ADAPTER_CONFIG):
        shutil.copy(file, folder)


def _add_older_keys(path: Path) -> None:
    """Ollama and transformers 4 don't read `rope_parameters`, and would silently take their defaults."""
    config = read_json(path)
    if "rope_theta" in (rope := config.get("rope_parameters") or {}):
        config["rope_theta"] = rope["rope_theta"]
        if rope.get("rope_type", "default") != "default":
            config["rope_scaling"] = rope | {"type": rope["rope_type"]}
        path.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def _write_model(source: ModelSource, folder: Path, dtype: str | None, stops: list[int], with_gguf: bool) -> None:
    import torch
    from transformers import GenerationConfig

    from toolrl.modeling.loading import load_model

    # An adapter is merged in float32, where its small changes are not rounded away one by one.
    model = load_model(source, torch.device("cpu"), torch.float32 if source.adapter else "auto")
    model = model.to(getattr(torch, dtype)) if dtype else model
    model.config.use_cache = True
    # The base model's top-k or repetition penalty was no part of training or of the measured results.
    tokens = {f"{kind}_token_id": getattr(source.tokenizer, f"{kind}_token_id") for kind in ("bos", "pad")}
    model.generation_config = GenerationConfig(eos_token_id=stops, **tokens)
    model.save_pretrained(folder)
    _add_older_keys(folder / "config.json")
    if with_gguf:
        write_gguf(model, source.tokenizer, folder / GGUF_FILE)


def _results(run: RunFolder | None, found: Checkpoint) -> list[dict[str, Any]]:
    """The evaluations of this model, and of those that it came from."""
    lines = run.metrics("eval") if run and found.step is not None else []
    earlier = [line for line in lines if not line["step"] and line.get("phase") in ("before", "warm_start")]
    return earlier + [line for line in lines if line["step"] and line["step"] == found.step][-1:]


def export_model(
    checkpoint: str | Path,
    out: Path,
    recipe: str | Path | None,
    format: str,
    adapter_only: bool,
    dtype: str | None,
    trust: bool,
) -> Export:
    if format not in FORMATS or dtype not in (None, "float32", "bfloat16", "float16"):
        raise InputError(f"The format is one of {', '.join(FORMATS)}, and the dtype float32, bfloat16 or float16.")
    if adapter_only and format == "ollama":
        raise InputError("Ollama needs the merged model. Leave out --adapter-only.")
    found = find_checkpoint(checkpoint)
    written = recipe or found.recipe
    loaded = load_recipe(written, check_files=False) if written else None
    with new_folder(out) as folder:
        own_code = loaded is not None and loaded.model.trust_remote_code
        if own_code and recipe is None and found.recipe:
            require_trust(found.recipe, trust)
        source = ModelSource.find(found.model, trust_remote_code=own_code)
        if adapter_only and source.adapter is None:
            raise InputError(f"{checkpoint} was trained without LoRA, so it has no adapter.")
        settings = (loaded.model.tool_format, loaded.model.template_options, loaded.tool_prompt) if loaded else ()
        chat = ChatFormat(source.tokenizer, source.stop_ids, *settings)
        prompts = _prompts(found, loaded, recipe is not None, trust)
        tools = list({tool["function"]["name"]: tool for each in prompts.values() for tool in each["tools"]}.values())
        systems = {each["system"] for each in prompts.values()}
        context = source.context(loaded.generation.max_context if loaded else None)

        def commands(place: Path) -> dict[str, str]:
            serve = {"vllm": vllm_command(place, served_name(out), source, chat, context, adapter_only)}
            return serve | ({"ollama": ollama_command(place, served_name(out))} if format == "ollama" else {})

        with_gguf = format == "ollama" and needs_gguf(source.config, source.tokenizer)
        if format == "ollama":
            text = modelfile(
                f"./{GGUF_FILE}" if with_gguf else ".", chat, tools, systems.pop() if len(systems) == 1 else "", context
            )
            (folder / "Modelfile").write_text(text, encoding="utf-8")
        if adapter_only and source.adapter:
            _copy_adapter(source.adapter, folder)
        else:
            _write_model(source, folder, dtype, sorted(chat.stop_ids), with_gguf)
        chat.tokenizer.save_pretrained(folder)
        (folder / TOOLS_FILE).write_text(json.dumps(tools, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
        card = model_card(served_name(out), loaded, prompts, _results(found.run, found), found.step, commands(Path()))
        (folder / "README.md").write_text(card, encoding="utf-8")
        for weights in folder.glob("*.safetensors"):  # saved for their owner alone, but a server may be another user
            shutil.copymode(folder / "README.md", weights)
    return Export(out, commands(out))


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


def _fenced(text: str, language: str = "") -> str:
    fence = "`" * max(3, max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{fence}{language}\n{text.strip()}\n{fence}"


def _cell(name: str, result: dict[str, Any]) -> str:
    if (found := result["metrics"].get(name)) is None:
        return ""
    style = ".1%" if METRICS[name].is_share else ".1f"
    return "{} ({} to {})".format(*(format(found[end], style) for end in ("mean", "low", "high")))


def _table(results: list[dict[str, Any]]) -> str:
    names = {"before": "Base model", "warm_start": "After the warm start"}
    headings = [f"After {each['step']} steps" if each["step"] else names.get(each["phase"], "") for each in results]
    rows = [[f"{results[-1]['tasks']} held-out tasks", *headings], ["---"] * (len(results) + 1)]
    measured = [name for name in METRICS if any(name in each["metrics"] for each in results)]
    rows += [[METRICS[name].label.strip(), *(_cell(name, each) for each in results)] for name in measured]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def model_card(
    name: str,
    recipe: Recipe | None,
    prompts: dict[str, Any],
    results: list[dict[str, Any]],
    step: int | None,
    commands: dict[str, str],
) -> str:
    base = {"base_model": recipe.model.name} if recipe and not os.path.isabs(recipe.model.name) else {}
    front = to_yaml({"library_name": "transformers", "pipeline_tag": "text-generation", **base, "tags": ["toolrl"]})
    parts = [f"---\n{front}---", f"# {name}", "Trained to use tools with toolrl. Its base model's licence applies."]
    parts += ["## Serving", "From this folder:", _fenced("\n".join(commands.values()), "sh")]
    parts.append("Send the tools in `tools.json` with each request. A small model expects them just as they are there.")
    for env, prompt in prompts.items():
        if prompt["system"]:
            parts += [f"Its system prompt{f' for `{env}`' * (len(prompts) > 1)}:", _fenced(prompt["system"])]
    parts.append("## Results")
    if results:
        parts += ["Measured by toolrl before the export, with 95% intervals.", _table(results)]
    if not results or results[-1]["step"] != step:
        parts.append("These weights have not been evaluated. Run `toolrl eval` on them.")
    elif measured_with := results[-1].get("provenance"):
        parts.append(_fenced(json.dumps(measured_with), "json"))
    if recipe is not None:
        parts += ["## Recipe", _fenced(shareable_yaml(recipe), "yaml")]
    return "\n\n".join(parts) + "\n"
