"""The order in which training meets its tasks."""

import random

from toolrl.envs.environment import Environment
from toolrl.episode import Task
from toolrl.errors import InputError


def _pools(env: Environment) -> list[list[Task]]:
    """On logs, turns that expect a call and turns that expect none, or the commoner would drown the other."""
    silent = [task for task in env.train_tasks if task.logged and not task.expected_calls]
    others = [task for task in env.train_tasks if task.expected_calls or not task.logged]
    return [pool for pool in (others, silent) if pool]


class TaskSampler:
    """Takes from an environment's pools in turn, each shuffled anew for every pass. `taken` is all its state."""

    def __init__(self, envs: list[Environment], seed: int, taken: dict[str, int] | None = None) -> None:
        for env in envs:
            if not env.train_tasks:
                raise InputError(f"`{env.name}` has no task left to train on.")
        self._envs = envs
        self._seed = seed
        self._pools = {env.name: _pools(env) for env in envs}
        self._orders: dict[tuple[str, int], tuple[int, list[Task]]] = {}
        self.taken = {env.name: 0 for env in envs} | (taken or {})

    def take(self) -> tuple[Environment, Task]:
        env = min(self._envs, key=lambda env: (self.taken[env.name] + 0.5) / env.spec.weight)  # furthest behind
        taken, which = divmod(self.taken[env.name], len(self._pools[env.name]))
        pool = self._pools[env.name][which]
        lap, position = divmod(taken, len(pool))
        if self._orders.get((env.name, which), (None,))[0] != lap:
            rng = random.Random(f"{self._seed} {env.name} {lap}")
            self._orders[env.name, which] = lap, rng.sample(pool, len(pool))
        self.taken[env.name] += 1
        return env, self._orders[env.name, which][1][position]
