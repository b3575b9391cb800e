"""toolrl's side: real training steps, without the evaluations around them."""

import contextlib
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.trial import summarise
from toolrl.episode import Episode
from toolrl.evaluation.evaluate import Evaluation
from toolrl.launch import launch
from toolrl.modeling.hardware import Hardware
from toolrl.modeling.shape import Shape
from toolrl.modeling.source import ModelSource
from toolrl.recipe.load import load_recipe
from toolrl.runs.observer import Observer

_PEAKS_MEASURED = 20
_KEPT = (
    "accuracy",
    "call_rate",
    "turns",
    "flat_share",
    "tokens_sampled",
    "tokens_trained",
    "tokens_computed",
    "tokens_reused",
    "tokens_decoded",
    "update_kl",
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
    loaded = load_recipe(
        recipe, [*overrides, "train.steps=1000000", "train.save_every=1000000", "train.save_minutes=1000000"]
    )
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(_Enough):
        launch(loaded, Path(folder), False, timer, before=Evaluation(0, {}, {}))
    found, hardware = summarise(timer.lines[warm_up:]), Hardware.detect(loaded.model.dtype, loaded.model.device)
    # Over several seconds, as a shared machine can be slow for the whole of one measurement.
    peak = max(hardware.peak_flops() for _ in range(_PEAKS_MEASURED))
    shape, means = Shape.of(ModelSource.find(loaded.model.name).config), found["means"]
    head = shape.vocabulary * shape.width
    layers = shape.parameters - head * (1 if shape.tied else 2)
    # Only the weights' products count, for each token that the phase ran on. The head is taken to run on as many.
    flops = {"generate": 2 * (layers + head) * means.get("tokens_decoded", 0)}
    flops["backward"] = 6 * (
        layers * means["tokens_computed"] + head * min(means["tokens_trained"], means["tokens_computed"])
    )
    flops["backward"] -= 2 * layers * means["tokens_reused"]
    means |= {f"peak_share/{phase}": n / means[f"seconds/{phase}"] / peak for phase, n in flops.items() if n}
    return found | {
        "settings": f"{timer.engine}, temperature {loaded.generation.temperature:g}",
        "peak_gflops": peak / 1e9,
    }
