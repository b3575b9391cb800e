"""The order in which training meets its tasks."""

import random

from toolrl.envs.environment import Environment
from toolrl.episode import Task
from toolrl.errors import InputError


class TaskSampler:
    """Each environment's tasks are shuffled anew for every pass. `taken` is all the state there is."""

    def __init__(self, envs: list[Environment], seed: int, taken: dict[str, int] | None = None) -> None:
        for env in envs:
            if not env.train_tasks:
                raise InputError(f"`{env.name}` has no task left to train on.")
        self._envs = envs
        self._seed = seed
        self._orders: dict[str, tuple[int, list[Task]]] = {}
        self.taken = {env.name: 0 for env in envs} | (taken or {})

    def take(self) -> tuple[Environment, Task]:
        env = min(self._envs, key=lambda env: (self.taken[env.name] + 0.5) / env.spec.weight)  # furthest behind
        lap, position = divmod(self.taken[env.name], len(env.train_tasks))
        if self._orders.get(env.name, (None,))[0] != lap:
            rng = random.Random(f"{self._seed} {env.name} {lap}")
            self._orders[env.name] = lap, rng.sample(env.train_tasks, len(env.train_tasks))
        self.taken[env.name] += 1
        return env, self._orders[env.name][1][position]
