"""From scored episodes to a training batch, in which each token has a kind of loss and a weight."""

import math
from dataclasses import dataclass, field
from statistics import fmean

from toolrl.algorithms.losses import LossKind
from toolrl.episode import Episode, Group, Origin, Turn


def token_losses(episode: Episode, turn: Turn) -> list[tuple[LossKind, float]]:
    """A kind of loss and a weight for each of a turn's output tokens, by the episode's origin.

    A guided episode is trained without its help. That is not how it was sampled, so it can take no policy gradient.
    """
    count = len(turn.output_ids)
    match episode.origin:
        case Origin.POLICY:
            from_teacher = turn.distilled or [0.0] * count
            return [(LossKind.POLICY_GRADIENT, turn.advantage + each) for each in from_teacher]
        case Origin.GUIDED:  # the weight is 0 unless `mark_imitated` chose this episode
            return [(LossKind.IMITATION, turn.advantage)] * count
        case Origin.DEMONSTRATION:
            return [(LossKind.IMITATION, float(each)) for each in turn.emphasis or [1] * count]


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
    """What the loss is divided by: on all ranks, the model's own tokens, skipped or not, and the imitated ones."""
    competence: float = 1.0
    """The share of unguided episodes that call a tool or are correct, which is what too large an update would lose."""
    imitation: float = 0.0
    """From 0 to 1: how much of imitation's higher learning rate an RL step may take.

    It is the geometric mean of two shares of its tasks: those that the model failed, and those with an episode to
    imitate. So the rate fades as the model learns, and is lower where there is little to go on.
    """


def to_training_batch(groups: list[Group], keep_zeros: bool = False) -> TrainingBatch:
    """The rows of all scored episodes, but for groups that were replaced.

    A turn whose weights are 0 has no gradient and is skipped, unless a KL or entropy term needs to `keep_zeros`.
    """
    groups = [group for group in groups if not group.replaced]
    episodes = [episode for group in groups for episode in group.episodes]
    scored = [episode for episode in episodes if episode.unscored is None]
    samples = [row for each in scored for row in episode_samples(each, skip_zeros=each.guided or not keep_zeros)]
    if not any(weight for sample in samples for weight in sample.weights):  # every group is flat
        return TrainingBatch([], 0)
    tokens = sum(_size(turn) for each in episodes for turn in each.turns if turn.advantage or not each.guided)
    if not (tasks := [own for group in groups if (own := group.of(Origin.POLICY))]):
        return TrainingBatch(samples, tokens)
    competence = fmean(bool(each.tool_calls or each.correct) for own in tasks for each in own)
    failed = sum(not any(each.is_success for each in own) for own in tasks)
    imitated = sum(group.is_imitated or bool(group.of(Origin.DEMONSTRATION)) for group in groups)
    return TrainingBatch(samples, tokens, competence, math.sqrt(failed * min(imitated, failed)) / len(tasks))


def _size(turn: Turn) -> int:
    """A token counts as often as it is emphasised, so that the loss stays a mean."""
    pairs = zip(turn.emphasis, turn.logprobs, strict=False)
    return turn.sampled_tokens + sum(each - 1 for each, logprob in pairs if logprob is not None)


def episode_samples(episode: Episode, skip_zeros: bool = False) -> list[TrainingSample]:
    """A turn extends the row that its prompt does. If the context was rewritten, it starts a new row."""
    samples: list[TrainingSample] = []
    for turn in episode.turns:
        signals = token_losses(episode, turn)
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
