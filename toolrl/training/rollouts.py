"""Where a step's groups come from: sampled now, sampled ahead while the learner was busy, or read from references."""

import asyncio
import itertools
import math
import random
import statistics
import time
from abc import ABC, abstractmethod
from concurrent.futures import Future
from dataclasses import replace
from queue import SimpleQueue
from typing import Any

from toolrl.algorithms.advantages import assign_advantages
from toolrl.engines.base import Engine
from toolrl.envs.environment import Environment
from toolrl.episode import Episode, Group
from toolrl.errors import OutageError
from toolrl.recipe.schema import Train
from toolrl.rollout.forks import fork_requests
from toolrl.rollout.guidance import GuidanceSchedule
from toolrl.rollout.outages import OutageWatch
from toolrl.rollout.policies import RolloutRequest
from toolrl.rollout.runner import RolloutRunner
from toolrl.rollout.task_sampler import TaskSampler
from toolrl.runtime.seeds import seed_of

_UNSCORED_STEPS_TO_STOP = 3


async def score_groups(envs: list[Environment], groups: list[Group], settings: Train) -> list[Group]:
    """Add the rewards that compare a group's episodes, and then each turn's advantage."""
    rubrics = {env.name: env.rubric for env in envs}
    await asyncio.gather(*(rubrics[group.episodes[0].env].score_group(group.episodes) for group in groups))
    for group in groups:
        assign_advantages(group, settings)
    return groups


def _add_correct(group: Group, forks: list[Episode]) -> None:
    """A wrong fork would only make the group's own mistake look good. One right one is enough."""
    group.episodes.extend([episode for episode in forks if episode.correct][:1])


class Rollouts(ABC):
    """The training loop's source of episodes."""

    @abstractmethod
    def next_groups(self, step: int) -> list[Group]: ...

    @abstractmethod
    def metrics(self) -> dict[str, float]:
        """Its own figures for the step that has just ended."""

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """What a checkpoint must hold for it to go on. The constructor takes that back."""

    def load_weights(self, model: Any, version: int) -> None:  # noqa: B027
        """Sample with this model from now on."""

    def sleep(self) -> None:  # noqa: B027
        """Give memory back to the learner, until the next `load_weights`."""


class SyncRollouts(Rollouts):
    """Samples each step's groups with the newest weights, while the learner waits."""

    def __init__(self, runner: RolloutRunner, engine: Engine, state: dict[str, Any], guided: bool = True) -> None:
        self._runner, self._engine, self._settings = runner, engine, runner.recipe.train
        self._tasks = TaskSampler(runner.envs, self._settings.seed, state.get("taken"))
        self._guidance = GuidanceSchedule(self._settings.guidance if guided else None, state.get("success", {}))
        self._outages = OutageWatch(runner.envs, self._settings.patience)
        self._version = self._unscored_steps = 0
        self._started = self._busy_before = 0.0
        self._seconds: dict[str, float] = {}

    def load_weights(self, model: Any, version: int) -> None:
        self._started, self._busy_before, self._version = time.perf_counter(), self._engine.busy_seconds, version
        self._engine.load_weights(model, version)
        self._seconds["sync"] = time.perf_counter() - self._started

    def sleep(self) -> None:
        self._engine.sleep()

    def next_groups(self, step: int) -> list[Group]:
        started, busy = time.perf_counter(), self._engine.busy_seconds
        wanted, groups = self._settings.tasks_per_step, list[Group]()
        count = wanted
        while count > 0:  # again only with `resample_flat`, for other tasks in the place of flat groups
            groups += self.sample_groups(count, step, len(groups))
            missing = wanted - sum(not group.flat for group in groups)
            count = min(missing, wanted + self._settings.resample_flat - len(groups))
        self._observe([episode for group in groups for episode in group.episodes])
        if len(groups) > wanted:
            groups.sort(key=lambda group: group.flat)
            groups[wanted:] = [replace(group, replaced=True) for group in groups[wanted:]]
        waited = time.perf_counter() - started
        self._seconds["generate"] = min(self._engine.busy_seconds - busy, waited)
        self._seconds["tools"] = waited - self._seconds["generate"]
        return groups

    def sample_groups(self, count: int, step: int, drawn: int = 0) -> list[Group]:
        """A scored group for each of the next tasks. `drawn` is how many this step has had already."""
        requests, ranks, waited = self._requests(count, (step, drawn)), self._runner.ranks, 0.0
        wait_for = self._runner.envs[0].event_loop.wait_for
        while True:  # again only after an outage
            groups = self._sample(requests)
            # Once for all ranks, as a judge need not say the same twice.
            groups, again = ranks.broadcast(lambda: wait_for(self._score(groups, waited)))  # noqa: B023
            if again is None:
                return groups
            waited = again

    async def _score(self, groups: list[Group], waited: float) -> tuple[list[Group], float | None]:
        episodes = [episode for group in groups for episode in group.episodes]
        await self._outages.blame(episodes)
        await score_groups(self._runner.envs, groups, self._settings)
        return groups, await self._outages.wait_out(episodes, waited)

    def _sample(self, requests: list[RolloutRequest]) -> list[Group]:
        runner, size = self._runner, self._settings.group_size
        episodes = runner.run(requests)
        groups = [Group(episodes[start : start + size]) for start in range(0, len(episodes), size)]
        if any(forks := list(map(self._forks, requests[::size], groups))):
            forked = iter(runner.run(list(itertools.chain(*forks))))
            for group, own in zip(groups, forks, strict=True):
                _add_correct(group, list(itertools.islice(forked, len(own))))
        return groups

    def _forks(self, request: RolloutRequest, group: Group) -> list[RolloutRequest]:
        return fork_requests(request, group.episodes, self._settings.forks) if self._settings.forks else []

    def _requests(self, count: int, key: tuple[int, int]) -> list[RolloutRequest]:
        """`key` makes the draws differ from another call's. The last episodes of each group are the guided ones."""
        size, temperature = self._settings.group_size, self._runner.recipe.generation.temperature
        requests = []
        for position in range(count):
            env, task = self._tasks.take()
            unguided = size - self._guidance.guided_count(env, size)
            seeds = [seed_of(self._settings.seed, key, position, n) for n in range(size)]
            requests += [RolloutRequest(env, task, seeds[n], temperature, guided=n >= unguided) for n in range(size)]
        return requests

    def _observe(self, episodes: list[Episode]) -> None:
        self._guidance.observe(episodes)
        self._unscored_steps = self._unscored_steps + 1 if all(each.unscored for each in episodes) else 0
        if self._unscored_steps == min(_UNSCORED_STEPS_TO_STOP, self._settings.steps):
            raise OutageError(f"No episode can be scored, so training has stopped: {episodes[0].unscored}")

    def metrics(self) -> dict[str, float]:
        step, sampling = time.perf_counter() - self._started, self._engine.busy_seconds - self._busy_before
        totals = {"trainer_idle": sum(self._seconds.values()), "sampler_idle": max(0.0, step - sampling), "step": step}
        return self._engine.metrics() | {f"seconds/{name}": value for name, value in (self._seconds | totals).items()}

    def state(self) -> dict[str, Any]:
        return {"taken": self._tasks.taken, "success": self._guidance.success}


