"""Help in a conversation: it goes on from the best one so far, and writes the turn where that went wrong anew.

A whole conversation seldom goes right by chance, but each of its turns soon does.
"""

from toolrl.guidance.failure import Failure, slips
from toolrl.guidance.helps.fork import forks_in
from toolrl.rollout.policies import Start


async def starts(failure: Failure) -> list[Start]:
    """It takes half of the room, and leaves the rest for what goes wrong later."""
    if failure.env.user is None or not (best := failure.furthest).turns:
        return []
    # Where no reward says which turn it was, each call counts alike, as does the last turn.
    suspects = [n for n, turn in enumerate(best.turns) if turn.calls or turn is best.turns[-1]]
    stretches = [(best, range(n, n + 1)) for n in slips(best)[:1] or suspects]
    return forks_in(stretches, (failure.room + 1) // 2, failure.draw())
