"""Chooses the one guided episode of each task that is imitated."""

from collections.abc import Callable

from toolrl.episode import Episode, Group, Origin
from toolrl.guidance.failure import has_answered

WEIGHT = 2.0
"""Of an imitated token: about the advantage of a group's only success, so that neither signal drowns the other."""
_ROUNDING = 1e-9

LogLikelihoods = Callable[[list[Episode]], list[float]]
"""The model's, of each episode's turns in the context without help."""


def mark_imitated(groups: list[Group], log_likelihoods: LogLikelihoods) -> None:
    """Gives the turns of each group's best guided episode their weight. The other guided episodes keep a weight of 0.

    The best is a success, or failing that one which earns more than any of the model's own. Among equals it is the
    one that the model finds likeliest, which passes over those that are right by luck (Hard-EM, arXiv 1909.04849).
    """
    by_group = [_best_guided(group) for group in groups]
    rivals = [episode for best in by_group if len(best) > 1 for episode in best]
    likelihood = dict(zip(map(id, rivals), log_likelihoods(rivals) if rivals else (), strict=True))
    for best in filter(None, by_group):
        chosen = max(best, key=lambda episode: likelihood.get(id(episode), 0.0))
        for turn in chosen.turns[: _turns_worth_imitating(chosen)]:
            # A failed call stays in the context, so that what follows it is learned, but is not itself taught.
            turn.advantage = 0.0 if turn.malformed or turn.cut_off or any(c.error for c in turn.calls) else WEIGHT


def _best_guided(group: Group) -> list[Episode]:
    """Those that are equally good, without repeats."""
    candidates = [each for each in group.of(Origin.GUIDED) if is_worth_imitating(each, group)]
    candidates = [each for each in candidates if each.correct] or candidates
    most = max((each.total_reward for each in candidates), default=0.0)
    best = [each for each in candidates if each.total_reward > most - _ROUNDING]
    return list({tuple(turn.text for turn in each.turns): each for each in best}.values())


def is_worth_imitating(guided: Episode, group: Group) -> bool:
    """Whether it succeeded, or earned more than any of the model's own episodes."""
    if guided.unscored or guided.broken_rules:
        return False
    if guided.correct:
        return True
    # A judge's ranking is paid only to the model's own episodes, so compare the rewards that both sides have.
    own = (each.paid for each in group.of(Origin.POLICY) if each.unscored is None)
    to_beat = max((sum(paid.get(name, 0.0) for name in guided.paid) for paid in own), default=0.0)
    return guided.total_reward > max(to_beat, 0.0) + _ROUNDING


def _turns_worth_imitating(episode: Episode) -> int:
    """All, if its outcome is paid. Otherwise those up to the last that is."""
    if episode.correct or (episode.outcome_reward > 0 and has_answered(episode)):
        return len(episode.turns)
    return max((number for number, turn in enumerate(episode.turns, 1) if turn.reward > 0), default=0)
