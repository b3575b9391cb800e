"""Where a step's groups come from: sampled now, sampled ahead while the learner was busy, or read from references."""

import asyncio
import functools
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
from toolrl.modeling.forward_record import ForwardRecord
from toolrl.rollout.outages import Waiting, known_calls
from toolrl.rollout.policies import RolloutRequest
from toolrl.rollout.runner import RolloutRunner
from toolrl.rollout.task_sampler import TaskSampler
from toolrl.runtime.faults import Patience
from toolrl.runtime.seeds import seed_of

_UNSCORED_STEPS_TO_STOP = 3
_TOKENS_RECALLED = 4096


async def add_group_rewards(envs: list[Environment], groups: list[Group]) -> None:
    """Those that compare a group's episodes with each other."""
    rubrics = {env.name: env.rubric for env in envs}
    await asyncio.gather(*(rubrics[group.episodes[0].env].score_group(group.episodes) for group in groups))


class Rollouts(ABC):
    """The training loop's source of episodes."""

    @abstractmethod
    def next_groups(self, step: int) -> list[Group]:
        """Scored episodes of the model alone, a group for each task. Or demonstrations, each a group of one."""

    @abstractmethod
    def metrics(self) -> dict[str, float]:
        """Its own figures for the step that has just ended."""

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """What a checkpoint must hold for it to go on. The constructor takes that back."""

    def load_weights(self, model: Any, version: int) -> None:  # noqa: B027
        """Sample with this model from now on."""

    def record_into(self, record: ForwardRecord | None) -> None:  # noqa: B027
        """Keep the sampler's forward pass until `sleep`, if it has the learner's very weights."""

    def sleep(self) -> None:  # noqa: B027
        """Give memory back to the learner, until the next `load_weights`."""


