"""Estimators: pure functions from one group's rewards to an advantage for every turn."""

import itertools
import json
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from toolrl.episode import Episode, Group, Origin, StopReason
from toolrl.errors import InputError, WorkError, describe
from toolrl.recipe.schema import Train
from toolrl.runtime.workers.jobs import load_ref

_EPSILON = 1e-4
_TIER_GAP = 1.0


@dataclass(frozen=True)
class Scored:
    """What an estimator knows of an episode."""

    turns: list[float]
    """Each turn's summed reward."""
    outcome: float
    observations: Sequence[str] = ()
    """For each turn, what the model was last told before it."""

    @property
    def total(self) -> float:
        return math.fsum([*self.turns, self.outcome])


Advantages = list[list[float]]
Estimator = Callable[[list[Scored], float, bool], Advantages]
"""Takes a group's scored episodes, `train.alpha` and `train.scale_advantages`."""


def z_scores(values: Sequence[float], scale: bool = True) -> list[float]:
    """Each value less their mean, and with `scale` over their standard deviation."""
    if len(values) < 2 or math.isclose(min(values), max(values), rel_tol=1e-12, abs_tol=1e-12):
        return [0.0] * len(values)
    mean = statistics.fmean(values)
    spread = statistics.stdev(values) + _EPSILON if scale else 1.0
    return [(value - mean) / spread for value in values]


def _on_every_turn(group: list[Scored], values: list[float]) -> Advantages:
    return [[value] * len(episode.turns) for episode, value in zip(group, values, strict=True)]


def _returns(rewards: Sequence[float], alpha: float) -> list[float]:
    return list(itertools.accumulate(reversed(rewards), lambda later, reward: reward + alpha * later))[::-1]


def grpo_outcome(group: list[Scored], alpha: float, scale: bool) -> Advantages:
    """Every turn gets the z-score of its episode's outcome."""
    return _on_every_turn(group, z_scores([episode.outcome for episode in group], scale))


def grpo_merged(group: list[Scored], alpha: float, scale: bool) -> Advantages:
    """Every turn gets the z-score of its episode's total reward."""
    return _on_every_turn(group, z_scores([episode.total for episode in group], scale))


def rloo(group: list[Scored], alpha: float, scale: bool) -> Advantages:
    """The total reward less the mean of the others', which is never divided by a deviation."""
    centred = z_scores([episode.total for episode in group], scale=False)
    return _on_every_turn(group, [value * len(group) / (len(group) - 1) for value in centred])


def turn_return(group: list[Scored], alpha: float, scale: bool) -> Advantages:
    """Turn k gets (R(k) - b(k)) / s: its reward-to-go less the group's mean, over the largest deviation of any R(k).

    One scale for all turns keeps a small weight small, and the largest keeps every advantage below the square root of
    the group's size. An episode that has ended stays in b(k) with its outcome.
    """
    totals = [episode.total for episode in group]
    longest = max(len(episode.turns) for episode in group)
    if not any(z_scores(totals)):  # equal totals: no episode did better, whichever turn was paid
        return _on_every_turn(group, [0.0] * len(group))
    returns = []  # (episodes, turns)
    for episode in group:
        rewards = [*episode.turns, *[0.0] * (max(longest, 1) - len(episode.turns))]
        rewards[-1] += episode.outcome  # the outcome comes with the group's last turn
        returns.append(_returns(rewards, alpha))
    centred = [z_scores(of_turn, scale=False) for of_turn in zip(*returns, strict=True)]  # (turns, episodes)
    spread = max(map(statistics.stdev, centred)) + _EPSILON if scale else 1.0
    return [[centred[k][n] / spread for k in range(len(episode.turns))] for n, episode in enumerate(group)]


def mt_grpo(group: list[Scored], alpha: float, scale: bool) -> Advantages:
    """An episode that has ended stays in the later turns' baselines with a reward of 0, or stopping would be biased."""
    by_turn = [z_scores(rewards, scale) for rewards in itertools.zip_longest(*(e.turns for e in group), fillvalue=0.0)]
    outcomes = z_scores([episode.outcome for episode in group], scale)
    advantages = []
    for n, episode in enumerate(group):
        terms = [scores[n] for scores in by_turn] or [0.0]
        terms[-1] += outcomes[n]  # the outcome comes with the group's last turn
        advantages.append(_returns(terms, alpha)[: len(episode.turns)])
    return advantages


