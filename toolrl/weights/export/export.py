"""Writes a model folder that needs neither toolrl nor the run."""

import json
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from toolrl.chat.calls import JSON_IN_TAGS
from toolrl.chat.format import ChatFormat
from toolrl.chat.templates import saved_tool_prompt
from toolrl.envs.environment import open_environments
from toolrl.errors import InputError, ToolrlError
from toolrl.evaluation.calibrate import stored_calibration
from toolrl.evaluation.hashes import files_digest
from toolrl.evaluation.subjects import choose_recipe
from toolrl.modeling.source import ADAPTER_CONFIG, ModelSource, weight_files
from toolrl.recipe.load import load_recipe
from toolrl.recipe.schema import Recipe
from toolrl.runs.folder import TOOLS_FILE, RunFolder
from toolrl.runs.names import Checkpoint, find_checkpoint
from toolrl.runs.observer import Observer
from toolrl.runs.trust import require_trust
from toolrl.runtime.files import new_folder, read_json
from toolrl.weights.export.card import model_card
from toolrl.weights.export.commands import ollama_command, served_name, vllm_command
from toolrl.weights.export.gguf_file import GGUF_FILE, checked_type, needs_gguf, why_no_gguf, write_gguf
from toolrl.weights.export.llama_cpp import (
    SERVER,
    Parity,
    llama_server,
    measure_parity,
    require_training_prompts,
    server_command,
)
from toolrl.weights.export.ollama import modelfile
from toolrl.weights.export.sentencepiece import add_sentencepiece

FORMATS = ("transformers", "ollama", "gguf")
_NOTABLE_LOSS = 0.02


@dataclass(frozen=True)
class Export:
    """An exported model."""

    path: Path
    commands: dict[str, str]
    """What serves it, by server."""
    file: Path | None = None
    """The one GGUF file."""
    parity: Parity | None = None
    """How that file does in llama.cpp, where it was measured."""

    def to_json(self) -> dict[str, Any]:
        found: dict[str, Any] = {"path": str(self.path), "commands": self.commands}
        found |= {"file": str(self.file), "bytes": self.file.stat().st_size} if self.file else {}
        return found | ({"eval": self.parity.to_json()} if self.parity else {})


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


def _merged_model(source: ModelSource) -> Any:
    """An adapter is merged in float32, where its small changes are not rounded away one by one."""
    import torch

    from toolrl.modeling.loading import load_model

    return load_model(source, torch.device("cpu"), torch.float32 if source.adapter else "auto")


def _write_model(source: ModelSource, folder: Path, dtype: str | None, chat: ChatFormat, with_gguf: bool) -> None:
    import torch
    from transformers import GenerationConfig

    model = _merged_model(source)
    model = model.to(getattr(torch, dtype)) if dtype else model
    model.config.use_cache = True
    # The base model's top-k or repetition penalty was no part of training or of the measured results.
    tokens = {f"{kind}_token_id": getattr(source.tokenizer, f"{kind}_token_id") for kind in ("bos", "pad")}
    model.generation_config = GenerationConfig(eos_token_id=sorted(chat.stop_ids), **tokens)
    model.save_pretrained(folder)
    _add_older_keys(folder / "config.json")
    if with_gguf:
        write_gguf(model, chat, folder / GGUF_FILE, with_template=False)


def _results(run: RunFolder | None, found: Checkpoint) -> list[dict[str, Any]]:
    """The evaluations of this model, and of those that it came from."""
    lines = run.metrics("eval") if run and found.step is not None else []
    phases = ("before",) if found.is_untrained else ("before", "warm_start")
    earlier = [line for line in lines if not line["step"] and line.get("phase") in phases]
    return earlier + [line for line in lines if line["step"] and line["step"] == found.step][-1:]


def _require_servable(source: ModelSource, chat: ChatFormat) -> None:
    if why := why_no_gguf(source.config, source.tokenizer):
        raise InputError(f"toolrl can't write this model as GGUF: {why}. Leave out --format, and serve it with vLLM.")
    if chat.syntax.name != JSON_IN_TAGS.name:
        raise InputError(
            f"A GGUF file is written only for calls as JSON in tags, and this model's are {chat.syntax.name}. "
            "Serve it with vLLM, or train with `model.tool_format: toolrl`."
        )


def _parity(
    server: Any, file: Path, found: Checkpoint, recipe: str | Path | None, trust: bool, observer: Observer
) -> Parity | None:
    """The file is sound without it, so a task file or a service that is away costs only the measurement."""
    try:
        parity = measure_parity(server, file, found, choose_recipe(found.recipe, recipe, (), trust), observer)
    except ToolrlError as error:
        observer.warn(f"The file was not evaluated. {error}")
        return None
    if parity.difference.high < 0 or parity.difference.mean < -_NOTABLE_LOSS:
        observer.warn(
            f"The file loses {-100 * parity.difference.mean:.1f} points. Q8_0 and F16 round less than the others."
        )
    return parity


