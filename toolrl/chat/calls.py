"""Reads the calls in a turn. Parsers are strict: a broken call is reported, never repaired or taken for an answer."""

import copy
import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from toolrl.episode import ToolCall, ToolSchema, Turn
from toolrl.tasks.python_calls import read_calls
from toolrl.tasks.schemas import types_of

OPEN_CALL, CLOSE_CALL = "<tool_call>", "</tool_call>"
OPEN_THINK, CLOSE_THINK = "<think>", "</think>"
DEEPEST_ARGUMENTS = 64
LARGEST_CALL = 500_000
MOST_CALLS = 256
_TAG = re.compile(r"</?(?:tool_call|think)>")
_TAG_OR_FUNCTION = re.compile(r"</?(?:tool_call|think)>|<function=")
_PYTHON_TAGS = "<|tool_call_start|>", "<|tool_call_end|>"
_PYTHON_TAG = re.compile(r"</?think>|<\|tool_call_(?:start|end)\|>")
_SPACE = re.compile(r"\s*")
_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>")
_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_FUNCTION_END = re.compile(r"\s*</function>")
_LLAMA_CALL = re.compile(r"<\|python_tag\|>|\{\s*['\"](?:name|parameters|type['\"]\s*:\s*['\"]function)['\"]")


class BrokenCall(ValueError):
    """A call that can't be read. The model is told why."""


@dataclass(frozen=True)
class Syntax:
    """One way of writing calls, with its parser."""

    name: str
    parse: Callable[[str, list[ToolSchema]], Turn]
    knows_prompt: bool = False  # It needs no telling that the prompt has opened a reasoning block.


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:20]} is not a finite number")
    return number


_JSON = json.JSONDecoder(parse_float=_finite, parse_constant=_finite)


def _skip_space(text: str, position: int) -> int:
    return _SPACE.match(text, position).end()  # type: ignore[union-attr]


def _read_json(text: str, start: int) -> tuple[Any, int]:
    try:
        return _JSON.raw_decode(text, _skip_space(text, start))
    except (ValueError, RecursionError) as error:
        raise BrokenCall(f"the call is not valid JSON ({getattr(error, 'msg', 'a value is out of range')})") from None


def checked_call(name: Any, arguments: Any) -> ToolCall:
    if not isinstance(name, str) or not name:
        raise BrokenCall('the call needs a "name"')
    if not isinstance(arguments, dict):
        raise BrokenCall("the call needs its arguments as an object")
    level: list[Any] = [arguments]
    for _ in range(DEEPEST_ARGUMENTS):
        members = (each.values() if isinstance(each, dict) else each for each in level)
        level = [member for group in members for member in group if isinstance(member, dict | list)]
    if level:
        raise BrokenCall("the arguments are nested too deeply")
    try:
        size = len(json.dumps([name, arguments], ensure_ascii=False).encode())
    except (UnicodeEncodeError, TypeError):
        raise BrokenCall("the call holds something that is not valid text") from None
    if size > LARGEST_CALL:
        raise BrokenCall(f"the call is over {LARGEST_CALL:,} bytes")
    return ToolCall(name, arguments)


def _json_body(text: str, start: int, tools: list[ToolSchema], key: str = "arguments") -> tuple[ToolCall, int]:
    body, end = _read_json(text, start)
    if not isinstance(body, dict):
        raise BrokenCall("the call must be a JSON object")
    return checked_call(body.get("name"), body.get(key)), end


def _granite_body(text: str, start: int, tools: list[ToolSchema]) -> tuple[ToolCall, int]:
    """Granite 4 sometimes writes the arguments as a string of JSON, and its parser in vLLM reads that."""
    body, end = _read_json(text, start)
    if isinstance(body, dict) and isinstance(written := body.get("arguments"), str):
        arguments, length = _read_json(written, 0)
        return checked_call(body.get("name"), None if written[length:].strip() else arguments), end
    return _json_body(text, start, tools)


def _python_body(text: str, start: int, tools: list[ToolSchema]) -> tuple[list[ToolCall], int]:
    if (end := text.find(_PYTHON_TAGS[1], start)) < 0:
        raise BrokenCall(f"the call must end with {_PYTHON_TAGS[1]}")
    try:
        return [checked_call(*call) for call in read_calls(text[start:end])], end
    except ValueError as error:
        raise BrokenCall(str(error)[:200]) from None


def _typed_value(text: str, name: str, parameters: dict[str, Any]) -> Any:
    """XML holds only text, so the schema says whether `007` is meant as text."""
    kinds = types_of(parameters.get("properties", {}).get(name), parameters)
    if "string" in kinds and not ("null" in kinds and text in ("null", "None")):
        return text
    try:  # the templates write these three as Python does
        return _JSON.decode({"True": "true", "False": "false", "None": "null"}.get(text.strip(), text))
    except (ValueError, RecursionError):
        return text


