"""Tasks from the reasoning-gym library."""

from collections.abc import Iterator
from typing import Any

from toolrl.errors import InputError, require, suggest


def generate(count: int, seed: int, name: str, **settings: Any) -> Iterator[dict[str, Any]]:
    gym = require("reasoning_gym", "reasoning")
    if name not in gym.factory.DATASETS:
        raise InputError(f"reasoning-gym has no data set `{name}`. {suggest(name, gym.factory.DATASETS)}")
    # The library seeds entry n with seed + n, so neighbouring seeds would share nearly every task.
    for entry in gym.create_dataset(name, size=count, seed=seed * 1_000_003, **settings):
        yield {"prompt": entry["question"], "answer": entry["answer"], "metadata": entry["metadata"], "dataset": name}


def score(answer: str | None, task: dict[str, Any]) -> float:
    """The library's own verdict. Only a full mark counts, because it gives junk partial credit."""
    grade = require("reasoning_gym", "reasoning").get_score_answer_fn(task["dataset"])
    entry = {"question": task["prompt"], "answer": task["answer"], "metadata": task["metadata"]}
    return float(answer is not None and grade(answer, entry) == 1.0)
