"""The recipe that `toolrl init --logs` writes."""

import itertools
import json
import math
import os
from pathlib import Path

from toolrl.episode import Task
from toolrl.errors import InputError
from toolrl.recipe.starter import HEAD, flow, tool_prompt_for
from toolrl.tasks.load import load_tasks
from toolrl.tasks.readers.files import read_rows
from toolrl.tasks.records import LeftOut
from toolrl.tasks.spec import TasksSpec

_RECIPE = (
    HEAD
    + """
env:
  tasks: {tasks} # {count:,} exchanges. A tenth of the conversations is held out.
  # The tools come from the logs, and nothing runs: a call that matches the log's gets the log's result.
  tool_prompt: {tool_prompt} # what the model is shown of each tool: full, compact or names
  max_turns: {max_turns}

generation: {{max_new_tokens: {max_new_tokens}}} # for one turn

warm_start: true # imitate the logs first
train: {{minutes: 30}} # for that and RL together. The dry run says how much of the logs this covers.
"""
)
_USUAL_COLUMNS = ("messages", "conversations", "conversation", "request", "contents", "input", "observations")
_ROWS_TRIED = 20
_LETTERS_A_TOKEN = 2.5  # in JSON, and on the safe side
_SHARE_THAT_FITS = 0.995


def logs_column(path: Path) -> str:
    """The one from which the first rows give most exchanges. Of equals, a usual name comes first."""
    rows = list(itertools.islice(read_rows(str(path), _USUAL_COLUMNS, left_out=LeftOut()), _ROWS_TRIED))
    present = dict.fromkeys(column for row in rows for column in row.values)
    columns = [column for column in dict.fromkeys([*_USUAL_COLUMNS, *present]) if column in present]
    counts: dict[str, int] = {}
    problems = []
    for limit in (_ROWS_TRIED, None):  # a served model may have answered all of the first rows itself
        for column in () if counts else columns:
            try:
                counts[column] = len(load_tasks(TasksSpec(path=str(path), conversations=column, limit=limit)))
            except InputError as error:
                problems.append(f"As `{column}`: {error}")
    if not counts:
        raise InputError(f"No column of {path} holds conversations. {' '.join(problems[:1]) or 'It has no rows.'}")
    return max(counts, key=lambda column: counts[column])


def read_logs(path: Path, folder: Path) -> tuple[dict[str, str], list[Task]]:
    """The `tasks` section for a recipe in that folder, and what it loads."""
    column = logs_column(path)
    tasks = load_tasks(TasksSpec(path=str(path), conversations=column))
    return {"path": os.path.relpath(path, folder), "conversations": column}, tasks


def tokens_a_turn(tasks: list[Task]) -> int:
    """Enough for all but the rare outlier."""
    turns = [turn for task in tasks for turn in task.logged or ()]
    sizes = sorted(len(json.dumps(turn.to_message(), default=str)) for turn in turns)
    return 16 * math.ceil(sizes[int(_SHARE_THAT_FITS * len(sizes))] / _LETTERS_A_TOKEN / 16)


def most_turns(tasks: list[Task]) -> int:
    return max(2, *(len(task.logged or ()) for task in tasks))


def from_logs(path: Path, folder: Path) -> str:
    source, tasks = read_logs(path, folder)
    fullest = max((task.tools or [] for task in tasks), key=len)
    with_calls = sum(bool(task.expected_calls) for task in tasks)
    names = {tool["function"]["name"] for task in tasks for tool in task.tools or ()}
    return _RECIPE.format(
        tasks=flow(source),
        count=len(tasks),
        tool_prompt=tool_prompt_for(fullest, with_calls / max(1, len(names))),
        max_turns=most_turns(tasks),
        max_new_tokens=tokens_a_turn(tasks),
    )