class SyncRollouts(Rollouts):
    """Samples each step's groups with the newest weights, while the learner waits."""

    def __init__(self, runner: RolloutRunner, engine: Engine, state: dict[str, Any]) -> None:
        self._runner = runner
        self._engine = engine
        self._settings = runner.recipe.train
        self._tasks = TaskSampler(runner.envs, self._settings.seed, state.get("taken"))
        self._patience = runner.envs[0].resources.patience or Patience(0)
        self._version = self._unscored_steps = 0
        self._started = self._busy_before = 0.0
        self._seconds: dict[str, float] = {}
        # Guesses change how the sampler rounds, so a resumed run needs the very same ones.
        self._outputs: list[list[int]] = state.get("outputs", [])

    def load_weights(self, model: Any, version: int) -> None:
        self._started = time.perf_counter()
        self._busy_before = self._engine.busy_seconds
        self._version = version
        self._engine.load_weights(model, version)
        self._engine.expect(self._outputs)
        self._seconds["sync"] = time.perf_counter() - self._started

    def record_into(self, record: ForwardRecord | None) -> None:
        if record:
            self._engine.record_into(record)

    def sleep(self) -> None:
        self._engine.sleep()

    def next_groups(self, step: int) -> list[Group]:
        """Samples and scores a group for each of the step's tasks."""
        started = time.perf_counter()
        busy = self._engine.busy_seconds
        wanted = self._settings.tasks_per_step
        groups = self.sample_groups(wanted, step)
        if self._settings.resample_flat:
            groups = self._replace_flat(groups, step)
        self._stop_if_unscored([episode for group in groups for episode in group.episodes])
        self._recall(groups)
        waited = time.perf_counter() - started
        self._seconds["generate"] = min(self._engine.busy_seconds - busy, waited)
        self._seconds["tools"] = waited - self._seconds["generate"]
        return groups

    def _recall(self, groups: list[Group]) -> None:
        """Keeps the latest turns, from which the engine guesses the next step's."""
        new = {tuple(turn.output_ids): None for group in groups for each in group.episodes for turn in each.turns}
        turns = [*map(list, new), *self._outputs]
        totals = itertools.accumulate(map(len, turns))
        self._outputs = [turn for turn, total in zip(turns, totals, strict=True) if turn and total <= _TOKENS_RECALLED]

    def _replace_flat(self, groups: list[Group], step: int) -> list[Group]:
        """Dynamic sampling: other tasks take the place of those whose groups would teach nothing."""
        wanted = self._settings.tasks_per_step
        most = wanted + self._settings.resample_flat
        while (count := min(wanted - sum(map(self._teaches, groups)), most - len(groups))) > 0:
            groups += self.sample_groups(count, step, len(groups))
        if len(groups) > wanted:  # of the flat ones, guidance can still use those that failed
            groups.sort(key=lambda group: (not self._teaches(group), all(each.correct for each in group.episodes)))
        return groups[:wanted] + [replace(group, replaced=True) for group in groups[wanted:]]

    def _teaches(self, group: Group) -> bool:
        assign_advantages(group, self._settings)
        return not group.flat or bool(self._runner.recipe.environment(group.episodes[0].env).teacher)

    def sample_groups(self, count: int, step: int, drawn: int = 0) -> list[Group]:
        """A scored group for each of the next tasks. `drawn` is this step's count so far."""
        requests = list(itertools.chain(*self._requests(count, (step, drawn))))
        size = self._settings.group_size
        wait_for = self._runner.envs[0].event_loop.wait_for
        waiting = Waiting(self._patience)
        while True:
            episodes = self._runner.run(requests)
            groups = [Group(episodes[start : start + size]) for start in range(0, len(episodes), size)]
            # Once for all ranks, as a judge need not say the same twice.
            finish = functools.partial(self._add_group_rewards_or_wait, groups, waiting)
            if scored := self._runner.ranks.broadcast(lambda: wait_for(finish())):  # noqa: B023
                return scored

    async def _add_group_rewards_or_wait(self, groups: list[Group], waiting: Waiting) -> list[Group] | None:
        """None, after a pause, if the judge of the groups is away and they must be sampled again."""
        sound = [episode for group in groups for episode in group.episodes if episode.unscored is None]
        await add_group_rewards(self._runner.envs, groups)
        lost = [episode for episode in sound if episode.outage]
        if 2 * len(lost) <= len(sound):
            return groups
        await waiting.pause(lost[0].unscored)
        return None

    def _requests(self, count: int, key: tuple[int, int]) -> list[list[RolloutRequest]]:
        """By task. `key` makes the draws differ from another call's."""
        temperature = self._runner.recipe.generation.temperature
        requests = []
        for position in range(count):
            env, task = self._tasks.take()
            seeds = [seed_of(self._settings.seed, key, position, n) for n in range(self._settings.group_size)]
            requests.append([RolloutRequest(env, task, seed, temperature) for seed in seeds])
        return requests

    def _stop_if_unscored(self, episodes: list[Episode]) -> None:
        self._unscored_steps = self._unscored_steps + 1 if all(each.unscored for each in episodes) else 0
        if self._unscored_steps == min(_UNSCORED_STEPS_TO_STOP, self._settings.most_steps):
            raise OutageError(f"No episode can be scored, so training has stopped: {episodes[0].unscored}")

    def metrics(self) -> dict[str, float]:
        step = time.perf_counter() - self._started
        sampling = self._engine.busy_seconds - self._busy_before
        totals = {"trainer_idle": sum(self._seconds.values()), "sampler_idle": max(0.0, step - sampling), "step": step}
        seconds = {f"seconds/{name}": value for name, value in (self._seconds | totals).items()}
        return self._engine.metrics() | seconds

    def state(self) -> dict[str, Any]:
        return {"taken": self._tasks.taken, "known_calls": known_calls(self._runner.envs), "outputs": self._outputs}


