"""Finds successes where the model alone finds none, by trying each kind of help in turn."""

import asyncio
import functools
import math
import random
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from toolrl.envs.environment import Environment
from toolrl.episode import Episode, Group, Origin, Task
from toolrl.guidance.evidence import Evidence
from toolrl.guidance.failure import Failure, Help, has_answered
from toolrl.guidance.further import SEARCH_ALONE, can_search_alone, further_count, in_batches, whole_solutions
from toolrl.guidance.helps import HELPS
from toolrl.guidance.imitation import is_worth_imitating
from toolrl.guidance.rehearsal import Rehearsal
from toolrl.guidance.search.conversation import ConversationSearch
from toolrl.guidance.search.search import REACHED_OUT, Search, why_search_is_off
from toolrl.guidance.yields import ANY_HELP, Yields
from toolrl.recipe.schema import Guidance
from toolrl.rollout.context import RolloutContext
from toolrl.rollout.examples import example_problem
from toolrl.rollout.policies import RolloutRequest, Start
from toolrl.rollout.runner import RolloutRunner
from toolrl.rollout.task_sampler import TaskSampler
from toolrl.runtime.seeds import seed_of
from toolrl.runtime.workers.batching import ReachedOut

_PASSES_OVER_EXAMPLES = 3
_WHILE_SEARCH_WORKS = 0.2
_CAN_DO_THE_TASK = 0.25  # the share of a step's tasks that the model solved by itself, with a call


def evidence_of_examples(env: Environment) -> Evidence:
    """What the sound examples show about the tools' arguments, before any success."""
    evidence = Evidence()
    for example in [each for each in env.examples if not example_problem(each)] * _PASSES_OVER_EXAMPLES:
        evidence.learn(example, env.schemas(example.task))
    return evidence


@dataclass
class _Explored:
    """An environment, and what guidance has learned of it."""

    env: Environment
    evidence: Evidence
    yields: Yields
    rehearsal: Rehearsal
    further: TaskSampler | None  # Of the tasks for search alone, if they suit it.
    searches: bool | None = None  # None until that is known.

    def further_count(self, solved_by_search: int, call_rate: float = 1.0) -> int:
        count = further_count(solved_by_search, self.yields.of(SEARCH_ALONE, at_first=1.0), call_rate)
        return min(count, len(self.env.train_tasks)) if self.further and self.searches else 0

    def state(self) -> dict[str, Any]:
        return {
            "evidence": self.evidence.state(),
            "yields": vars(self.yields),
            "rehearsed": self.rehearsal.taken,
            "searches": self.searches,
            "further": self.further and self.further.taken,
        }


