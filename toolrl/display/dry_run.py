"""What a dry run found."""

from collections.abc import Iterator

from rich.console import RenderableType
from rich.panel import Panel
from rich.text import Text

from toolrl.display.episodes import episode_panel
from toolrl.display.findings import findings_table
from toolrl.display.text import labelled, safe
from toolrl.training.dry_run import DryRun, Preview


def _panel(body: Text, title: str) -> Panel:
    return Panel(body, title=Text(title), title_align="left", border_style="dim")


def _preview(env: Preview) -> Iterator[RenderableType]:
    tools = ", ".join(f"{name} ({mode})" for name, mode in env.tools.items()) or "each task's own"
    yield labelled(env.env, f"{env.train_tasks:,} training tasks, {env.eval_tasks:,} held out. Tools: {tools}")
    yield _panel(safe(env.prompt), f"The first task's exact prompt · {env.prompt_tokens} tokens")
    for number, example in enumerate(env.examples, 1):
        yield episode_panel(example, f"example {number}", advantages=False)
    for number, row in enumerate(env.rows, 1):
        runs = [safe(f"⟦{text}⟧", "bold green") if loss else safe(text, "dim") for text, loss in row]
        yield _panel(
            Text.assemble(*runs), f"An example's training row {number} of {len(env.rows)} · ⟦tokens with loss⟧"
        )


def dry_run_view(report: DryRun) -> Iterator[RenderableType]:
    for env in report.envs:
        yield from _preview(env)
    yield findings_table(report.findings)