class AsyncRollouts(SyncRollouts):
    """Keeps several steps' groups in flight while the learner works, and hands over the first to finish.

    Only rank 0 samples. Those in flight are not saved, so a resumed run goes on with the tasks after them.
    """

    def __init__(self, runner: RolloutRunner, engine: Engine, state: dict[str, Any]) -> None:
        super().__init__(runner, engine, state)
        self._finished: SimpleQueue[Future[Group]] = SimpleQueue()
        self._in_flight = 0
        self._numbers = itertools.count()
        self._dropped = 0
        self._ages: list[int] = []

    def next_groups(self, step: int) -> list[Group]:
        """The first groups to finish that are not too stale."""
        self._dropped = 0
        groups = super().next_groups(step)
        self._ages = [self._staleness(group) for group in groups if not group.replaced]
        return groups

    def sample_groups(self, count: int, step: int, drawn: int = 0) -> list[Group]:
        return self._runner.ranks.broadcast(lambda: self._receive(count, step))

    def _receive(self, count: int, step: int) -> list[Group]:
        settings = self._settings
        groups: list[Group] = []
        ahead = min(settings.max_staleness, settings.most_steps - step) * settings.tasks_per_step
        assert self._engine.event_loop is not None
        while len(groups) < count:
            for _ in range(ahead + count - len(groups) - self._in_flight):
                (requests,) = self._requests(1, (step, next(self._numbers)))
                self._engine.event_loop.start(self._sample_task(requests)).add_done_callback(self._finished.put)
                self._in_flight += 1
            group = self._finished.get().result()
            self._in_flight -= 1
            if self._staleness(group) <= settings.max_staleness:
                groups.append(group)
            else:
                self._dropped += len(group.episodes)
        return groups

    async def _sample_task(self, requests: list[RolloutRequest]) -> Group:
        waiting = Waiting(self._patience)
        while True:
            group = Group(await self._runner.run_async(requests))
            if await requests[0].env.event_loop.run(self._add_group_rewards_or_wait([group], waiting)):
                return group

    def _staleness(self, group: Group) -> int:
        """By its oldest sampled turn."""
        turns = (turn for episode in group.episodes for turn in episode.turns if turn.sampled_tokens)
        return self._version - min((turn.policy_version for turn in turns), default=self._version)

    def metrics(self) -> dict[str, float]:
        ages = {"staleness": statistics.fmean(self._ages), "staleness_max": max(self._ages)}
        return super().metrics() | ages | {"dropped": self._dropped}


class ReferenceRollouts(Rollouts):
    """The warm start's source: demonstrations, each a group of one, shuffled anew for each epoch.

    An epoch has as many as there are in all, and the environments share it by their weights.
    """

    def __init__(
        self, episodes: list[Episode], weights: dict[str, float], batch_size: int, seed: int, state: dict[str, Any]
    ) -> None:
        """A resumed warm start keeps its batch size, though the number of ranks may have changed."""
        self._seed = seed
        self._batch_size = state.get("batch_size", batch_size)
        self._by_env = {name: own for name in weights if (own := [each for each in episodes if each.env == name])}
        total = sum(weights[name] for name in self._by_env)
        self._quotas = {name: max(1, round(len(episodes) * weights[name] / total)) for name in self._by_env}
        self.steps_per_epoch = math.ceil(sum(self._quotas.values()) / self._batch_size)
        self._order: tuple[int, list[Episode]] = -1, []
        self._tokens = state.get("tokens", 0)
        self._step = 0
        self._started = 0.0

    def _epoch(self, number: int) -> list[Episode]:
        """An environment goes on where its last epoch ended, so all of its episodes come before any comes again."""
        episodes = []
        for name, own in self._by_env.items():
            quota = self._quotas[name]
            # Files are often sorted, so a part of one must not be its start.
            own = own if quota == len(own) else random.Random(seed_of(self._seed, name)).sample(own, len(own))
            episodes += [own[n % len(own)] for n in range(number * quota, (number + 1) * quota)]
        return random.Random(seed_of(self._seed, number)).sample(episodes, len(episodes))

    def next_groups(self, step: int) -> list[Group]:
        """This update's share of the epoch."""
        self._step = step
        self._started = time.perf_counter()
        epoch, position = divmod(step - 1, self.steps_per_epoch)
        if self._order[0] != epoch:
            self._order = epoch, self._epoch(epoch)
        episodes = self._order[1][position * self._batch_size : (position + 1) * self._batch_size]
        self._tokens += sum(len(turn.prompt_ids) + len(turn.output_ids) for each in episodes for turn in each.turns)
        return [Group([episode]) for episode in episodes]

    def metrics(self) -> dict[str, float]:
        seconds = time.perf_counter() - self._started
        return {"epoch": self._step / self.steps_per_epoch, "num_tokens": self._tokens, "seconds/step": seconds}

    def state(self) -> dict[str, Any]:
        return {"batch_size": self._batch_size, "tokens": self._tokens}
