"""`toolrl export` and `serve`."""

import contextlib
import os
import shlex
import shutil
import signal
import sys
import threading
from pathlib import Path
from typing import Annotated, Any

import typer

from toolrl.cli.options import (
    RECIPE_HELP,
    AsJson,
    CheckpointArgument,
    Overrides,
    Precision,
    RecipeOption,
    Trust,
    complete_recipe,
    json_output,
)
from toolrl.display.text import labelled, make_console
from toolrl.errors import InputError, install_hint

_HOW = {"vllm": "Serve it with vLLM", "ollama": "Or add it to Ollama", "llama.cpp": "Serve it with llama.cpp"}


def export(
    checkpoint: CheckpointArgument,
    out: Annotated[Path, typer.Option(help="A new folder for the model.", show_default=False)],
    format: Annotated[str, typer.Option(help="transformers, ollama, or gguf for one file.")] = "transformers",
    quantize: Annotated[str | None, typer.Option(metavar="TYPE", help="For gguf: Q8_0, Q4_0 and so on.")] = None,
    evaluate: Annotated[bool, typer.Option("--eval/--no-eval", help="For gguf: measure it in llama.cpp.")] = True,
    adapter_only: Annotated[bool, typer.Option("--adapter-only", help="Leave a LoRA adapter unmerged.")] = False,
    dtype: Annotated[str | None, typer.Option(help="bfloat16 or float16 halves it. The default is as trained.")] = None,
    recipe: RecipeOption = None,
    trust: Trust = False,
    as_json: AsJson = False,
) -> None:
    """Write a stand-alone model, and print the command that serves it."""
    from toolrl import api
    from toolrl.display.progress import show_progress
    from toolrl.display.results import parity_table

    console = make_console(stderr=as_json)
    with json_output(as_json) as print_json:
        with show_progress(console) as observer:
            how: dict[str, Any] = {"format": format, "adapter_only": adapter_only, "dtype": dtype, "quantize": quantize}
            result = api.export(checkpoint, out, recipe, **how, trust=trust, evaluate=evaluate, observer=observer)
        print_json(result.to_json())
    if result.parity:
        console.print(parity_table(result.parity))
    size = f" ({result.file.stat().st_size / 1e6:,.0f} MB)" if result.file else ""
    console.print(labelled("Exported", f"{result.file or result.path}{size}"), soft_wrap=True)
    for server, command in result.commands.items():
        console.print(labelled(_HOW[server], f"\n{command}"), soft_wrap=True)


_FALLBACK_KEY = "TOOLRL_FALLBACK_API_KEY"
_FALLBACK_HELP = "An OpenAI-compatible server, for what the model is not sure of."
_RECIPE = typer.Argument(help=RECIPE_HELP, autocompletion=complete_recipe, show_default=False)


def _fallback_key(url: str, variable: str | None) -> str:
    """OpenAI's own key goes to OpenAI alone."""
    from toolrl.runtime.secrets import Secrets

    if variable:
        return Secrets().fill(f"${{{variable}}}").strip()
    is_openai = url.startswith("https://api.openai.com/")
    return (os.environ.get(_FALLBACK_KEY) or os.environ.get("OPENAI_API_KEY", "") * is_openai).strip()


def _serve_model(model: str, host: str, port: int, key: str, overrides: list[str], trust: bool, **more: Any) -> None:
    from toolrl.display.progress import show_progress
    from toolrl.endpoint.exchange import URL_VARIABLES
    from toolrl.serving.server import serve_model

    console, stop = make_console(stderr=True), threading.Event()
    with contextlib.ExitStack() as stack:
        with show_progress(console) as observer:
            url = stack.enter_context(serve_model(model, host, port, key, overrides, trust, observer, **more))
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: stop.set())
        variables = " ".join(f"{name}={url}" for name in URL_VARIABLES) + f" OPENAI_API_KEY={'...' if key else 'none'}"
        console.print(labelled("Serving", f"{model}. Point an agent at it with {variables}"), soft_wrap=True)
        stop.wait()


