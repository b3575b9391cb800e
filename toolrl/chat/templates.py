"""Chooses a model's tool format by rendering a sample exchange and reading it back."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from toolrl.chat.calls import (
    GRANITE_JSON,
    JSON_IN_TAGS,
    LLAMA_JSON,
    PYTHON_CALLS,
    XML_PARAMETERS,
    Syntax,
    template_syntax,
)
from toolrl.episode import Message, ToolCall, ToolSchema, Turn, tool_message

PRELUDE = (Path(__file__).parent / "tools_prelude.jinja").read_text(encoding="utf-8")
_SHORT_TOOLS = (Path(__file__).parent / "short_tools.jinja").read_text(encoding="utf-8")
_FOR_BASE_MODELS = (
    "{{ bos_token or '' }}{% for message in messages %}{{ message['role'] | capitalize }}:{{ '\\n' }}"
    "{{ message['content'] }}{{ eos_token }}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{{ '\\n' }}{% endif %}"
)

_END_OF_DEFAULTS = "{#- The defaults above are those of training. #}"

Render = Callable[..., str]
"""Takes messages, tools and `prompt`, which says whether to start a new turn."""

SAMPLE_CALL = ToolCall("sample_tool", {"place": "Sample Town", "days": 3})
_PLACE, _DAYS = {"type": "string", "description": "Where."}, {"type": "integer", "description": "When."}
_PARAMETERS = {"type": "object", "properties": {"place": _PLACE, "days": _DAYS}, "required": ["place"]}
_FUNCTION = {"name": SAMPLE_CALL.name, "description": "Sample description.", "parameters": _PARAMETERS}
SAMPLE_TOOLS: list[ToolSchema] = [{"type": "function", "function": _FUNCTION}]
SAMPLE_QUESTION: list[Message] = [{"role": "user", "content": "Sample question"}]
SAMPLE_ANSWER: Message = {"role": "assistant", "content": "Sample answer"}
SAMPLE_EXCHANGE: list[Message] = [
    *SAMPLE_QUESTION,
    Turn("", calls=[SAMPLE_CALL]).to_message(),
    tool_message(0, SAMPLE_CALL.name, "Sample result"),
]


def own_template(tokenizer: Any) -> str | None:
    template = tokenizer.chat_template
    template = template.get("tool_use") or template.get("default") if isinstance(template, dict) else template
    return template and template.rpartition(_END_OF_DEFAULTS)[2]


def with_defaults(template: str, options: dict[str, Any]) -> str:
    """So that whoever serves the saved template renders what training did, without knowing the recipe."""
    lines = [f"{{%- set {key} = {key} if {key} is defined else {value!r} -%}}\n" for key, value in options.items()]
    return "".join([*lines, _END_OF_DEFAULTS, template]) if lines else template


def with_tool_prompt(template: str, tool_prompt: str) -> str:
    """The template itself shortens the schemas, so that a server does so too. toolrl's format gives each a line."""
    if tool_prompt == "full":
        return template
    settings = {"toolrl_tool_prompt": f"'{tool_prompt}'", "toolrl_as_lines": str(is_toolrl_format(template)).lower()}
    lines = [f"{{%- set {key} = {value} -%}}\n" for key, value in settings.items()]
    return "".join([*lines, _SHORT_TOOLS, _END_OF_DEFAULTS, template])


def saved_tool_prompt(tokenizer: Any) -> str:
    """The one that a model was trained with, as `with_tool_prompt` recorded it."""
    found = re.search(r"set toolrl_tool_prompt = '(\w+)'", str(tokenizer.chat_template))
    return found[1] if found else "full"


def with_toolrl_format(template: str | None, render_with: Callable[[str], Render]) -> str:
    template = template or _FOR_BASE_MODELS
    try:
        system = {"role": "system", "content": "Sample system"}
        has_system_role = system["content"] in render_with(template)([system, *SAMPLE_QUESTION], [])
    except Exception:  # templates raise to refuse a role
        has_system_role = False
    return f"{{%- set toolrl_system_role = {str(has_system_role).lower()} -%}}\n{PRELUDE}{template}"


def is_toolrl_format(template: str | None) -> bool:
    return "toolrl_system_role" in (template or "")


