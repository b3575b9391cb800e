"""Where a step's groups come from: sampled now, or ahead of time while the trainer was busy."""

import itertools
import statistics
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any

from toolrl.episode import Group
from toolrl.rollout.guidance import Fading
from toolrl.rollout.schedule import Schedule
from toolrl.training.groups import group_jobs, sample_groups, weigh_group
from toolrl.training.sharing import TeamPlayer


class Supply:
    def __init__(self, player: TeamPlayer, progress: dict[str, Any]) -> None:
        self._player, self._settings = player, player.recipe.train
        self._schedule = Schedule(player.envs, self._settings.seed, progress.get("taken"))
        self._fading = Fading(self._settings.guidance, progress.get("success", {}))
        self.metrics: dict[str, float] = {}

    @property
    def progress(self) -> dict[str, Any]:
        return {"taken": self._schedule.taken, "success": self._fading.success}

    def _next(self, count: int, key: tuple[int, int], version: int) -> list[Group]:
        return sample_groups(self._player, [self._schedule.take() for _ in range(count)], self._fading, key)

    def take(self, step: int, version: int) -> tuple[list[Group], list[Group]]:
        """The step's groups, and the flat ones that others have replaced while `resample_flat` lasted."""
        groups: list[Group] = []
        wanted = count = self._settings.tasks_per_step
        while count > 0:
            groups += self._next(count, (step, len(groups)), version)
            missing = wanted - sum(not group.flat for group in groups)
            count = min(missing, wanted + self._settings.resample_flat - len(groups))
        self._fading.observe([episode for group in groups for episode in group.episodes])
        groups = sorted(groups, key=lambda group: group.flat) if groups[wanted:] else groups
        return groups[:wanted], groups[wanted:]


def staleness(group: Group, version: int) -> int:
    """By its oldest turn."""
    return version - min((turn.policy_version for each in group.episodes for turn in each.turns), default=version)


class SupplyAhead(Supply):
    """Keeps several steps' groups in flight, and hands over the first to finish. The first process does it all."""

    def __init__(self, player: TeamPlayer, progress: dict[str, Any]) -> None:
        super().__init__(player, progress)
        self._finished: SimpleQueue[Future[Group]] = SimpleQueue()
        self._in_flight, self._numbers = 0, itertools.count()
        self._dropped = 0

    def _launch(self, step: int, total: int) -> None:
        background = self._player.engine.background
        assert background is not None

        async def play(jobs: list[Any]) -> Group:
            group = Group(await self._player.playing(jobs))
            await jobs[0].env.background.run(weigh_group(jobs[0].env, group, self._settings))
            return group

        while self._in_flight < total:
            jobs = group_jobs(self._player.recipe, [self._schedule.take()], self._fading, (step, next(self._numbers)))
            background.start(play(jobs)).add_done_callback(self._finished.put)
            self._in_flight += 1

    def _receive(self, count: int, step: int, version: int) -> tuple[list[Group], int]:
        settings, groups, dropped = self._settings, list[Group](), 0
        ahead = min(settings.max_staleness, settings.steps - step) * settings.tasks_per_step
        while len(groups) < count:
            self._launch(step, ahead + count - len(groups))
            group = self._finished.get().result()
            self._in_flight -= 1
            if staleness(group, version) <= settings.max_staleness:
                groups.append(group)
            else:
                dropped += len(group.episodes)
        return groups, dropped

    def _next(self, count: int, key: tuple[int, int], version: int) -> list[Group]:
        groups, dropped = self._player.team.from_main(lambda: self._receive(count, key[0], version))
        self._dropped += dropped
        return groups

    def take(self, step: int, version: int) -> tuple[list[Group], list[Group]]:
        self._dropped = 0
        groups, replaced = super().take(step, version)
        ages = [staleness(group, version) for group in groups]
        self.metrics = {"staleness": statistics.fmean(ages), "staleness_max": max(ages), "dropped": self._dropped}
        return groups, replaced
