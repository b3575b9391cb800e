"""A Modelfile whose Go template writes what the training template does.

The fixed text between any two messages is read off the training template, by rendering conversations of markers.
Ollama reorders and drops parts of a tool's schema, so the schemas that were trained with are written out in full.

And the weights as GGUF, for the models that Ollama's own converter gets wrong.

It knows a tokenizer by its regular expression. GPT-2's, which SmolLM has too, is not spelled out in the file, so
Ollama would split punctuation its own way, and a model trained on `{"` would see `{` and `"`.
"""

import json
from dataclasses import dataclass

from toolrl.chat.calls import CLOSE_CALL, CLOSE_THINK, JSON_IN_TAGS, OPEN_CALL, OPEN_THINK
from toolrl.chat.format import ChatFormat
from toolrl.episode import Message, ToolCall, ToolSchema, Turn, tool_message
from toolrl.errors import InputError

_SYSTEM, _A, _B = "zQ7system", "zQ7first", "zQ7second"
_CALL = ToolCall("zQ7name", {"zQ7key": 1})
_TOOL = {"type": "function", "function": {"name": "zQ7tool", "description": "zQ7about", "parameters": {"zQ7": 1}}}

# JSON with Python's spacing. Go's own would also escape <, > and &.
_DEFINITIONS = """\
{{- define "value" }}{{ $kind := printf "%T" . }}
{{- if eq $kind "string" }}{{ printf "%q" . }}
{{- else if eq $kind "[]interface {}" }}[{{ range $n, $v := . }}{{ if $n }}, {{ end }}
{{- template "value" $v }}{{ end }}]
{{- else if eq $kind "map[string]interface {}" }}{{ template "object" . }}
{{- else }}{{ json . }}{{ end }}{{ end }}
{{- define "object" }}{{ $comma := "" }}{{ "{" }}
{{- range $k, $v := . }}{{ $comma }}{{ printf "%q" $k }}: {{ template "value" $v }}
{{- $comma = ", " }}{{ end }}}{{ end }}
{{- define "parameters" }}{{ $comma := "" }}{"type": "object", "properties": {
{{- range $k, $p := .Properties }}{{ $comma }}{{ printf "%q" $k }}: {"type": {{ json $p.Type }}
{{- if $p.Description }}, "description": {{ printf "%q" $p.Description }}{{ end }}
{{- if $p.Enum }}, "enum": {{ template "value" $p.Enum }}{{ end }}
{{- if $p.Items }}, "items": {{ template "value" $p.Items }}{{ end }}}{{ $comma = ", " }}{{ end }}}
{{- if .Required }}, "required": [{{ range $n, $k := .Required }}{{ if $n }}, {{ end }}{{ printf "%q" $k }}{{ end }}]
{{- end }}}{{ end }}"""


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _say(text: str) -> str:
    return f"{{{{ {_literal(text)} }}}}" if text else ""


def _filled(text: str, actions: dict[str, str]) -> str:
    """The text as Go, with an action in the place of each marker."""
    for marker, action in actions.items():
        if marker in text:
            return action.join(_filled(part, actions) for part in text.split(marker))
    return _say(text)


def _between(text: str, first: str, second: str | None) -> str:
    start = text.index(first) + len(first)
    return text[start : text.index(second, start) if second else None]


