"""An engine that plays written replies, so that tools and rewards can be tried without weights."""

from toolrl.engines.base import Engine, Request, Sample


class ScriptEnded(Exception):
    """The episode wants another turn, and the script has none."""


class ScriptedEngine(Engine):
    def __init__(self, replies: list[list[list[int]]]) -> None:
        """For each episode, the ids of each whole turn."""
        self._replies = [iter(turns) for turns in replies]

    async def generate(self, request: Request) -> Sample:
        ids = next(self._replies[request.episode], None)
        if ids is None:
            raise ScriptEnded
        return Sample(ids, [0.0] * len(ids), finished=ids[-1] in request.stop_ids)
