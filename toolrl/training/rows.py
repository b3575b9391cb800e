"""Turns episodes into training rows, and rows into micro-batches of distinct tokens."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from toolrl.engines.prefixes import shared_length
from toolrl.episode import Episode


@dataclass
class Row:
    """Tokens as the sampler saw them. The other lists have one entry for each token that carries loss."""

    ids: list[int] = field(default_factory=list)
    trained: list[int] = field(default_factory=list)
    """Positions in `ids`."""
    advantages: list[float] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    """The sampler's, or NaN for a guided token, which was sampled in another context."""


@dataclass(frozen=True)
class Batch:
    rows: list[Row]
    sampled_tokens: int
    """All of the step's, before any were skipped. The loss is divided by it."""


def episode_rows(episode: Episode, skip_zero: bool = False) -> list[Row]:
    """A turn extends the row if its prompt does. If the context was rewritten, it starts a new one."""
    rows: list[Row] = []
    for turn in episode.turns:
        prompt = turn.unguided_prompt_ids or turn.prompt_ids
        if skip_zero and not turn.advantage:
            continue
        if not rows or prompt[: len(rows[-1].ids)] != rows[-1].ids:
            rows.append(Row())
        row = rows[-1]
        row.ids = prompt + turn.output_ids
        for position, logprob in enumerate(turn.logprobs, len(prompt)):
            if logprob is not None:
                row.trained.append(position)
                row.advantages.append(turn.advantage)
                row.logprobs.append(math.nan if episode.guided else logprob)
    return rows


def computed_tokens(rows: list[Row], shared: bool) -> int:
    """How many tokens a pass over these sorted rows runs the model on."""
    if not shared:
        return len(rows) * max(len(row.ids) for row in rows)
    inputs = [row.ids[:-1] for row in rows]
    return sum(len(ids) - shared_length(ids, last) for ids, last in zip(inputs, [[], *inputs], strict=False))


def micro_batches(rows: Iterable[Row], budget: int, shared: bool) -> Iterator[list[Row]]:
    """Sorted, rows with a common prefix are neighbours.

    A row needs its own length whatever the budget. A quarter of the budget more lets its group still share it.
    """
    batch: list[Row] = []
    tokens = 0
    for row in sorted(rows, key=lambda row: row.ids if shared else [len(row.ids)]):
        if shared:
            tokens += len(row.ids) - 1 - (shared_length(row.ids[:-1], batch[-1].ids[:-1]) if batch else 0)
        else:
            tokens = (len(batch) + 1) * len(row.ids)
        if batch and tokens > max(budget, len(row.ids) + budget // 4):
            yield batch
            batch, tokens = [], len(row.ids) - 1
        batch.append(row)
    if batch:
        yield batch
