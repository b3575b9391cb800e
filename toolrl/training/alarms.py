"""Signs, in a run's metrics, that it is learning the wrong thing or nothing. Each goes off once."""

import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from toolrl.algorithms.step_size import MAX_KL
from toolrl.episode import Episode, Group, Origin
from toolrl.evaluation.diagnosis import why_flat, why_no_success
from toolrl.findings import Finding
from toolrl.rollout.context import RolloutContext
from toolrl.runs.best import Choice, Line, highest, score, standard_error

_SHORT = 5
_LONG = 10
_CLEAR = 4.0
"""Standard errors by which two spans of steps must differ."""
_CLEAR_SHARE = 3.0
"""Likewise for a share of episodes, whose error is known."""
_LEAST_PAIRS = 30
_MOSTLY = 0.8
_SHOWN = 3


@dataclass(frozen=True)
class History:
    """What an alarm may look at."""

    context: RolloutContext
    steps: list[Line]
    validations: list[Line]
    groups: list[Group]  # The latest step's.

    @property
    def step(self) -> int:
        return self.steps[-1]["step"]

    def series(self, name: str) -> list[float]:
        return [line.get(name) or 0.0 for line in self.steps]

    def lately(self, name: str, steps: int = _SHORT) -> float:
        return statistics.fmean(self.series(name)[-steps:])

    def worst(self, by: Callable[[Episode], Any]) -> list[Line]:
        episodes = [episode for group in self.groups for episode in group.episodes]
        return [each.to_json() for each in sorted(episodes, key=lambda e: (not e.guided, by(e)), reverse=True)[:_SHOWN]]


def _ordered_pairs(group: Group) -> Iterator[tuple[str, bool, Episode, Episode]]:
    """Each two episodes that two rewards both tell apart, and whether those rewards disagree on the better."""
    scored = [(episode, episode.paid) for episode in group.episodes if episode.unscored is None]
    for (one, its), (other, theirs) in itertools.combinations(scored, 2):
        gaps = {name: gap for name in sorted(its) if abs(gap := its[name] - theirs.get(name, 0.0)) > 1e-9}
        for a, b in itertools.combinations(gaps, 2):
            yield f"{a}|{b}", gaps[a] * gaps[b] < 0, one, other


def agreement_metrics(groups: list[Group]) -> dict[str, float]:
    counts: dict[str, float] = defaultdict(int)
    for names, opposed, _, _ in itertools.chain.from_iterable(map(_ordered_pairs, groups)):
        counts[f"pairs/{names}"] += 1
        counts[f"opposed/{names}"] += opposed
    for group in groups:
        scored = [episode for episode in group.of(Origin.POLICY) if episode.unscored is None]
        for right, wrong in itertools.permutations(scored, 2):
            if right.is_success and not wrong.correct and any(right.paid):
                counts["checked_pairs"] += 1
                counts["right_preferred"] += right.total_reward > wrong.total_reward
    return dict(counts)


def _rise(earlier: list[float], later: list[float]) -> tuple[float, bool]:
    """The change in the mean, and whether it is clearly upward."""
    change = statistics.fmean(later) - statistics.fmean(earlier)
    squares = sum(statistics.pvariance(each) * len(each) for each in (earlier, later))
    error = math.sqrt(squares / (len(earlier) + len(later) - 2) * (1 / len(earlier) + 1 / len(later)))
    return change, change > _CLEAR * error + 1e-9


def _held_out_gain(history: History, since: int) -> tuple[float, float] | None:
    """The change in validation accuracy since a step, and the most that chance could be hiding."""
    earlier = [line for line in history.validations if line["step"] <= since]
    if not earlier or history.validations[-1]["step"] <= history.step - _SHORT:
        return None
    old, new = (line["metrics"]["accuracy"] for line in (earlier[-1], history.validations[-1]))
    return new["mean"] - old["mean"], math.hypot(new["high"] - new["mean"], old["mean"] - old["low"])


def _reward_without_accuracy(history: History) -> Finding | None:
    count = len(history.steps)
    # An easy hack is learned within three steps, and then only the first two show where the reward began.
    spans = slice(0, 2), slice(0, _SHORT), slice(max(count - 2 * _LONG, 0), count - _LONG)
    for span in spans if count >= _SHORT + _LONG else ():
        rises = {
            name: _rise(history.series(name)[span], history.series(name)[-_LONG:])
            for name in ("reward", "accuracy", *(key for key in history.steps[-1] if key.startswith("reward/")))
        }
        (paid, clearly) = rises.pop("reward")
        (gained, surely) = rises.pop("accuracy")
        held_out = _held_out_gain(history, history.steps[span][0]["step"] - 1)
        if gained < (0.02 if surely else 0.05):
            stalled = held_out is None or held_out[0] < 0.05
            which = "accuracy"
        else:
            stalled = held_out is not None and sum(held_out) < gained / 2
            which = "validation accuracy"
        if clearly and stalled and history.lately("accuracy", _LONG) < 0.9 + (which != "accuracy"):
            rising = [name.removeprefix("reward/") for name, (_, clear) in rises.items() if clear]
            message = (
                f"Since step {history.steps[span][-1]['step']} the reward has risen by {paid:.2g}, and {which} has "
                "not. Rising: "
                f"{', '.join(rising) or 'the total'}. The model may be collecting that without solving the task, or "
                "learning its tasks by heart. See what these episodes are paid for, and run `toolrl rollout --dry-run`."
            )
            shown = history.worst(lambda episode: (not episode.correct, episode.total_reward))
            return Finding("reward_without_accuracy", "warning", message, rewards=rising, episodes=shown)
    return None


