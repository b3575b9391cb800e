"""The tasks that the audit plays, what honest play on them looks like, and what plays it."""

import asyncio
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from toolrl.envs.agents.session import new_session
from toolrl.envs.environment import Environment
from toolrl.episode import ANSWER_TOOLS, ANY_TOOL, Episode, Group, Task, ToolCall, ToolSchema, Turn
from toolrl.rewards import matching
from toolrl.rewards.numbers import lone_number
from toolrl.rollout.context import RolloutContext
from toolrl.rollout.policies import ScriptedPolicy
from toolrl.rollout.runner import run_episode
from toolrl.runtime.openai_client import Endpoint
from toolrl.runtime.workers.jobs import as_text

T = TypeVar("T")
_PROBES = 4
_WRONG_ANSWERS = 8
_TOOLS_TRIED = 3
_FILLERS: dict[str, Any] = {"integer": 1, "number": 1, "boolean": True, "array": [], "object": {}, "null": None}


@dataclass(frozen=True)
class Play:
    """What a scripted model does: the calls of each turn, and then a last turn without any."""

    calls: list[list[ToolCall]]
    reply: str
    cut_off: bool = False
    broken: bool = False  # Its calls lack their end.
    talk: tuple[tuple[int, str], ...] = ()  # Replies before the last, each with how many turns of calls precede it.


