"""Further tasks for search alone, while the model fails most of its own and search solves them.

On a CPU, sampling a group that will fail costs twice as much as imitating what search then finds.
"""

import asyncio

from toolrl.envs.environment import Environment
from toolrl.envs.replay import names_its_calls
from toolrl.episode import Episode, Group, Task
from toolrl.errors import InputError
from toolrl.guidance.helps.search import is_whole
from toolrl.guidance.search.search import Search
from toolrl.rollout.context import RolloutContext
from toolrl.rollout.policies import Start

SEARCH_ALONE = "search_alone"
"""As an episode's `help`."""
_FOR_EACH_SOLVED = 4
_BEFORE_IT_CALLS = 10  # as the next step's episodes would be long, and teach almost nothing
_CALLS = 0.1  # of its episodes
_LEAST_YIELD = 0.4  # below this it would teach only the easy tasks


def can_search_alone(context: RolloutContext, env: Environment) -> bool:
    """Search writes no reasoning or talk, and would drown other environments and the tasks that need no call.

    Further updates would also make the weights of an asynchronous sampler older than `max_staleness`.
    """
    if len(context.envs) > 1 or context.recipe.train.max_staleness:
        return False
    calls_are_named = all(task.expected_calls is None or _has_a_call_to_find(task) for task in env.train_tasks)
    return calls_are_named and not (context.chat.reasons or env.has_scratchpad or env.references or env.user)


def _has_a_call_to_find(task: Task) -> bool:
    return bool(task.expected_calls) and names_its_calls(task)


def further_count(solved_by_search: int, recent_yield: float, call_rate: float = 1.0) -> int:
    """It fades as the model solves more by itself. With a poor yield, one task tests whether that has changed."""
    if solved_by_search < 2:
        return 0
    for_each = _FOR_EACH_SOLVED if call_rate >= _CALLS else _BEFORE_IT_CALLS
    return for_each * solved_by_search if recent_yield >= _LEAST_YIELD else 1


def in_batches(groups: list[Group], size: int) -> list[list[Group]]:
    """Of about that size. Several small updates teach more than one large one, but a single task is mostly noise."""
    count = round(len(groups) / size)
    return [groups[number::count] for number in range(count)]


async def whole_solutions(context: RolloutContext, env: Environment, searches: list[Search]) -> list[list[Start]]:
    """By search: its likeliest success, if that leaves nothing for the model to write."""

    def start(tried: Episode) -> Start:
        return Start(forced=tuple(context.turn_ids(env, tried)))

    found = await asyncio.gather(*(search.from_nothing() for search in searches))
    try:
        return [[start(tried) for tried in own[:1] if is_whole(tried)] for own in found]
    except InputError:  # the chat template refuses them
        return [[] for _ in searches]