def serve(
    recipe: Annotated[str | None, _RECIPE] = None,
    model: Annotated[str | None, typer.Option(help="A run, checkpoint or model to serve on OpenAI's API.")] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="With --model, 0 takes a free one.")] = 8000,
    api_key_env: Annotated[str | None, typer.Option(help="The variable with a key, if not the recipe's.")] = None,
    fallback: Annotated[str | None, typer.Option(metavar="URL", help=_FALLBACK_HELP)] = None,
    fallback_model: Annotated[str | None, typer.Option(help="Its model. The default is the client's.")] = None,
    fallback_key_env: Annotated[
        str | None, typer.Option(help=f"The variable with its key, if not {_FALLBACK_KEY}.")
    ] = None,
    fallback_timeout: Annotated[
        float | None, typer.Option(min=0.01, help="Seconds that it may be silent, or 60.")
    ] = None,
    precision: Precision = None,
    log: Annotated[Path | None, typer.Option(help="Append the exchanges to this file, as logs for `init`.")] = None,
    show: Annotated[bool, typer.Option("--print", help="Print the command instead of running it.")] = False,
    trust: Trust = False,
    overrides: Overrides = None,
) -> None:
    """Serve a trained model with --model. With a recipe, start a vLLM server for training to sample from."""
    from toolrl.runtime.secrets import Secrets

    stated: dict[str, Any] = {"model": fallback_model, "precision": precision, "timeout": fallback_timeout}
    stated = {name: value for name, value in stated.items() if value is not None}
    if (stated or fallback_key_env) and fallback is None:
        raise InputError("--precision and the other options of a fallback need --fallback URL.")
    if (fallback is not None or log) and model is None:
        raise InputError("--fallback and --log go with --model RUN.")
    if model is not None and recipe is None and not show:
        from toolrl.serving.server import FallbackSettings

        key = Secrets().fill(f"${{{api_key_env}}}") if api_key_env else ""
        other = None
        if fallback is not None:
            other = FallbackSettings(fallback, key=_fallback_key(fallback, fallback_key_env), **stated)
        return _serve_model(model, host, port, key, overrides or [], trust, fallback=other, log=log)
    if recipe is None or model is not None:
        raise InputError("Give either --model CHECKPOINT, or a recipe, which alone takes --print.")
    from toolrl.engines.vllm.flags import SERVER_VARIABLES, server_command, server_placement
    from toolrl.modeling.hardware import Hardware, gpu_count
    from toolrl.modeling.source import ModelSource
    from toolrl.recipe.load import load_recipe
    from toolrl.runtime.http import is_loopback

    loaded, console = load_recipe(recipe, overrides or (), check_files=False), make_console(stderr=True)
    key = Secrets().fill(f"${{{api_key_env}}}" if api_key_env else loaded.generation.server.api_key or "")
    source = ModelSource.find(loaded.model.name, loaded.model.revision, loaded.model.trust_remote_code)
    hardware = Hardware.detect(loaded.model.dtype, loaded.model.device)
    placed, options = server_placement(loaded, gpu_count() if hardware.is_cuda else 0, os.environ)
    command, variables = server_command(loaded, source, hardware, options, host, port), SERVER_VARIABLES | placed
    command += ["--middleware", "toolrl.engines.vllm.guard.RequireKey"] if key else []
    if not (is_loopback(host) or key):
        warning = f"Anyone who can reach {host}:{port} can load weights and call into its workers. Set --api-key-env."
        console.print(labelled("Warning", warning, "bold yellow"))
    if show:
        settings = [f"{name}={value}" for name, value in variables.items()] + ["VLLM_API_KEY=..."] * bool(key)
        print(*settings, shlex.join(command))
        return
    if not (program := shutil.which("vllm", path=str(Path(sys.executable).parent)) or shutil.which("vllm")):
        raise InputError(f"vLLM is not installed. {install_hint('vllm')}")
    # The key goes by the environment, because a command line is open to every user of the machine.
    os.execve(program, command, variables | os.environ | ({"VLLM_API_KEY": key} if key else {}))
