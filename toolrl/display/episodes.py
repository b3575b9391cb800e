"""Episodes turn by turn, and what rests on them: findings, a diagnosis and a dry run."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from rich import box
from rich.console import RenderableType
from rich.panel import Panel
from rich.table import Table
from rich.text import Text

from toolrl.checks.dry_run import DryRun, Preview
from toolrl.display.text import labelled, one_line, safe
from toolrl.episode import Episode, Message, Turn
from toolrl.findings import Diagnosis, Finding

Show = Callable[..., Text]


def paid_text(rewards: dict[str, float | None]) -> str:
    return ", ".join(f"{name} {'unscored' if paid is None else format(paid, '+.3g')}" for name, paid in rewards.items())


def verdict(episode: Episode) -> Text:
    word, style = {True: ("correct", "green"), False: ("wrong", "red"), None: ("unscored", "yellow")}[episode.correct]
    broken = safe(f" · breaks {', '.join(episode.broken_rules)}" if episode.broken_rules else "", "red")
    return Text.assemble(
        (word, style),
        f" · {episode.stop_reason.value}",
        f" · guided by {episode.help}" if episode.guided else "",
        broken,
    )


def turn_lines(turn: Turn, show: Show = safe) -> Iterator[tuple[str, Text]]:
    yield "model", show(turn.text + (" …" if turn.cut_off else ""), "bold")
    for message in turn.observations:
        failed = message["role"] == "tool" and message["content"].startswith("Error: ")
        yield message["role"], show(message["content"], "red" if failed else "cyan")


def speakers(lines: list[tuple[str, Text]]) -> Table:
    grid = Table.grid(padding=(0, 1), expand=True)
    grid.add_column(style="dim", width=7, no_wrap=True)
    grid.add_column(ratio=1, overflow="fold")
    for speaker, text in lines:
        grid.add_row(speaker, text)
    return grid


def _message_line(message: Message) -> tuple[str, Text]:
    calls = [json.dumps(call["function"], ensure_ascii=False, default=str) for call in message.get("tool_calls", ())]
    speaker = "model" if message["role"] == "assistant" else message["role"]
    return speaker, safe("\n".join(filter(None, [message["content"], *calls])))


def episode_panel(episode: Episode, title: str | None = None, advantages: bool = True) -> Panel:
    lines = [_message_line(message) for message in episode.opening if message["role"] != "system"]
    for turn in episode.turns:
        lines += turn_lines(turn)
        notes = [paid_text(turn.rewards), f"advantage {turn.advantage:+.2f}" if advantages else ""]
        lines += [("", safe(" · ".join(filter(None, notes)), "magenta"))] if any(notes) else []
    expected = f"expected {episode.task.answer}" if episode.task.answer is not None else ""
    lines.append(
        (
            "outcome",
            safe(
                " · ".join(filter(None, (paid_text(episode.rewards), expected, episode.unscored or episode.failure))),
                "magenta",
            ),
        )
    )
    if episode.reply and episode.reply.reasons:
        lines.append(("reply", safe(f"{episode.reply.value:.2f}: {'; '.join(episode.reply.reasons)}", "magenta")))
    heading = Text.assemble(title or f"task {episode.task.index}", " · ", verdict(episode))
    return Panel(speakers(lines), title=heading, title_align="left", border_style="dim")


def recent_episode(episode: Episode, height: int) -> Panel:
    """A line for each message, and the first and last if there are too many."""
    lines = [("user", one_line(episode.opening[-1]["content"] if episode.opening else ""))]
    lines += [line for turn in episode.turns for line in turn_lines(turn, one_line)]
    if len(lines) > height:
        lines = [*lines[: height - 2], ("", Text("…")), lines[-1]]
    title = Text.assemble("A recent episode · ", verdict(episode))
    return Panel(speakers(lines), title=title, title_align="left", border_style="dim", height=height + 2)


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
