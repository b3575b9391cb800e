"""The chance that a turn is right, and the threshold above which a served model answers by itself."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from toolrl.episode import ToolSchema, Turn
from toolrl.errors import InputError, describe
from toolrl.evaluation.novelty import Array, Novelty
from toolrl.runtime.files import read_json, write_atomically
from toolrl.tools.executor import argument_problems

CONFIDENCE_FILE = "confidence.json"
DEFAULT_PRECISION = 0.95
FEWEST_TASKS = 100
_FEWEST_KEPT = 20  # A share of fewer tasks promises nothing.
_LEAST_DOUBT = 1e-3  # nats
_RIDGE = 1.0


def signature(tool: ToolSchema) -> str:
    function = tool["function"]
    return f"{function['name']}({', '.join(sorted(function['parameters'].get('properties', ())))})"


def is_sound(turn: Turn, tools: list[ToolSchema]) -> bool:
    """Whether it is whole, says something, and makes only calls that fit their tools."""
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools}
    if turn.malformed or turn.cut_off or not (turn.calls or turn.content):
        return False
    try:
        return all(c.name in schemas and not argument_problems(schemas[c.name], c.arguments) for c in turn.calls)
    except Exception:  # the schema is not valid JSON Schema, so there is nothing to hold a call to
        return True


def features(turn: Turn, logprobs: list[float]) -> list[float]:
    """Its doubt in all, and at its worst token. A reply has many right wordings, so it is weighed apart from a call."""
    own = [1.0, math.log(_LEAST_DOUBT - sum(logprobs)), math.log(_LEAST_DOUBT - min(logprobs))]
    return [*own, *(value * (not turn.calls) for value in own)]


def fit_weights(rows: Array, rights: Array) -> Array:
    """Logistic regression by Newton's method. Platt's targets keep it finite where all are right."""
    positives = rights.sum()
    targets = np.where(rights, (positives + 1) / (positives + 2), 1 / (len(rights) - positives + 2))
    ridge = np.diag([1e-3, *[_RIDGE] * (rows.shape[1] - 1)])
    weights = np.zeros(rows.shape[1])
    for _ in range(50):
        chances = sigmoid(rows @ weights)
        curvature = rows.T @ (rows * (chances * (1 - chances))[:, None]) + ridge
        weights += np.linalg.solve(curvature, rows.T @ (targets - chances) - ridge @ weights) / 2
    return weights


def sigmoid(values: Any) -> Any:
    return (1 + np.tanh(values / 2)) / 2


@dataclass(frozen=True)
class Calibration:
    """What a model's confidence needs, and how it did on the tasks that it was fitted to."""

    model: str  # The hash of the weights.
    tools: list[str]  # The signatures of all that it was trained with. An empty one stands for a task with none.
    weights: Array
    novelty: Novelty
    most_novelty: float
    outcomes: list[tuple[float, bool]]  # For each task, its least confident turn's confidence, and if it was right.

    def knows(self, tools: list[ToolSchema]) -> bool:
        return set(map(signature, tools) if tools else [""]) <= {*self.tools}

    def is_familiar(self, states: Array) -> bool:
        return bool(self.novelty.of(states) <= self.most_novelty)

    def confidence(self, turn: Turn, logprobs: list[float], tools: list[ToolSchema]) -> float:
        """For a familiar request."""
        return float(sigmoid(self.weights @ features(turn, logprobs))) if is_sound(turn, tools) else 0.0

    def gate(self, precision: float) -> "Gate":
        """The lowest threshold at which both the measured and the predicted share right reach the precision.

        The measured share alone would stop at a lucky run of right ones.
        """
        ranked = sorted((each for each in self.outcomes if each[0] > 0), reverse=True)
        if len(self.outcomes) < FEWEST_TASKS or not ranked:
            return Gate(self, precision)
        predicted, measured = (np.cumsum(ranked, 0) / np.arange(1, len(ranked) + 1)[:, None]).T
        for count in range(len(ranked), _FEWEST_KEPT - 1, -1):
            splits_a_tie = count < len(ranked) and ranked[count][0] == ranked[count - 1][0]
            promised = float(min(predicted[count - 1], measured[count - 1]))
            if promised >= precision and not splits_a_tie:
                return Gate(self, precision, ranked[count - 1][0], promised, count / len(self.outcomes))
        return Gate(self, precision)

    def save(self, folder: Path) -> None:
        arrays = {"weights": self.weights, "mean": self.novelty.mean, "axes": self.novelty.axes.round(7)}
        record = {"model": self.model, "tools": self.tools, "most_novelty": self.most_novelty}
        record |= {"outcomes": self.outcomes} | {name: array.tolist() for name, array in arrays.items()}
        write_atomically(folder / CONFIDENCE_FILE, json.dumps(record))

    @classmethod
    def load(cls, folder: Path) -> "Calibration | None":
        if not (record := read_json(folder / CONFIDENCE_FILE)):
            return None
        try:
            weights, mean, axes = (np.array(record[name], float) for name in ("weights", "mean", "axes"))
            outcomes = [(float(confidence), bool(right)) for confidence, right in record["outcomes"]]
            novelty = Novelty(mean, axes)
            return cls(record["model"], record["tools"], weights, novelty, float(record["most_novelty"]), outcomes)
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"{folder / CONFIDENCE_FILE} is damaged ({describe(error)}). Delete it.") from None


@dataclass(frozen=True)
class Gate:
    """What a model keeps, at one precision."""

    calibration: Calibration
    precision: float
    threshold: float = math.inf
    promised: float | None = None  # The share right of what it keeps. None if it keeps nothing.
    kept: float = 0.0

    def __str__(self) -> str:
        tasks = len(self.calibration.outcomes)
        if tasks < FEWEST_TASKS:
            return (
                f"The run set aside only {tasks} tasks, and a confidence needs {FEWEST_TASKS}, so everything is handed "
                f"over. Train on 1,000 tasks or more, which sets enough aside."
            )
        if self.promised is None:
            return (
                f"At no threshold is the model {self.precision:.0%} right on {tasks} unseen tasks, so everything is "
                "handed over. Lower --precision, or train for longer."
            )
        return f"it keeps {self.kept:.0%} of {tasks} unseen tasks, and expects {self.promised:.1%} of those to be right"
