"""The grammar that a request puts on a reply: JSON that fits a schema, or a call to one of some tools."""

import functools
import json
from dataclasses import dataclass
from typing import Any

from toolrl.chat.calls import CLOSE_THINK
from toolrl.chat.format import ChatFormat
from toolrl.episode import ChatRequest, ToolCall, Turn
from toolrl.errors import InputError
from toolrl.tasks.schemas import is_too_deep

_NAME, _ARGUMENTS = "zQ7nameQ7z", {"zQ7keyQ7z": 1}
# With free whitespace, a model that doesn't want to write JSON writes spaces up to its cap.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


@dataclass(frozen=True)
class Grammar:
    """A reply's grammar, as llguidance's matcher."""

    matcher: Any
    vocabulary: int
    is_whole: bool  # Otherwise it covers only the start of the reply.


@functools.lru_cache(maxsize=4)
def _tokenizer(chat: ChatFormat) -> Any:
    import llguidance.hf

    return llguidance.hf.from_tokenizer(chat.tokenizer, eos_token=sorted(chat.stop_ids))


def token_bytes(chat: ChatFormat, token: int) -> bytes:
    """A token may hold only a part of a character."""
    tokenizer = _tokenizer(chat)
    if token >= tokenizer.vocab_size or tokenizer.is_special_token(token):
        return chat.decode([token]).encode()
    return tokenizer.decode_bytes([token])


def _literal(chat: ChatFormat, text: str) -> str:
    """llguidance takes a control token only by its id."""
    tokenizer, parts = _tokenizer(chat), []
    for piece in filter(None, chat.split_at_control_tokens(text)):
        ids = chat.encode(piece)
        is_control = len(ids) == 1 and tokenizer.is_special_token(ids[0])
        parts.append(f"<[{ids[0]}]>" if is_control else json.dumps(piece))
    return " ".join(parts)


def _json(schema: dict[str, Any], **options: Any) -> str:
    return "%json " + json.dumps(schema | {"x-guidance": _SPACING | options})


def _as_far_as_possible(schema: dict[str, Any], otherwise: dict[str, Any]) -> str:
    """The agent checks what llguidance can't enforce, such as `uniqueItems`."""
    from llguidance import LLMatcher

    rule = _json(schema, lenient=True, coerce_one_of=True)
    return _json(otherwise) if is_too_deep(schema) or LLMatcher.validate_grammar(f"start: {rule}") else rule


def _arguments(parameters: dict[str, Any]) -> str:
    closed = {"additionalProperties": False} if "properties" in parameters else {}
    return _as_far_as_possible(closed | parameters | {"type": "object"}, {"type": "object"})


def _calls(chat: ChatFormat, request: ChatRequest) -> tuple[str, bool]:
    """Read off the template's own way of writing a call. Arguments that are not JSON there are left to the model."""

    def written(count: int) -> str:
        message = Turn("", calls=[ToolCall(_NAME, _ARGUMENTS)] * count).to_message()
        return chat.write(message, request.tools).rpartition(CLOSE_THINK)[2].strip()

    one, functions = written(1), [t["function"] for t in request.tools if t["function"]["name"] in request.required]
    before, is_json, after = one.partition(json.dumps(_ARGUMENTS))
    if not is_json:
        start = one[: one.index(_NAME) + len(_NAME) + 1]
        return "start: GAP? call\ncall: " + " | ".join(
            _literal(chat, start.replace(_NAME, f["name"])) for f in functions
        ), False
    rules = [f"arguments_{n}: {_arguments(function['parameters'])}" for n, function in enumerate(functions)]
    options = [
        f"{_literal(chat, before.replace(_NAME, function['name']))} arguments_{n} {_literal(chat, after)}"
        for n, function in enumerate(functions)
    ]
    try:
        two = written(2) if request.parallel_calls else ""
    except InputError:  # the template takes one call a turn
        two = ""
    repeats = len(two) >= 2 * len(one) and two.startswith(one) and two.endswith(one)
    more = f" ({_literal(chat, two[len(one) : len(two) - len(one)])} call)*" if repeats else ""
    return "\n".join([f"start: GAP? call{more}", f"call: {' | '.join(options)}", *rules]), True


def grammar_for(chat: ChatFormat, request: ChatRequest) -> Grammar:
    from llguidance import LLMatcher

    if request.required:
        rules, is_whole = _calls(chat, request)
    else:
        rules, is_whole = f"start: GAP? answer\nanswer: {_as_far_as_possible(request.schema or {}, {})}", True
    tokenizer = _tokenizer(chat)
    matcher = LLMatcher(tokenizer, rules + "\nGAP: /[ \\n]{1,2}/", log_level=0)
    if matcher.is_error():
        raise InputError(f"The request's schema can't be enforced: {matcher.get_error()[:300]}")
    return Grammar(matcher, tokenizer.vocab_size, is_whole)
