"""`toolrl init`, `list`, `schema` and `doctor`: what is asked before there is a recipe."""

import json
import shlex
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from toolrl.cli.options import AsJson, Trust, json_output
from toolrl.display.text import labelled, make_console, safe
from toolrl.errors import InputError, WorkError
from toolrl.recipe.shipped import shipped_recipes

_TOOL_HELP = "A built-in tool, file.py:function, or file.py for all of its functions."


def _going_on_from(run: Path, logs: Path | None, tasks: Path | None, folder: Path, trust: bool) -> str:
    from toolrl.display.progress import PlainProgress
    from toolrl.evaluation.subjects import choose_recipe
    from toolrl.recipe.starter_from import from_run
    from toolrl.runs.names import find_checkpoint

    found = find_checkpoint(run, PlainProgress(make_console()))
    if found.recipe is None:
        raise InputError(f"--from: {run} is not a run, so it has no recipe to go on with.")
    return from_run(choose_recipe(found.recipe, None, (), trust), found.model, logs, tasks, folder)


def init(
    path: Annotated[Path, typer.Argument(help="The recipe to write.")] = Path("config.yaml"),
    template: Annotated[
        str | None, typer.Option(help="A shipped recipe to copy.", autocompletion=lambda: list(shipped_recipes()))
    ] = None,
    tasks: Annotated[Path | None, typer.Option(help="Your tasks: CSV, TSV, JSON, JSONL, Parquet or Excel.")] = None,
    prompt: Annotated[str | None, typer.Option(help="Its column of prompts. The default is guessed.")] = None,
    answer: Annotated[str | None, typer.Option(help="Its column of answers. The default is guessed.")] = None,
    calls: Annotated[str | None, typer.Option(help="Its column of expected calls, for function calling.")] = None,
    reference: Annotated[str | None, typer.Option(help="Its column of calls that lead to the answer.")] = None,
    logs: Annotated[Path | None, typer.Option(help="Logged conversations to learn from, with their tools.")] = None,
    run: Annotated[Path | None, typer.Option("--from", help="A run to go on from, with --logs or --tasks.")] = None,
    tool: Annotated[list[str] | None, typer.Option(help=_TOOL_HELP)] = None,
    mcp: Annotated[list[str] | None, typer.Option(help="An MCP server's command or URL.")] = None,
    openapi: Annotated[str | None, typer.Option(help="An OpenAPI file, or its URL.")] = None,
    database: Annotated[Path | None, typer.Option(help="A SQLite file to query, and to ask about.")] = None,
    agent: Annotated[str | None, typer.Option(help="Your agent: file.py:function, or its command.")] = None,
    trust: Trust = False,
) -> None:
    """Write a commented, working recipe: from a template, from logs, or from your tasks and tools."""
    from toolrl.recipe.starter import WRITTEN_LATER, Ingredients, from_ingredients, from_template, write_files
    from toolrl.recipe.starter_logs import from_logs

    recorded: list[str] = []

    def permit(name: str) -> dict[str, Any]:
        if sys.stdin.isatty() and sys.stdout.isatty():
            if typer.confirm(f"Does `{name}` only read or compute?"):
                return {"side_effects": False}
            if typer.confirm(f"May training run `{name}` all the same, thousands of times and with any arguments?"):
                return {"mode": "live", "side_effects": True}
        recorded.append(name)
        return {"mode": "record"}

    has_ingredients = any((tasks, prompt, answer, tool, mcp, database, calls, reference, agent, openapi))
    if logs and (has_ingredients or template):
        raise InputError("Logs bring their own tasks and tools, so --logs takes no other source.")
    if run and any((template, prompt, answer, tool, mcp, database, calls, reference, agent, openapi)):
        raise InputError("--from takes its tools and columns from the run. Give it only --logs or --tasks.")
    if run:
        files = {path: _going_on_from(run, logs, tasks, path.parent, trust)}
    elif logs:
        files = {path: from_logs(logs, path.parent)}
    elif not has_ingredients:
        files = from_template(template or "quickstart", path)
    elif template:
        raise InputError("Give either --template, or your own tasks and tools.")
    else:
        wanted = Ingredients(tasks, prompt, answer, tool or [], mcp or [], database, calls, reference, agent, openapi)
        files = {path: from_ingredients(wanted, path.parent, permit)}
    write_files(files)
    console = make_console()
    console.print(labelled("Wrote", ", ".join(map(str, files))), soft_wrap=True)
    if recorded:
        remedy = "For each that only reads or computes, replace `mode: record` with `side_effects: false`."
        console.print(labelled("Not run", f"{', '.join(recorded)}. {remedy}"))
    if "  # examples:" in files[path]:
        console.print(labelled("To do", "fill in three or four `examples`, which teach a small model its first calls."))
    following = "tasks {}" if WRITTEN_LATER in files[path] else "rollout {} --dry-run"
    console.print(labelled("Next", f"toolrl {following.format(shlex.quote(str(path)))}"), soft_wrap=True)


