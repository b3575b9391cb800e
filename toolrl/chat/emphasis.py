"""How a conversation's calls are imitated, so that a small model learns the few tokens that decide them."""

import re
from dataclasses import replace

from toolrl.chat.format import ChatFormat
from toolrl.episode import ToolSchema, Turn

IN_A_CALL = 8  # A reply can be worded in many ways, and that noise would drown a call's gradient.
_QUOTE_AND_MORE = re.compile(r'"[,}\]]')


def emphasis(chat: ChatFormat, turn: Turn, tools: list[ToolSchema]) -> list[int]:
    """A factor for each output id. A call's first token stays at 1, or calling would be favoured over replying."""
    if not turn.tool_calls:
        return []
    ids = turn.output_ids
    said = chat.ids_of(replace(turn, calls=[]), tools) if turn.content or turn.reasoning else []
    first = next((n for n, (own, other) in enumerate(zip(ids, said, strict=False)) if own != other), 0)
    return [1] * (first + 1) + [IN_A_CALL] * (len(ids) - first - 1)


def quote_apart(chat: ChatFormat, token: int) -> list[int]:
    """The same text, with a closing quote as a token of its own.

    Whether an optional argument follows is then decided at the quote. With `",` as one token it is decided at the
    value's last word, and a small model learns by heart which values had one, and not what the user asked for.
    """
    text = chat.decode([token])
    if not _QUOTE_AND_MORE.match(text):
        return [token]
    parts = chat.encode(text[0]) + chat.encode(text[1:])
    return parts if chat.decode([token, *parts]) == text * 2 else [token]  # some tokenizers put a space before a text