def _reward_conflict(history: History) -> Finding | None:
    for names, opposed, one, other in itertools.chain.from_iterable(map(_ordered_pairs, history.groups)):
        pairs, against = (sum(history.series(f"{kind}/{names}")[-_LONG:]) for kind in ("pairs", "opposed"))
        steps = sum(map(bool, history.series(f"opposed/{names}")[-_LONG:]))
        if opposed and pairs >= _LEAST_PAIRS and steps >= _SHORT and against >= _MOSTLY * pairs:
            rewards = names.split("|")
            message = (
                f"{' and '.join(rewards)} rank the same episodes in opposite orders, in {against / pairs:.0%} of "
                f"{pairs:.0f} pairs. If one must come first, give it `role: constraint`. If not, check the weights."
            )
            return Finding("reward_conflict", "warning", message, None, rewards, [one.to_json(), other.to_json()])
    return None


def _clear_change(history: History, name: str, rising: bool) -> tuple[float, float] | None:
    """The furthest that a share was, in a few earlier steps, from where it is now, if that can't be chance."""
    values = history.series(name)
    recent = 1 if history.step == history.context.recipe.train.most_steps else 2
    earlier = values[:-recent]
    now = statistics.fmean(values[-recent:])
    train = history.context.recipe.train
    draws = train.tasks_per_step * math.sqrt(train.group_size)  # a task's episodes are alike, but not the same

    def is_clear(span: list[float]) -> bool:
        pooled = (sum(span) + now * recent) / (len(span) + recent)
        error = math.sqrt(max(0.0, pooled * (1 - pooled)) * (1 / len(span) + 1 / recent) / draws)
        return (now - statistics.fmean(span)) * (1 if rising else -1) > _CLEAR_SHARE * error + 1e-9

    # The first spans are shorter, as one update can be enough for a collapse.
    spans = (earlier[max(0, end - 3) : end] for end in range(1, len(earlier) + 1))
    found = [statistics.fmean(span) for span in spans if is_clear(span)]
    return (min(found) if rising else max(found), now) if found else None


def _calls_collapse(history: History) -> Finding | None:
    peak, now = _clear_change(history, "call_rate", rising=False) or (0.0, 0.0)
    if peak < 0.4 or now > peak / 4:
        return None
    message = (
        f"Calls have collapsed, from {peak:.0%} of episodes to {now:.0%}. Look for a cost or penalty that a call "
        "risks and no call avoids, or lower `train.learning_rate`."
    )
    return Finding("calls_collapse", "warning", message, episodes=history.worst(lambda e: not e.tool_calls))


def _cut_offs_rise(history: History) -> Finding | None:
    least, now = _clear_change(history, "cut_off_rate", rising=True) or (0.0, 0.0)
    if now < 0.7 or now - least < 0.4:
        return None
    message = (
        f"Replies have grown: {now:.0%} of episodes are cut off, and {least:.0%} were. Look for a reward or a teacher "
        "that favours length, or add `no_answer`. If the task needs the room, raise `generation.max_new_tokens`."
    )
    shown = history.worst(lambda episode: any(turn.cut_off for turn in episode.turns))
    return Finding("cut_offs_rise", "warning", message, episodes=shown)


def _accuracy_collapse(history: History) -> Finding | None:
    if not history.validations or (now := history.validations[-1])["step"] != history.step:
        return None
    top = highest(history.validations)
    if score(now) > score(top) * 2 / 3 or score(top) - score(now) <= 2.5 * standard_error(now, top):
        return None
    message = (
        f"Validation has collapsed, from {score(top):.0%} for {Choice.of(top)} to {score(now):.0%}. The run keeps the "
        "better model. Lower the learning rate, and see what these episodes are paid for."
    )
    shown = history.worst(lambda episode: (not episode.correct, episode.total_reward))
    return Finding("accuracy_collapse", "warning", message, episodes=shown)


def _reward_ignores_check(history: History) -> Finding | None:
    pairs, preferred = (sum(history.series(name)[-_LONG:]) for name in ("checked_pairs", "right_preferred"))
    if pairs < _LEAST_PAIRS or preferred > 0.65 * pairs:
        return None
    message = (
        f"A right episode earns more than a wrong one of its task in only {preferred / pairs:.0%} of {pairs:.0f} "
        "pairs, so the reward says little about the check. Pay for what `env.check` calls correct."
    )
    shown = history.worst(lambda episode: (not episode.correct, episode.total_reward))
    return Finding("reward_ignores_check", "warning", message, episodes=shown)