def has_reasoning(template: str) -> bool:
    return bool(re.search(r"<think>|reasoning_content|\.thinking", template.replace(PRELUDE, "")))


def what_template_drops(render: Render) -> str | None:
    """What keeps a template from carrying tools, or None if it does."""
    try:
        text = render(SAMPLE_EXCHANGE, SAMPLE_TOOLS)
    except Exception:
        return "raises on tool messages"
    parts = {"tool schemas": "Sample description", "calls": "Sample Town", "results": "Sample result"}
    dropped = [part for part, sample in parts.items() if sample not in text]
    return f"drops {' and '.join(dropped)}" if dropped else None


def turn_text(render: Render, before: list[Message], message: Message, tools: list[ToolSchema]) -> str:
    """What a model would write for this message, with its end-of-turn token."""
    prompt, whole = render(before, tools), render([*before, message], tools, prompt=False)
    shared = os.path.commonprefix([prompt, whole])  # noqa: RUF071  (these are not paths)
    if shared != prompt and shared.rfind("<") > shared.rfind(">"):  # as where `<think>` and `<tool_call>` part
        shared = shared[: shared.rfind("<")]
    return whole[len(shared) :]


def native_syntax(render: Render, tokenizer: Any, until_stop: Callable[[str], str]) -> Syntax | None:
    """The parser that reads back the template's own sample call."""
    sample = Turn("", calls=[SAMPLE_CALL]).to_message()
    call, answer = (
        until_stop(turn_text(render, SAMPLE_QUESTION, each, SAMPLE_TOOLS)) for each in (sample, SAMPLE_ANSWER)
    )

    def reads_back(syntax: Syntax) -> bool:
        turn = syntax.parse(call, SAMPLE_TOOLS)
        return turn.calls == [SAMPLE_CALL] and not turn.malformed

    in_tags = GRANITE_JSON if "<|start_of_role|>" in render(SAMPLE_QUESTION, SAMPLE_TOOLS) else JSON_IN_TAGS
    if strict := next(filter(reads_back, (in_tags, XML_PARAMETERS, LLAMA_JSON, PYTHON_CALLS)), None):
        return strict
    other = template_syntax(tokenizer, render(SAMPLE_QUESTION, SAMPLE_TOOLS), call, answer)
    return other if other and reads_back(other) else None


_PROBE = "Sample probe"


def with_thinking_field(message: Message) -> Message:
    """gpt-oss's and LFM2.5's templates read reasoning from `thinking`, which older transformers leave empty."""
    return {"thinking": reasoning} | message if (reasoning := message.get("reasoning_content")) else message


@dataclass(frozen=True)
class TemplateQuirks:
    """Where a template wants a message in another shape than toolrl keeps it in."""

    speaks_beside_reasoning: bool = True
    """Whether a turn with calls may hold both reasoning and other text."""
    takes_lone_results: bool = True
    """Whether a tool message may follow a turn without calls, as the error for a broken call does."""

    @classmethod
    def of(cls, render: Render) -> "TemplateQuirks":
        def rendered(*messages: Message) -> str:
            try:
                return render([*SAMPLE_QUESTION, *messages], SAMPLE_TOOLS)
            except Exception:  # templates raise to refuse a shape
                return ""

        both = Turn("", "Sample text", "Sample reasoning", [SAMPLE_CALL]).to_message()
        return cls(
            speaks_beside_reasoning=bool(rendered(both, SAMPLE_EXCHANGE[-1])),
            takes_lone_results=_PROBE in rendered(SAMPLE_ANSWER, tool_message(0, "error", _PROBE)),
        )

    def translate(self, messages: list[Message]) -> list[Message]:
        translated, awaits_results = [], False
        for message in messages:
            if message["role"] != "tool":
                awaits_results = bool(message.get("tool_calls"))
                reasoning, text = message.get("reasoning_content"), message.get("content")
                if awaits_results and reasoning and text and not self.speaks_beside_reasoning:
                    message = message | {"reasoning_content": f"{reasoning}\n{text}", "content": ""}
            elif not (awaits_results or self.takes_lone_results):
                message = {"role": "user", "content": message["content"]}
            translated.append(message)
        return translated