@dataclass(frozen=True)
class _Frame:
    """The pieces of text that a template puts around messages."""

    chat: ChatFormat

    def gap(self, first: str, second: str) -> str:
        """What stands between two kinds of message. `calls` is a turn that ends, or else starts, with a call."""
        calling = Turn("", calls=[_CALL]).to_message()

        def message(kind: str, text: str) -> Message:
            return {"calls": calling, "tool": tool_message(0, _CALL.name, text)}.get(
                kind, {"role": kind, "content": text}
            )

        asked = {"role": "user", "content": "?"}
        before = {"user": [], "tool": [asked, Turn("", calls=[ToolCall("other", {})]).to_message()]}.get(first, [asked])
        after = {"end": [], "calls": [calling, tool_message(0, "", "")], "assistant": [message(second, _B), asked]}
        text = self.chat.render([*before, message(first, _A), *after.get(second, [message(second, _B)])], [_TOOL])
        text = text[text.index(_CALL.name) :] if first == "calls" else text
        return _between(text, CLOSE_CALL if first == "calls" else _A, {"end": None, "calls": OPEN_CALL}.get(second, _B))

    def head(self, system: bool, tools: list[ToolSchema]) -> str:
        opening = [{"role": "system", "content": _SYSTEM}] * system
        return self.chat.render([*opening, {"role": "user", "content": _A}], tools).partition(_A)[0]

    def schema(self, tool: ToolSchema) -> str:
        place = next(n for n, line in enumerate(self.head(True, [_TOOL]).split("\n")) if "zQ7tool" in line)
        return self.head(True, [tool]).split("\n")[place]

    def calls(self) -> str:
        """A turn that speaks, and then makes two calls."""
        turn = Turn("", content=_A, calls=[_CALL, _CALL]).to_message()
        text = self.chat.render([{"role": "user", "content": "?"}, turn, tool_message(0, "", _B)], [_TOOL])
        return _between(text, _A, _B)


def _if_trained(tools: list[ToolSchema], condition: str, bodies: list[str], otherwise: str) -> str:
    tests = [
        condition.format(name=_literal(tool["function"]["name"]), about=_literal(tool["function"]["description"]))
        for tool in tools
    ]
    branches = "".join(f"{{{{- else if {test} }}}}{body}\n" for test, body in zip(tests, bodies, strict=True))
    return f"{{{{ if false }}}}\n{branches}{{{{- else }}}}{otherwise}{{{{ end }}}}"


def _head(frame: _Frame, tools: list[ToolSchema]) -> str:
    line = frame.schema(_TOOL)
    fields = {
        '"zQ7tool"': '{{ printf "%q" .Function.Name }}',
        '"zQ7about"': '{{ printf "%q" .Function.Description }}',
        '{"zQ7": 1}': '{{ template "parameters" .Function.Parameters }}',
        "zQ7tool": "{{ .Function.Name }}",  # as a short `tool_prompt` has them
        "zQ7about": "{{ .Function.Description }}",
    }
    same = "and (eq .Function.Name {name}) (eq .Function.Description {about})"
    one = _if_trained(tools, same, [_say(frame.schema(tool)) for tool in tools], _filled(line, fields))
    separator = _between(frame.head(True, [_TOOL, _TOOL]), line, line)
    actions = {_SYSTEM: "{{ .System }}", line: '{{ template "tools" .Tools }}'}
    both, system, only_tools, neither = (
        _filled(frame.head(has_system, listed), actions) for has_system in (True, False) for listed in ([_TOOL], [])
    )
    return (
        f'{{{{- define "tools" }}}}{{{{ range $n, $_ := . }}}}{{{{ if $n }}}}{_say(separator)}{{{{ end }}}}{one}'
        "{{ end }}{{ end }}\n"
        f"{{{{- if and .System .Tools }}}}{both}\n{{{{- else if .System }}}}{system}\n"
        f"{{{{- else if .Tools }}}}{only_tools}\n{{{{- else }}}}{neither}{{{{ end }}}}"
    )


def _arguments(tool: ToolSchema) -> str:
    """In the schema's order, as a model writes them. Go would sort them."""
    members = "".join(
        f"{{{{ range $k, $v := .Function.Arguments }}}}{{{{ if eq $k {_literal(name)} }}}}"
        '{{ $comma }}{{ printf "%q" $k }}: {{ template "value" $v }}{{ $comma = ", " }}{{ end }}{{ end }}'
        for name in tool["function"]["parameters"].get("properties", {})
    )
    return f'{{{{ $comma := "" }}}}{_say("{")}{members}{_say("}")}'


