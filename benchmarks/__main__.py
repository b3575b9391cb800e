import typer

from benchmarks.scale import scale
from benchmarks.step import step

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, add_completion=False)
app.command()(step)
app.command()(scale)
app(prog_name="scripts/bench")
