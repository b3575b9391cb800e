"""How a conversation's calls are imitated, so that a small model learns the few tokens that decide them."""

import bisect
import re
from collections.abc import Callable

from toolrl.chat.format import ChatFormat
from toolrl.episode import Turn

IN_A_CALL = 8  # A reply can be worded in many ways, and that noise would drown a call's gradient.
_QUOTE_AND_MORE = re.compile(r'"[,}\]]')


def emphasis(chat: ChatFormat, turn: Turn, is_scratchpad: Callable[[str], bool]) -> list[int]:
    """A factor for each output id. It rises at the tool's name, as any sooner would favour calling over replying."""
    ids = turn.output_ids
    text = chat.decode(ids)
    name = next((call.name for call in turn.calls if not is_scratchpad(call.name)), None)
    said = max((text.find(each) + len(each) for each in (turn.reasoning, turn.content) if each in text), default=0)
    if name is None or (start := text.find(name, said)) < 0:
        return []
    before = max(1, bisect.bisect_right(range(1, len(ids) + 1), start, key=lambda n: len(chat.decode(ids[:n]))))
    return [1] * before + [IN_A_CALL] * (len(ids) - before)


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
