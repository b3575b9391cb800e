"""Imitates the worked examples themselves, while the model has little else to learn from."""

from dataclasses import replace

from toolrl.envs.environment import Environment
from toolrl.episode import Episode, Origin
from toolrl.errors import InputError
from toolrl.rollout.context import RolloutContext
from toolrl.rollout.examples import example_problem
from toolrl.tasks.split import identity

_MOST_PASSES = 8  # more would only teach them by heart


class Rehearsal:
    """One environment's examples, in turn. `taken` is all the state there is."""

    def __init__(self, context: RolloutContext, env: Environment, taken: int) -> None:
        # Examples hold no reasoning, so they would teach a model that reasons to stop.
        # After a warm start they add only their own phrases, as for any model that can do the task.
        is_harmful = context.chat.reasons or context.recipe.warm_start is not None
        self._examples = [] if is_harmful else _demonstrations(context, env)
        self.taken = taken

    def end(self) -> None:
        """For good. A model that can do the task would learn only their phrases, and say those everywhere."""
        self.taken = _MOST_PASSES * len(self._examples)

    def take(self, count: int) -> list[Episode]:
        """Up to `count` different ones, with their tokens."""
        size = len(self._examples)
        numbers = range(self.taken, min(self.taken + min(count, size), _MOST_PASSES * size))
        self.taken += len(numbers)
        return [self._examples[number % size] for number in numbers]


def _demonstrations(context: RolloutContext, env: Environment) -> list[Episode]:
    """Those that are right, fit the context, and ask no held-out or validation task."""
    if not (examples := [each for each in env.examples if not example_problem(each)]):
        return []
    unseen = [task for each in context.envs for task in each.unseen_tasks]
    key = identity([*env.train_tasks, *unseen])
    held_out = set(map(key, unseen))
    try:
        written = [context.with_tokens(env, each) for each in examples if key(each.task) not in held_out]
    except InputError:  # the chat template refuses them
        return []
    return [
        replace(each, origin=Origin.DEMONSTRATION)
        for each in written
        if all(len(turn.prompt_ids) + len(turn.output_ids) <= context.max_context for turn in each.turns)
    ]