class Explorer:
    """Adds guided episodes to the groups of failed tasks."""

    def __init__(
        self,
        context: RolloutContext,
        runner: RolloutRunner,
        settings: Guidance | None,
        state: dict[str, Any],
        note: Callable[[str, str], None] = lambda topic, text: None,
        sampling_is_dear: bool = False,
    ) -> None:
        """With no `settings` it does nothing. `state` is a checkpoint's, or empty. `note` hears if search is on."""
        self._context = context
        self._runner = runner
        self._settings = settings or Guidance()
        self._note = note
        self._sampling_is_dear = sampling_is_dear
        saved = state.get("guidance", {})
        self._envs = {env.name: self._open(env, saved.get(env.name)) for env in context.envs if settings}
        self._seconds = 0.0
        self._tries = 0

    def _open(self, env: Environment, saved: dict[str, Any] | None) -> _Explored:
        env.examples = self._runner.ranks.broadcast(lambda: env.examples)  # each rank played its own
        further = None
        if self._sampling_is_dear and can_search_alone(self._context, env):
            seed = seed_of(self._context.recipe.train.seed, SEARCH_ALONE)
            further = TaskSampler([env], seed, (saved or {}).get("further"))
        if saved is None:
            return _Explored(env, evidence_of_examples(env), Yields(), Rehearsal(self._context, env, 0), further)
        rehearsal = Rehearsal(self._context, env, saved["rehearsed"])
        yields = Yields(**saved["yields"])
        return _Explored(env, Evidence(saved["evidence"]), yields, rehearsal, further, saved["searches"])

    def _searches(self, own: _Explored) -> bool:
        """It is settled at the first failure, since that takes some tries, and a resumed run keeps the result."""
        if own.searches is None:
            find_out = functools.partial(why_search_is_off, own.env, own.evidence, self._settings.search)
            self._settle_search(own, self._runner.ranks.broadcast(lambda: own.env.event_loop.wait_for(find_out())))
        return bool(own.searches)

    def _settle_search(self, own: _Explored, why_off: str | None) -> None:
        own.searches = why_off is None
        topic = f"Search in {own.env.name}" if len(self._envs) > 1 else "Search"
        self._note(topic, f"off, as {why_off}" if why_off else "on")

    def explore(self, groups: list[Group], step: int) -> None:
        """Tries the kinds of help in order on each task that no episode solved, until one solves it.

        The new episodes join their task's group, with the origin `GUIDED`, whether they succeed or not.
        """
        if not self._envs:
            return
        started = time.perf_counter()
        self._tries = 0
        failures = [
            self._failure(group, seed_of(self._context.recipe.train.seed, "guidance", step, position))
            for position, group in enumerate(groups)
            if self._needs_help(group)
        ]
        draws = random.Random(seed_of(self._context.recipe.train.seed, "helps", step))
        for name, help_ in HELPS:
            draw = draws.random()  # one for all tasks, as a batch costs little more than one episode does
            waiting = [each for each in failures if each.room and not _is_solved_with_help(each.group)]
            if chosen := [each for each in waiting if draw < self._chance(name, each.env, failures)]:
                self._try_help(name, help_, chosen)
        self._learn(groups, failures)
        self._seconds = time.perf_counter() - started

    def _chance(self, help_name: str, env: Environment, failures: list[Failure]) -> float:
        """Where search has solved most of a step's failures, a further task costs far less than help with the rest."""
        own = self._envs[env.name]
        solved = [_is_solved_by_search(each.group) for each in failures if each.env is env]
        has_better_use = 2 * sum(solved) >= len(solved) and own.further_count(sum(solved)) > 1
        return own.yields.chance(help_name) * (_WHILE_SEARCH_WORKS if has_better_use and help_name != "search" else 1)

    def search_further(self, groups: list[Group], step: int) -> list[list[Group]]:
        """Batches of further tasks, which search solves and the model has not sampled. Each has one `GUIDED` episode.

        There are a few tasks for each of `groups` that needed search.
        """
        started = time.perf_counter()
        further = [each for own in self._envs.values() for each in self._search_alone(own, groups, step)]
        self._learn_from_successes(further)
        self._seconds += time.perf_counter() - started
        return in_batches(further, self._context.recipe.train.tasks_per_step)

    def _search_alone(self, own: _Explored, groups: list[Group], step: int) -> list[Group]:
        if own.further is None:
            return []
        call_rate = statistics.fmean(bool(each.tool_calls) for group in groups for each in group.of(Origin.POLICY))
        if not (count := own.further_count(sum(map(_is_solved_by_search, groups)), call_rate)):
            return []
        env = own.env
        tasks = [own.further.take()[1] for _ in range(count)]
        searches = [Search(env, task, own.evidence, self._settings.search) for task in tasks]

        def find() -> list[list[Start]] | None:
            try:
                return env.event_loop.wait_for(whole_solutions(self._context, env, searches))
            except ReachedOut:
                return None

        if (by_task := self._runner.ranks.broadcast(find)) is None:
            self._settle_search(own, REACHED_OUT)
            return []
        self._tries += sum(search.tries for search in searches)
        seed = seed_of(self._context.recipe.train.seed, SEARCH_ALONE, step)
        found = self._play(SEARCH_ALONE, [(env, task, seed_of(seed, n)) for n, task in enumerate(tasks)], by_task)
        for episodes in found:
            own.yields.count(SEARCH_ALONE, any(each.is_success for each in episodes))
        return [Group(right) for episodes in found if (right := [each for each in episodes if each.is_success])]

    def examples_to_imitate(self, groups: list[Group]) -> list[Group]:
        """A worked example, as a `DEMONSTRATION`, for each failed task that shows the model still needs them.

        That is one on which it didn't even call and then finish, or for which help found nothing to imitate.
        """
        lacking = [
            group.episodes[0].env
            for group in groups
            if self._envs and self._needs_help(group)
            if not (group.is_imitated and any(map(has_answered, group.of(Origin.POLICY))))
        ]
        return [Group([each]) for name, own in self._envs.items() for each in own.rehearsal.take(lacking.count(name))]

    def _needs_help(self, group: Group) -> bool:
        """None of the model's own episodes did well enough. An unscored one says nothing either way."""
        scored = [each for each in group.of(Origin.POLICY) if each.unscored is None]
        by_form = self._settings.fade_on == "answered"
        did_well = any(each.is_success or (by_form and has_answered(each)) for each in scored)
        return bool(scored) and not did_well and not group.replaced

    def _failure(self, group: Group, seed: int) -> Failure:
        """It has room for so many guided episodes that they are `max_share` of its group, on average."""
        own = self._envs[group.episodes[0].env]
        search: Search | ConversationSearch | None = None
        if self._settings.search and self._searches(own):
            kind = ConversationSearch if own.env.user else Search
            search = kind(own.env, group.episodes[0].task, own.evidence, self._settings.search)
        failure = Failure(self._context, own.env, group, own.evidence, search, seed)
        room = len(group.episodes) * self._settings.max_share / (1 - self._settings.max_share)
        failure.room = math.floor(room + failure.draw())
        return failure

    def _try_help(self, name: str, help_: Help, failures: list[Failure]) -> None:
        """The first rank chooses the starts, and all ranks share the episodes, as one batch."""
        wait_for = failures[0].env.event_loop.wait_for
        by_failure = self._runner.ranks.broadcast(
            lambda: wait_for(_gather([self._starts(help_, each) for each in failures]))
        )
        for own in self._envs.values():  # only the first rank has seen whether search had to be turned off
            own.searches = self._runner.ranks.broadcast(functools.partial(getattr, own, "searches"))
        tasks = [(each.env, each.task, seed_of(each.seed, len(each.group.episodes))) for each in failures]
        for failure, episodes in zip(failures, self._play(name, tasks, by_failure), strict=True):
            failure.group.episodes += episodes
            failure.room -= len(episodes)
            if episodes:
                has_gained = any(is_worth_imitating(each, failure.group) for each in episodes)
                self._envs[failure.env.name].yields.count(name, has_gained)

    def _play(
        self, help_name: str, tasks: list[tuple[Environment, Task, int]], starts: list[list[Start]]
    ) -> list[list[Episode]]:
        """By task, each of which comes with a seed: an episode for each of its starts."""
        temperature = self._context.recipe.generation.temperature
        requests = [
            RolloutRequest(env, task, seed_of(seed, n), temperature, start=start)
            for (env, task, seed), own in zip(tasks, starts, strict=True)
            for n, start in enumerate(own)
        ]
        episodes = self._runner.run(requests) if requests else []
        for episode in episodes:
            episode.help = help_name
        in_order = iter(episodes)
        return [[next(in_order) for _ in own] for own in starts]

    async def _starts(self, help_: Help, failure: Failure) -> list[Start]:
        try:
            return (await help_(failure))[: failure.room]
        except ReachedOut:
            if (own := self._envs[failure.env.name]).searches:
                self._settle_search(own, REACHED_OUT)
            failure.search = None
            return []

    def _learn(self, groups: list[Group], failures: list[Failure]) -> None:
        """How well help is doing, and whether the examples are still needed."""
        for failure in failures:
            has_gained = any(is_worth_imitating(each, failure.group) for each in failure.group.of(Origin.GUIDED))
            self._envs[failure.env.name].yields.count(ANY_HELP, has_gained)
            self._tries += failure.search.tries if failure.search else 0
        for name, own in self._envs.items():
            own.yields.fade()
            alone = [group.of(Origin.POLICY) for group in groups if group.episodes[0].env == name]
            solved = sum(any(each.is_success and has_answered(each) for each in episodes) for episodes in alone)
            if solved > 1 and solved >= _CAN_DO_THE_TASK * len(alone):
                own.rehearsal.end()
        self._learn_from_successes(groups)

    def _learn_from_successes(self, groups: list[Group]) -> None:
        """One success of each task shows where its arguments come from."""
        for group in groups:
            if success := next((each for each in group.episodes if each.is_success), None):
                own = self._envs[success.env]
                own.evidence.learn(success, own.env.schemas(success.task))

    def metrics(self) -> dict[str, float]:
        """Of the step that has just ended."""
        return {"search_tries": self._tries, "seconds/explore": self._seconds} if self._envs else {}

    def state(self) -> dict[str, Any]:
        """What a checkpoint must hold for it to go on."""
        return {"guidance": {name: own.state() for name, own in self._envs.items()}}


def _is_solved_with_help(group: Group) -> bool:
    return any(each.is_success for each in group.of(Origin.GUIDED))


def _is_solved_by_search(group: Group) -> bool:
    return any(each.help == "search" and each.is_success for each in group.episodes)


async def _gather(work: list[Any]) -> list[list[Start]]:
    return list(await asyncio.gather(*work))
