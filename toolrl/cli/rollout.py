"""`toolrl rollout` and `chat`: the commands that show episodes."""

import contextlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from toolrl.cli import options
from toolrl.cli.options import AsJson, CheckpointArgument, Overrides, RecipeOption, Trust, Verbose, json_output
from toolrl.display.text import labelled, make_console, safe
from toolrl.errors import InputError

_RECIPE = typer.Argument(
    help=f"{options.RECIPE_HELP} The default is ./config.yaml, else quickstart.", autocompletion=options.complete_recipe
)


def rollout(
    recipe: Annotated[str | None, _RECIPE] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check the whole recipe without loading weights.")] = False,
    strict: Annotated[bool, typer.Option("--strict", help="With --dry-run: exit 1 on a warning.")] = False,
    script: Annotated[Path | None, typer.Option(help="Play written replies instead of sampling.")] = None,
    checkpoint: Annotated[str | None, typer.Option(help="Sample from this run or model instead.")] = None,
    tasks: Annotated[int, typer.Option(min=1, help="How many tasks to sample a group for.")] = 1,
    guided: Annotated[bool, typer.Option(help="Help with the tasks that the model fails, as training does.")] = True,
    tokens: Annotated[bool, typer.Option("--tokens", help="With --json: add each turn's token ids.")] = False,
    trust: Trust = False,
    overrides: Overrides = None,
    verbose: Verbose = False,
    as_json: AsJson = False,
) -> None:
    """Sample episodes, show each turn's rewards and advantage, and say where they fail."""
    from toolrl import api
    from toolrl.display.episodes import diagnosis_view, episode_panel
    from toolrl.display.progress import show_progress
    from toolrl.recipe.load import load_recipe
    from toolrl.runs.names import find_checkpoint
    from toolrl.runs.trust import require_trust

    if sum((dry_run, script is not None, checkpoint is not None)) > 1:
        raise InputError("Give only one of --dry-run, --script and --checkpoint.")
    if strict and not dry_run:
        raise InputError("--strict goes with --dry-run.")
    console = make_console(stderr=as_json)
    if recipe is None:
        own = checkpoint and find_checkpoint(checkpoint).recipe
        if own:
            require_trust(own, trust)
        recipe = str(own or ("config.yaml" if Path("config.yaml").is_file() else "quickstart"))
        console.print(labelled("Recipe", recipe), soft_wrap=True)
    with json_output(as_json) as print_json:
        if dry_run:
            raise typer.Exit(_dry_run(recipe, overrides or [], strict, print_json if as_json else None))
        loaded = load_recipe(recipe, overrides or ())
        with show_progress(console) as observer:
            if script is not None:
                episodes = api.play(loaded, script, observer=observer)
            else:
                groups = api.sample(loaded, tasks=tasks, checkpoint=checkpoint, guided=guided, observer=observer)
                episodes = [episode for group in groups for episode in group.episodes]
        for episode in episodes:
            print_json(episode.to_json(tokens)) if as_json else console.print(episode_panel(episode))
    if observer.diagnosis and not (as_json and script):
        console.print(*diagnosis_view(observer.diagnosis))
    cap = loaded.generation.max_new_tokens
    if script is not None and any(len(turn.output_ids) > cap for episode in episodes for turn in episode.turns):
        console.print(labelled("Note", f"A reply is over {cap} tokens, where a sampled one would be cut off."))


def _dry_run(recipe: str, overrides: list[str], strict: bool, print_json: Callable[[Any], None] | None) -> int:
    from toolrl import api
    from toolrl.checks.dry_run import DryRun
    from toolrl.display.episodes import dry_run_view
    from toolrl.findings import Finding
    from toolrl.recipe.load import load_recipe

    try:
        report = api.dry_run(load_recipe(recipe, overrides))
    except InputError as error:
        if print_json:
            print_json(DryRun([Finding("bad_input", "error", str(error))]).to_json())
        raise
    if print_json:
        print_json(report.to_json())
    else:
        make_console().print(*dry_run_view(report))
    return InputError.exit_status if report.has("error") else int(strict and report.has("warning"))


def chat(
    checkpoint: CheckpointArgument,
    recipe: RecipeOption = None,
    env: Annotated[str | None, typer.Option(help="Which of the recipe's `envs` lends its tools.")] = None,
    remember: Annotated[bool, typer.Option("--remember", help="Keep earlier messages in the context.")] = False,
    trust: Trust = False,
    overrides: Overrides = None,
    verbose: Verbose = False,
) -> None:
    """Talk to a model, with its tools."""
    from toolrl.display.episodes import speakers, turn_lines
    from toolrl.display.progress import PlainProgress
    from toolrl.episode import StopReason, ToolCall
    from toolrl.evaluation.subjects import choose_recipe, open_sampler
    from toolrl.rollout.context import open_context
    from toolrl.rollout.script import Conversation
    from toolrl.runs.names import find_checkpoint
    from toolrl.runs.observer import Observer

    console = make_console()
    found = find_checkpoint(checkpoint, PlainProgress(console))
    loaded = choose_recipe(found.recipe, recipe, overrides or (), trust)
    wanted = loaded.environments[0] if env is None else loaded.environment(env)
    if remember and wanted.agent:
        raise InputError("--remember doesn't go with an agent, which starts afresh for each message.")

    def result_of(call: ToolCall) -> str:
        console.print(safe(f"Nothing runs `{call.name}` here. Type or paste its result, on one line.", "yellow"))
        if (result := _ask("result")) is None:
            raise typer.Exit
        return result

    with open_context(loaded, found.model, guides=False) as context:
        chosen = next(each for each in context.envs if each.name == wanted.name)
        task = (chosen.eval_tasks or chosen.tasks)[0]
        with open_sampler(context, Observer()) as sampler:
            conversation = Conversation(sampler, chosen, task, result_of)
            remember = remember or chosen.user is not None or bool(task.logged)
            console.print(
                labelled(
                    "Try",
                    next((each["content"] for each in task.messages if each["role"] == "user"), "")
                    if task.logged
                    else task.prompt,
                )
            )
            console.print(
                "/new starts again." if remember else "Each message starts afresh, as in training.", "Ctrl-D quits."
            )
            while (text := _ask()) is not None:
                if text == "/new" or not remember:
                    conversation.forget()
                if text not in ("", "/new"):
                    stop = conversation.say(text, lambda turn: console.print(speakers(list(turn_lines(turn)))))
                    if stop != StopReason.ANSWERED:
                        console.print(safe(f"[{stop.value}]", "dim"))
            conversation.forget()


def _ask(speaker: str = "you") -> str | None:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (gives `input` line editing and history)
    try:
        return input(f"{speaker:8}" if sys.stdin.isatty() else "").strip()
    except EOFError:
        return None
