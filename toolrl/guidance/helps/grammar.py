"""Help for a model that writes no call which runs: its calls are held to the tools' schemas.

Where the evidence shows that an argument is copied from the context, it is held to the likeliest spans too.
"""

from collections import Counter
from typing import Any

from toolrl.episode import Episode, Origin, ToolSchema
from toolrl.guidance.evidence import Evidence
from toolrl.guidance.failure import Failure
from toolrl.guidance.schemas import Schema
from toolrl.guidance.spans import Context
from toolrl.rollout.policies import Start

_SURELY_COPIED = 0.8
_SPANS_ALLOWED = 12


async def starts(failure: Failure) -> list[Start]:
    """It takes half of the room, so that a wrong guess about an argument leaves some samples free."""
    episodes = failure.episodes
    if failure.task.expected_calls == [] or not episodes[0].turns:
        return []
    request = episodes[0].turns[0].request
    tools = request.tools if request else failure.env.schemas(failure.task)
    count = (failure.room_to_sample + 1) // 2 if tools else 0
    if failure.env.user is None:
        return [_start(failure, tools, episodes[0], 0)] * count
    return [] if failure.is_under_way else [_start(failure, tools, *_due_turn(failure)) for _ in range(count)]


def _due_turn(failure: Failure) -> tuple[Episode, int]:
    """In a conversation a call may be due at any turn. One where a call failed comes first, and else any reply."""
    turns = [(each, n, turn) for each in failure.group.of(Origin.POLICY) for n, turn in enumerate(each.turns)]
    failed = [(each, n) for each, n, turn in turns if turn.malformed or any(call.error for call in turn.calls)]
    after_user = [(each, n) for each, n, _ in turns if n == 0 or not each.turns[n - 1].calls]
    choices = failed or after_user or [(failure.episodes[0], 0)]
    return choices[int(failure.draw() * len(choices))]


def _start(failure: Failure, tools: list[ToolSchema], episode: Episode, turn: int) -> Start:
    """The episode's turns before that one are repeated."""
    earlier = episode.turns[:turn]
    context = Context([*episode.opening, *(said for each in earlier for said in each.observations)])
    held = tuple(_narrowed_tool(tool, failure.evidence, context) for tool in tools)
    return Start(forced=tuple(each.output_ids for each in earlier), grammar=held)


def _narrowed_tool(tool: ToolSchema, evidence: Evidence, context: Context) -> ToolSchema:
    parameters = _narrowed(tool["function"]["name"], Schema.of(tool), evidence, context)
    return tool | {"function": tool["function"] | {"parameters": parameters}}


def _narrowed(slot: str, schema: Schema, evidence: Evidence, context: Context) -> dict[str, Any]:
    stated = schema.keys_and_values
    if not evidence[slot].uses or len(schema.alternatives) > 1:
        return stated
    schema = schema.fitting()
    if schema.kind == "array":
        return schema.keys_and_values | {"items": _narrowed(f"{slot}[]", schema.items, evidence, context)}
    if schema.is_free_mapping:
        keys = _narrowed(f"{slot}{{}}", schema.keys, evidence, context).get("enum")
        values = _narrowed(f"{slot}.*", schema.values, evidence, context)
        members = {"type": "object", "properties": dict.fromkeys(keys or (), values), "additionalProperties": False}
        return members if keys else stated
    if schema.kind == "object":
        members = {name: _narrowed(f"{slot}.{name}", each, evidence, context) for name, each in schema.members.items()}
        return schema.keys_and_values | {"properties": members}
    if schema.choices or evidence[slot].copied_share < _SURELY_COPIED:
        return stated
    likeliest = Counter(evidence.values(slot, schema, context)).most_common(_SPANS_ALLOWED)
    return {"type": schema.kind, "enum": [value for value, _ in likeliest]} if likeliest else stated
