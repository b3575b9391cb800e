"""Counts a turn's thinking, and closes it when it runs over its budget."""

from toolrl.chat.calls import CLOSE_THINK, OPEN_THINK
from toolrl.chat.format import ChatFormat
from toolrl.episode import THINK_TOOL, ToolCall, ToolSchema, Turn

_THOUGHT = "zQ7thoughtQ7z"

_SAMPLE = Turn("", calls=[ToolCall(THINK_TOOL, {"thought": _THOUGHT})])


def _scratchpad_frame(chat: ChatFormat, tools: list[ToolSchema]) -> tuple[str, str]:
    """What the model writes before a thought, and after it."""
    written = chat.write(_SAMPLE.to_message(), tools).rpartition(CLOSE_THINK)[2]
    opening, _, closing = written.lstrip().partition(_THOUGHT)
    return opening, closing


def thinking_tokens(chat: ChatFormat, turn: Turn, tools: list[ToolSchema], has_scratchpad: bool) -> int:
    notes = [call.arguments for call in turn.calls if has_scratchpad and call.name == THINK_TOOL]
    texts = [turn.reasoning, *(str(value) for arguments in notes for value in arguments.values())]
    if has_scratchpad and not notes and (turn.cut_off or turn.malformed):  # or the longest thoughts would be free
        opening, closing = _scratchpad_frame(chat, tools)
        outside = turn.text.replace(turn.reasoning, "") if turn.reasoning else turn.text
        texts += [begun.partition(closing)[0] for begun in outside.split(opening)[1:]]
    return sum(len(chat.encode(text)) for text in texts if text)


def closing_ids(chat: ChatFormat, ids: list[int], tools: list[ToolSchema], has_scratchpad: bool) -> list[int]:
    """The tokens that end the reasoning block or scratchpad call that is open. None are needed if neither is."""
    text = chat.decode(ids)
    whole = chat.with_open_thinking(text)
    if whole.rfind(OPEN_THINK) > whole.rfind(CLOSE_THINK):
        return chat.close_thinking
    if has_scratchpad:
        opening, closing = _scratchpad_frame(chat, tools)
        _, begun, thought = text.rpartition(opening)
        if begun and closing not in thought:
            written = next(n for n in range(len(closing), -1, -1) if thought.endswith(closing[:n]))
            return [*chat.encode(closing[written:]), chat.stop_for(_SAMPLE)]
    return []
