"""Fits a model's confidence on the tasks that its run set aside, and measures what it would keep."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from toolrl.envs.environment import Environment
from toolrl.episode import Episode, Task, ToolSchema, Turn
from toolrl.evaluation.confidence import (
    FEWEST_TASKS,
    Calibration,
    Gate,
    features,
    fit_weights,
    is_sound,
    signature,
)
from toolrl.evaluation.hashes import files_digest
from toolrl.evaluation.metrics import share_interval
from toolrl.evaluation.novelty import Array, Novelty, novelty_when_unseen
from toolrl.evaluation.trade import is_right, trade_curve
from toolrl.modeling.source import weight_files
from toolrl.rollout.engine_policy import EngineSampler
from toolrl.rollout.policies import RolloutRequest
from toolrl.rollout.runner import RolloutRunner
from toolrl.runs.observer import Observer
from toolrl.tasks.split import wording

_FAMILIAR_SHARE = 0.97  # of the model's own tasks, which counts as familiar


def _requests_in(episode: Episode) -> Iterator[list[int]]:
    """The prompt of each turn that answers the user."""
    said = episode.opening
    for turn in episode.turns:
        said = turn.request.messages if turn.request else said
        if said and said[-1]["role"] == "user":
            yield turn.prompt_ids
        said = turn.observations


def _states(sampler: EngineSampler, episodes: list[Episode]) -> tuple[Array, list[int]]:
    """Of all their requests, and for each the number of its episode."""
    found = [(n, prompt) for n, each in enumerate(episodes) for prompt in _requests_in(each)]
    states = sampler.engine.final_states([prompt for _, prompt in found]) if found else np.zeros((0, 1))
    return states.astype(float), [number for number, _ in found]


def _logprobs(turn: Turn) -> list[float]:
    return [logprob or 0.0 for logprob in turn.logprobs]


def _tools_of(sampler: EngineSampler, episode: Episode, turn: Turn) -> list[ToolSchema]:
    env = next(each for each in sampler.context.envs if each.name == episode.env)
    return turn.request.tools if turn.request else env.schemas(episode.task)


def _confidences(
    calibration: Calibration, sampler: EngineSampler, episodes: list[Episode], novel: set[int]
) -> list[float]:
    """An episode is kept only if all its turns are, so the least confident one counts."""

    def of_turns(episode: Episode) -> Iterator[float]:
        for turn in episode.turns:
            tools = _tools_of(sampler, episode, turn)
            yield calibration.confidence(turn, _logprobs(turn), tools) if calibration.knows(tools) else 0.0

    return [0.0 if n in novel else min(of_turns(each), default=0.0) for n, each in enumerate(episodes)]


def _unseen_tasks(env: Environment, envs: list[Environment]) -> list[Task]:
    trained = {wording(task) for other in envs if other is not env for task in other.train_tasks}
    return [task for task in (*env.validation_tasks, *env.calibration_tasks) if wording(task) not in trained]


def _calibrate(weights: str, runner: RolloutRunner, sampler: EngineSampler, observer: Observer) -> Calibration:
    envs = runner.envs
    requests = [RolloutRequest(env, task, rewards=False) for env in envs for task in _unseen_tasks(env, envs)]
    nothing = Novelty(np.zeros(1), np.zeros((1, 1)))
    if len(requests) < FEWEST_TASKS:
        return Calibration(weights, [], np.zeros(1), nothing, 0.0, [(0.0, False)] * len(requests))
    observer.begin("Calibrating its confidence", len(requests))
    episodes = [each for each in runner.run(requests, lambda _: observer.advance()) if each.correct is not None]
    offered = [env.schemas(task) for env in envs for task in env.train_tasks]
    offered += [turn.request.tools for each in episodes for turn in each.turns if turn.request]
    tools = sorted({name for each in offered for name in (map(signature, each) if each else [""])})
    states, owners = _states(sampler, episodes)
    # A conversation's requests are alike, so it is left out whole.
    conversations = {
        key: n for n, key in enumerate(dict.fromkeys(each.task.conversation or each.key for each in episodes))
    }
    groups = [conversations[episodes[n].task.conversation or episodes[n].key] for n in owners]
    turns = [(turn, each) for each in episodes for turn in each.turns if is_sound(turn, _tools_of(sampler, each, turn))]
    if len({*groups}) < 2 or not turns:
        return Calibration(weights, [], np.zeros(1), nothing, 0.0, [(0.0, False)] * len(episodes))
    distances = novelty_when_unseen(states, groups)
    most_novelty = float(np.quantile(distances, _FAMILIAR_SHARE))
    rows = np.array([features(turn, _logprobs(turn)) for turn, _ in turns])
    fitted = fit_weights(rows, np.array([is_right(each) for _, each in turns]))
    calibration = Calibration(weights, tools, fitted, Novelty.fit(states), most_novelty, [])
    novel = {number for number, distance in zip(owners, distances, strict=True) if distance > most_novelty}
    confidences = _confidences(calibration, sampler, episodes, novel)
    return replace(calibration, outcomes=list(zip(confidences, map(is_right, episodes), strict=True)))


def stored_calibration(model: str) -> Calibration | None:
    """The one in a model's folder, if it is of these weights. A run's `best/` and `final/` share theirs."""
    folder = Path(model)
    folders = [folder, *(folder.with_name(name) for name in ("best", "final"))] if folder.is_dir() else []
    if not (found := [*filter(None, map(Calibration.load, folders))]):
        return None
    weights = files_digest(weight_files(model))
    return next((each for each in found if each.model == weights), None)


def calibration_of(model: str, runner: RolloutRunner, sampler: EngineSampler, observer: Observer) -> Calibration:
    """It is fitted once, and stored with the model."""
    if calibration := stored_calibration(model):
        return calibration
    calibration = _calibrate(files_digest(weight_files(model)), runner, sampler, observer)
    try:
        if calibration.tools and Path(model).is_dir():
            calibration.save(Path(model))
    except OSError as error:
        observer.warn(f"The confidence can't be stored in {model} ({error.strerror}), so it will be fitted again.")
    return calibration


def measure_gate(gate: Gate, sampler: EngineSampler, episodes: list[Episode]) -> dict[str, Any]:
    """For `Evaluation.trade`: the curve by calibrated confidence, and where the threshold falls on it."""
    episodes = [each for each in episodes if each.correct is not None]
    calibration = gate.calibration
    if not calibration.tools:
        return {"note": str(gate)}
    states, owners = _states(sampler, episodes)
    novel = {number for number, each in zip(owners, states, strict=True) if not calibration.is_familiar(each)}
    confidences = _confidences(calibration, sampler, episodes, novel)
    kept = [is_right(each) for each, value in zip(episodes, confidences, strict=True) if value >= gate.threshold]
    if not kept:
        return trade_curve(episodes, confidences) | {"note": str(gate) if gate.promised is None else "It keeps none."}
    share = share_interval([value >= gate.threshold for value in confidences])
    point = {"precision": gate.precision, "promised": gate.promised}
    point_measured = {"kept": asdict(share), "right": asdict(share_interval(kept))}
    return trade_curve(episodes, confidences) | {"threshold": point | point_measured}
