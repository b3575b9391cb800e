"""Chooses the tasks that are worth a whole group, from one episode of each.

A group teaches only if it holds both right and wrong episodes. How sure the model was of its calls says much about
that: one that it would repeat token for token makes a flat group. How much it says differs from job to job, so the
rate of mixed groups is learned for each degree of surprise, and tasks are chosen by Thompson sampling.
"""

import bisect
import math
import random
from dataclasses import dataclass

from toolrl.episode import Episode, Group

_SURPRISES = (0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0)  # in nats
_PRIOR_GROUPS, _MIXED_IF_DIFFERENT, _KEPT = 6, 0.6, 0.99


def _surprise(probe: Episode) -> float:
    """Of the turns with calls, as the wording of an answer seldom changes its outcome."""
    turns = [turn for turn in probe.turns if turn.calls] or probe.turns
    return -sum(logprob or 0.0 for turn in turns for logprob in turn.logprobs)


def _kind(probe: Episode) -> str:
    return f"{probe.env} {probe.correct} {bisect.bisect(_SURPRISES, _surprise(probe))}"


@dataclass
class MixedRates:
    """`counts` has the mixed groups and the others that followed each kind of probe. Old ones fade."""

    counts: dict[str, list[float]]

    def choose(self, probes: list[Episode], count: int, group_size: int, seed: int) -> list[int]:
        """The positions of the most promising, in order."""
        rng = random.Random(seed)

        def draw(probe: Episode) -> float:
            prior = max(0.01, _MIXED_IF_DIFFERENT * -math.expm1(-_surprise(probe) * (group_size - 1)))
            mixed, others = self.counts.get(_kind(probe), (0.0, 0.0))
            return rng.betavariate(_PRIOR_GROUPS * prior + mixed, _PRIOR_GROUPS * (1 - prior) + others)

        chances = list(map(draw, probes))
        return sorted(sorted(range(len(probes)), key=chances.__getitem__, reverse=True)[:count])

    def observe(self, group: Group) -> None:
        self.counts = {kind: [each * _KEPT for each in both] for kind, both in self.counts.items()}
        self.counts.setdefault(_kind(group.episodes[0]), [0.0, 0.0])[not group.is_mixed] += 1
