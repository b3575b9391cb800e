"""Help for a task that a whole group fails: another group starts part of the way through its reference.

All of that group share one prefix, which is imitated once. What they add to it is learned from as usual. The prefix
grows after a failure and shrinks after a success (BREAD, arXiv 2506.17211), and a task that is solved gets none.
"""

import itertools
import statistics
from dataclasses import dataclass, replace

from toolrl.envs.replay import logged_episode, names_its_calls
from toolrl.episode import Group
from toolrl.errors import InputError
from toolrl.rollout.context import RolloutContext
from toolrl.rollout.policies import RolloutRequest
from toolrl.runtime.seeds import seed_of

_FIRST_SHARE, _LEAST_SHARE, _MOST_SHARE, _CHANGE = 0.5, 0.1, 0.9, 0.2
_MOST_EPISODES = 4


@dataclass
class ReferenceStarts:
    """`shares` is how much of a reference's tokens is given, by environment."""

    context: RolloutContext
    shares: dict[str, float]

    def requests(self, request: RolloutRequest, group: Group) -> list[RolloutRequest]:
        """None unless the whole group fails, and its task has a reference."""
        env, task, verdicts = request.env, request.task, {episode.correct for episode in group.episodes}
        reference = logged_episode(env, task) if names_its_calls(task) else env.references.get(task.index)
        if reference is None or True in verdicts or False not in verdicts:
            return []
        try:
            turns = self.context.turn_ids(env, reference)
        except InputError:  # the template refuses it
            return []
        length = max(1, int(self.shares.get(env.name, _FIRST_SHARE) * sum(map(len, turns))))
        starts = itertools.accumulate(map(len, turns), initial=0)
        prefix = [ids[: length - start] for ids, start in zip(turns, starts, strict=False) if start < length]
        count = min(_MOST_EPISODES, self.context.recipe.train.group_size)
        started = replace(request, guided=False, prefix=tuple(prefix))
        return [replace(started, seed=seed_of(request.seed, "reference", n)) for n in range(count)]

    def observe(self, request: RolloutRequest, group: Group) -> None:
        """Marks the prefix for imitation, in one episode, and fits the next prefix to how this group did."""
        if not (scored := [episode for episode in group.episodes if episode.unscored is None]):
            return
        for turn, ids in zip(scored[0].turns, request.prefix, strict=False):
            turn.given = min(
                len(ids), len(turn.output_ids), self.context.recipe.generation.max_thinking_tokens or len(ids)
            )
            turn.logprobs[: turn.given] = [0.0] * turn.given
        success = statistics.fmean(bool(episode.correct) for episode in scored)
        share = self.shares.get(request.env.name, _FIRST_SHARE) + _CHANGE * (0.5 - success)
        self.shares[request.env.name] = min(max(share, _LEAST_SHARE), _MOST_SHARE)
