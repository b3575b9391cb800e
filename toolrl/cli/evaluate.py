"""`toolrl eval`."""

from toolrl.cli.options import AsJson, CheckpointArgument, Overrides, RecipeOption, json_output
from toolrl.display.text import labelled, make_console


def evaluate(
    checkpoint: CheckpointArgument, recipe: RecipeOption = None, overrides: Overrides = None, as_json: AsJson = False
) -> None:
    """Measure a model on the held-out tasks, without guidance."""
    from toolrl import api
    from toolrl.display.progress import show_progress
    from toolrl.display.results import evaluation_tables

    console = make_console(stderr=as_json)
    with json_output(as_json) as print_json:
        with show_progress(console) as observer:
            result = api.evaluate(checkpoint, recipe, overrides=overrides or (), observer=observer)
        if as_json:
            print_json(result.to_json())
            return
    console.print(*evaluation_tables({"Mean": result}))
    console.print(labelled("Episodes ended", ", ".join(f"{reason} {n}" for reason, n in result.stop_reasons.items())))