def gigpo(group: list[Scored], alpha: float, scale: bool) -> Advantages:
    """The episode's advantage, plus the turn's among those that start from the same observation."""
    advantages = grpo_merged(group, alpha, scale)
    alike: dict[str, dict[tuple[int, int], float]] = defaultdict(dict)
    for n, episode in enumerate(group):
        rewards = [*episode.turns[:-1], episode.turns[-1] + episode.outcome] if episode.turns else []
        for k, (observation, value) in enumerate(zip(episode.observations, _returns(rewards, alpha), strict=True)):
            alike[observation][n, k] = value
    for returns in alike.values():
        for (n, k), score in zip(returns, z_scores(list(returns.values()), scale), strict=True):
            advantages[n][k] += score
    return advantages


ESTIMATORS = {each.__name__: each for each in (turn_return, mt_grpo, grpo_outcome, grpo_merged, rloo, gigpo)}


def load_estimator(name: str) -> Estimator:
    """A built-in estimator by its name, or the user's by `file.py:name`."""
    try:
        return ESTIMATORS.get(name) or load_ref(name)
    except Exception as error:
        raise InputError(f"The estimator {name} can't be loaded: {describe(error)}") from error


def _tier(episode: Episode) -> tuple[bool, ...]:
    return episode.stop_reason != StopReason.ENV_CRASHED, *episode.rules.values()


def _scored(episode: Episode) -> Scored:
    told = [episode.opening[-1:], *(turn.observations for turn in episode.turns)][: len(episode.turns)]
    observations = [json.dumps([(message["role"], message["content"]) for message in each]) for each in told]
    return Scored([turn.reward for turn in episode.turns], episode.outcome_reward, observations)


def _estimated(episodes: list[Scored], settings: Train) -> Advantages:
    if len(episodes) < 2:
        return [[0.0] * len(episode.turns) for episode in episodes]
    estimator = load_estimator(settings.advantage)
    try:
        found = estimator(episodes, settings.alpha, settings.scale_advantages)
        advantages = [
            [float(value) for _, value in zip(episode.turns, values, strict=True)]
            for episode, values in zip(episodes, found, strict=True)
        ]
        if not all(map(math.isfinite, itertools.chain(*advantages))):
            raise ValueError("an advantage is not finite")
    except Exception as error:
        raise WorkError(
            f"The estimator {settings.advantage} must return a number for each turn of each episode: {describe(error)}"
        ) from error
    return advantages


def rank_by_constraints(tiers: list[Advantages]) -> list[Advantages]:
    """Stack tiers, worst first, so that every turn of one is below every turn of the next, whatever the estimator.

    The whole is centred on 0, and nothing below the top tier is left above it.
    """
    stacked = []
    floor = 0.0
    for tier in tiers:
        values = list(itertools.chain(*tier)) or [0.0]
        stacked.append([[value - min(values) + floor for value in turns] for turns in tier])
        floor += max(values) - min(values) + _TIER_GAP
    centre = statistics.fmean([statistics.fmean(turns) for tier in stacked for turns in tier if turns] or [0.0])
    ceilings = [0.0] * (len(tiers) - 1) + [math.inf]
    return [
        [[min(value - centre, ceiling) for value in turns] for turns in tier]
        for tier, ceiling in zip(stacked, ceilings, strict=True)
    ]


def assign_advantages(group: Group, settings: Train) -> None:
    """Gives each turn of the model's own episodes its advantage. They are each other's baseline, and no others are.

    The estimator, by default `turn_return`, runs on each tier: the episodes that kept the same rules. One that crashed
    its world is below them all. Unscored episodes, and the only scored one of a group, keep their advantage of 0.
    """
    by_rules: dict[tuple[bool, ...], list[Episode]] = defaultdict(list)
    for episode in group.of(Origin.POLICY):
        if episode.unscored is None:
            by_rules[_tier(episode)].append(episode)
    tiers = [by_rules[kept] for kept in sorted(by_rules)]
    advantages = [_estimated(list(map(_scored, tier)), settings) for tier in tiers]
    advantages = rank_by_constraints(advantages) if len(tiers) > 1 else advantages
    for episode, values in zip(itertools.chain(*tiers), itertools.chain(*advantages), strict=True):
        for turn, value in zip(episode.turns, values, strict=True):
            turn.advantage = value