def export_model(
    checkpoint: str | Path,
    out: Path,
    recipe: str | Path | None,
    format: str,
    adapter_only: bool,
    dtype: str | None,
    trust: bool,
    quantize: str | None,
    evaluate: bool,
    observer: Observer,
) -> Export:
    if format not in FORMATS or dtype not in (None, "float32", "bfloat16", "float16"):
        raise InputError(f"The format is one of {', '.join(FORMATS)}, and the dtype float32, bfloat16 or float16.")
    if adapter_only and format != "transformers":
        raise InputError("Ollama and llama.cpp need the merged model. Leave out --adapter-only.")
    if quantize and (format != "gguf" or dtype):
        raise InputError("--quantize goes with --format gguf, and in the place of --dtype.")
    kind = checked_type(quantize or {"float32": "F32", "bfloat16": "BF16"}.get(dtype or ""))
    is_one_file, parity = format == "gguf", None
    found = find_checkpoint(checkpoint, observer)
    written = recipe or found.recipe
    loaded = load_recipe(written, check_files=False) if written else None
    with new_folder(out) as folder:
        own_code = loaded is not None and loaded.model.trust_remote_code
        if own_code and recipe is None and found.recipe:
            require_trust(found.recipe, trust)
        source = ModelSource.find(found.model, trust_remote_code=own_code)
        if adapter_only and source.adapter is None:
            raise InputError(f"{checkpoint} was trained without LoRA, so it has no adapter.")
        shown = saved_tool_prompt(source.tokenizer) if found.is_untrained or not loaded else loaded.tool_prompt
        settings = (loaded.model.tool_format, loaded.model.template_options, shown) if loaded else ()
        chat = ChatFormat(source.tokenizer, source.stop_ids, *settings)
        prompts = _prompts(found, loaded, recipe is not None, trust)
        tools = list({tool["function"]["name"]: tool for each in prompts.values() for tool in each["tools"]}.values())
        systems = {each["system"] for each in prompts.values()}
        context = source.context(loaded.generation.max_context if loaded else None)

        def commands(place: Path) -> dict[str, str]:
            serve = {"vllm": vllm_command(place, served_name(out), source, chat, context, adapter_only)}
            serve = (
                {"llama.cpp": server_command(place / GGUF_FILE, served_name(out), context)} if is_one_file else serve
            )
            return serve | ({"ollama": ollama_command(place, served_name(out))} if format != "transformers" else {})

        if is_one_file:
            _require_servable(source, chat)
        with_gguf = is_one_file or (format == "ollama" and needs_gguf(source.config, source.tokenizer))
        system = systems.pop() if len(systems) == 1 else ""
        if format != "transformers":
            text = modelfile(f"./{GGUF_FILE}" if with_gguf else ".", chat, tools, system, context)
            (folder / "Modelfile").write_text(text, encoding="utf-8")
        if format == "ollama" and not with_gguf:
            add_sentencepiece(source, loaded.model if loaded else None, folder)
        if is_one_file:
            write_gguf(_merged_model(source), chat, folder / GGUF_FILE, kind)
        elif adapter_only and source.adapter:
            _copy_adapter(source.adapter, folder)
        else:
            _write_model(source, folder, dtype, chat, with_gguf)
        if not is_one_file:
            chat.tokenizer.save_pretrained(folder)
            if not dtype and (calibration := stored_calibration(found.model)):  # rounding would change it
                replace(calibration, model=files_digest(weight_files(str(folder)))).save(folder)
        elif shutil.which(SERVER):
            with llama_server(folder / GGUF_FILE, context) as server:
                require_training_prompts(server, chat, tools, system)
                parity = (
                    _parity(server, folder / GGUF_FILE, found, recipe, trust, observer)
                    if evaluate and written
                    else None
                )
        else:
            observer.warn(
                f"`{SERVER}` is not on the PATH, so the file was not checked, and what rounding costs is unknown."
            )
        (folder / TOOLS_FILE).write_text(json.dumps(tools, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
        card = model_card(served_name(out), loaded, prompts, _results(found.run, found), found.step, commands(Path()))
        if parity:
            card += f"\n## This file\n\nAs {kind}, in llama.cpp: {parity.file.accuracy.mean:.1%} correct.\n"
        (folder / "README.md").write_text(card, encoding="utf-8")
        for weights in folder.glob("*.safetensors"):  # saved for their owner alone, but a server may be another user
            shutil.copymode(folder / "README.md", weights)
    return Export(out, commands(out), out / GGUF_FILE if is_one_file else None, parity)
