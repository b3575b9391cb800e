"""`toolrl serve`."""

import os
import shlex
import shutil
import sys
from pathlib import Path
from typing import Annotated

import typer

from toolrl.cli.options import Overrides, RecipeArgument
from toolrl.display.text import labelled, make_console
from toolrl.errors import InputError, install_hint

_LOOPBACK = ("127.0.0.1", "localhost", "::1")


def serve(
    recipe: RecipeArgument,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535)] = 8000,
    api_key_env: Annotated[
        str | None, typer.Option(help="The variable with a key to demand. The default is the recipe's.")
    ] = None,
    show: Annotated[bool, typer.Option("--print", help="Print the command instead of running it.")] = False,
    overrides: Overrides = None,
) -> None:
    """Start a vLLM server for training to sample from. To serve a trained model, see `export`."""
    from toolrl.engines.hardware import Hardware
    from toolrl.engines.server_flags import SERVER_VARIABLES, server_command
    from toolrl.models import ModelSource
    from toolrl.recipe.load import load_recipe
    from toolrl.tools.secrets import Secrets

    loaded, console = load_recipe(recipe, overrides or (), check_files=False), make_console(stderr=True)
    key = Secrets().fill(f"${{{api_key_env}}}" if api_key_env else loaded.generation.server.api_key or "")
    source = ModelSource.find(loaded.model.name, loaded.model.revision, loaded.model.trust_remote_code)
    hardware = Hardware.detect(loaded.model.dtype)
    command = server_command(loaded, source, hardware.dtype_name, hardware.is_cuda, host, port)
    command += ["--middleware", "toolrl.engines.server_guard.RequireKey"] if key else []
    if host not in _LOOPBACK and not key:
        warning = f"Anyone who can reach {host}:{port} can load weights and call into its workers. Set --api-key-env."
        console.print(labelled("Warning", warning, "bold yellow"))
    if show:
        settings = [f"{name}={value}" for name, value in SERVER_VARIABLES.items()] + ["VLLM_API_KEY=..."] * bool(key)
        print(*settings, shlex.join(command))
        return
    if not (program := shutil.which("vllm", path=str(Path(sys.executable).parent)) or shutil.which("vllm")):
        raise InputError(f"vLLM is not installed. {install_hint('vllm')}")
    # The key goes by the environment, because a command line is open to every user of the machine.
    os.execve(program, command, SERVER_VARIABLES | os.environ | ({"VLLM_API_KEY": key} if key else {}))
