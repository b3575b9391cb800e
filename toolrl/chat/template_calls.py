"""The call syntax of other model families, read with the response templates that TRL ships."""

import copy
import re
from typing import Any

from toolrl.chat.calls import Syntax, checked_call
from toolrl.episode import ToolSchema, Turn

_MARKER = re.compile(r"<[^<>\s]*(?:tool|call|arg_|function)[^<>\s]*>|to=functions")


def _response_template(tokenizer: Any) -> dict[str, Any] | None:
    from trl.chat_template_utils import add_response_schema

    try:
        return (
            getattr(tokenizer, "response_template", None) or add_response_schema(copy.copy(tokenizer)).response_template
        )
    except ValueError:
        return None


def template_syntax(tokenizer: Any, prompt: str, call: str, answer: str) -> Syntax | None:
    """`prompt` ends where a turn starts. `call` and `answer` are a sample turn of each kind."""
    from transformers.utils.chat_parsing.response_parser import parse_response

    template = _response_template(tokenizer)
    if template is None:
        return None
    markers = set(_MARKER.findall(call)) - set(_MARKER.findall(answer))
    opening = next((marker for marker in reversed(_MARKER.findall(call)) if _opens_a_call(marker, template)), None)
    ending = re.search(r"(<[^<>]+>|.)\s*$", call)[1]  # type: ignore[index]

    def parse(text: str, tools: list[ToolSchema]) -> Turn:
        turn = Turn(text)
        try:
            message = parse_response(text, template, prefix=prompt, tools=tools)
            turn.content = (message.get("content") or "").strip()
            turn.reasoning = (message.get("reasoning_content") or message.get("thinking") or "").strip()
            functions = [each["function"] for each in message.get("tool_calls") or []]
            turn.calls = [checked_call(each.get("name"), each.get("arguments") or {}) for each in functions]
        except Exception:  # the parser raises whatever its parts do
            turn.content, turn.problem = text.strip(), "the call could not be read"
            return turn
        # The parser passes a broken call on as text, and takes the end of the turn for a missing closing tag.
        visible = text.replace(turn.reasoning, "") if turn.reasoning else text
        begun = visible.count(opening) if opening else 0
        unclosed = bool(turn.calls) and not turn.content and not visible.rstrip().endswith(ending)
        if any(marker in turn.content for marker in markers) or begun > len(turn.calls) or unclosed:
            turn.calls, turn.problem = [], "the call could not be read"
        elif not turn.calls and any(marker in visible for marker in markers):
            turn.problem = "the call could not be read"
        return turn

    return Syntax("TRL's response template", parse, knows_prompt=True)


def _opens_a_call(marker: str, template: dict[str, Any]) -> bool:
    field = template["fields"].get("tool_calls", {})
    return str(field.get("open") or field.get("open_pattern")).replace("\\", "").startswith(marker)
