"""Help for a model that is sure of a wrong episode: it repeats the start of that one, and must then differ.

Its whole group makes the same mistake, and a flat group has no gradient, so the mistake would otherwise stay.
"""

import math
import random

from toolrl.episode import Episode, Origin
from toolrl.guidance.failure import Failure
from toolrl.rollout.policies import Start


async def starts(failure: Failure) -> list[Start]:
    """A conversation's early tokens are mostly free wording, so it gets `retry` instead."""
    if failure.env.user:
        return []
    with_calls = [each for each in failure.group.of(Origin.POLICY) if each.tool_calls and not each.unscored]
    return forks_in([(each, range(len(each.turns))) for each in with_calls], failure.room_to_sample, failure.seed)


def forks_in(stretches: list[tuple[Episode, range]], count: int, seed: float) -> list[Start]:
    """Among some turns of each episode. A token has the chance that a fresh sample would first differ there."""
    forks: list[tuple[list[list[int]], int]] = []
    chances: list[float] = []
    for episode, numbers in stretches:
        log_chance_so_far = 0.0
        for number in numbers:
            turns = [each.output_ids for each in episode.turns[: number + 1]]
            for position, logprob in enumerate(episode.turns[number].logprobs):
                forks.append((turns, position))
                chances.append(math.exp(log_chance_so_far) * -math.expm1(logprob or 0.0))
                log_chance_so_far += logprob or 0.0
    if sum(chances) <= 0:
        return []
    return [
        Start(forced=(*turns[:-1], turns[-1][:position]), banned=turns[-1][position])
        for turns, position in random.Random(seed).choices(forks, chances, k=count)
    ]
