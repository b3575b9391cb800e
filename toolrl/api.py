"""The Python API, which the commands also use. Heavy libraries load only when a call needs them."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from toolrl.episode import Episode, Group
from toolrl.errors import InputError
from toolrl.evaluation.evaluate import Evaluation, evaluate_with
from toolrl.recipe.load import load_recipe
from toolrl.recipe.schema import Recipe
from toolrl.rollout.guidance import Fading
from toolrl.rollout.loop import Player
from toolrl.rollout.schedule import Schedule
from toolrl.rollout.script import play_script, read_script
from toolrl.rollout.setup import Setup, open_setup
from toolrl.runs.events import Observer
from toolrl.runs.locate import default_run_folder, find_checkpoint
from toolrl.training.advantages import assign_advantages
from toolrl.training.dry_run import DryRun, check_recipe
from toolrl.training.groups import sample_groups
from toolrl.training.launch import launch
from toolrl.training.result import TrainResult

RecipeLike = Recipe | str | Path
"""A loaded recipe, a file, a run folder or the name of a shipped recipe."""

_SILENT = Observer()


def _loaded(recipe: RecipeLike) -> Recipe:
    return recipe if isinstance(recipe, Recipe) else load_recipe(recipe)


def train(
    recipe: RecipeLike, out: str | Path | None = None, *, resume: bool = False, observer: Observer = _SILENT
) -> TrainResult:
    """Train, and evaluate before and after. `out` defaults to a new folder under `runs/`."""
    name = "run" if isinstance(recipe, Recipe) else Path(recipe).stem
    return launch(_loaded(recipe), Path(out) if out else default_run_folder(name, resume), resume, observer)


@contextlib.contextmanager
def open_player(setup: Setup, observer: Observer = _SILENT) -> Iterator[Player]:
    from toolrl.engines.hardware import Hardware
    from toolrl.engines.loading import choose_engine, open_engine

    hardware = Hardware.detect(setup.recipe.model.dtype)
    choice = choose_engine(setup.recipe.generation.engine, hardware, setup.source.config)
    observer.note("Tool format", setup.chat.note)
    observer.note("Engine", choice.note)
    with contextlib.closing(open_engine(choice.name, setup.recipe, setup.source, setup.context, hardware)) as engine:
        yield Player(setup, engine)


def open_checkpoint(
    checkpoint: str | Path, recipe: RecipeLike | None, overrides: Sequence[str] = ()
) -> contextlib.AbstractContextManager[Setup]:
    found = find_checkpoint(checkpoint)
    if (chosen := recipe or found.recipe) is None:
        raise InputError(f"{checkpoint} is not a run, so it has no recipe of its own. Name one with --recipe.")
    if not isinstance(chosen, Recipe):
        chosen = load_recipe(chosen, overrides)
    elif overrides:
        raise InputError("A loaded recipe takes no overrides. Give them to `load_recipe`.")
    return open_setup(chosen, found.model)


def evaluate(
    checkpoint: str | Path,
    recipe: RecipeLike | None = None,
    *,
    overrides: Sequence[str] = (),
    observer: Observer = _SILENT,
) -> Evaluation:
    """Measure a run, a checkpoint, a model folder or a hub id on the held-out tasks."""
    with open_checkpoint(checkpoint, recipe, overrides) as setup, open_player(setup, observer) as player:
        return evaluate_with(player, observer)


def sample(
    recipe: RecipeLike,
    *,
    tasks: int = 1,
    checkpoint: str | Path | None = None,
    guided: bool = True,
    observer: Observer = _SILENT,
) -> list[Group]:
    """Roll out a group for each of the first training tasks, as the first step of training would."""
    with open_checkpoint(checkpoint, recipe) if checkpoint else open_setup(_loaded(recipe)) as setup:
        schedule = Schedule(setup.envs, setup.recipe.train.seed)
        fading = Fading(setup.recipe.train.guidance if guided else None)
        with open_player(setup, observer) as player:
            return sample_groups(player, [schedule.take() for _ in range(tasks)], fading, (1, 0))


def play(recipe: RecipeLike, script: str | Path) -> list[Episode]:
    """Play a script's written replies through the real tools, rewards and advantages, without weights."""
    with open_setup(_loaded(recipe)) as setup:
        episodes = play_script(setup, read_script(Path(script), setup.envs))
        groups: dict[tuple[str, int], Group] = {}
        for episode in episodes:
            groups.setdefault((episode.env, episode.task.index), Group([])).episodes.append(episode)
        for group in groups.values():
            assign_advantages(group, setup.recipe.train)
        return episodes


def dry_run(recipe: RecipeLike) -> DryRun:
    """Check a recipe, its data and its examples, without weights."""
    with open_setup(_loaded(recipe)) as setup:
        return check_recipe(setup)
