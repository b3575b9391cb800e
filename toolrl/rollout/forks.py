"""Exploration for a model that has become sure of a wrong episode.

Its whole group then repeats that episode, and a flat group has no gradient, so the mistake would stay for good. A fork
is a sample from the same policy, given that it differs from the failed episode somewhere.
"""

import math
import random
from dataclasses import replace

from toolrl.episode import Episode
from toolrl.rollout.policies import Fork, RolloutRequest
from toolrl.runtime.seeds import seed_of


def fork_requests(request: RolloutRequest, group: list[Episode], count: int) -> list[RolloutRequest]:
    """None unless the whole group fails. A model that makes no call yet needs guidance, and not forks."""
    tried = [episode for episode in group if episode.correct is False and episode.tool_calls and not episode.guided]
    if not tried or any(episode.correct for episode in group):
        return []
    forks, chances = [], []
    for episode in tried:
        so_far = 0.0  # the log-probability of repeating the episode up to here
        for number, turn in enumerate(episode.turns):
            for position, logprob in ((n, each) for n, each in enumerate(turn.logprobs) if each is not None):
                forks.append(Fork(episode, number, position))
                chances.append(math.exp(so_far) * -math.expm1(logprob))
                so_far += logprob
    chosen = random.Random(request.seed).choices(forks, chances, k=count) if sum(chances) > 0 else []
    return [replace(request, seed=seed_of(request.seed, n), guided=False, fork=fork) for n, fork in enumerate(chosen)]
