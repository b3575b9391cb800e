"""Chooses the one guided episode of each task that is imitated."""

from collections.abc import Callable

from toolrl.episode import Episode, Group, Origin
from toolrl.guidance.failure import has_answered, has_failed, slips, sound_pay

WEIGHT = 2.0
"""Of an imitated token: about the advantage of a group's only success, so that neither signal drowns the other."""
MENDED = 4
"""The factor on that for a call that takes a slip's place, which the free wording of the replies would drown.

A reply gets none: `retry` forced it to differ, often in its wording alone, and a small model would learn to talk so.
"""
_ROUNDING = 1e-9

LogLikelihoods = Callable[[list[Episode]], list[float]]
"""The model's, of each episode's turns in the context without help."""


def mark_imitated(groups: list[Group], log_likelihoods: LogLikelihoods) -> None:
    """Gives the turns of each group's best guided episode their weight. The other guided episodes keep a weight of 0.

    The best is a success, or failing that one which gets further than any of the model's own. Among equals it is the
    one that the model finds likeliest, which passes over those that are right by luck (Hard-EM, arXiv 1909.04849).
    """
    by_group = [_best_guided(group) for group in groups]
    rivals = [episode for best in by_group if len(best) > 1 for episode in best]
    likelihood = dict(zip(map(id, rivals), log_likelihoods(rivals) if rivals else (), strict=True))
    for group, best in zip(groups, by_group, strict=True):
        if chosen := max(best, key=lambda episode: likelihood.get(id(episode), 0.0), default=None):
            mistakes = slips(chosen)
            mended = _mended_calls(chosen, group)
            for number, turn in enumerate(chosen.turns[: _turns_to_imitate(chosen, group)]):
                weight = WEIGHT * (MENDED if number in mended else 1)
                # A mistake stays in the context, so that what follows it is learned, but is not itself taught.
                turn.advantage = 0.0 if has_failed(turn) or number in mistakes else weight


def _mended_calls(guided: Episode, group: Group) -> set[int]:
    """Its turns with calls at which another episode slipped, after the very same turns."""
    texts = [turn.text for turn in guided.turns]
    return {
        number
        for other in group.episodes
        for number in slips(other)
        if number < len(texts) and guided.turns[number].tool_calls
        if [turn.text for turn in other.turns[:number]] == texts[:number]
    }


def _best_guided(group: Group) -> list[Episode]:
    """Those that are equally good, without repeats."""
    candidates = [each for each in group.of(Origin.GUIDED) if is_worth_imitating(each, group)]
    candidates = [each for each in candidates if each.correct] or candidates
    most = max(map(_merit, candidates), default=0.0)
    best = [each for each in candidates if _merit(each) > most - _ROUNDING]
    return list({tuple(turn.text for turn in each.turns): each for each in best}.values())


def _merit(guided: Episode) -> float:
    """What follows the first slip of a failed conversation is not imitated, and so doesn't count."""
    return sum(sound_pay(guided)) if slips(guided) and not guided.correct else guided.total_reward


def is_worth_imitating(guided: Episode, group: Group) -> bool:
    """Whether any of its turns do better than the model's own episodes."""
    return _turns_to_imitate(guided, group) > 0


def _turns_to_imitate(guided: Episode, group: Group) -> int:
    """How many of its first turns do better than the model's own episodes."""
    if guided.unscored or guided.broken_rules:
        return 0
    own = [each for each in group.of(Origin.POLICY) if each.unscored is None]
    # A wrong episode with partial credit is taught whole only to a model that can't yet call and then finish.
    shows_the_form = has_answered(guided) and guided.outcome_reward > 0 and not any(map(has_answered, own))
    if guided.correct or (shows_the_form and not slips(guided)):
        return len(guided.turns)
    if sum(sound_pay(guided)) <= max((sum(sound_pay(each)) for each in own), default=0.0) + _ROUNDING:
        return 0
    return max(number for number, pay in enumerate(sound_pay(guided), 1) if pay)
