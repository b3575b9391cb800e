"""Outcome rewards that read the final answer, or a world's verdict on it."""

import json
import math
import re
from abc import abstractmethod
from decimal import Decimal
from typing import Any, Literal

from pydantic import Field

from toolrl.episode import Episode, StopReason, Task
from toolrl.rewards import matching
from toolrl.rewards.base import OutcomeReward, PenaltyWeight
from toolrl.rewards.numbers import expected_number, lone_number, numbers_in
from toolrl.settings import Pattern


class AnswerReward(OutcomeReward):
    """Compares the final answer with each accepted one, and takes the best."""

    needs_answer = True

    extract: Pattern | None = None
    """A regular expression whose first group is the answer inside the reply. Its last match counts."""

    @abstractmethod
    def compare(self, reply: str, expected: Any) -> float: ...

    def accepted(self, task: Task) -> list[Any]:
        return task.accepted_answers

    def extracted(self, reply: str | None) -> str | None:
        if not (reply and self.extract):
            return reply
        found = list(re.finditer(self.extract, reply))
        return found[-1][1 if found[-1].re.groups else 0] if found else None

    def score(self, episode: Episode) -> float:
        reply = self.extracted(episode.answer)
        if not reply:
            return 0.0
        return max((self.compare(reply, expected) for expected in self.accepted(episode.task)), default=0.0)


class NumericReward(AnswerReward):
    """A reward that reads a number in the answer."""

    numbers: Literal["only", "last", "whole"] = "only"
    """Which number of a reply counts: its `only` one, its `last`, or one that is the `whole` reply."""

    def stated_number(self, reply: str) -> Decimal | None:
        if self.numbers == "whole":
            return lone_number(reply)
        found = numbers_in(reply)
        return found[-1] if found and (self.numbers == "last" or len(set(found)) == 1) else None


class ExactMatch(NumericReward):
    """1 for the right number, or the right text apart from case, punctuation and articles."""

    def accepted(self, task: Task) -> list[Any]:
        return task.accepted_answers + [task.answer] * isinstance(task.answer, dict)

    def compare(self, reply: str, expected: Any) -> float:
        if (number := expected_number(expected)) is not None:
            return float(self.stated_number(reply) == number)
        if self.numbers != "whole" and len(wanted := matching.words(expected)) == 1 and matching.codes(expected):
            said = matching.codes(reply)  # a code or a date may stand in a sentence, as a number may
            return float(set(said[-1:] if self.numbers == "last" else said) == set(wanted))
        return float(matching.same_text(reply, expected))


class Number(NumericReward):
    """1 for a number within either tolerance of the right one."""

    tolerance: float = Field(0.0, ge=0)
    """The absolute difference allowed."""
    relative: float = Field(1e-6, ge=0)
    """The difference allowed, as a share of the right answer."""

    def check_task(self, task: Task) -> str | None:
        answers = [str(task.answer)] if isinstance(task.answer, str) else task.accepted_answers  # a cell's stored value
        wrong = [answer for answer in answers if lone_number(answer) is None]
        return f"the answer {wrong[0]!r} is not a number" if wrong else None

    def compare(self, reply: str, expected: Any) -> float:
        said, wanted = self.stated_number(reply), lone_number(expected)
        if said is None or wanted is None or not math.isfinite(said):
            return 0.0
        return float(abs(said - wanted) <= max(Decimal(str(self.tolerance)), Decimal(str(self.relative)) * abs(wanted)))


class F1(AnswerReward):
    """The overlap of words with the right answer, from 0 to 1."""

    def compare(self, reply: str, expected: Any) -> float:
        return matching.f1(reply, expected)


class JsonEqual(AnswerReward):
    """1 for JSON that equals the right answer, whatever its spacing and key order."""

    def accepted(self, task: Task) -> list[Any]:
        """A list is one JSON value here, not several accepted ones."""
        return [json.loads(task.answer) if isinstance(task.answer, str) else task.answer]

    def check_task(self, task: Task) -> str | None:
        try:
            self.accepted(task)
        except (ValueError, RecursionError) as error:
            return f"the answer is not valid JSON ({error})"
        return None

    def compare(self, reply: str, expected: Any) -> float:
        try:
            return float(matching.same_json(json.loads(matching.without_fence(reply)), expected))
        except (ValueError, RecursionError):
            return 0.0


class Regex(OutcomeReward):
    """1 for an answer in which a regular expression is found."""

    pattern: Pattern | None = None
    """The expression. Without one, each task's answer is its own expression and must match the whole reply."""

    def check_task(self, task: Task) -> str | None:
        if self.pattern is None:
            try:
                return None if [re.compile(str(each)) for each in task.accepted_answers] else "there is no answer"
            except re.error as error:
                return f"the answer is not a regular expression ({error})"
        return None

    def score(self, episode: Episode) -> float:
        if not episode.answer:
            return 0.0
        if self.pattern is not None:
            return float(re.search(self.pattern, episode.answer) is not None)
        return float(any(re.fullmatch(str(each), episode.answer) for each in episode.task.accepted_answers))


class NoAnswer(OutcomeReward):
    """-1 for an episode that runs out of turns, tokens or time, or answers with nothing."""

    is_penalty = True

    weight: PenaltyWeight = 0.2

    def score(self, episode: Episode) -> float:
        needs_none = episode.stop_reason in (StopReason.CALLED, StopReason.ENV_DONE)
        return 0.0 if episode.answer or needs_none else -1.0


class EnvScore(OutcomeReward):
    """The `score` that a world or an agent returns, or the sum of an OpenEnv server's rewards."""

    def score(self, episode: Episode) -> float | None:
        return episode.env_score
