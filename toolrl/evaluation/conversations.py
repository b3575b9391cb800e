"""Mistakes that only a conversation has, on logs and with a user who speaks again."""

from collections.abc import Iterator
from typing import Any

from toolrl.episode import Episode, ToolCall, Turn
from toolrl.rewards.replies.facts import Fact, Known
from toolrl.rewards.replies.wording import asks


def _facts_of(value: Any, known: Known) -> list[Fact]:
    """As if in a sentence, so that a name of one word counts."""
    return [fact for fact in known.facts_in(f"it is {value}") if fact.is_sure]


def _known_after(messages: list[dict[str, Any]]) -> Known:
    known = Known()
    for message in messages:
        known.hear(message)
    return known


def was_told_earlier(episode: Episode, value: Any) -> bool:
    """Whether a value came before the task's last message, so that the model had to carry it."""
    known = _known_after(episode.task.messages[:-1])
    facts = _facts_of(value, known)
    return bool(episode.history and facts) and all(map(known.holds, facts))


def _kind_of(fact: Fact) -> str:
    return min(fact.readings).partition(" ")[0]


def _unfounded_arguments(call: ToolCall, known: Known) -> Iterator[tuple[str, Fact]]:
    for name, value in call.arguments.items():
        if isinstance(value, str | int | float) and str(value).lower() not in ("true", "false"):
            yield from ((name, fact) for fact in _facts_of(value, known) if not known.holds(fact))


def _is_asked_again(turn: Turn, known: Known, told: list[Fact]) -> bool:
    """The user answers its question with nothing but what they had already said."""
    if turn.calls or not turn.observations or not asks(turn.content) or known.facts_in(turn.content):
        return False
    answer = [fact for fact in known.facts_in(turn.observations[-1]["content"]) if fact.is_sure]
    return bool(answer) and all(fact.is_in(told) for fact in answer)


def first_slip(episode: Episode) -> tuple[str, str | None, str | None] | None:
    """With a user who speaks again: the kind of its first mistake of conversation, and the tool and argument.

    An argument that nobody gave is a lost value if the user gave one of its kind, such as a date, and else a guess.
    """
    known = _known_after(episode.opening)
    told = known.facts_in(episode.task.prompt)
    for turn in episode.turns:
        for call in turn.tool_calls:
            for name, fact in _unfounded_arguments(call, known):
                was_given = _kind_of(fact) in map(_kind_of, told)
                return "lost_value" if was_given else "call_too_early", call.name, name
        if _is_asked_again(turn, known, told):
            return "asked_again", None, None
        for message in (turn.to_message(), *turn.observations):
            told += known.facts_in(message["content"]) if message["role"] == "user" else []
            known.hear(message)
    return None


def has_dialogue(episode: Episode) -> bool:
    spoke_again = any(message["role"] == "user" for turn in episode.turns for message in turn.observations)
    return spoke_again or episode.user_state is not None or bool(episode.task.logged)


def has_invented(episode: Episode) -> bool:
    return has_dialogue(episode) and bool(episode.reply and episode.reply.invented)
