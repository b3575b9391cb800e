"""How a conversation's calls are imitated, so that a small model learns when an optional argument follows."""

import re

from toolrl.chat.format import ChatFormat

_QUOTE_AND_MORE = re.compile(r'"[,}\]]')
AFTER_A_QUOTE = 16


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


def emphasis(chat: ChatFormat, before: int, token: int) -> int:
    """The factor on a token's weight. The noise of a reply's free wording would drown the one mark that decides."""
    return AFTER_A_QUOTE if chat.decode([before]) == '"' and _QUOTE_AND_MORE.match(chat.decode([before, token])) else 1
