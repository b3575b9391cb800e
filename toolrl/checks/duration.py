"""An estimate of a run's time, from its tokens, the model's size and this machine's speed at matrix products."""

import math
import statistics
from collections import defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING

from toolrl.checks.audit.probes import spread
from toolrl.checks.memory import trained_parameters
from toolrl.engines.base import default_max_batch
from toolrl.envs.environment import Environment
from toolrl.envs.replay import logged_episode, names_its_calls
from toolrl.episode import Episode
from toolrl.errors import InputError
from toolrl.guidance.further import can_search_alone, further_count
from toolrl.guidance.search.tries import why_no_search
from toolrl.modeling.shape import Shape
from toolrl.recipe.schema import WarmStart
from toolrl.rollout.context import RolloutContext
from toolrl.tasks.records import LeftOut
from toolrl.training.batch import episode_samples
from toolrl.training.micro_batches import computed_tokens, inputs_of
from toolrl.training.sft_data import EXAMPLES_AN_EPOCH, logged_episodes, rows_an_update, tokenized_rows

if TYPE_CHECKING:  # it imports torch
    from toolrl.modeling.hardware import Hardware

_MEASURED = 24
_MOST_EXCHANGES = 32  # of one conversation that are measured
_START_SECONDS = 10.0
# The share of the peak that each phase reaches on a CPU, and of RL's sampled tokens that are trained.
_SAMPLING, _READING, _TRAINING, _NOT_FLAT = 0.35, 0.7, 0.58, 0.45
_FLOPS_A_WEIGHT = 450  # An update is bound by memory, and takes as long as this many for each trained weight.
_GPU_PASS_SECONDS = 0.02
_NEED_SEARCH = 0.25  # Of the tasks, over a run. It is a tenth on the quickstart, and a half on WikiSQL.
_GREEDY = 0.75  # Greedy episodes take this share of the time, as more drafted tokens are kept.
_UNTRAINED_SHARE = 0.9  # Of the cap, which a model that has not learned the task mostly runs to.


@dataclass(frozen=True)
class _Tokens:
    """An environment's mean episode."""

    shared: float  # The start of the prompt, which all tasks have.
    own: float  # The rest of the prompt.
    written: float
    results: float
    rows: float  # More than one where the history is rewritten.


def _solved(env: Environment) -> list[Episode]:
    calling = [logged_episode(env, task) for task in spread(env.train_tasks, _MEASURED) if names_its_calls(task)]
    return calling or spread(list(env.references.values()), _MEASURED) or env.examples


def _tokens(context: RolloutContext, env: Environment) -> _Tokens:
    prompts = [context.prompt_ids(env, task) for task in spread(env.train_tasks, _MEASURED)]
    shared = next((n for n, ids in enumerate(zip(*prompts, strict=False)) if len(set(ids)) > 1), len(prompts[0]))
    try:
        episodes = [context.with_tokens(env, each).turns for each in _solved(env) if each.turns]
    except InputError:
        episodes = []
    cap = context.recipe.generation.max_new_tokens
    written = [sum(len(turn.output_ids) for turn in turns) for turns in episodes] or [cap]
    whole = [len(turns[-1].prompt_ids) + len(turns[-1].output_ids) - len(turns[0].prompt_ids) for turns in episodes]
    mean, results = statistics.fmean(written), statistics.fmean(whole or written) - statistics.fmean(written)
    rows = statistics.fmean([len(episode_samples(Episode(env.tasks[0], turns=turns))) for turns in episodes] or [1])
    return _Tokens(shared, statistics.fmean(map(len, prompts)) - shared, mean, max(results, 0.0), rows)


@dataclass(frozen=True)
class Duration:
    """A run's estimate, without the tools' own time or a teacher's."""

    seconds: dict[str, float]  # By phase.
    epoch_seconds: float  # Of the warm start.

    @property
    def epochs(self) -> float:
        """How many the warm start has time for."""
        return self.seconds.get("warm start", 0.0) / self.epoch_seconds if self.epoch_seconds else 0.0


