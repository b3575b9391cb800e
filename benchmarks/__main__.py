import typer

from benchmarks.agent import agent
from benchmarks.dialogues import dialogues
from benchmarks.gold_calls import luck
from benchmarks.growth import loading, long_run, merging
from benchmarks.guidance import guidance
from benchmarks.handover import handover, handover_time
from benchmarks.launches import launches
from benchmarks.learning import learning
from benchmarks.long_prompts import context, warm_start
from benchmarks.machine_report import report
from benchmarks.scale import scale
from benchmarks.staleness import staleness
from benchmarks.step import step

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, add_completion=False)
for benchmark in (
    *(step, learning, report, launches, agent, warm_start, dialogues, context),
    *(guidance, luck, handover, handover_time, scale, staleness, loading, long_run, merging),
):
    app.command()(benchmark)
app(prog_name="scripts/bench")
