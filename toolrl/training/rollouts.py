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
from typing import TYPE_CHECKING, Any

from toolrl.algorithms.advantages import assign_advantages
from toolrl.engines.base import Engine
from toolrl.envs.environment import Environment
from toolrl.episode import Episode, Group
from toolrl.errors import OutageError
from toolrl.recipe.schema import Train
from toolrl.rollout.branches import branch_requests
from toolrl.rollout.context import RolloutContext
from toolrl.rollout.forks import fork_requests
from toolrl.rollout.guidance import GuidanceSchedule
from toolrl.rollout.outages import OutageWatch
from toolrl.rollout.policies import RolloutRequest
from toolrl.rollout.probes import MixedRates
from toolrl.rollout.reference_starts import ReferenceStarts
from toolrl.rollout.runner import RolloutRunner
from toolrl.rollout.task_sampler import TaskSampler
from toolrl.runtime.seeds import seed_of

if TYPE_CHECKING:  # it imports torch
    from toolrl.training.teachers import Teachers

_UNSCORED_STEPS_TO_STOP = 3


async def score_groups(envs: list[Environment], groups: list[Group], settings: Train) -> list[Group]:
    """Add the rewards that compare a group's episodes, and then each turn's advantage."""
    rubrics = {env.name: env.rubric for env in envs}
    await asyncio.gather(*(rubrics[group.episodes[0].env].score_group(group.episodes) for group in groups))
    for group in groups:
        assign_advantages(group, settings)
    return groups


def _is_whole(group: Group) -> bool:
    """One of the step's `tasks_per_step`: neither a lone probe, nor help for a task that was failed."""
    return not (group.replaced or group.episodes[0].from_reference)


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

    teachers: "Teachers | None" = None

    def __init__(
        self, context: RolloutContext, runner: RolloutRunner, engine: Engine, state: dict[str, Any], guided: bool = True
    ) -> None:
        self._runner, self._engine, self._settings = runner, engine, runner.recipe.train
        self._tasks = TaskSampler(runner.envs, self._settings.seed, state.get("taken"))
        self._guidance = GuidanceSchedule(self._settings.guidance if guided else None, state.get("success", {}))
        self._starts = ReferenceStarts(context, state.get("reference_shares", {}))
        self._mixed = MixedRates(state.get("mixed", {}))
        self._outages = OutageWatch(runner.envs, self._settings.patience)
        self._version = self._unscored_steps = self._branches_lost = 0
        self._started = self._busy_before = 0.0
        self._seconds: dict[str, float] = {}
        self._of_teachers: dict[str, float] = {}

    def load_weights(self, model: Any, version: int) -> None:
        self._started, self._busy_before, self._version = time.perf_counter(), self._engine.busy_seconds, version
        self._engine.load_weights(model, version)
        self._seconds["sync"] = time.perf_counter() - self._started

    def sleep(self) -> None:
        self._engine.sleep()

    def next_groups(self, step: int) -> list[Group]:
        started, busy = time.perf_counter(), self._engine.busy_seconds
        wanted, sampled, groups = self._settings.tasks_per_step, list[Group](), list[Group]()
        count = wanted
        while count > 0:  # again only with `resample_flat`, for other tasks in the place of flat groups
            sampled += self.sample_groups(count, step, len(groups))
            groups = [group for group in sampled if _is_whole(group)]
            missing = wanted - sum(map(self._teaches, groups))
            count = min(missing, wanted + self._settings.resample_flat - len(groups))
        self._observe([episode for group in sampled for episode in group.episodes])
        if len(groups) > wanted:
            groups.sort(key=lambda group: not self._teaches(group))
            groups[wanted:] = [replace(group, replaced=True) for group in groups[wanted:]]
        groups += [group for group in sampled if not _is_whole(group)]
        waited = time.perf_counter() - started
        self._seconds["generate"] = min(self._engine.busy_seconds - busy, waited)
        self._seconds["tools"] = waited - self._seconds["generate"]
        self._of_teachers = self.teachers.score(groups) if self.teachers else {}
        return groups

    def _teaches(self, group: Group) -> bool:
        return not group.flat or bool(self._runner.recipe.environment(group.episodes[0].env).teacher)

    def sample_groups(self, count: int, step: int, drawn: int = 0) -> list[Group]:
        """A scored group for each of the next tasks, with any probes and help. `drawn` is this step's count so far."""
        probes, ranks, waited = self._runner.recipe.probes, self._runner.ranks, 0.0
        by_task, wait_for = self._requests(count * probes, (step, drawn)), self._runner.envs[0].event_loop.wait_for
        while True:  # again only after an outage
            groups = self._probe(by_task, count) if probes > 1 else self._run(by_task)
            groups += self._help(by_task, groups, count)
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

    def _run(self, by_task: list[list[RolloutRequest]]) -> list[Group]:
        """All in one batch."""
        episodes = iter(self._runner.run(list(itertools.chain(*by_task))) if any(by_task) else ())
        return [Group(list(itertools.islice(episodes, len(requests)))) for requests in by_task]

    def _probe(self, by_task: list[list[RolloutRequest]], count: int) -> list[Group]:
        """One episode of each task, and the rest of its group for the `count` that are likeliest to be mixed."""
        groups = [replace(group, replaced=True) for group in self._run([requests[:1] for requests in by_task])]
        probes = [group.episodes[0] for group in groups]
        chosen = self._mixed.choose(probes, count, self._settings.group_size, by_task[0][0].seed)
        for n, rest in zip(chosen, self._run([by_task[n][1:] for n in chosen]), strict=True):
            groups[n] = Group([probes[n], *rest.episodes])
            self._mixed.observe(groups[n])
        return groups

    def _help(self, by_task: list[list[RolloutRequest]], groups: list[Group], most: int) -> list[Group]:
        """Branches and forks, which join their groups, and up to `most` new groups from references."""
        pairs = [(requests[0], group) for requests, group in zip(by_task, groups, strict=True)]
        pairs.sort(key=lambda pair: pair[1].replaced)
        further = [[] if group.replaced else self._further(request, group) for request, group in pairs]
        starts = list(filter(None, itertools.starmap(self._reference_starts, pairs)))[:most]
        found = self._run(further + starts)
        for (_, group), others in zip(pairs, found, strict=False):
            self._join(group, others.episodes)
        for requests, group in zip(starts, found[len(further) :], strict=True):
            self._starts.observe(requests[0], group)
        return found[len(further) :]

    def _reference_starts(self, request: RolloutRequest, group: Group) -> list[RolloutRequest]:
        return self._starts.requests(request, group) if self._runner.recipe.starts_from_references else []

    def _further(self, request: RolloutRequest, group: Group) -> list[RolloutRequest]:
        forks = fork_requests(request, group.episodes, self._settings.forks) if self._settings.forks else []
        return branch_requests(request, group.episodes, self._settings.branch) + forks

    def _join(self, group: Group, others: list[Episode]) -> None:
        """A wrong fork would only make the group's own mistake look good. One right one is enough."""
        group.episodes += [episode for episode in others if episode.branch]
        group.episodes += [episode for episode in others if episode.forked and episode.correct][:1]
        self._branches_lost += sum(not (each.branch or each.forked or each.unscored) for each in others)

    def _requests(self, count: int, key: tuple[int, int]) -> list[list[RolloutRequest]]:
        """By task. `key` makes the draws differ from another call's. The last of each group are the guided ones."""
        size, temperature = self._settings.group_size, self._runner.recipe.generation.temperature
        requests = []
        for position in range(count):
            env, task = self._tasks.take()
            unguided = size - self._guidance.guided_count(env, size)
            seeds = [seed_of(self._settings.seed, key, position, n) for n in range(size)]
            requests.append([RolloutRequest(env, task, seeds[n], temperature, n >= unguided) for n in range(size)])
        return requests

    def _observe(self, episodes: list[Episode]) -> None:
        self._guidance.observe([episode for episode in episodes if not episode.branch])
        self._unscored_steps = self._unscored_steps + 1 if all(each.unscored for each in episodes) else 0
        if self._unscored_steps == min(_UNSCORED_STEPS_TO_STOP, self._settings.most_steps):
            raise OutageError(f"No episode can be scored, so training has stopped: {episodes[0].unscored}")

    def metrics(self) -> dict[str, float]:
        step, sampling = time.perf_counter() - self._started, self._engine.busy_seconds - self._busy_before
        totals = {"trainer_idle": sum(self._seconds.values()), "sampler_idle": max(0.0, step - sampling), "step": step}
        seconds = {f"seconds/{name}": value for name, value in (self._seconds | totals).items()}
        lost, self._branches_lost = {"branches_lost": self._branches_lost} if self._settings.branch else {}, 0
        return self._engine.metrics() | seconds | self._of_teachers | lost

    def state(self) -> dict[str, Any]:
        learned = {"reference_shares": self._starts.shares, "mixed": self._mixed.counts}
        return {"taken": self._tasks.taken, "success": self._guidance.success} | {k: v for k, v in learned.items() if v}


