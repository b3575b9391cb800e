"""Help for a model that is sure of a wrong episode: it repeats the start of that one, and must then differ.

Its whole group makes the same mistake, and a flat group has no gradient, so the mistake would otherwise stay.
"""

import math
import random

from toolrl.episode import Origin
from toolrl.guidance.failure import Failure
from toolrl.rollout.policies import Start


async def starts(failure: Failure) -> list[Start]:
    """Forks favour early, unsure tokens: each has the chance that a fresh sample would first differ there.

    A conversation's early tokens are mostly free wording. There each call counts alike, as does the last turn.
    """
    is_conversation = failure.env.user is not None
    forks: list[tuple[list[list[int]], int]] = []
    chances: list[float] = []
    for episode in failure.group.of(Origin.POLICY):
        if episode.unscored or not (episode.tool_calls or is_conversation):
            continue
        log_chance_so_far = 0.0
        for number, turn in enumerate(episode.turns):
            if is_conversation and not (turn.calls or turn is episode.turns[-1]):
                continue
            log_chance_so_far = 0.0 if is_conversation else log_chance_so_far
            turns = [each.output_ids for each in episode.turns[: number + 1]]
            for position, logprob in enumerate(turn.logprobs):
                forks.append((turns, position))
                chances.append(math.exp(log_chance_so_far) * -math.expm1(logprob or 0.0))
                log_chance_so_far += logprob or 0.0
    if sum(chances) <= 0:
        return []
    return [
        Start(forced=(*turns[:-1], turns[-1][:position]), banned=turns[-1][position])
        for turns, position in random.Random(failure.seed).choices(forks, chances, k=failure.room_to_sample)
    ]
