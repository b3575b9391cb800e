"""`toolrl export`."""

from pathlib import Path
from typing import Annotated

import typer

from toolrl.cli.options import AsJson, CheckpointArgument, RecipeOption, Trust, json_output
from toolrl.display.text import labelled, make_console

_HOW = {"vllm": "Serve it with vLLM", "ollama": "Or add it to Ollama"}


def export(
    checkpoint: CheckpointArgument,
    out: Annotated[Path, typer.Option(help="A new folder for the model.", show_default=False)],
    format: Annotated[str, typer.Option(help="transformers, or ollama to add a Modelfile.")] = "transformers",
    adapter_only: Annotated[bool, typer.Option("--adapter-only", help="Leave a LoRA adapter unmerged.")] = False,
    dtype: Annotated[str | None, typer.Option(help="bfloat16 or float16 halves it. The default is as trained.")] = None,
    recipe: RecipeOption = None,
    trust: Trust = False,
    as_json: AsJson = False,
) -> None:
    """Write a stand-alone model, and print the command that serves it."""
    from toolrl import api

    console = make_console(stderr=as_json)
    with json_output(as_json) as print_json:
        result = api.export(checkpoint, out, recipe, format=format, adapter_only=adapter_only, dtype=dtype, trust=trust)
        if as_json:
            print_json({"path": str(result.path), "commands": result.commands})
    console.print(labelled("Exported", result.path), soft_wrap=True)
    for server, command in result.commands.items():
        console.print(labelled(_HOW[server], f"\n{command}"), soft_wrap=True)
