"""From scored episodes to a training batch, in which each token has a kind of loss and a weight."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from toolrl.algorithms.losses import LossKind
from toolrl.episode import Episode, Group, Turn
from toolrl.modeling.prefix_tree import shared_length

Signal = Callable[[Episode, Turn], tuple[LossKind, list[float]]]
"""A way of learning: the kind of loss on a turn, and a weight for each of its output tokens."""


def rl_signal(episode: Episode, turn: Turn) -> tuple[LossKind, list[float]]:
    """A guided episode was sampled with the examples and is trained without them, which only imitation may do."""
    kind = LossKind.IMITATION if episode.guided else LossKind.POLICY_GRADIENT
    return kind, [turn.advantage] * len(turn.output_ids)


def sft_signal(episode: Episode, turn: Turn) -> tuple[LossKind, list[float]]:
    return LossKind.IMITATION, [1.0] * len(turn.output_ids)


@dataclass
class TrainingSample:
    """One row: a context as the sampler saw it. The lists after `ids` have an entry for each token that is trained."""

    ids: list[int] = field(default_factory=list)
    trained: list[int] = field(default_factory=list)  # Positions in `ids`.
    weights: list[float] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)  # The sampler's, or NaN for an imitated token.
    kinds: list[LossKind] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)  # Of the weights that sampled it.


MicroBatch = list[TrainingSample]


@dataclass(frozen=True)
class TrainingBatch:
    """All that one update learns from."""

    samples: list[TrainingSample]
    total_tokens: int
    """The step's sampled or imitated tokens, on all ranks and before any were skipped. The loss is divided by it."""


def to_training_batch(groups: list[Group], signal: Signal, keep_zeros: bool = False) -> TrainingBatch:
    """A turn whose weights are 0 has no gradient and is skipped, unless a KL or entropy term needs to `keep_zeros`."""
    episodes = [episode for group in groups if not group.replaced for episode in group.episodes]
    scored = [episode for episode in episodes if episode.unscored is None]
    samples = [sample for each in scored for sample in episode_samples(each, signal, each.guided or not keep_zeros)]
    if not any(weight for sample in samples for weight in sample.weights):  # every group is flat
        return TrainingBatch([], 0)
    return TrainingBatch(samples, sum(turn.sampled_tokens for episode in episodes for turn in episode.turns))


def episode_samples(episode: Episode, signal: Signal = rl_signal, skip_zeros: bool = False) -> list[TrainingSample]:
    """A turn extends the row if its prompt does. If the context was rewritten, it starts a new row."""
    samples: list[TrainingSample] = []
    for turn in episode.turns:
        kind, weights = signal(episode, turn)
        if skip_zeros and not any(weights):
            continue
        prompt = turn.unguided_prompt_ids or turn.prompt_ids
        if not samples or prompt[: len(samples[-1].ids)] != samples[-1].ids:
            samples.append(TrainingSample())
        sample = samples[-1]
        sample.ids = prompt + turn.output_ids
        for position, (logprob, weight) in enumerate(zip(turn.logprobs, weights, strict=True), len(prompt)):
            if logprob is not None:  # the others were forced in
                sample.trained.append(position)
                sample.kinds.append(kind)
                sample.versions.append(turn.policy_version)
                sample.weights.append(weight)
                sample.logprobs.append(math.nan if kind == LossKind.IMITATION else logprob)
    return samples


def computed_tokens(rows: list[TrainingSample], shared: bool) -> int:
    """How many tokens a pass over these sorted rows runs the model on."""
    if not shared:
        return len(rows) * max(len(row.ids) for row in rows)
    inputs = [row.ids[:-1] for row in rows]
    return sum(len(ids) - shared_length(ids, last) for ids, last in zip(inputs, [[], *inputs], strict=False))


def micro_batches(rows: Iterable[TrainingSample], budget: int, shared: bool) -> Iterator[MicroBatch]:
    """Sorted, rows with a common prefix are neighbours.

    A row needs its own length whatever the budget. A quarter of the budget more lets its group still share it.
    """
    batch: list[TrainingSample] = []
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


def split_across_ranks(rows: list[TrainingSample], processes: int, budget: int, shared: bool) -> list[list[MicroBatch]]:
    """Each process's micro-batches. Rows with a common prefix stay together, and the tokens come out about even."""
    ordered = sorted(rows, key=lambda row: row.ids)
    added = [
        computed_tokens([last, row], shared) - computed_tokens([last], shared) if last and shared else len(row.ids)
        for last, row in zip([None, *ordered], ordered, strict=False)
    ]
    shares: list[list[TrainingSample]] = [[] for _ in range(processes)]
    total = sum(added)
    for row, end, own in zip(ordered, itertools.accumulate(added), added, strict=True):
        shares[min(processes - 1, (end - own // 2) * processes // total)].append(row)
    return [list(micro_batches(share, budget, shared)) for share in shares]


def pad_evenly(parts: list[list[MicroBatch]], rank: int) -> list[MicroBatch]:
    """One process's micro-batches, with rows that carry no loss added.

    All must make as many passes, for the gradient's sake, and with as many rows, because TRL's loss gathers by row.
    """
    passes = list(itertools.zip_longest(*parts, fillvalue=[]))
    return [
        [*(TrainingSample([0, 0]) for _ in range(max(map(len, each)) - len(each[rank]))), *each[rank]]
        for each in passes
    ]
