"""Reads a task's reference: the calls that solve it, from a column or from templates over columns."""

from typing import Any

from toolrl.episode import Cell, ToolCall, Turn
from toolrl.tasks.decimals import doubt_about, ungrouped, with_decimal_point
from toolrl.tasks.function_calls import decoded, read_expected_calls
from toolrl.tasks.records import MISSING, Record, placeholders
from toolrl.tasks.spec import StepTemplate


def _is_blank(value: Any) -> bool:
    return value is MISSING or value is None or value != value or (isinstance(value, str) and not value.strip())


def _columns_in(value: Any) -> list[str]:
    if isinstance(value, dict | list):
        return [
            each for member in (value.values() if isinstance(value, dict) else value) for each in _columns_in(member)
        ]
    return placeholders(value) if isinstance(value, str) else []


def _filled(value: Any, row: Record, decimal: str | None) -> Any:
    """A template that is one column and nothing else keeps that column's type.

    A cell that may be a number keeps both readings, as only the tool's schema says which it takes.
    """
    if isinstance(value, dict):
        return {key: _filled(member, row, decimal) for key, member in value.items()}
    if isinstance(value, list):
        return [_filled(member, row, decimal) for member in value]
    if not isinstance(value, str):
        return value
    if [value] != [f"{{{name}}}" for name in placeholders(value)]:
        return row.fill(value)
    if not isinstance(whole := row.get(value[1:-1]), str) or isinstance(whole, Cell):
        return row.unpadded(whole)
    text = whole.strip()
    stored, problem = ungrouped(with_decimal_point(text, decimal)), doubt_about(text, row, decimal)
    return Cell(stored, whole, problem) if problem or stored != text else whole


def _turn(step: Any, row: Record, is_last: bool) -> Turn:
    if isinstance(step, str):  # one call, as JSON or as Python
        found = decoded(step, row, "the reference's calls")
        step = found[0] if isinstance(found, list) and len(found) == 1 else found
    if not isinstance(step, dict) or isinstance(step.get("text"), dict | list):
        raise row.error("a reference must be a list of calls, each with a `name`, `arguments` and perhaps a `text`.")
    text = "" if _is_blank(step.get("text")) else str(step["text"])
    if is_last and text and not (step.get("name") or step.get("function")):
        return Turn(text, content=text.strip())
    calls = [ToolCall(each.name, each.as_call().arguments) for each in read_expected_calls([step], row)]
    return Turn(text, content=text.strip(), calls=calls)


def reference_columns(source: str | list[StepTemplate] | None) -> list[str]:
    return [source] if isinstance(source, str) else _columns_in([step.model_dump() for step in source or ()])


def read_reference(source: str | list[StepTemplate], row: Record, decimal: str | None = None) -> list[Turn] | None:
    """None where the row has none: its cell is empty, or one that a call's template needs."""
    if isinstance(source, str):
        steps = (
            None if _is_blank(found := row.find(source)) else decoded(row.unpadded(found), row, "the reference's calls")
        )
    elif any(_is_blank(row.find(name)) for step in source for name in _columns_in([step.name, step.arguments])):
        return None
    else:
        steps = [
            _filled(step.model_dump(exclude={"text"}), row, decimal) | {"text": row.fill(step.text)} for step in source
        ]
    steps = steps if isinstance(steps, list) or not steps else [steps]
    return [_turn(step, row, n == len(steps)) for n, step in enumerate(steps, 1)] if steps else None
