"""Plays the training tasks' references through the real tools, and keeps those that reach a right answer."""

import asyncio
import contextlib
import json
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from toolrl.envs.agents.session import new_session
from toolrl.envs.environment import Environment
from toolrl.episode import Cell, Episode, StopReason, Task, ToolCall, Turn
from toolrl.rewards.matching import contains
from toolrl.rollout.outages import play_through_outages
from toolrl.rollout.policies import ScriptedPolicy
from toolrl.rollout.runner import run_episode
from toolrl.runtime.workers.jobs import as_text
from toolrl.tasks.records import LeftOut
from toolrl.tasks.schemas import alternatives, types_of

_AT_ONCE = 16
_BATCH = 32  # The clock is read, and the tools are tested, after each.


def _typed(value: Any, schema: Any, root: dict[str, Any]) -> Any:
    """A table's cells are all text, and a JSON file may hold a number where the tool takes text."""
    options = alternatives(schema, root)
    if isinstance(value, list):
        items = next((option["items"] for option in options if "items" in option), None)
        return [_typed(item, items, root) for item in value]
    if isinstance(value, dict):
        known: dict[str, Any] = next((option["properties"] for option in options if "properties" in option), {})
        return {name: _typed(member, known.get(name), root) for name, member in value.items()}
    kinds = types_of(schema, root) - {"null"}
    if isinstance(value, Cell) and (value.problem or not kinds or "string" in kinds):
        return value.shown or str(value)
    if isinstance(value, str) and kinds and "string" not in kinds:
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value.lower() if "boolean" in kinds else value)
    return str(value) if kinds == {"string"} and type(value) in (int, float) else value


def _turns(env: Environment, task: Task) -> list[Turn]:
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in env.schemas(task)}

    def fresh(call: ToolCall) -> ToolCall:
        parameters = schemas.get(call.name, {})
        return ToolCall(call.name, _typed(call.arguments, parameters, parameters))

    turns = [
        replace(turn, calls=list(map(fresh, turn.calls)), observations=[], rewards={}) for turn in task.reference or ()
    ]
    answer = as_text(task.accepted_answers[0]) if task.accepted_answers else "Done."
    return turns + [Turn(answer, content=answer)] * bool(turns[-1].calls)


def reference_problem(env: Environment, episode: Episode) -> str | None:
    """Why it would teach the wrong thing. Its last turn is the task's answer, so the check alone proves nothing."""
    if failed := next((call for turn in episode.turns for call in turn.calls if call.error), None):
        return f"its call to `{failed.name[:60]}` fails"
    if episode.unscored:
        return "it can't be scored"
    if episode.stop_reason == StopReason.MAX_TURNS:
        return "it takes more turns than `env.max_turns`"
    if episode.failure:
        return "its agent fails"
    if env.rubric.check.spec.needs_answer and not (episode.env_score or 0) >= 1:
        results = [call.result or "" for call in episode.tool_calls]
        if not any(contains(text, as_text(each)) for text in results for each in episode.task.accepted_answers):
            return "none of its results holds the answer"
    if not episode.correct:
        return "the check finds it wrong"
    return f"it breaks the rule `{episode.broken_rules[0]}`" if episode.broken_rules else None


def play_references(
    env: Environment,
    tasks: list[Task],
    left_out: LeftOut,
    on_episode: Callable[[], None] = lambda: None,
    most_seconds: float = float("inf"),
) -> dict[int, Episode]:
    """The right ones, by their task's index. The others are counted in `left_out`."""
    played: list[Episode] = []
    places = asyncio.Semaphore(min(_AT_ONCE, env.capacity or _AT_ONCE))
    deadline = time.monotonic() + most_seconds

    async def play_one(task: Task) -> Episode:
        async with places:
            session = new_session(env, task, with_user=env.has_python_user)
            return await run_episode(ScriptedPolicy(_turns(env, task)), session, rewards=False)

    async def play(some: list[Task]) -> list[Episode]:
        return await asyncio.gather(*map(play_one, some))

    while len(played) < len(tasks) and (time.monotonic() < deadline or not played):
        batch = tasks[len(played) : len(played) + _BATCH]
        for episode in env.event_loop.wait_for(play_through_outages(batch, play, [env])):
            played.append(episode)
            on_episode()
    kept = {}
    for episode in sorted(played, key=lambda each: each.task.index):
        if problem := reference_problem(env, episode):
            cause = next((call.error for call in episode.tool_calls if call.error), episode.unscored or episode.failure)
            left_out.add(problem, episode.task.origin + (f": {cause[:150]}" if cause else ""))
        else:
            kept[episode.task.index] = episode
    return kept
