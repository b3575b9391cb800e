"""Plays written replies through the real tools and rewards."""

from dataclasses import dataclass
from pathlib import Path

from toolrl.engines.base import ScriptedEngine
from toolrl.envs.environment import Environment
from toolrl.episode import Episode, Task
from toolrl.errors import InputError, suggest
from toolrl.rollout.context import RolloutContext
from toolrl.rollout.policies import EngineSampler, RolloutRequest
from toolrl.rollout.runner import RolloutRunner
from toolrl.tasks.readers.files import json_rows
from toolrl.tasks.readers.text import read_text
from toolrl.tasks.records import Record

_LONGEST_REPLY = 1_000_000


@dataclass(frozen=True)
class ScriptLine:
    """One episode of a script."""

    env: Environment
    task: Task
    replies: list[str]


def read_script(path: Path, envs: list[Environment]) -> list[ScriptLine]:
    lines = [_line(row, envs) for row in json_rows(read_text(path), path.name)]
    if not lines:
        raise InputError(f'{path} is empty. Each line is an episode: {{"task": 0, "replies": ["..."]}}')
    return lines


def _line(row: Record, envs: list[Environment]) -> ScriptLine:
    by_name = {env.name: env for env in envs}
    name = str(row.values.get("env", envs[0].name))
    if name not in by_name:
        raise row.error(f"there is no environment `{name}`. {suggest(name, by_name)}")
    env, index, replies = by_name[name], row.get("task"), row.get("replies")
    if type(index) is not int or not 0 <= index < len(env.tasks):
        raise row.error(f"`task` must be a row of the tasks, from 0 to {len(env.tasks) - 1}, not {index!r}.")
    if not isinstance(replies, list) or not replies or not all(isinstance(reply, str) for reply in replies):
        raise row.error("`replies` must be a list of texts, one for each turn.")
    if max(map(len, replies)) > _LONGEST_REPLY:
        raise row.error(f"a reply is over {_LONGEST_REPLY:,} characters.")
    return ScriptLine(env, env.tasks[index], replies)


def play_script(context: RolloutContext, lines: list[ScriptLine]) -> list[Episode]:
    def ids(reply: str, line: ScriptLine) -> list[int]:
        """A model's turn ends at its first stop token."""
        written = context.chat.encode(reply.encode(errors="replace").decode())
        stop = next((n for n, token in enumerate(written) if token in context.chat.stop_ids), None)
        if stop is not None:
            return written[: stop + 1]
        turn = context.chat.read([*written, context.chat.end_of_turn], True, line.env.schemas(line.task))
        return [*written, context.chat.stop_for(turn)]

    engine = ScriptedEngine([[ids(reply, line) for reply in line.replies] for line in lines])
    return RolloutRunner(EngineSampler(context, engine), context.envs).run(
        [RolloutRequest(line.env, line.task) for line in lines]
    )