def list_things(as_json: AsJson = False) -> None:
    """Show the shipped recipes, and the kinds of tools, rewards and environments."""
    from rich.table import Table

    from toolrl.recipe.catalogue import catalogue

    if as_json:
        print(json.dumps(catalogue()))
        return
    table = Table.grid(padding=(0, 2))
    for heading, entries in catalogue().items():
        table.add_row(heading.capitalize(), style="bold")
        for name, summary in entries.items():
            table.add_row(safe(f"  {name}", "cyan"), safe(summary))
    make_console().print(table)


def schema() -> None:
    """Print a recipe's JSON Schema, for editors."""
    from toolrl.recipe.catalogue import recipe_schema

    print(json.dumps(recipe_schema(), indent=2))


_EXTRAS = {"vllm": ("vllm",), "tools": ("mcp", "pydantic_monty"), "reasoning": ("math_verify", "reasoning_gym")}


def _examine() -> dict[str, Any]:
    import importlib.util
    import platform
    import shutil

    from toolrl.engines.factory import choose_engine
    from toolrl.errors import install_hint
    from toolrl.modeling.hardware import Hardware, describe_devices
    from toolrl.runs.folder import library_versions

    hardware = Hardware.detect()
    engine, why = choose_engine("auto", hardware)
    missing = [extra for extra, modules in _EXTRAS.items() if not all(map(importlib.util.find_spec, modules))]
    return {
        "platform": platform.platform(),
        "devices": describe_devices(),
        "dtype": hardware.dtype_name,
        "engine": engine,
        "why": why,
        "free_disk_gb": round(shutil.disk_usage(".").free / 1e9, 1),
        "versions": library_versions(),
        "missing_extras": {extra: install_hint(extra) for extra in missing},
    }


def doctor(
    test: Annotated[bool, typer.Option("--self-test", help="Train a tiny model through every path here.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show the devices, the versions, and the engine that `auto` would pick."""
    found, console = _examine(), make_console(stderr=as_json)
    lines = [("Platform", found["platform"]), *(("Device", device) for device in found["devices"])]
    lines.append(("Engine", found["why"]))
    if found["dtype"] == "float32":
        lines.append(("Speed", "this hardware lacks bfloat16, so training takes about three times as long"))
    lines.append(("Free disk here", f"{found['free_disk_gb']} GB"))
    lines.append(("Versions", ", ".join(f"{name} {version}" for name, version in found["versions"].items())))
    lines += [(f"The extra `{extra}` is missing", hint) for extra, hint in found["missing_extras"].items()]
    for label, text in [] if as_json else lines:
        console.print(labelled(label, text), soft_wrap=True)
    with json_output(as_json) as print_json:
        if test:
            from toolrl.self_test.paths import self_test

            found["self_test"] = []
            for result in self_test():
                found["self_test"].append(result)
                label, style = ("Passed", "bold green") if result["passed"] else ("Failed", "bold red")
                detail = result.get("problem") or f"within {result['gap']:.1e} of a plain pass"
                console.print(labelled(label, f"{result['path']}: {detail}", style), soft_wrap=True)
        print_json(found)
    if failed := [result["path"] for result in found.get("self_test", ()) if not result["passed"]]:
        raise WorkError(f"The self-test failed for: {'; '.join(failed)}.")
