"""Branching (Tree-GRPO): several continuations from one turn of an episode, which are each other's baseline.

They differ only in what they do from that state on, so none is paid or blamed for how it got there.
"""

import math
import random
from dataclasses import replace

from toolrl.envs.environment import Environment
from toolrl.episode import Episode
from toolrl.rollout.policies import Branch, RolloutRequest
from toolrl.runtime.seeds import seed_of


def why_no_branches(env: Environment) -> str | None:
    if tools := env.unrepeatable_tools():
        return (
            f"A branch replays an episode's calls, and these have live side effects: {', '.join(tools)}. "
            "Give them `mode: record`, or `side_effects: false` if a repeat is harmless"
        )
    has_one_turn = env.spec.max_turns == 1 or (env.spec.tasks.calls and not any(task.logged for task in env.tasks))
    return "Its episodes have one turn" if has_one_turn else None


def branch_requests(request: RolloutRequest, group: list[Episode], count: int) -> list[RolloutRequest]:
    """`count` for each of the policy's own episodes. A turn is the likelier, the less sure the model was of it."""
    requests: list[RolloutRequest] = []
    for position, episode in enumerate(group if count and not request.env.unrepeatable_tools() else ()):
        doubts = [-math.expm1(sum(filter(None, turn.logprobs))) for turn in episode.turns[1:]]
        if episode.guided or episode.unscored or sum(doubts) <= 0:
            continue
        seed = seed_of(request.seed, "branch", position)
        (turn,) = random.Random(seed).choices(range(1, len(episode.turns)), doubts)
        started = replace(request, guided=False, branch=Branch(episode, position, turn))
        requests += [replace(started, seed=seed_of(seed, n)) for n in range(count)]
    return requests
