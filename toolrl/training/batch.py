"""From scored episodes to a training batch, in which each token has a kind of loss and a weight."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from toolrl.algorithms.losses import LossKind
from toolrl.episode import Episode, Group, Turn

Signal = Callable[[Episode, Turn], list[tuple[LossKind, float]]]
"""A way of learning: a kind of loss and a weight for each of a turn's output tokens."""


def rl_signal(episode: Episode, turn: Turn) -> list[tuple[LossKind, float]]:
    """A guided episode was sampled with the examples and is trained without them, which only imitation may do."""
    kind = LossKind.IMITATION if episode.is_off_policy else LossKind.POLICY_GRADIENT
    from_reference = [(LossKind.IMITATION, 1.0)] * turn.given
    distilled = turn.distilled or [0.0] * len(turn.output_ids)
    return from_reference + [(kind, turn.advantage + from_teacher) for from_teacher in distilled[turn.given :]]


def sft_signal(episode: Episode, turn: Turn) -> list[tuple[LossKind, float]]:
    return [(LossKind.IMITATION, 1.0)] * len(turn.output_ids)


@dataclass
class TrainingSample:
    """One row: a context as the sampler saw it. The lists after `ids` have an entry for each token that is trained."""

    ids: list[int] = field(default_factory=list)
    trained: list[int] = field(default_factory=list)  # Positions in `ids`.
    weights: list[float] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)  # The sampler's, or NaN for an imitated token.
    kinds: list[LossKind] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)  # Of the weights that sampled it.


@dataclass(frozen=True)
class TrainingBatch:
    """All that one update learns from."""

    samples: list[TrainingSample]
    total_tokens: int
    """The step's sampled or imitated tokens, on all ranks and before any were skipped. The loss is divided by it."""
    competence: float = 1.0
    """The share of unguided episodes that call a tool or are correct, which is what too large an update would lose."""


def to_training_batch(groups: list[Group], signal: Signal, keep_zeros: bool = False) -> TrainingBatch:
    """A turn whose weights are 0 has no gradient and is skipped, unless a KL or entropy term needs to `keep_zeros`."""
    episodes = [episode for group in groups if not group.replaced for episode in group.episodes]
    scored = [episode for episode in episodes if episode.unscored is None]
    samples = [sample for each in scored for sample in episode_samples(each, signal, each.guided or not keep_zeros)]
    if not any(weight for sample in samples for weight in sample.weights):  # every group is flat
        return TrainingBatch([], 0)
    able = [bool(each.tool_calls or each.correct) for each in episodes if not each.guided] or [True]
    tokens = sum(turn.sampled_tokens for episode in episodes for turn in episode.turns)
    return TrainingBatch(samples, tokens, sum(able) / len(able))


def episode_samples(episode: Episode, signal: Signal = rl_signal, skip_zeros: bool = False) -> list[TrainingSample]:
    """A turn extends the row that its prompt does. If the context was rewritten, it starts a new row."""
    samples: list[TrainingSample] = []
    for turn in episode.turns:
        signals = signal(episode, turn)
        if not turn.sampled_tokens or (skip_zeros and not any(weight for _, weight in signals)):
            continue
        prompt = turn.unguided_prompt_ids or turn.prompt_ids
        # Not always the latest: a sub-agent's turns come between its parent's.
        sample = next((each for each in reversed(samples) if prompt[: len(each.ids)] == each.ids), None)
        if sample is None:
            samples.append(sample := TrainingSample())
        sample.ids = prompt + turn.output_ids
        for position, (logprob, (kind, weight)) in enumerate(zip(turn.logprobs, signals, strict=True), len(prompt)):
            if logprob is not None:  # the others were forced in
                sample.trained.append(position)
                sample.kinds.append(kind)
                sample.versions.append(turn.policy_version)
                sample.weights.append(weight)
                sample.logprobs.append(math.nan if kind == LossKind.IMITATION else logprob)
    return samples