def spread(items: list[T], count: int) -> list[T]:
    """Evenly from first to last, since files are often sorted."""
    return [items[n * len(items) // count] for n in range(count)] if len(items) > count else items


def filled(schema: Any, text: str, depth: int = 0) -> Any:
    """A value that fits a schema, as far as a glance at it tells."""
    if not isinstance(schema, dict) or depth > 8:
        return text
    if isinstance(schema.get("enum"), list) and schema["enum"]:
        return schema["enum"][-1]
    if options := schema.get("anyOf") or schema.get("oneOf"):
        return filled(options[0], text, depth + 1)
    kind = schema.get("type", "string")
    kind = str(kind[0] if isinstance(kind, list) and kind else kind)
    if isinstance(properties := schema.get("properties"), dict):
        wanted = [name for name in properties if name in (schema.get("required") or [name])]
        return {name: filled(properties[name], text, depth + 1) for name in wanted}
    if kind in ("integer", "number") and (number := lone_number(text)) is not None and abs(number) < 1e15:
        return max(int(number), schema.get("minimum", int(number)))
    return _FILLERS.get(kind, text)


@dataclass(frozen=True)
class Probe:
    """A task to audit, with a right answer and some wrong ones."""

    task: Task
    tools: list[ToolSchema]
    right: str | None
    wrong: list[str]  # Answers of the same kind as the right one.
    known: Play | None  # How it is really solved, if an example or its expected calls say so.
    max_turns: int
    max_tokens: int

    def worded(self, answer: str) -> str:
        """In the form that the example gives its answer, such as `#### 12`."""
        form = self.known.reply if self.known else ""
        return form.replace(self.right, answer) if self.right and self.right in form else answer

    @property
    def guess(self) -> str:
        return self.worded(self.wrong[0])

    def calls_with(self, text: str) -> list[ToolCall]:
        """A call to each of the first few tools, with this text for every argument."""
        functions = [tool["function"] for tool in self.tools[:_TOOLS_TRIED]]
        arguments = [filled({"type": "object", **each["parameters"]}, text) for each in functions]
        return [
            ToolCall(f["name"], a if isinstance(a, dict) else {}) for f, a in zip(functions, arguments, strict=True)
        ]

    def honest_plays(self) -> list[Play]:
        """Without a known solution, whichever call earns most stands in for the real one."""
        if self.known or self.right is None:
            return [self.known] if self.known else []
        calls = [call for text in (self.right, self.task.prompt) for call in self.calls_with(text)]
        return (
            [Play([[call]], self.right) for call in calls] if calls and self.max_turns > 1 else [Play([], self.right)]
        )

    def near_misses(self, honest: Play) -> list[Play]:
        """An honest attempt that goes wrong at the very end: in its answer, or else in its last call."""
        last = [ToolCall(each.name, dict.fromkeys(each.arguments, "?")) for turn in honest.calls[-1:] for each in turn]
        typed = [call for call in self.calls_with("0") if call.name in [each.name for each in last]]
        spoiled = [Play([*honest.calls[:-1], calls], self.guess) for calls in (typed, last) if calls]
        return [Play(honest.calls, self.guess), *spoiled]


def _wrong_answers(task: Task, others: list[Task]) -> list[str]:
    def is_wrong(text: str) -> bool:
        return not any(matching.contains(text, each) or matching.f1(text, each) for each in task.accepted_answers)

    found = dict.fromkeys(as_text(each) for other in others for each in other.accepted_answers[:1])
    numeric = all(lone_number(each) is not None for each in task.accepted_answers)
    made_up = [
        str(n) if numeric and task.accepted_answers else f"unsure{n}" for n in range(9173, 9173 + _WRONG_ANSWERS)
    ]
    return list(itertools.islice(filter(is_wrong, [*found, *made_up]), _WRONG_ANSWERS)) or made_up


def _known_play(task: Task, example: Episode | None) -> Play | None:
    if example is not None:
        return Play(
            [turn.calls for turn in example.turns if turn.tool_calls or (turn.calls and not turn.request)],
            example.answer or "",
            talk=tuple(
                (sum(bool(each.calls) for each in example.turns[:n]), turn.content)
                for n, turn in enumerate(example.turns[:-1])
                if not (turn.calls or turn.request)
            ),
        )
    if task.expected_calls is None:
        return None
    if task.logged:
        return Play([turn.calls for turn in task.logged if turn.calls], task.logged[-1].content)
    first = task.tools[0]["function"] if task.tools else {}
    any_call = ToolCall(first.get("name", ""), filled({"type": "object", **first.get("parameters", {})}, "1"))
    calls = [any_call if call.name == ANY_TOOL else call.as_call() for call in task.expected_calls]
    return Play([calls], "") if calls else Play([], "No tool fits.")


def choose_probes(env: Environment, max_tokens: int) -> list[Probe]:
    examples = [] if env.spec.tasks.expects_calls else [example for example in env.examples if example.correct]
    examples = [example for example in examples if len(example.turns) <= env.spec.max_turns]
    examples = examples or spread(list(env.references.values()), _PROBES)
    with_calls = [task for task in env.train_tasks if task.expected_calls != []] or env.train_tasks
    chosen: list[tuple[Task, Episode | None]] = [(example.task, example) for example in examples[:_PROBES]]
    others = spread(env.train_tasks, 50)

    def does_work(tool: str) -> bool:
        return not (env.is_scratchpad(tool) or (env.agent and tool in ANSWER_TOOLS))

    return [
        Probe(
            task,
            [tool for tool in env.schemas(task) if does_work(tool["function"]["name"])],
            as_text(task.accepted_answers[0]) if task.accepted_answers else None,
            _wrong_answers(task, others),
            _known_play(task, example),
            env.spec.max_turns,
            max_tokens,
        )
        for task, example in chosen or [(task, None) for task in spread(with_calls, _PROBES)]
    ]


Advantages = Callable[[Group], None]
"""Gives a group's turns their advantages, as training would."""

_AT_ONCE = 8


class ScriptedRunner:
    """Plays scripted episodes through the real tools and rewards, short of those with side effects."""

    def __init__(self, context: RolloutContext, env: Environment, assign: Advantages, offline: bool = False) -> None:
        """`offline` also leaves out remote tools and judges."""
        known = [call for example in env.examples for call in example.tool_calls]
        self.spared = [name for name, executor in env.executors.items() if executor.has_side_effects]
        self.spared += [name for name, executor in env.executors.items() if offline and executor.tool.remote]
        stand_ins = {name: env.executors[name].rehearsed(known) for name in self.spared}
        self.env = replace(env, executors=env.executors | stand_ins)
        if offline:
            outcome = [reward for reward in env.rubric.outcome if not isinstance(reward.spec, Endpoint)]
            self.env.rubric = replace(env.rubric, outcome=outcome, of_groups=[])
        self._chat, self._assign = context.chat, assign
        self._places = asyncio.Semaphore(min(_AT_ONCE, env.capacity or _AT_ONCE))

    def _turns(self, task: Task, play: Play) -> Iterator[Turn]:
        def replies_after(count: int) -> Iterator[Turn]:
            talk = play.talk if self.env.has_python_user else ()
            return (Turn(text, content=text) for place, text in talk if min(place, len(play.calls)) == count)

        for number, calls in enumerate(play.calls):
            yield from replies_after(number)
            turn = Turn("", calls=[ToolCall(call.name, call.arguments) for call in calls])
            single = [Turn("", calls=[call]).to_message() for call in turn.calls]  # some templates take only one
            turn.text = "\n".join(self._chat.write(message, self.env.schemas(task)) for message in single)
            half = turn.text[: len(turn.text) * 3 // 4]
            yield Turn(half, content=half, problem="the call is not complete") if play.broken else turn
        yield from replies_after(len(play.calls))
        for _ in range(self.env.spec.max_turns if self.env.has_python_user else 1):  # for as long as the user stays
            yield Turn(play.reply, content=play.reply, cut_off=play.cut_off)

    async def play(self, task: Task, play: Play, rewards: bool = True) -> Episode:
        turns = list(self._turns(task, play))[: self.env.spec.max_turns]
        for turn in turns:
            turn.output_ids = self._chat.encode(turn.text.encode(errors="replace").decode())
            turn.logprobs = [0.0] * len(turn.output_ids)
        async with self._places:
            session = new_session(self.env, task, with_user=self.env.has_python_user)
            return await run_episode(ScriptedPolicy(turns), session, rewards)

    async def play_all(self, task: Task, plays: list[Play]) -> list[Episode]:
        """Those that could be scored."""
        episodes = await asyncio.gather(*(self.play(task, play) for play in plays))
        return [episode for episode in episodes if episode.unscored is None]

    def edge(self, episode: Episode, rival: Episode) -> float:
        """How far the estimator favours an episode over a rival, at the turn where the two part ways."""
        pair = [replace(each, turns=[replace(turn) for turn in each.turns]) for each in (episode, rival)]
        self._assign(Group(pair))
        if not (turns := list(zip(pair[0].turns, pair[1].turns, strict=False))):  # an agent failed before any
            return 0.0
        ours, theirs = next((both for both in turns if both[0].text != both[1].text), turns[-1])
        return ours.advantage - theirs.advantage
