"""toolrl's side: real training steps, without the evaluations around them."""

import contextlib
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.trial import summarise
from toolrl.episode import Episode
from toolrl.evaluation.evaluate import Evaluation
from toolrl.launch import launch
from toolrl.recipe.load import load_recipe
from toolrl.runs.observer import Observer

_KEPT = (
    "accuracy",
    "call_rate",
    "turns",
    "flat_share",
    "tokens_sampled",
    "tokens_trained",
    "tokens_computed",
    "staleness",
    "dropped",
)


class _Enough(Exception):
    pass


class _Timer(Observer):
    def __init__(self, steps: int) -> None:
        self.lines: list[dict[str, float]] = []
        self.engine = ""
        self._steps = steps

    def note(self, topic: str, text: str) -> None:
        self.engine = text.partition(",")[0] if topic == "Engine" else self.engine

    def step(self, metrics: dict[str, Any], episodes: list[Episode]) -> None:
        line = {key: value for key, value in metrics.items() if key in _KEPT or key.startswith("seconds/")}
        lengths = (len(episode.turns[-1].prompt_ids) + len(episode.turns[-1].output_ids) for episode in episodes)
        self.lines.append(line | {"tokens_in_episodes": sum(lengths)})
        if len(self.lines) == self._steps:
            raise _Enough


def time_steps(recipe: str, overrides: list[str], warm_up: int, steps: int) -> dict[str, Any]:
    timer = _Timer(warm_up + steps)
    # It never nears its end, where an asynchronous run would stop sampling ahead.
    loaded = load_recipe(recipe, [*overrides, "train.steps=1000000", "train.save_every=1000000"])
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(_Enough):
        launch(loaded, Path(folder), False, timer, before=Evaluation(0, {}, {}))
    return summarise(timer.lines[warm_up:]) | {"settings": timer.engine}
