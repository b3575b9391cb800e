"""The single-turn files of the Berkeley Function Calling Leaderboard."""

import itertools
from collections.abc import Iterator
from typing import Any

from toolrl.episode import ANY_TOOL, ExpectedCall, Task
from toolrl.errors import InputError
from toolrl.tasks.function_calls import read_tools
from toolrl.tasks.readers.files import read_rows
from toolrl.tasks.records import Record

_OPTIONAL = ""
_MOST_SPELLINGS = 256


def bfcl_tasks(locations: list[str]) -> Iterator[Task]:
    index = itertools.count()
    for location in locations:
        folder, _, name = location.rpartition("/")
        fixed = [] if "irrelevance" in name else [ExpectedCall(ANY_TOOL, {})] if "relevance" in name else None
        answers = {} if fixed is not None else _answers(f"{folder}/possible_answer/{name}")
        for row in read_rows(location):
            turns = row.get("question")
            if not isinstance(turns, list) or len(turns) != 1 or not isinstance(turns[0], list):
                raise row.error("only BFCL's single-turn categories are supported.")
            if fixed is None and row.get("id") not in answers:
                raise row.error(f"possible_answer/{name} has no answer for {row.get('id')}.")
            yield Task(
                index=next(index),
                messages=turns[0],
                columns=row.values | {"category": str(row.get("id")).rpartition("_")[0]},
                origin=row.origin,
                tools=read_tools(row.get("function"), row),
                expected_calls=answers[row.get("id")] if fixed is None else fixed,
            )


def _answers(location: str) -> dict[str, list[ExpectedCall]]:
    try:
        return {row.get("id"): _expected(row) for row in read_rows(location)}
    except InputError as error:
        raise InputError(f"{error}\nBFCL keeps a file's answers under the same name in possible_answer/.") from error


def _expected(row: Record) -> list[ExpectedCall]:
    try:
        return [
            ExpectedCall(
                name,
                accepted={key: _all_spellings(values) for key, values in arguments.items()},
                optional=frozenset(key for key, values in arguments.items() if _OPTIONAL in values),
                loose=True,
            )
            for call in row.get("ground_truth")
            for name, arguments in call.items()
        ]
    except (AttributeError, TypeError):
        raise row.error("`ground_truth` must be a list of {function: {argument: [accepted values]}}.") from None


def _all_spellings(values: Any) -> list[Any]:
    values = values if isinstance(values, list) else [values]
    return [spelling for value in values for spelling in _spellings(value)]


def _spellings(value: Any) -> list[Any]:
    """Inside an object, BFCL again lists the accepted values of each key."""
    if isinstance(value, dict):
        choices = itertools.product(*(_all_spellings(values) for values in value.values()))
        return [
            {key: member for key, member in zip(value, choice, strict=True) if member != _OPTIONAL}
            for choice in itertools.islice(choices, _MOST_SPELLINGS)
        ]
    if isinstance(value, list):
        return [list(items) for items in itertools.islice(itertools.product(*map(_spellings, value)), _MOST_SPELLINGS)]
    return [value]