class AsyncRollouts(SyncRollouts):
    """Keeps several steps' groups in flight while the learner works, and hands over the first to finish.

    Only rank 0 samples. Those in flight are not saved, so a resumed run goes on with the tasks after them.
    """

    def __init__(self, runner: RolloutRunner, engine: Engine, state: dict[str, Any]) -> None:
        super().__init__(runner, engine, state)
        self._finished: SimpleQueue[Future[Group]] = SimpleQueue()
        self._in_flight, self._numbers = 0, itertools.count()
        self._dropped, self._ages = 0, list[int]()

    def next_groups(self, step: int) -> list[Group]:
        self._dropped = 0
        groups = super().next_groups(step)
        self._ages = [self._staleness(group) for group in groups if not group.replaced]
        return groups

    def sample_groups(self, count: int, step: int, drawn: int = 0) -> list[Group]:
        return self._runner.ranks.broadcast(lambda: self._receive(count, step))

    def _receive(self, count: int, step: int) -> list[Group]:
        settings, groups = self._settings, list[Group]()
        ahead = min(settings.max_staleness, settings.steps - step) * settings.tasks_per_step
        assert self._engine.event_loop is not None
        while len(groups) < count:
            for _ in range(ahead + count - len(groups) - self._in_flight):
                requests = self._requests(1, (step, next(self._numbers)))
                self._engine.event_loop.start(self._sample_group(requests)).add_done_callback(self._finished.put)
                self._in_flight += 1
            group = self._finished.get().result()
            self._in_flight -= 1
            if self._staleness(group) <= settings.max_staleness:
                groups.append(group)
            else:
                self._dropped += len(group.episodes)
        return groups

    async def _sample_group(self, requests: list[RolloutRequest]) -> Group:
        waited: float | None = 0.0
        while waited is not None:
            group = Group(await self._runner.run_async(requests))
            _add_correct(group, await self._runner.run_async(self._forks(requests[0], group)))
            _, waited = await requests[0].env.event_loop.run(self._score([group], waited))
        return group

    def _staleness(self, group: Group) -> int:
        """By its oldest turn."""
        versions = (turn.policy_version for episode in group.episodes for turn in episode.turns)
        return self._version - min(versions, default=self._version)

    def metrics(self) -> dict[str, float]:
        ages = {"staleness": statistics.fmean(self._ages), "staleness_max": max(self._ages)}
        return super().metrics() | ages | {"dropped": self._dropped}


class ReferenceRollouts(Rollouts):
    """The warm start's source: written episodes to imitate, each a group of one, shuffled anew for each epoch."""

    def __init__(self, episodes: list[Episode], batch_size: int, seed: int, state: dict[str, Any]) -> None:
        """A resumed warm start keeps its batch size, though the number of ranks may have changed."""
        self._episodes, self._seed, self._batch_size = episodes, seed, state.get("batch_size", batch_size)
        self.steps_per_epoch = math.ceil(len(episodes) / self._batch_size)
        self._order: tuple[int, list[Episode]] = -1, []
        self._tokens, self._step, self._started = state.get("tokens", 0), 0, 0.0

    def next_groups(self, step: int) -> list[Group]:
        self._step, self._started = step, time.perf_counter()
        epoch, position = divmod(step - 1, self.steps_per_epoch)
        if self._order[0] != epoch:
            self._order = epoch, random.Random(seed_of(self._seed, epoch)).sample(self._episodes, len(self._episodes))
        episodes = self._order[1][position * self._batch_size : (position + 1) * self._batch_size]
        self._tokens += sum(len(turn.prompt_ids) + len(turn.output_ids) for each in episodes for turn in each.turns)
        return [Group([episode]) for episode in episodes]

    def metrics(self) -> dict[str, float]:
        seconds = time.perf_counter() - self._started
        return {"epoch": self._step / self.steps_per_epoch, "num_tokens": self._tokens, "seconds/step": seconds}

    def state(self) -> dict[str, Any]:
        return {"batch_size": self._batch_size, "tokens": self._tokens}
