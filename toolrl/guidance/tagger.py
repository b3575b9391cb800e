"""Chooses all of a call's copied arguments together, as spans of the context that don't overlap.

It is a semi-Markov CRF. Chosen one by one, arguments compete for the same words and leave others unexplained, so a
call with four of them is too far down the list for a search to reach.
"""

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from toolrl.guidance.schemas import Schema
from toolrl.guidance.spans import Context, Span

Weights = dict[str, list[float]]
"""By feature: its weight, and the sum of its squared gradients (AdaGrad)."""
_RATE = 0.15
_SPANS_OFFERED = 30
_RIVALS = 8  # the best few taggings stand in for all of them
_COST_OF_A_PIECE = 0.2  # before any evidence
_FOR_A_REQUIRED_ONE = 20.0  # so that taggings which lack one never fill the beam
_WIDTHS = (64, 512, 4096)  # most searches end within the first
_MOST_WEIGHTS = 60_000
_UNSEEN = (0.0,)


class Tag(NamedTuple):
    """One argument, and the span that it is copied from."""

    name: str
    span: Span


Tagging = tuple[float, tuple[Tag, ...]]


class Tagger:
    """One environment's weights. Arguments of one name share theirs across tools."""

    def __init__(self, weights: Weights) -> None:
        self.weights = weights

    def ranked(self, tool: str, arguments: Schema, context: Context) -> Iterator[Tagging]:
        """Ways to tag the context, the likeliest first, each with its cost in nats. Tags come in the text's order."""
        names = list(arguments.members)
        costs = self._costs(tool, arguments, context)
        best = [cost for cost, _ in itertools.islice(_beam(costs, names, context.length, _WIDTHS[0]), _RIVALS)]
        normaliser = math.log(sum(math.exp(best[0] - cost) for cost in best)) - best[0]
        given: set[tuple[tuple[str, int, int], ...]] = set()
        dearest = 0.0  # A wider beam may find a cheaper one late.
        for width in _WIDTHS:
            for cost, tags in _beam(costs, names, context.length, width):
                if (key := tuple((tag.name, tag.span.start, tag.span.end) for tag in tags)) not in given:
                    given.add(key)
                    yield (dearest := max(dearest, cost + normaliser)), tags

    def learn(self, tool: str, arguments: Schema, right: list[Tag], context: Context) -> None:
        """One step of gradient ascent on the log-probability of the right tagging."""
        gradient: dict[str, float] = defaultdict(float)
        for feature in (each for tag in right for each in self._features(tool, tag)):
            gradient[feature] += 1
        for cost, tags in itertools.islice(self.ranked(tool, arguments, context), _RIVALS):
            for feature in (each for tag in tags for each in self._features(tool, tag)):
                gradient[feature] -= math.exp(-cost)
        for feature, slope in gradient.items():
            if abs(slope) > 0.01:
                weight, squares = self.weights.get(feature, (0.0, 0.0))
                squares += slope**2
                self.weights[feature] = [weight + _RATE * slope / math.sqrt(1 + squares), squares]
        if len(self.weights) > _MOST_WEIGHTS:  # so that a checkpoint doesn't grow with the run
            for small in sorted(self.weights, key=lambda each: abs(self.weights[each][0]))[: _MOST_WEIGHTS // 4]:
                del self.weights[small]

    def _features(self, tool: str, tag: Tag) -> list[str]:
        return [*self._of_any_argument(tool, tag.span), *_of_argument(tool, tag)]

    def _of_any_argument(self, tool: str, span: Span) -> list[str]:
        """These learn which words are seldom left out of a call."""
        return [
            *span.features,
            *(each for word in span.words for each in ("word", f"has {word}", f"{tool} has {word}")),
        ]

    def _score(self, features: list[str]) -> float:
        weight = self.weights.get
        return sum([weight(each, _UNSEEN)[0] for each in features])

    def _costs(self, tool: str, arguments: Schema, context: Context) -> list[tuple[float, Tag]]:
        """Of each argument's likeliest spans."""
        spans = context.spans
        shared = [_COST_OF_A_PIECE * len(each.words) - self._score(self._of_any_argument(tool, each)) for each in spans]
        found = []
        for name, member in arguments.members.items():
            read = member.fitting().read
            pay = _FOR_A_REQUIRED_ONE * (name in arguments.required)
            tags = [
                (cost, Tag(name, span)) for cost, span in zip(shared, spans, strict=True) if read(span.text) is not None
            ]
            own = [(cost - pay - self._score(_of_argument(tool, tag)), tag) for cost, tag in tags]
            found += heapq.nsmallest(_SPANS_OFFERED, own, key=lambda pair: pair[0])
        return found


def _of_argument(tool: str, tag: Tag) -> list[str]:
    own = (tool, "", *tag.span.features, *(f"has {word}" for word in tag.span.words))
    return [f"{tag.name}: {each}" for each in own]


def _beam(costs: list[tuple[float, Tag]], names: list[str], length: int, width: int) -> Iterator[Tagging]:
    """Beam search from left to right, in which no argument comes twice. The cheapest come first."""
    ending: list[list[int]] = [[] for _ in range(length + 1)]
    for number, (_, tag) in enumerate(costs):
        ending[tag.span.end].append(number)
    # By position: each tagging's cost so far, and by argument its place in `costs`, or -1.
    beams = [(np.zeros(1), np.full((1, len(names)), -1, np.int16))]
    for end in range(1, length + 1):
        parts = [beams[-1]]  # this piece is left out
        for number in ending[end]:
            cost, tag = costs[number]
            totals, chosen = beams[tag.span.start]
            column = names.index(tag.name)
            is_free = chosen[:, column] < 0
            parts.append((totals[is_free] + cost, chosen[is_free]))
            parts[-1][1][:, column] = number
        totals, chosen = map(np.concatenate, zip(*parts, strict=True))
        best = np.argsort(totals, kind="stable")[:width]
        beams.append((totals[best], chosen[best]))
    for total, row in zip(*beams[-1], strict=True):
        tags = (costs[number][1] for number in row.tolist() if number >= 0)
        yield float(total), tuple(sorted(tags, key=lambda tag: tag.span.start))
