"""Cuts a batch into passes that fit in memory, so that each distinct token is still computed only once."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

from toolrl.modeling.prefix_tree import shared_length
from toolrl.training.batch import TrainingSample

MicroBatch = list[TrainingSample]
# A pass of its own is not worth a prefix whose repeats would add less than this, in tokens and as a share.
_FEW_TOKENS = 48
_SMALL_SHARE = 0.02


@dataclass
class Plan:
    """A prefix that is computed once, and what goes on from it. At the root the prefix is empty."""

    prefix: list[int] = field(default_factory=list)
    children: list["Plan"] = field(default_factory=list)
    micro_batches: list[MicroBatch] = field(default_factory=list)

    def all_micro_batches(self) -> Iterator[MicroBatch]:
        """In the order in which they run."""
        for child in self.children:
            yield from child.all_micro_batches()
        yield from self.micro_batches

    def tokens(self, shared: bool, known: int = 0) -> int:
        """How many the model runs on, after the `known` of the plan above."""
        length = len(self.prefix)
        below = sum(child.tokens(shared, length) for child in self.children)
        return length - known + below + sum(computed_tokens(rows, shared) - length for rows in self.micro_batches)


def inputs_of(row: TrainingSample) -> list[int]:
    """Nothing is predicted from the last token. Sorted by this, rows with a common prefix are neighbours."""
    return row.ids[:-1]


def _added_tokens(rows: list[TrainingSample]) -> list[int]:
    inputs = list(map(inputs_of, rows))
    return [len(ids) - shared_length(ids, last) for ids, last in zip(inputs, [[], *inputs], strict=False)]


def computed_tokens(rows: list[TrainingSample], shared: bool) -> int:
    """How many tokens one pass over these sorted rows runs the model on."""
    return sum(_added_tokens(rows)) if shared else len(rows) * max(len(row.ids) for row in rows)


def _place(rows: list[TrainingSample], plan: Plan, budget: int) -> None:
    """Add a subtree to the plan: whole if it fits a micro-batch, and else branch by branch, below its common prefix."""
    size = computed_tokens(rows, True) - len(plan.prefix)
    first = inputs_of(rows[0])
    last = inputs_of(rows[-1])
    if size <= budget or first == last:  # a row needs its own length, whatever the budget
        if plan.micro_batches and computed_tokens(plan.micro_batches[-1] + rows, True) - len(plan.prefix) <= budget:
            plan.micro_batches[-1] += rows
        else:
            plan.micro_batches.append(rows)
        return
    fork = shared_length(first, last)
    length = min(fork, len(first) - 1)  # each row keeps a token for its own pass
    if (length - len(plan.prefix)) * min(size // budget, len(rows) - 1) > min(_FEW_TOKENS, _SMALL_SHARE * size):
        plan.children.append(plan := Plan(first[:length]))
    for _, branch in itertools.groupby(rows, lambda row: inputs_of(row)[fork : fork + 1]):
        _place(list(branch), plan, budget)


def plan_passes(rows: list[TrainingSample], budget: int, shared: bool) -> Plan:
    """`budget` is a micro-batch's tokens. Without `shared` prefixes, rows of like length are padded together."""
    plan = Plan()
    if shared and rows:
        _place(sorted(rows, key=inputs_of), plan, budget)
    for row in () if shared else sorted(rows, key=lambda row: len(row.ids)):
        if not plan.micro_batches or (len(plan.micro_batches[-1]) + 1) * len(row.ids) > budget:
            plan.micro_batches.append([])
        plan.micro_batches[-1].append(row)
    return plan


def split_across_ranks(rows: list[TrainingSample], ranks: int, budget: int, shared: bool) -> list[Plan]:
    """Each rank's plan. Rows with a common prefix stay together, and the tokens come out about even."""
    ordered = sorted(rows, key=inputs_of)
    added = _added_tokens(ordered) if shared else [len(row.ids) for row in ordered]
    shares: list[list[TrainingSample]] = [[] for _ in range(ranks)]
    total = sum(added)
    for row, end, own in zip(ordered, itertools.accumulate(added), added, strict=True):
        shares[min(ranks - 1, (end - own // 2) * ranks // total)].append(row)
    return [plan_passes(share, budget, shared) for share in shares]


def pad_evenly(plans: list[Plan | None], rank: int, above: list[int] | None = None) -> Plan:
    """One rank's plan, with passes and rows that carry no loss added.

    All ranks must make the same sequence of passes, for DDP and FSDP, and with as many rows, as TRL gathers by row.
    """
    known = [plan or Plan([*(above or ()), 0]) for plan in plans]
    prefix = known[rank].prefix
    padded = []
    children = itertools.zip_longest(*(plan.children for plan in known))
    for each in itertools.zip_longest(*(plan.micro_batches for plan in known), fillvalue=[]):
        padded.append([*each[rank], *[TrainingSample([*prefix, 0, 0])] * (max(map(len, each)) - len(each[rank]))])
    if above is None and len(plans) > 1 and not padded and any(plan.children for plan in known):
        padded.append([TrainingSample([0, 0])])  # DDP sums the gradients in a last pass that goes forward and back
    return Plan(prefix, [pad_evenly(list(each), rank, prefix) for each in children], padded)
