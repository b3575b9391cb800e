"""Plays a recipe's worked examples through the real tools."""

from typing import Any

from toolrl.envs.agents.session import new_session
from toolrl.envs.environment import Environment
from toolrl.envs.replay import logged_episode
from toolrl.envs.spec import Example
from toolrl.episode import Episode, ExpectedCall, Task, ToolCall, Turn
from toolrl.rewards.answers import AnswerReward
from toolrl.rollout.outages import play_through_outages
from toolrl.rollout.policies import ScriptedPolicy
from toolrl.rollout.runner import run_episode
from toolrl.tasks.function_calls import read_tools
from toolrl.tasks.records import Record

_LOGGED_EXAMPLES = 3
_LOGS_WEIGHED = 300


def _task(example: Example, number: int, env: Environment) -> Task:
    source = env.spec.tasks
    origin = f"example {number}"
    columns: dict[str, Any] = {source.prompt: example.prompt} if isinstance(source.prompt, str) else {}
    check = env.rubric.check.spec  # the example writes its answer as the model should, in whatever form is extracted
    last_words = example.dialogue[-1].assistant if example.dialogue and env.tasks[0].answer is not None else None
    written = example.answer or last_words
    answer = (check.extracted(written) if isinstance(check, AnswerReward) else None) or written
    columns |= {source.answer: answer} if source.answer else {}
    expected = [ExpectedCall.of(ToolCall(call.name, call.arguments)) for call in example.calls]
    return Task(
        index=number - 1,
        messages=[{"role": "user", "content": example.prompt}],
        answer=(columns | example.columns).get(source.answer or "", answer),
        columns=columns | example.columns,
        origin=origin,
        tools=None if example.tools is None else read_tools(example.tools, Record({}, origin)),
        expected_calls=expected if source.expects_calls else None,
    )


def _dialogue_turns(example: Example) -> list[Turn]:
    turns: list[Turn] = []
    for step in example.dialogue:
        if step.call:
            turns.append(Turn("", calls=[ToolCall(step.call.name, step.call.arguments)]))
        elif step.assistant is not None:
            turns.append(Turn(step.assistant, content=step.assistant))
        else:
            turns[-1].observations.append({"role": "user", "content": step.user})
    return turns


async def _play_example(env: Environment, example: Example, number: int) -> Episode:
    calls = [ToolCall(call.name, call.arguments) for call in example.calls]
    batches = [calls] if calls and env.spec.tasks.expects_calls else [[call] for call in calls]
    turns = [Turn("", calls=batch) for batch in batches]
    turns += [Turn(example.answer, content=example.answer)] if example.answer else []
    turns += _dialogue_turns(example)
    if env.agent and not example.answer:  # an agent may want a last word, where a world would have ended
        turns.append(Turn("Done.", content="Done."))
    session = new_session(env, _task(example, number, env), with_user=env.has_python_user, with_limits=False)
    return await run_episode(ScriptedPolicy(turns), session)


def _logged_examples(env: Environment) -> list[Episode]:
    """The shortest logs that call different tools."""
    by_tools: dict[frozenset[str], Task] = {}
    calling = [task for task in env.train_tasks[:1000] if task.logged and task.expected_calls]
    calling = sorted(calling, key=lambda task: len(task.messages))[:_LOGS_WEIGHED]
    for task in sorted(calling, key=lambda task: len(repr([task.messages, task.tools, task.logged]))):
        by_tools.setdefault(frozenset(call.name for call in task.expected_calls or ()), task)
    return [logged_episode(env, task) for task in list(by_tools.values())[:_LOGGED_EXAMPLES]]


def play_examples(env: Environment, side_effects: bool) -> list[Episode]:
    """The recipe's examples, with results from the real tools. Without any, a few logs stand in."""

    async def play(numbered: list[tuple[int, Example]]) -> list[Episode]:
        return [await _play_example(env, example, number) for number, example in numbered]

    playable = [
        (number, example)
        for number, example in enumerate(env.spec.examples, 1)
        if side_effects or not any(env.has_side_effects(call.name) for call in example.all_calls)
    ]
    played = env.event_loop.wait_for(play_through_outages(playable, play, [env]))
    return played or _logged_examples(env)


def example_problem(example: Episode) -> str | None:
    """Why an example would teach the wrong thing."""
    if example.failure:
        return example.failure
    if failed := next((call for turn in example.turns for call in turn.calls if call.error), None):
        return f"its call to `{failed.name}` fails: {failed.error}"
    if example.unscored:
        return f"it can't be scored: {example.unscored}"
    paid = [turn.rewards["result_has_answer"] for turn in example.turns if "result_has_answer" in turn.rewards]
    if example.tool_calls and paid and not any(paid):
        return f"its answer, {example.answer}, is in none of its results"
    return None if example.correct else "the check finds it wrong"