def _xml_body(text: str, start: int, tools: list[ToolSchema]) -> tuple[ToolCall, int]:
    if not (function := _FUNCTION.match(text, start)):
        raise BrokenCall("the call must start with <function=NAME>")
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools}
    arguments, position = {}, function.end()
    while parameter := _PARAMETER.match(text, position):
        if "\n<parameter=" in parameter[2]:
            raise BrokenCall("a parameter is not closed with </parameter>")
        arguments[parameter[1]] = _typed_value(parameter[2], parameter[1], schemas.get(function[1], {}))
        position = parameter.end()
    if not (end := _FUNCTION_END.match(text, position)):
        raise BrokenCall("expected <parameter=NAME>...</parameter> or </function>")
    return checked_call(function[1], arguments), end.end()


def _parse_tagged(
    text: str,
    tools: list[ToolSchema],
    read_body: Callable[..., tuple[ToolCall | list[ToolCall], int]],
    tags: re.Pattern[str],
    around: tuple[str, str] = (OPEN_CALL, CLOSE_CALL),
) -> Turn:
    """Scans from the left, so that a tag inside a call's string or inside reasoning is only text."""
    turn, content, reasoning, position = Turn(text), [], [], 0
    tried, (opening, closing) = 0, around
    while tag := tags.search(text, position):
        if (tried := tried + (tag[0] != OPEN_THINK)) > MOST_CALLS:  # each broken one may cost a scan of the rest
            return Turn(text, content=text.strip(), problem=f"a turn holds at most {MOST_CALLS} calls")
        content.append(text[position : tag.start()])
        position = tag.end()
        if tag[0] == OPEN_THINK:
            end = text.find(CLOSE_THINK, position)
            reasoning.append(text[position : len(text) if end < 0 else end])
            position = len(text) if end < 0 else end + len(CLOSE_THINK)
        elif tag[0] == CLOSE_THINK and (turn.calls or turn.malformed):
            turn.problem = turn.problem or f"{CLOSE_THINK} closes nothing"
        elif tag[0] == CLOSE_THINK:  # never opened, which templates read as reasoning up to here
            turn, content, reasoning = Turn(text), [], [text[: tag.start()].replace(OPEN_THINK, "")]
        else:
            try:
                if tag[0] != opening:
                    raise BrokenCall(f"a call must start with {opening}")
                call, end = read_body(text, position, tools)
                end = _skip_space(text, end)
                if not text.startswith(closing, end):
                    raise BrokenCall(f"the call must end with {closing}")
                turn.calls += call if isinstance(call, list) else [call]
                position = end + len(closing)
            except BrokenCall as problem:
                turn.problem = turn.problem or str(problem)
                content.append(tag[0])
    if len(turn.calls) > MOST_CALLS:
        turn.calls, turn.problem = [], f"a turn holds at most {MOST_CALLS} calls"
    turn.content = "".join([*content, text[position:]]).strip()
    turn.reasoning = "\n".join(filter(None, map(str.strip, reasoning)))
    return turn


def _is_json_answer(text: str, tools: list[ToolSchema]) -> bool:
    """Such as `{"name": "Ada"}`: whole JSON that names no tool and passes no arguments."""
    try:
        _JSON.decode(text)
    except (ValueError, RecursionError):
        return False
    names = "|".join(re.escape(tool["function"]["name"]) for tool in tools) or "(?!)"
    return not re.search(rf'"(?:parameters|arguments)"\s*:|"name"\s*:\s*"(?:{names})"', text)


def _parse_llama(text: str, tools: list[ToolSchema]) -> Turn:
    """Llama 3 has no tags: a call is a whole turn of JSON."""
    body = text.strip().removeprefix("<|python_tag|>")
    if not _LLAMA_CALL.search(text) or _is_json_answer(text, tools):
        return Turn(text, content=text.strip())
    try:
        call, end = _json_body(body, 0, tools, key="parameters")
        if body[end:].strip():
            raise BrokenCall("a turn holds one call and nothing else")
    except BrokenCall as problem:
        return Turn(text, content=text.strip(), problem=str(problem))
    return Turn(text, calls=[call])


JSON_IN_TAGS = Syntax("JSON in tags", lambda text, tools: _parse_tagged(text, tools, _json_body, _TAG))
XML_PARAMETERS = Syntax("XML parameters", lambda text, tools: _parse_tagged(text, tools, _xml_body, _TAG_OR_FUNCTION))
GRANITE_JSON = Syntax(JSON_IN_TAGS.name, lambda text, tools: _parse_tagged(text, tools, _granite_body, _TAG))
PYTHON_CALLS = Syntax(
    "Python calls", lambda text, tools: _parse_tagged(text, tools, _python_body, _PYTHON_TAG, _PYTHON_TAGS)
)
LLAMA_JSON = Syntax("Llama 3 JSON", _parse_llama)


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
