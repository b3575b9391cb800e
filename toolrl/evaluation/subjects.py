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
from toolrl.models import weight_files
from toolrl.recipe.load import load_recipe
from toolrl.recipe.schema import Recipe
from toolrl.rollout.loop import Player
from toolrl.rollout.served import ServedPlayer
from toolrl.rollout.setup import Setup, open_setup
from toolrl.runs.events import Observer
from toolrl.runs.locate import find_checkpoint
from toolrl.runs.trust import require_trust
from toolrl.settings import is_url
from toolrl.tasks.text import read_text
from toolrl.tools.completions import Endpoint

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
def open_player(setup: Setup, observer: Observer) -> Iterator[Player]:
    from toolrl.engines.hardware import Hardware
    from toolrl.engines.loading import choose_engine, open_engine

    hardware = Hardware.detect(setup.recipe.model.dtype)
    choice = choose_engine(setup.recipe.generation.engine, hardware, setup.source.config)
    observer.note("Tool format", setup.chat.note)
    observer.note("Engine", choice.note)
    with contextlib.closing(open_engine(choice.name, setup.recipe, setup.source, setup.context, hardware)) as engine:
        yield Player(setup, engine)


def provenance_of(setup: Setup, trained: Path | None = None) -> dict[str, object]:
    """`trained` holds weights that have taken the place of the setup's."""
    source = setup.source
    files = weight_files(str(trained or source.adapter or source.base), source.revision)
    if any(file.name.startswith("adapter_") for file in files):
        files += weight_files(source.base, source.revision)
    return provenance(setup.recipe, setup.envs, files_digest(files), setup.chat.template)


def measure(subject: Subject, recipe: Recipe, observer: Observer, reliance: bool = False) -> Evaluation:
    if subject.endpoint is not None:
        with open_environments(recipe.environments) as envs:
            served = ServedPlayer(recipe, envs, subject.endpoint)
            observer.note("Served model", served.model)
            about = provenance(recipe, envs, f"served: {served.model}", None)
            return evaluate_with(served, observer, about, reliance=reliance)
    with open_setup(recipe, subject.weights) as setup, open_player(setup, observer) as player:
        return evaluate_with(player, observer, provenance_of(setup), reliance=reliance)