def _update_too_large(history: History) -> Finding | None:
    """An update moved the policy far, and soon over half of its calls or right answers were gone."""
    now = history.steps[-1]
    for then in history.steps[-3:-1] if history.context.recipe.train.learning_rate != "auto" else ():
        lost = [name for name in ("call_rate", "accuracy") if 2 * (now.get(name) or 0) + 0.4 < (then.get(name) or 0)]
        if lost and (kl := then.get("update_kl") or 0) > MAX_KL:
            message = (
                f"The update of step {then['step']} moved the policy by a KL of {kl:.2g} a token, and `{lost[0]}` has "
                f"fallen from {then[lost[0]]:.0%} to {now.get(lost[0]) or 0:.0%}. `train.learning_rate` "
                f"({then['learning_rate']:g}) is too high for this model. Start again with `auto`, or a lower one."
            )
            return Finding("update_too_large", "warning", message, episodes=history.worst(lambda e: not e.tool_calls))
    return None


def _calls_run_away(history: History) -> Finding | None:
    if len(history.steps) < _SHORT + _LONG:
        return None
    at_first = max(statistics.fmean(history.series("calls")[:_SHORT]), 1.0)
    calls = history.lately("calls")
    out_of_turns = history.lately("out_of_turns_rate", _LONG)
    more_right = history.lately("accuracy") > statistics.fmean(history.series("accuracy")[:_SHORT]) + 0.1
    if more_right or not (calls >= 3 * at_first or (out_of_turns >= _MOSTLY and calls >= 1.5 * at_first)):
        return None
    message = (
        f"Episodes now make {calls:.1f} calls, {out_of_turns:.0%} run out of turns, and no more are right. "
        "Pay a turn reward `once`, or add `no_answer` or `call_cost`."
    )
    return Finding("calls_run_away", "warning", message, episodes=history.worst(lambda e: len(e.tool_calls)))


def _entropy_collapse(history: History) -> Finding | None:
    """A model that is always right has every reason to be sure."""
    first = history.series("sampled_entropy")[0]
    now = history.lately("sampled_entropy")
    stuck = history.lately("accuracy") < 0.5 and history.lately("flat_share") >= _MOSTLY
    if len(history.steps) <= _SHORT or not stuck or now > min(0.05, first / 4):
        return None
    message = (
        f"Entropy has fallen from {first:.2g} to {now:.2g} a token while most episodes are wrong, so the model has "
        "stopped trying anything else. Lower `train.learning_rate`, or set `train.trl.entropy_coef`."
    )
    return Finding("entropy_collapse", "warning", message, episodes=history.worst(lambda e: not e.correct))


def _flat_groups(history: History) -> Finding | None:
    span = min(_SHORT, history.context.recipe.train.most_steps)
    if len(history.steps) < span or history.lately("flat_share", span) < 1:
        return None
    why = why_flat([episode.to_json() for group in history.groups for episode in group.episodes], history.context)
    message = f"Every group has been flat for {f'{span} steps' if span > 1 else 'this step'}. {why}"
    if history.lately("accuracy", span) > 0.5:
        return Finding("tasks_learned", "info", message)
    return Finding("flat_groups", "warning", message, episodes=history.worst(lambda e: 0))


def _no_success(history: History) -> Finding | None:
    """No task of the run's first steps was solved, even with help."""
    span = min(_SHORT, history.context.recipe.train.most_steps)
    solved = history.series("solved_alone_share") + history.series("solved_with_help_share")
    if history.step != span or any(solved) or "solved_alone_share" not in history.steps[0]:
        return None
    tasks = round(sum(history.series("groups")))
    how = "even with help" if history.context.recipe.train.guidance else "and `train.guidance` is off"
    advice = why_no_success([each.to_json() for group in history.groups for each in group.episodes], history.context)
    message = f"None of the first {tasks} tasks has had a success, {how}. {advice}"
    return Finding("no_success", "warning", message, episodes=history.worst(lambda episode: episode.total_reward))


def _sampler_drift(history: History) -> Finding | None:
    limit = history.context.recipe.train.gap_limit
    if len(history.steps) < 3 or (gap := min(history.series("logprob_gap")[-3:])) <= limit / 3:
        return None
    message = (
        f"For three steps the sampler and the trainer have differed by over {gap:.2g} a token, and training stops at "
        f"{limit:g}. Try `model.dtype: float32`, or a lower `train.max_staleness` or `train.learning_rate`."
    )
    shown = history.worst(lambda episode: sum(turn.sampled_tokens for turn in episode.turns))
    return Finding("sampler_drift", "warning", message, episodes=shown)


_ALARMS = (
    *(_reward_without_accuracy, _reward_conflict, _calls_collapse, _calls_run_away),
    *(_update_too_large, _entropy_collapse, _flat_groups, _no_success, _sampler_drift),
    *(_cut_offs_rise, _accuracy_collapse, _reward_ignores_check),
)


def new_alarms(history: History, raised: set[str]) -> list[Finding]:
    found = (alarm(history) for alarm in _ALARMS)
    return [
        replace(finding, message=f"At step {history.step}: {finding.message}")
        for finding in found
        if finding and finding.code not in raised
    ]