class AsyncRollouts(SyncRollouts):
    """Keeps several steps' groups in flight while the learner works, and hands over the first to finish.

    Only rank 0 samples. Those in flight are not saved, so a resumed run goes on with the tasks after them.
    """

    def __init__(self, context: RolloutContext, runner: RolloutRunner, engine: Engine, state: dict[str, Any]) -> None:
        super().__init__(context, runner, engine, state)
        self._finished: SimpleQueue[Future[list[Group]]] = SimpleQueue()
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
        ahead = min(settings.max_staleness, settings.most_steps - step) * settings.tasks_per_step
        assert self._engine.event_loop is not None
        while (have := sum(map(_is_whole, groups))) < count:
            for _ in range(ahead + count - have - self._in_flight):
                (requests,) = self._requests(1, (step, next(self._numbers)))
                self._engine.event_loop.start(self._sample_task(requests)).add_done_callback(self._finished.put)
                self._in_flight += 1
            own = self._finished.get().result()
            self._in_flight -= 1
            if max(map(self._staleness, own)) <= settings.max_staleness:
                groups += own
            else:
                self._dropped += sum(len(group.episodes) for group in own)
        return groups

    async def _sample_task(self, requests: list[RolloutRequest]) -> list[Group]:
        """Its group, and any that starts from its reference."""
        waited: float | None = 0.0
        while waited is not None:
            groups = [group := Group(await self._runner.run_async(requests))]
            if starts := self._reference_starts(requests[0], group):
                groups.append(Group(await self._runner.run_async(starts)))
                self._starts.observe(starts[0], groups[-1])
            self._join(group, await self._runner.run_async(self._further(requests[0], group)))
            _, waited = await requests[0].env.event_loop.run(self._score(groups, waited))
        return groups

    def _staleness(self, group: Group) -> int:
        """By its oldest sampled turn."""
        turns = (turn for episode in group.episodes for turn in episode.turns if turn.sampled_tokens > turn.given)
        return self._version - min((turn.policy_version for turn in turns), default=self._version)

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