def _epoch_of_logs(context: RolloutContext, warm: WarmStart) -> tuple[float, float]:
    """The tokens and the updates that the logs take, going by a few whole conversations."""
    by_conversation: dict[str, list[Episode]] = defaultdict(list)
    for episode in logged_episodes(context, warm, LeftOut()):
        if episode.task.conversation is not None:
            by_conversation[episode.task.conversation].append(episode)
    some = [each for own in spread(list(by_conversation.values()), _MEASURED // 2) for each in own[:_MOST_EXCHANGES]]
    if not (rows := tokenized_rows(context, some, LeftOut())):
        return 0.0, 0.0
    scale = sum(map(len, by_conversation.values())) / len(some)
    together = rows_an_update(warm, len(some), len(rows))
    updates = [sorted(rows[n : n + together], key=inputs_of) for n in range(0, len(rows), together)]
    return scale * sum(computed_tokens(each, shared=True) for each in updates), scale * len(rows) / together


def _searches_further(context: RolloutContext, env: Environment, hardware: "Hardware") -> bool:
    guidance = context.recipe.train.guidance
    is_on = guidance and guidance.search and not hardware.is_cuda and why_no_search(env) is None
    return bool(is_on) and can_search_alone(context, env)


def estimate_duration(context: RolloutContext, hardware: "Hardware") -> Duration:
    recipe, shape = context.recipe, Shape.of(context.source.config)
    train, peak, cap = recipe.train, hardware.usable_flops(), recipe.generation.max_new_tokens
    forward = 2 * shape.parameters / peak  # for a token
    update = _FLOPS_A_WEIGHT * trained_parameters(recipe, shape) / peak
    backward = forward * (2 if recipe.model.lora else 3) / _TRAINING
    batch = recipe.generation.max_batch or default_max_batch(hardware.is_cuda)

    def sampling(tokens: _Tokens, tasks: float, episodes: float, written: float) -> float:
        read = tokens.shared + tasks * tokens.own + episodes * tokens.results
        passes = math.ceil(episodes / batch) * written * _GPU_PASS_SECONDS * hardware.is_cuda
        return forward * (read / _READING + episodes * written / _SAMPLING) + passes

    share, epochs = recipe.warm_start_limits
    seconds = dict.fromkeys(("evaluation", "warm start", "RL"), 0.0)
    log_tokens, log_updates = _epoch_of_logs(context, recipe.warm_start) if recipe.warm_start else (0.0, 0.0)
    epoch_seconds = log_tokens * backward + log_updates * update
    for env in context.envs:
        tokens, weight = _tokens(context, env), env.spec.weight / sum(each.spec.weight for each in context.envs)
        tasks = min(len(env.eval_tasks), recipe.eval.tasks)
        # A model that has a call format of its own uses it from the start.
        untrained = tokens.written if context.chat.is_native else max(tokens.written, _UNTRAINED_SHARE * cap)
        for written in (untrained, *[tokens.written] * (bool(recipe.warm_start) + (train.steps != 0))):
            seconds["evaluation"] += sampling(tokens, tasks, tasks * recipe.eval.samples, written) * _GREEDY
        if warm := recipe.warm_start:
            rows = sum(
                bool(task.reference) or (names_its_calls(task) and not task.conversation) for task in env.train_tasks
            )
            rows += min(warm.teacher.tasks, len(env.train_tasks)) * warm.teacher.samples if warm.teacher else 0
            rows += EXAMPLES_AN_EPOCH // len(context.envs) * recipe.imitates_examples
            row = backward * (tokens.rows * (tokens.own + tokens.results) + tokens.written)
            row += tokens.rows * (update + backward * tokens.shared) / warm.batch_size
            epoch_seconds += (rows or len(env.train_tasks) * (not log_tokens)) * row
        groups = weight * train.tasks_per_step
        episodes, trained = groups * train.group_size, groups * train.group_size * (tokens.written + tokens.results)
        step = sampling(tokens, groups, episodes, tokens.written)
        step += backward * (tokens.shared + _NOT_FLAT * (groups * tokens.own + trained)) + weight * 3 * update
        if not warm and _searches_further(context, env, hardware):
            further = further_count(round(_NEED_SEARCH * groups), recent_yield=1.0)
            step += further * backward * (tokens.own + tokens.written + tokens.results)
            step += further / groups * (backward * tokens.shared + update)
        every = recipe.steps_between_validations(sum(len(each.validation_tasks) for each in context.envs))
        validations = math.ceil(train.most_steps / every) + 1 + bool(warm) if every else 0
        count = len(env.validation_tasks)
        seconds["RL"] += train.most_steps * step + validations * sampling(tokens, count, count, tokens.written)
    seconds["warm start"] = epoch_seconds and epoch_seconds * (epochs or math.inf)
    if train.minutes:
        seconds["warm start"] = min(seconds["warm start"], 60 * train.minutes * share)
        seconds["RL"] = min(seconds["RL"], 60 * train.minutes - seconds["warm start"])
    by_phase = {"start": _START_SECONDS} | {phase: value for phase, value in seconds.items() if value}
    return Duration(by_phase, epoch_seconds)
