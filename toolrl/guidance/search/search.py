"""Climbs from a task's failed episodes to calls that earn more, within a number of tries."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from toolrl.envs.environment import Environment
from toolrl.episode import Episode, StopReason, Task, ToolCall
from toolrl.guidance.evidence import Evidence
from toolrl.guidance.search.edits import Editor
from toolrl.guidance.search.ranked import Ranked, dearer, mapped, merged
from toolrl.guidance.search.tries import Play, Tries, context_at, editable_tools, key_of, why_no_search
from toolrl.rewards.matching import contains
from toolrl.runtime.workers.batching import ReachedOut

_FIRST_BATCH, _LARGEST_BATCH = 32, 128
_MOST_BASES = 4
_MOST_RIVALS = 3
_MOST_ADDED = 3
# In nats.
_NEXT_BASE = 0.5
_OTHER_TURN = 3.0  # to edit a turn that is not the first to go wrong, or to add or drop one
_FROM_NOTHING = 2.0
_DEAREST_ADDITION = 7.0
_RIVALS_WITHIN = 4.0  # a success that costs this much more than the first is taken for luck
REACHED_OUT = "the recipe's Python opens a connection or starts a program"


@dataclass(frozen=True, order=True)
class Progress:
    """How far a try got. The earlier fields count first."""

    correct: bool = False
    holds_answer: bool = False
    pay: float = 0.0

    @classmethod
    def of(cls, tried: Episode) -> "Progress":
        if tried.unscored or tried.broken_rules or not tried.tool_calls:
            return cls()
        pay = round(sum(max(value, 0.0) for value in tried.paid.values()), 6)
        is_clean = not any(call.error for turn in tried.turns for call in turn.calls)
        reply = tried.answer if is_clean and tried.env_score is None else None
        holds_answer = bool(reply and any(contains(reply, each) for each in tried.task.accepted_answers))
        return cls(bool(tried.correct) and is_clean, holds_answer, pay)


def play_of(episode: Episode) -> Play:
    """Its calls, up to the first turn that has none."""
    return tuple(tuple(turn.calls) for turn in itertools.takewhile(lambda turn: turn.calls, episode.turns))


def _log_likelihood(episode: Episode) -> float:
    return sum(logprob or 0.0 for turn in episode.turns if turn.calls for logprob in turn.logprobs)


def _with_call(play: Play, number: int, position: int, call: ToolCall) -> Play:
    calls = play[number]
    return *play[:number], (*calls[:position], call, *calls[position + 1 :]), *play[number + 1 :]


def _without_an_argument(episode: Episode) -> Iterator[Play]:
    """Each play that lacks one plain argument which was not copied."""
    play = play_of(episode)
    for number, calls in enumerate(play):
        context = context_at(episode, number)
        for position, call in enumerate(calls):
            for name, value in () if call.is_thought else call.arguments.items():
                if not isinstance(value, dict | list) and not context.sources(str(value)):
                    shorter = ToolCall(call.name, {key: each for key, each in call.arguments.items() if key != name})
                    yield _with_call(play, number, position, shorter)


class Search:
    """The search on one task. It may be taken up again with new episodes, and repeats no try."""

    def __init__(self, env: Environment, task: Task, evidence: Evidence, most_tries: int) -> None:
        self._env = env
        self._evidence = evidence
        self._tools = editable_tools(env, task)
        self._tries = Tries(env, task)
        self._most_tries = most_tries
        self._tried: set[str] = set()
        self._best = Progress()

    @property
    def tries(self) -> int:
        return len(self._tried)

    async def improve(self, episodes: list[Episode]) -> list[Episode]:
        """The best tries, if they beat these episodes and all earlier tries. The smallest edit comes first."""
        likeliest_first = sorted(episodes, key=_log_likelihood, reverse=True)
        new = list(self._untried((0.0, play_of(each)) for each in likeliest_first))
        if not new:
            return []
        bases = await self._tries.run([play for _, play in new])
        if (reached := max(map(Progress.of, bases))) < self._best:
            return []
        self._best = reached
        bases = [each for each in bases if Progress.of(each) == reached]
        # The calls may have been right, and only the reply wrong.
        found = bases if reached.correct else []
        while not (self._best.correct or self._best.holds_answer) and (better := await self._climb(bases)):
            found = bases = better
        return await self._simplified(await self._completed(found[:_MOST_RIVALS])) if self._best.correct else found[:1]

    async def from_nothing(self) -> list[Episode]:
        """As `improve`, for a task that the model has not tried."""
        return await self.improve(await self._tries.run([()]))

    async def _completed(self, successes: list[Episode]) -> list[Episode]:
        """With the further items from the context that leave them right.

        Part of a request often gives the right answer too, and would teach the model to stop at that part.
        """
        for _ in range(_MOST_ADDED):
            longer = merged(dearer(_NEXT_BASE * n, self._extended(each)) for n, each in enumerate(successes))
            plays = [play for cost, play in itertools.islice(longer, _LARGEST_BATCH) if cost <= _DEAREST_ADDITION]
            tried = await self._tries.run(plays) if plays and not self._tries.has_hung else []
            if not (still_right := [each for each in tried if Progress.of(each) >= self._best]):
                break
            successes = still_right[:_MOST_RIVALS]
        return successes

    def _extended(self, success: Episode) -> Ranked[Play]:
        play = play_of(success)
        return merged(
            mapped(
                functools.partial(_with_call, play, number, position), self._editor(success, number, []).extended(call)
            )
            for number, calls in enumerate(play)
            for position, call in enumerate(calls)
        )

    async def _simplified(self, successes: list[Episode]) -> list[Episode]:
        """Without the arguments that make no difference and are not from the context.

        Nothing would ever punish such an argument, so the model would learn to add it everywhere. That holds even for
        one that the evidence expects, as keeping it would make the evidence expect it more.
        """
        simplest: dict[str, Episode] = {}
        for success in successes:
            while not self._tries.has_hung and (plays := list(_without_an_argument(success))[:_FIRST_BATCH]):
                tried = await self._tries.run(plays)
                if not (simpler := [each for each in tried if Progress.of(each) >= self._best]):
                    break
                success = simpler[0]
            simplest.setdefault(key_of(play_of(success)), success)
        return list(simplest.values())

    async def _climb(self, bases: list[Episode]) -> list[Episode]:
        """The best of the first batch of edits in which any is better than the bases."""
        with_calls = [base for base in bases if base.tool_calls][:_MOST_BASES]
        lists = [dearer(_NEXT_BASE * n, self._edits(base, bases)) for n, base in enumerate(with_calls)]
        if self._best == Progress():
            lists.append(dearer(_FROM_NOTHING, self.made_up(bases[0])))
        edits = self._untried(merged(lists))
        size = _FIRST_BATCH
        while not self._tries.has_hung and (
            batch := list(itertools.islice(edits, max(0, min(size, self._most_tries - self.tries))))
        ):
            tried = await self._tries.run([play for _, play in batch])
            progress = list(map(Progress.of, tried))
            if (best := max(progress)) > self._best:
                self._best = best
                dearest = batch[progress.index(best)][0] + _RIVALS_WITHIN
                return [tried[n] for n, (cost, _) in enumerate(batch) if progress[n] == best and cost <= dearest]
            size = min(2 * size, _LARGEST_BATCH)
        return []

    def _untried(self, plays: Ranked[Play]) -> Iterator[tuple[float, Play]]:
        """Several edits may give one play. A long run of those ends the list, or it might never yield again."""
        repeats = 0
        for cost, play in plays:
            if (key := key_of(play)) not in self._tried:
                self._tried.add(key)
                repeats = 0
                yield cost, play
            elif (repeats := repeats + 1) > 2 * self._most_tries:
                return

    def made_up(self, base: Episode) -> Ranked[Play]:
        """First turns that owe nothing to the model."""
        return mapped(lambda calls: (calls,), self._editor(base, 0, []).turns([]))

    def _editor(self, base: Episode, turn: int, others: list[Episode]) -> Editor:
        sampled = [call for other in others for each in other.turns[turn : turn + 1] for call in each.tool_calls]
        return Editor(self._tools, self._evidence, context_at(base, turn), sampled)

    def _edits(self, base: Episode, bases: list[Episode]) -> Ranked[Play]:
        """Of one turn at a time. The later turns keep their calls."""
        play = play_of(base)
        editable = [n for n in range(len(play)) if base.turns[n].tool_calls]
        unpaid = [n for n in editable if not any((value or 0) > 0 for value in base.turns[n].rewards.values())]

        def of_turn(number: int, calls: list[ToolCall]) -> Ranked[Play]:
            turns = self._editor(base, number, bases).turns(calls)
            return mapped(lambda edited: tuple(filter(None, (*play[:number], edited, *play[number + 1 :]))), turns)

        lists = [
            dearer(0.0 if [n] == unpaid[:1] else _OTHER_TURN, of_turn(n, base.turns[n].tool_calls)) for n in editable
        ]
        if len(play) > 1:
            lists.append([(_OTHER_TURN, play[:-1])])
        # Where a reply is needed, the last turn is for that.
        most_turns = self._env.spec.max_turns - (self._env.world is None)
        if base.stop_reason == StopReason.ANSWERED and len(play) < most_turns:
            lists.append(dearer(_OTHER_TURN if unpaid else 0.0, of_turn(len(play), [])))
        return merged(lists)


async def why_search_is_off(env: Environment, evidence: Evidence, most_tries: int) -> str | None:
    """None if it is on. Where the tools are safe, that takes a few tries, to see that they are local and quick."""
    if not most_tries:
        return "`train.guidance.search` is 0"
    if (why := why_no_search(env)) or not env.train_tasks:
        return why
    env = env.uncached()
    try:
        for task, plays in [(each.task, [play_of(each)]) for each in env.examples] + [
            (t, []) for t in env.train_tasks[:8]
        ]:
            tries = Tries(env, task)
            if not plays:
                (start,) = await tries.run([()])
                made_up = Search(env, task, evidence, _FIRST_BATCH).made_up(start)
                plays = [play for _, play in itertools.islice(made_up, _FIRST_BATCH)]
            if any(plays):
                return await tries.why_slow(list(itertools.islice(itertools.cycle(plays), _FIRST_BATCH)))
    except ReachedOut:
        return REACHED_OUT
    return "it can make up no call, so it can't time one. Add `env.examples`"
