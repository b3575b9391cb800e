"""Opens what is to be evaluated: weights, a server, or a saved result."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from toolrl.envs.environment import open_environments
from toolrl.errors import InputError, describe
from toolrl.evaluation.evaluate import Evaluation, evaluate_with
from toolrl.evaluation.provenance import files_digest, provenance
from toolrl.modeling.source import weight_files
from toolrl.recipe.load import load_recipe
from toolrl.recipe.schema import Recipe
from toolrl.rollout.context import RolloutContext, open_context
from toolrl.rollout.policies import EngineSampler
from toolrl.rollout.runner import RolloutRunner
from toolrl.rollout.served import ServedSampler
from toolrl.runs.folder import find_checkpoint
from toolrl.runs.observer import Observer
from toolrl.runs.trust import require_trust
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
    recipe: Path | None = None
    """The one that it was trained with."""

    @classmethod
    def find(cls, name: str | Path | Endpoint) -> "Subject":
        if isinstance(name, Endpoint) or is_url(str(name)):
            return cls(endpoint=name if isinstance(name, Endpoint) else Endpoint(url=str(name)))
        if Path(name).suffix.lower() == ".json" and Path(name).is_file():
            try:
                saved = Evaluation.from_json(json.loads(read_text(Path(name))))
                assert "accuracy" in saved.metrics
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError, AssertionError) as error:
                raise InputError(f"{name} is not a result from `toolrl eval --json` ({describe(error)}).") from None
            return cls(saved=saved)
        found = find_checkpoint(name)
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
def open_sampler(context: RolloutContext, observer: Observer) -> Iterator[EngineSampler]:
    from toolrl.engines.factory import choose_engine, open_engine
    from toolrl.modeling.hardware import Hardware

    hardware = Hardware.detect(context.recipe.model.dtype)
    choice = choose_engine(context.recipe.generation.engine, hardware, context.source.config)
    observer.note("Tool format", context.chat.note)
    observer.note("Engine", choice.note)
    with contextlib.closing(
        open_engine(choice.name, context.recipe, context.source, context.max_context, hardware)
    ) as engine:
        yield EngineSampler(context, engine)


def provenance_of(context: RolloutContext, trained: Path | None = None) -> dict[str, object]:
    """`trained` holds weights that have taken the place of the context's."""
    source = context.source
    files = weight_files(str(trained or source.adapter or source.base), source.revision)
    if any(file.name.startswith("adapter_") for file in files):
        files += weight_files(source.base, source.revision)
    return provenance(context.recipe, context.envs, files_digest(files), context.chat.template)


def measure(subject: Subject, recipe: Recipe, observer: Observer, reliance: bool = False) -> Evaluation:
    if subject.endpoint is not None:
        with open_environments(recipe.environments) as envs:
            served = ServedSampler(recipe, envs[0], subject.endpoint)
            observer.note("Served model", served.model)
            about = provenance(recipe, envs, f"served: {served.model}", None)
            return evaluate_with(RolloutRunner(served, envs), observer, about, reliance=reliance)
    with open_context(recipe, subject.weights) as context, open_sampler(context, observer) as sampler:
        return evaluate_with(RolloutRunner(sampler, context.envs), observer, provenance_of(context), reliance=reliance)
