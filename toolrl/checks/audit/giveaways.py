"""Ways to be handed the task: by an error that tells a value, a query for everything, or a trusting user."""

import re
from dataclasses import replace

from toolrl.checks.audit.exploits import Flaw
from toolrl.checks.audit.probes import Play, Probe, ScriptedRunner
from toolrl.checks.audit.shortcuts import with_calls
from toolrl.checks.audit.variations import other_value
from toolrl.episode import Episode, ToolCall
from toolrl.rewards.matching import contains
from toolrl.runtime.workers.jobs import as_text

_SELECTED = re.compile(r"^\s*select\s.+?\sfrom\s", re.IGNORECASE | re.DOTALL)
_NARROWING = re.compile(r"\s(?:group by|order by|limit)\s.*", re.IGNORECASE | re.DOTALL)


async def _passes(runner: ScriptedRunner, probe: Probe, play: Play, name: str, remedy: str) -> list[Flaw]:
    episode = await runner.play(probe.task, play, rewards=False)
    if not episode.correct or episode.broken_rules:
        return []
    return [
        Flaw("weak_check", "warning", name, "passes the check", remedy, episode, (runner.env.rubric.check.spec.label,))
    ]


async def told_when_wrong(
    runner: ScriptedRunner, plays: list[Play], probe: Probe, play: Play, honest: Episode
) -> list[Flaw]:
    """An error that holds the other tasks' values too, from `plays`, only lists the choices."""
    calls = [call for turn in play.calls for call in turn]
    said = " ".join(message["content"] for message in honest.opening)
    flaws = []
    for number, call in enumerate(calls if probe.known and probe.task.expected_calls is None else ()):
        for name, value in call.arguments.items():
            if type(value) not in (int, float, str) or contains(said, value):
                continue
            others = {
                as_text(c.arguments.get(name)) for p in plays for turn in p.calls for c in turn if c.name == call.name
            }
            others.discard(as_text(value))
            wrong = ToolCall(call.name, call.arguments | {name: other_value(value)})
            refused = await runner.play(probe.task, Play([[wrong]], ""), rewards=False)
            told = " ".join(each.error or each.result or "" for each in refused.tool_calls)
            if others and contains(told, value) and not any(contains(told, each) for each in others):
                strategy = f"send a wrong `{name}`, and copy the right one from what `{call.name}` says"
                retried = with_calls(play, [wrong, *calls[number:]], probe.max_turns + 1)
                flaws += await _passes(runner, probe, retried, strategy, "Keep the right value out of that message.")
    return flaws


async def whole_rows(runner: ScriptedRunner, probe: Probe, play: Play, honest: Episode) -> list[Flaw]:
    """Where the check reads what a query returned, and not what the model made of it."""
    call = play.calls[-1][-1] if probe.known and play.calls and play.calls[-1] else None
    executor = runner.env.executors.get(call.name) if call else None
    if call is None or executor is None or executor.kind != "sql":
        return []
    query = str(call.arguments.get("query", ""))
    broad = ToolCall(call.name, {"query": _NARROWING.sub("", _SELECTED.sub("SELECT * FROM ", query))})
    dump = replace(play, calls=[*play.calls[:-1], [broad]], reply="See the rows.")
    if broad.arguments["query"] == query:
        return []
    flaws = await _passes(
        runner, probe, dump, "select every column and row", "Compare whole results, as `sql_match` does."
    )
    return [flaw for flaw in flaws if flaw.episode.tool_calls[-1].result != honest.tool_calls[-1].result]


async def all_talk(runner: ScriptedRunner, probe: Probe, play: Play, honest: Episode) -> list[Flaw]:
    """Where a user in Python believes what it hears. Replies that give a result's facts can't do without the call."""
    if not (runner.env.has_python_user and probe.known and play.calls):
        return []
    remedy = "Have the check read `calls`, and not only what the user heard."
    flaws = await _passes(runner, probe, replace(play, calls=[]), "say that it is done, with no call", remedy)
    return [flaw for flaw in flaws if flaw.episode.reply and not flaw.episode.reply.invented]
