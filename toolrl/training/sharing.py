"""How the processes of a run divide its episodes and rows."""

import itertools
from collections.abc import Callable

from toolrl.engines.base import Engine
from toolrl.engines.team import Team
from toolrl.episode import Episode
from toolrl.rollout.lanes import Job
from toolrl.rollout.loop import Player
from toolrl.rollout.setup import Setup
from toolrl.training.rows import Row, computed_tokens, micro_batches


class TeamPlayer(Player):
    """Each process plays a run of the jobs, and all get every episode. So all know the same, and decide alike."""

    def __init__(self, setup: Setup, engine: Engine, team: Team) -> None:
        super().__init__(setup, engine)
        self.team = team

    def play(self, jobs: list[Job], on_episode: Callable[[Episode], None] = lambda episode: None) -> list[Episode]:
        rank, size, play = self.team.rank, self.team.size, super().play
        own = jobs[len(jobs) * rank // size : len(jobs) * (rank + 1) // size]
        parts = self.team.each(lambda: play(own, on_episode))
        for episode in itertools.chain(*parts[:rank], *parts[rank + 1 :]):
            on_episode(episode)
        return list(itertools.chain(*parts))


def share_rows(rows: list[Row], processes: int, budget: int, shared: bool) -> list[list[list[Row]]]:
    """Each process's micro-batches. Rows with a common prefix stay together, and the tokens come out about even."""
    ordered = sorted(rows, key=lambda row: row.ids)
    added = [
        computed_tokens([last, row], shared) - computed_tokens([last], shared) if last and shared else len(row.ids)
        for last, row in zip([None, *ordered], ordered, strict=False)
    ]
    shares: list[list[Row]] = [[] for _ in range(processes)]
    total = sum(added)
    for row, end, own in zip(ordered, itertools.accumulate(added), added, strict=True):
        shares[min(processes - 1, (end - own // 2) * processes // total)].append(row)
    return [list(micro_batches(share, budget, shared)) for share in shares]


def pad_evenly(parts: list[list[list[Row]]], rank: int) -> list[list[Row]]:
    """One process's micro-batches, with rows that carry no loss added.

    All must make as many passes, for the gradient's sake, and with as many rows, because TRL's loss gathers by row.
    """
    passes = list(itertools.zip_longest(*parts, fillvalue=[]))
    return [[*(Row([0, 0]) for _ in range(max(map(len, each)) - len(each[rank]))), *each[rank]] for each in passes]
