"""Opens what is to be evaluated, and measures it."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from toolrl.envs.environment import open_environments
from toolrl.errors import InputError, describe
from toolrl.evaluation.calibrate import calibration_of, measure_gate, stored_calibration
from toolrl.evaluation.confidence import DEFAULT_PRECISION
from toolrl.evaluation.evaluate import Evaluation, evaluate_with
from toolrl.evaluation.hashes import files_digest, provenance
from toolrl.modeling.source import weight_files
from toolrl.recipe.load import load_recipe
from toolrl.recipe.schema import Recipe
from toolrl.rollout.context import RolloutContext, open_context
from toolrl.rollout.engine_policy import EngineSampler
from toolrl.rollout.runner import RolloutRunner
from toolrl.rollout.served import ServedSampler
from toolrl.runs.names import find_checkpoint
from toolrl.runs.observer import Observer
from toolrl.runs.trust import require_trust
from toolrl.runtime.faults import Patience
from toolrl.runtime.openai_client import Endpoint
from toolrl.settings import is_url
from toolrl.tasks.readers.text import read_text

RecipeLike = Recipe | str | Path
"""A loaded recipe, a file, a run folder or the name of a shipped recipe."""


@dataclass(frozen=True)
class Subject:
    """Exactly one of the first three is set."""

    weights: str | None = None
    endpoint: Endpoint | None = None
    saved: Evaluation | None = None
    recipe: Path | None = None  # The one that it was trained with.

    @classmethod
    def find(cls, name: str | Path | Endpoint, observer: Observer) -> "Subject":
        if isinstance(name, Endpoint) or is_url(str(name)):
            return cls(endpoint=name if isinstance(name, Endpoint) else Endpoint(url=str(name)))
        if Path(name).suffix.lower() == ".json" and Path(name).is_file():
            try:
                saved = Evaluation.from_json(json.loads(read_text(Path(name))))
                assert "accuracy" in saved.metrics
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError, AssertionError) as error:
                raise InputError(f"{name} is not a result from `toolrl eval --json` ({describe(error)}).") from None
            return cls(saved=saved)
        found = find_checkpoint(name, observer)
        return cls(weights=found.model, recipe=found.recipe)


def choose_recipe(own: Path | None, given: RecipeLike | None, overrides: Sequence[str], trust: bool) -> Recipe:
    """A recipe that the user names is theirs. One that only came with a model has to be trusted."""
    if isinstance(given, Recipe):
        if overrides:
            raise InputError("A loaded recipe takes no overrides. Give them to `load_recipe`.")
        return given
    if given is not None:
        return load_recipe(given, overrides)
    if own is None:
        raise InputError("That is not a run, so it has no recipe of its own. Name one with --recipe.")
    require_trust(own, trust)
    return load_recipe(own, overrides)


@contextlib.contextmanager
def open_sampler(context: RolloutContext, observer: Observer, inspects: bool = False) -> Iterator[EngineSampler]:
    """A confidence `inspects` hidden states, which vLLM doesn't give."""
    from toolrl.engines.factory import choose_engine, open_engine
    from toolrl.modeling.hardware import Hardware

    hardware = Hardware.detect(context.recipe.model.dtype, context.recipe.model.device)
    name, why = choose_engine("local" if inspects else context.recipe.generation.engine, hardware)
    observer.note("Tool format", context.chat.note)
    observer.note("Engine", why)
    with contextlib.closing(open_engine(name, context.recipe, context.source, context.max_context, hardware)) as engine:
        for text in filter(None, (engine.warning, engine.note)):
            observer.warn(text)
        yield EngineSampler(context, engine)


def provenance_of(context: RolloutContext, trained: Path | None = None) -> dict[str, object]:
    """`trained` holds weights that have taken the place of the context's."""
    source = context.source
    files = weight_files(str(trained or source.adapter or source.base), source.revision)
    if any(file.name.startswith("adapter_") for file in files):
        files += weight_files(source.base, source.revision)
    return provenance(context.recipe, context.envs, files_digest(files), context.chat.template)


def measure(
    subject: Subject,
    recipe: Recipe,
    observer: Observer,
    reliance: bool = False,
    overrides: Sequence[str] = (),
    precision: float | None = None,
    timed: bool = False,
) -> Evaluation:
    """A model is shown its tools as it was trained to see them, unless the `overrides` say how.

    With a `precision`, or a confidence that is calibrated already, it also measures what the model would keep.
    """
    if precision is not None and (subject.weights is None or subject.recipe is None):
        raise InputError("--precision calibrates on the tasks that a run set aside, so name a run.")
    keeps_tool_prompt = any("tool_prompt" in each for each in overrides)
    patience = Patience(recipe.train.patience, observer.warn)
    if subject.endpoint is not None:
        with open_environments(recipe.environments, patience=patience) as envs:
            served = ServedSampler(recipe, envs[0], subject.endpoint)
            observer.note("Served model", served.model)
            about = provenance(recipe, envs, f"served: {served.model}", None)
            return evaluate_with(RolloutRunner(served, envs), observer, about, reliance=reliance, timed=timed)
    with open_context(recipe, subject.weights, guides=False, patience=patience) as opened:
        context = opened if keeps_tool_prompt else opened.as_trained()
        if context is not opened:
            observer.note("Tool prompt", f"{context.trained_tool_prompt}, which is what {subject.weights} knows")
        with open_sampler(context, observer, inspects=precision is not None) as sampler:
            runner = RolloutRunner(sampler, context.envs)
            result = evaluate_with(runner, observer, provenance_of(context), reliance=reliance, timed=timed)
            model = subject.weights or ""
            calibration = calibration_of(model, runner, sampler, observer) if precision else stored_calibration(model)
            if calibration is None or recipe.eval.temperature or not sampler.engine.can_inspect:
                return result
            gate = calibration.gate(precision or DEFAULT_PRECISION)
            return replace(result, trade=result.trade | measure_gate(gate, sampler, result.episodes))
