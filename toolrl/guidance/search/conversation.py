"""Search within a conversation: it mends one call, and leaves all that was said as it is.

A user hears only the replies, so a try needs no user: the one who took part would have said the same.
"""

import itertools
import math

from toolrl.envs.environment import Environment
from toolrl.episode import Episode, Task, ToolCall
from toolrl.guidance.evidence import Evidence
from toolrl.guidance.search.edits import Editor
from toolrl.guidance.search.tries import Tries, context_at, editable_tools, key_of
from toolrl.rewards.matching import contains

_BATCH = 48
_MOST_TURNS_TRIED = 2
# A try is scored turn by turn, and so costs about as much as this many tries without a user.
_COST_OF_A_TRY = 5


def _is_right(tried: Episode, number: int) -> bool:
    """The replies are still the old ones, so a result that holds the answer is enough."""
    turn = tried.turns[number]
    results = [call.result for call in turn.tool_calls if call.result]
    holds_answer = any(contains(result, each) for result in results for each in tried.task.accepted_answers)
    return bool(tried.correct) or turn.reward > 0 or holds_answer


def _progress(tried: Episode, number: int) -> tuple[bool, float]:
    """Whether the turn under repair is right, and what it earns."""
    if tried.unscored or tried.broken_rules or any(call.error for call in tried.turns[number].calls):
        return False, -math.inf
    return _is_right(tried, number), round(tried.turns[number].reward, 6)


class ConversationSearch:
    """The search on one task. It may be taken up again with another episode, and repeats no turn."""

    def __init__(self, env: Environment, task: Task, evidence: Evidence, most_tries: int) -> None:
        self._evidence = evidence
        self._tools = editable_tools(env, task)
        self._tries = Tries(env, task)
        self._most_tries = max(1, most_tries // _COST_OF_A_TRY)
        self._searched: set[tuple[str, ...]] = set()
        self.tries = 0

    async def mend(self, episode: Episode) -> tuple[int, list[ToolCall]] | None:
        """The number of the first unpaid turn whose calls can do better, and those calls."""
        unpaid = [n for n, turn in enumerate(episode.turns) if turn.tool_calls and not _is_right(episode, n)]
        for number in unpaid[:_MOST_TURNS_TRIED]:
            if (said := tuple(turn.text for turn in episode.turns[: number + 1])) not in self._searched:
                self._searched.add(said)
                if calls := await self._climb(episode, number):
                    return number, calls
        return None

    async def _climb(self, episode: Episode, number: int) -> list[ToolCall] | None:
        editor = Editor(self._tools, self._evidence, context_at(episode, number), [])
        best = episode
        seen = {key_of((tuple(episode.turns[number].calls),))}
        edits = iter(editor.turns(best.turns[number].tool_calls))
        while not (_is_right(best, number) or self._tries.has_hung):
            untried = (calls for _, calls in edits if calls and key_of((calls,)) not in seen)
            batch = list(itertools.islice(untried, max(0, min(_BATCH, self._most_tries - self.tries))))
            if not batch:
                break
            seen.update(key_of((calls,)) for calls in batch)
            self.tries += len(batch)
            tried = await self._tries.run_within(episode, number, batch)
            whole = (each for each in tried if len(each.turns) > number)  # a world may have ended it sooner
            better = max(whole, key=lambda each: _progress(each, number), default=best)  # of equals, the smallest edit
            if _progress(better, number) > _progress(best, number):
                best = better
                edits = iter(editor.turns(best.turns[number].tool_calls))
        # A call that is only less wrong would be taught as if it were right.
        return best.turns[number].calls if _is_right(best, number) else None
