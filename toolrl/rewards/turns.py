"""Rewards for what one turn did."""

from toolrl.episode import Episode, Turn
from toolrl.rewards import matching
from toolrl.rewards.base import PenaltyWeight, TurnReward


class CallOk(TurnReward):
    """1 for a call that runs without an error, once an episode."""

    once: bool = True

    def score(self, episode: Episode, turn: Turn) -> float:
        return float(any(call.succeeded for call in turn.tool_calls))


class ResultHasAnswer(TurnReward):
    """1 for a tool result that holds the right answer, once an episode."""

    needs_answer = True

    once: bool = True

    def score(self, episode: Episode, turn: Turn) -> float:
        results = [call.result for call in turn.tool_calls if call.result]
        return float(any(matching.contains(text, each) for text in results for each in episode.task.accepted_answers))


class BadCall(TurnReward):
    """-1 for a turn with a malformed or failed call."""

    is_penalty = True

    weight: PenaltyWeight = 0.1

    def score(self, episode: Episode, turn: Turn) -> float:
        return -1.0 if turn.malformed or any(call.error for call in turn.calls) else 0.0


class CallCost(TurnReward):
    """-1 for each call."""

    is_penalty = True

    weight: PenaltyWeight = 0.05

    def score(self, episode: Episode, turn: Turn) -> float:
        return float(-len(turn.tool_calls))


class ThinkingCost(TurnReward):
    """-1 for each token of reasoning, in a `<think>` block or the `think` tool."""

    is_penalty = True

    weight: PenaltyWeight = 0.001

    def score(self, episode: Episode, turn: Turn) -> float:
        return float(-turn.thinking_tokens)
