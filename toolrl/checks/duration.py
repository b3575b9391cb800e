"""An estimate of a run's time, from its tokens, the model's size and this machine's speed at matrix products."""

import math
import statistics
from dataclasses import dataclass
from typing import TYPE_CHECKING

from toolrl.checks.audit.probes import spread
from toolrl.checks.memory import trained_parameters
from toolrl.engines.base import default_max_batch
from toolrl.envs.environment import Environment
from toolrl.envs.replay import logged_episode, names_its_calls
from toolrl.episode import Episode
from toolrl.errors import InputError
from toolrl.modeling.shape import Shape
from toolrl.rollout.context import RolloutContext
from toolrl.training.batch import episode_samples
from toolrl.training.sft_data import EXAMPLES_AN_EPOCH

if TYPE_CHECKING:  # it imports torch
    from toolrl.modeling.hardware import Hardware

_MEASURED = 24
_START_SECONDS = 10.0
# The share of the peak that each phase reaches on a CPU, and of RL's sampled tokens that are trained.
_SAMPLING, _READING, _TRAINING, _NOT_FLAT = 0.35, 0.7, 0.58, 0.45
_FLOPS_A_WEIGHT = 450  # An update is bound by memory, and takes as long as this many for each trained weight.
_GPU_PASS_SECONDS = 0.02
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


def estimate_seconds(context: RolloutContext, hardware: "Hardware") -> dict[str, float]:
    """By phase, without the tools' own time or a teacher's."""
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
    for env in context.envs:
        tokens, weight = _tokens(context, env), env.spec.weight / sum(each.spec.weight for each in context.envs)
        tasks = min(len(env.eval_tasks), recipe.eval.tasks)
        # A model that has a call format of its own uses it from the start.
        untrained = tokens.written if context.chat.is_native else max(tokens.written, _UNTRAINED_SHARE * cap)
        for written in (untrained, *[tokens.written] * (bool(recipe.warm_start) + (train.steps != 0))):
            seconds["evaluation"] += sampling(tokens, tasks, tasks * recipe.eval.samples, written) * _GREEDY
        if warm := recipe.warm_start:
            rows = sum(bool(task.reference) or names_its_calls(task) for task in env.train_tasks)
            rows += min(warm.teacher.tasks, len(env.train_tasks)) * warm.teacher.samples if warm.teacher else 0
            rows += EXAMPLES_AN_EPOCH // len(context.envs) * recipe.imitates_examples
            row = backward * (tokens.rows * (tokens.own + tokens.results) + tokens.written)
            row += tokens.rows * (update + backward * tokens.shared) / warm.batch_size
            seconds["warm start"] += (rows or len(env.train_tasks)) * row * (epochs or math.inf)
        groups = weight * train.tasks_per_step
        episodes, trained = groups * train.group_size, groups * train.group_size * (tokens.written + tokens.results)
        step = sampling(tokens, groups, episodes, tokens.written)
        step += backward * (tokens.shared + _NOT_FLAT * (groups * tokens.own + trained)) + weight * 3 * update
        every = recipe.steps_between_validations(sum(len(each.validation_tasks) for each in context.envs))
        validations = math.ceil(train.most_steps / every) + 1 + bool(warm) if every else 0
        count = len(env.validation_tasks)
        seconds["RL"] += train.most_steps * step + validations * sampling(tokens, count, count, tokens.written)
    if train.minutes:
        seconds["warm start"] = min(seconds["warm start"], 60 * train.minutes * share)
        seconds["RL"] = min(seconds["RL"], 60 * train.minutes - seconds["warm start"])
    return {"start": _START_SECONDS} | {phase: value for phase, value in seconds.items() if value}
