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

_BATCH = 48
_MOST_TURNS_TRIED = 2
# A try is scored turn by turn, and so costs about as much as this many tries without a user.
_COST_OF_A_TRY = 5


def _progress(tried: Episode, number: int) -> tuple[bool, float]:
    """Whether it is right, and what the turn under repair earns."""
    if tried.unscored or tried.broken_rules or any(call.error for call in tried.turns[number].calls):
        return False, -math.inf
    return bool(tried.correct), round(tried.turns[number].reward, 6)


class ConversationSearch:
    """The search on one task. It may be taken up again with another episode, and repeats no turn."""

    def __init__(self, env: Environment, task: Task, evidence: Evidence, most_tries: int) -> None:
        self._evidence = evidence
        self._tools = editable_tools(env, task)
        self._tries = Tries(env, task)
        self._tries_a_turn = max(1, most_tries // _COST_OF_A_TRY)
        self._searched: set[tuple[str, ...]] = set()
        self.tries = 0

    async def mend(self, episode: Episode) -> tuple[int, list[ToolCall]] | None:
        """The number of the first unpaid turn whose calls can do better, and those calls."""
        unpaid = [n for n, turn in enumerate(episode.turns) if turn.tool_calls and turn.reward <= 0]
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
        while not (best.correct or best.turns[number].reward > 0 or self._tries.has_hung):
            untried = (calls for _, calls in edits if key_of((calls,)) not in seen)
            batch = list(itertools.islice(untried, max(0, min(_BATCH, self._tries_a_turn + 1 - len(seen)))))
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
        is_right = best is not episode and (best.correct or best.turns[number].reward > 0)
        return best.turns[number].calls if is_right else None
