"""A stateful environment's own verdict."""

from toolrl.episode import Episode
from toolrl.rewards.base import OutcomeReward


class EnvScore(OutcomeReward):
    """What the world's `score` method returns, or the sum of an OpenEnv server's rewards."""

    def score(self, episode: Episode) -> float | None:
        return episode.env_score
