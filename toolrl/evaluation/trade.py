"""How accuracy rises as a model hands its least confident episodes over."""

import math
import statistics
from typing import Any

from toolrl.episode import Episode

_FEWEST_EPISODES = 20
_POINTS = 20
_ACCEPTABLE_REPLY = 0.5  # One that shares no fact or word with its log scores at most 0.4.


def is_right(episode: Episode) -> bool:
    """On logs the check reads only the calls, so the reply must pass too."""
    reply = episode.reply if episode.task.logged else None
    return bool(episode.correct) and (reply is None or (reply.value >= _ACCEPTABLE_REPLY and not reply.missing))


def _log_likelihood(episode: Episode) -> float:
    """Of its least likely turn. A served model's is NaN."""
    return min((sum(each or 0.0 for each in turn.logprobs) for turn in episode.turns), default=-math.inf)


def trade_curve(episodes: list[Episode], confidences: list[float] | None = None) -> dict[str, Any]:
    """The share right of what is kept, for each share handed over. Without `confidences`, likelihood ranks them."""
    if confidences is None:
        episodes = [each for each in episodes if each.correct is not None]
        confidences = list(map(_log_likelihood, episodes))
    has_no_logprobs = any(map(math.isnan, confidences)) or len({*confidences}) < 2
    if len(episodes) < _FEWEST_EPISODES or has_no_logprobs:
        return {}
    order = sorted(range(len(episodes)), key=confidences.__getitem__)
    rights = [is_right(episodes[n]) for n in order]
    shares = [n / _POINTS for n in range(_POINTS - 1)]
    accuracy = [statistics.fmean(rights[round(share * len(rights)) :]) for share in shares]
    return {"handed_over": shares, "accuracy": accuracy}
