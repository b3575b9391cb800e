"""Runs a recipe's worked examples through the real tools and rewards."""

from typing import TYPE_CHECKING, Any

from toolrl.envs.session import Session
from toolrl.envs.spec import Example
from toolrl.episode import Episode, ExpectedCall, StopReason, Task, ToolCall, Turn
from toolrl.tasks.function_calls import read_tools
from toolrl.tasks.rows import Row

if TYPE_CHECKING:
    from toolrl.envs.environment import Environment


def _task(example: Example, number: int, env: "Environment") -> Task:
    source = env.spec.tasks
    origin = f"example {number}"
    columns: dict[str, Any] = {source.prompt: example.prompt} if isinstance(source.prompt, str) else {}
    columns |= {source.answer: example.answer} if source.answer else {}
    expected = [ExpectedCall.of(ToolCall(call.name, call.arguments)) for call in example.calls]
    return Task(
        index=number - 1,
        messages=[{"role": "user", "content": example.prompt}],
        answer=(columns | example.columns).get(source.answer or "", example.answer),
        columns=columns | example.columns,
        origin=origin,
        tools=None if example.tools is None else read_tools(example.tools, Row({}, origin)),
        expected_calls=expected if source.expects_calls else None,
    )


async def play_example(env: "Environment", example: Example, number: int) -> Episode:
    session = Session(env, _task(example, number, env), with_user=False)
    calls = [ToolCall(call.name, call.arguments) for call in example.calls]
    batches = [calls] if calls and env.spec.tasks.expects_calls else [[call] for call in calls]
    turns = [Turn("", calls=batch) for batch in batches]
    if example.answer:
        turns.append(Turn(example.answer, content=example.answer))
    reason = await session.start()
    while reason is None and turns:
        reason = await session.respond(turns.pop(0))
    await session.finish(reason or StopReason.SCRIPT_ENDED)
    return session.episode
