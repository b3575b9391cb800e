"""Findings and their evidence, a diagnosis, and a dry run."""

from collections.abc import Iterator
from typing import Any

from rich import box
from rich.console import RenderableType
from rich.panel import Panel
from rich.table import Table
from rich.text import Text

from toolrl.checks.dry_run import DryRun, Preview
from toolrl.display.episodes import episode_panel, paid_text, speakers
from toolrl.display.text import labelled, one_line, safe
from toolrl.findings import Diagnosis, Finding

_LEVELS = {"info": "dim", "warning": "bold yellow", "error": "bold red"}
_TURNS_SHOWN = 4


def findings_table(findings: list[Finding]) -> Table:
    table = Table.grid(padding=(0, 1))
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for finding in sorted(findings, key=lambda finding: list(_LEVELS).index(finding.level)):
        code = Text(f" [{finding.code}]" if finding.level != "info" else "", "dim")
        table.add_row(Text(finding.level, _LEVELS[finding.level]), safe(finding.message) + code)
    return table


def evidence_panel(episode: dict[str, Any]) -> Panel:
    lines = [("user", one_line(episode["prompt"]))]
    for turn in episode["turns"][:_TURNS_SHOWN]:
        lines.append(("model", one_line(turn["text"], "bold")))
        lines += [("tool", one_line(call["error"] or call["result"], "cyan")) for call in turn["calls"][:2]]
        lines += [("", one_line(paid_text(turn["rewards"]), "magenta"))] if any(turn["rewards"].values()) else []
    lines.append(("outcome", one_line(paid_text(episode["rewards"]), "magenta")))
    verdict = {True: "correct", False: "wrong", None: "unscored"}[episode["correct"]]
    return Panel(
        speakers(lines), title=Text(f"task {episode['task']} · {verdict}"), title_align="left", border_style="dim"
    )


def diagnosis_view(diagnosis: Diagnosis) -> Iterator[RenderableType]:
    caption = f"Flat groups: {diagnosis.flat_share:.0%}"
    table = Table("Where episodes end", box=box.SIMPLE_HEAD, pad_edge=False, caption=caption, caption_justify="left")
    for side in diagnosis.fates:
        table.add_column(side.capitalize(), justify="right")
    for name in next(iter(diagnosis.fates.values())):
        counts = [fates[name] for fates in diagnosis.fates.values()]
        table.add_row(name.replace("_", " "), *map(str, counts), style="" if any(counts) else "dim")
    yield table
    yield findings_table(diagnosis.findings)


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