def _calls(frame: _Frame, tools: list[ToolSchema]) -> str:
    """Ollama takes the text that comes first under `if .ToolCalls` as the tag to look for in replies."""
    text = frame.calls()
    arguments = _if_trained(
        tools, "eq .Function.Name {name}", list(map(_arguments, tools)), '{{ template "object" .Function.Arguments }}'
    )
    body = _filled(
        _between(text, OPEN_CALL, CLOSE_CALL) + CLOSE_CALL,
        {_CALL.name: "{{ .Function.Name }}", json.dumps(_CALL.arguments): arguments},
    )
    return (
        f"{{{{- if and .Content $calls }}}}{_say(text.partition(OPEN_CALL)[0])}{{{{ end }}}}\n"
        f"{{{{- if .ToolCalls }}}}{OPEN_CALL}{{{{ range $n, $_ := .ToolCalls }}}}"
        f"{{{{ if $n }}}}{_say(_between(text, CLOSE_CALL, OPEN_CALL) + OPEN_CALL)}{{{{ end }}}}{body}"
        "{{ end }}{{ end }}"
    )


def _gaps(frame: _Frame, pairs: list[tuple[str, str]]) -> str:
    cases = (
        f'{{{{- if and (eq $last "{a}") (eq $kind "{b}") }}}}{_say(frame.gap(a, b))}{{{{ end }}}}' for a, b in pairs
    )
    return "\n".join(cases)


def go_template(chat: ChatFormat, tools: list[ToolSchema]) -> str:
    frame = _Frame(chat)
    answers = [(heard, turn) for heard in ("user", "tool") for turn in ("assistant", "calls")]
    # Never true, but it tells Ollama which tags hold reasoning. Without that, 0.30 prefers a Jinja that has them.
    thinks = f"{{{{- if and false .Thinking }}}}{OPEN_THINK}{{{{ .Thinking }}}}{CLOSE_THINK}{{{{ end }}}}"
    return "\n".join(
        [
            _DEFINITIONS,
            _head(frame, tools),
            '{{- $last := "" }}{{ $kind := "" }}',
            '{{- range .Messages }}{{ if ne .Role "system" }}{{ $calls := .ToolCalls }}{{ $kind = .Role }}',
            # Ollama 0.30 prefers a file's Jinja to a template that lacks this very comparison.
            '{{- if eq .Role "tool" }}{{ $kind = "tool" }}{{ end }}',
            '{{- if and $calls (not .Content) }}{{ $kind = "calls" }}{{ end }}',
            _gaps(frame, [*answers, ("assistant", "user"), ("calls", "tool"), ("tool", "tool"), ("tool", "user")]),
            *([thinks] if OPEN_THINK in chat.tokenizer.get_added_vocab() or OPEN_THINK in chat.template else []),
            "{{- .Content }}",
            _calls(frame, tools),
            '{{- $last = .Role }}{{ if $calls }}{{ $last = "calls" }}{{ end }}{{ end }}{{ end }}{{ $kind = "end" }}',
            _gaps(frame, [("user", "end"), ("tool", "end")]),
        ]
    )


def modelfile(weights: str, chat: ChatFormat, tools: list[ToolSchema], system: str, context: int) -> str:
    if chat.syntax.name != JSON_IN_TAGS.name:
        raise InputError(
            f"An Ollama template can be written only for calls as JSON in tags, and this model's are "
            f"{chat.syntax.name}. Serve it with vLLM, or train with `model.tool_format: toolrl`."
        )
    try:
        template = go_template(chat, tools)
    except (ValueError, StopIteration):
        raise InputError("This model's chat template has no equivalent that toolrl can write for Ollama.") from None
    # Ollama's defaults would penalise repeats, and a call repeats the numbers in its prompt.
    settings = {"temperature": 0, "top_k": 0, "top_p": 1, "repeat_penalty": 1, "num_ctx": context}
    lines = [f"FROM {weights}", f'TEMPLATE """{template}"""']
    if system and '"""' not in system and not system.endswith('"'):  # a Modelfile has no escapes
        lines.append(f'SYSTEM """{system}"""')
    lines += [f"PARAMETER {name} {value}" for name, value in settings.items()]
    return "\n".join([*lines, *(f'PARAMETER stop "{chat.decode([stop])}"' for stop in sorted(chat.stop_ids)), ""])
