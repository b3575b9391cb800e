"""`run_episode`, which plays every episode that toolrl plays, and the runner that keeps many of them in flight."""

import asyncio
import contextlib
import itertools
from collections import Counter
from collections.abc import Callable

from toolrl.distributed.process_group import ProcessGroup
from toolrl.envs.agents.session import new_session
from toolrl.envs.environment import Environment
from toolrl.envs.session import Session
from toolrl.episode import Episode, Origin, StopReason
from toolrl.rollout.outages import play_through_outages
from toolrl.rollout.policies import Policy, RolloutRequest, Sampler
from toolrl.runtime.event_loop import run_to_end

OnEpisode = Callable[[Episode], None]
_ALONE = ProcessGroup()


async def run_episode(policy: Policy, session: Session, rewards: bool = True) -> Episode:
    """The policy writes a turn and the environment answers it, until one of them stops. Then the episode is scored.

    Without `rewards`, only the check and the rules are.
    """
    # Tools run on a thread of their own, where they keep their deadlines while the model is busy on this one.
    on_env_thread = session.env.event_loop.run
    try:
        stop = await on_env_thread(session.start())
        while stop is None:
            turn = await policy.next_turn(session.episode)
            stop = turn if isinstance(turn, StopReason) else await on_env_thread(session.respond(turn))
        await on_env_thread(session.finish(policy.explain(stop, session.episode), rewards))
    except BaseException:
        await on_env_thread(session.close())
        raise
    return session.episode


class RolloutRunner:
    """Runs many episodes at once, so that their turns are sampled in batches and a slow tool holds up only its own."""

    def __init__(self, sampler: Sampler, envs: list[Environment], ranks: ProcessGroup = _ALONE) -> None:
        self.sampler = sampler
        self.envs = envs
        self.ranks = ranks
        self.recipe = sampler.recipe
        self._max_batch = self.recipe.generation.max_batch or sampler.max_batch
        self._numbers = itertools.count()
        # An asynchronous run has many calls of `run_async` at once, and they share these limits.
        self._slots = asyncio.Semaphore(self._max_batch)
        self._world_slots = {env.name: asyncio.Semaphore(env.capacity) for env in envs if env.capacity}

    def run(self, requests: list[RolloutRequest], on_episode: OnEpisode = lambda episode: None) -> list[Episode]:
        """The scored episodes, in order. Each rank runs a slice and gets them all, so every rank decides alike."""
        rank = self.ranks.rank
        size = self.ranks.size
        own = requests[len(requests) * rank // size : len(requests) * (rank + 1) // size]
        wait_for = self.sampler.event_loop.wait_for if self.sampler.event_loop else run_to_end
        parts = self.ranks.all_gather(lambda: wait_for(self.run_async(own, on_episode)))
        for episode in itertools.chain(*parts[:rank], *parts[rank + 1 :]):
            on_episode(episode)
        return list(itertools.chain(*parts))

    async def run_async(self, requests: list[RolloutRequest], on_episode: OnEpisode = lambda _: None) -> list[Episode]:
        """As `run`, on this rank alone. `on_episode` hears of each request once, even if an outage repeats it."""
        listeners = itertools.chain([on_episode], itertools.repeat(lambda episode: None))
        is_sampled = any(request.temperature for request in requests)
        return await play_through_outages(
            requests, lambda some: self._play(some, next(listeners)), self.envs, together=is_sampled
        )

    async def _play(self, requests: list[RolloutRequest], on_episode: OnEpisode) -> list[Episode]:
        # The sampler's log-probabilities of these reach the loss, so a replay has to give the very same ones.
        if any(request.temperature and not request.start for request in requests):
            self.sampler.start_afresh()
        episodes: dict[int, Episode] = {}
        numbers = [next(self._numbers) for _ in requests]
        waiting = dict(zip(numbers, requests, strict=True))
        running: Counter[str] = Counter()

        def has_room(env: Environment) -> bool:
            return env.capacity is None or running[env.name] < env.capacity

        async def worker() -> None:
            while (number := next((n for n, each in waiting.items() if has_room(each.env)), None)) is not None:
                request = waiting.pop(number)
                running[request.env.name] += 1
                async with self._world_slots.get(request.env.name, contextlib.nullcontext()), self._slots:
                    with self.sampler.policy(number, request) as policy:
                        session = new_session(request.env, request.task)
                        session.episode.origin = Origin.GUIDED if request.start else Origin.POLICY
                        episodes[number] = await run_episode(policy, session, request.rewards)
                running[request.env.name] -= 1
                on_episode(episodes[number])

        await asyncio.gather(*(worker() for _ in range(min(self._max_batch, len(requests)))))
        return [episodes[number] for number in numbers]
