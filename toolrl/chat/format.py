"""How one model reads a conversation and writes a call."""

import functools
import json
import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from toolrl.chat import templates
from toolrl.chat.calls import CLOSE_THINK, JSON_IN_TAGS, OPEN_THINK, Syntax
from toolrl.chat.templates import TemplateQuirks, with_thinking_field
from toolrl.episode import THINK_TOOL, Message, ToolCall, ToolSchema, Turn
from toolrl.errors import InputError, describe
from toolrl.tasks.schemas import in_schema_order


class ChatFormat:
    """Sets the tokenizer's template to the one used, so that a checkpoint is saved with it."""

    def __init__(
        self,
        tokenizer: Any,
        stop_ids: Iterable[int] = (),
        tool_format: str = "auto",
        options: dict[str, Any] | None = None,
        tool_prompt: str | None = "full",
    ) -> None:
        """A `tool_prompt` of None keeps the one that a trained model's template was saved with, and its options."""
        self.tokenizer = tokenizer
        self.saved_template = saved = tokenizer.chat_template
        self.options = options or {}
        self._escaper = SpecialTokenEscaper(tokenizer)
        own = tokenizer.chat_template = templates.own_template(tokenizer)
        self.template = own or templates.with_toolrl_format(None, self._renderer)
        self._quirks = TemplateQuirks()
        self.end_of_turn = self._find_end_of_turn(stop_ids := frozenset(stop_ids))
        self.stop_ids = frozenset({*stop_ids, self.end_of_turn, tokenizer.eos_token_id} - {None})
        self._stop_texts = [self.decode([stop]) for stop in sorted(self.stop_ids)]
        self.syntax, self.note = self._choose_syntax(own, tool_format)
        self.is_native = own is not None and self.template == own  # Whether the model has seen this format before.
        is_as_saved = tool_prompt is None and self.is_native and isinstance(saved, str)
        self.template = saved if is_as_saved else templates.with_tool_prompt(self.template, tool_prompt or "full")
        tokenizer.chat_template = templates.with_defaults(self.template, self.options)
        self._quirks = TemplateQuirks.of(self._renderer(self.template))
        self._end_of_call = self._find_end_of_call()
        prompt = self.render(templates.SAMPLE_QUESTION, []).rstrip()
        self._thinking_is_open = prompt.endswith(OPEN_THINK)
        self.reasons = templates.has_reasoning(self.template) and not prompt.endswith(CLOSE_THINK)
        """Whether the model is meant to reason before it acts."""

    def _choose_syntax(self, own: str | None, tool_format: str) -> tuple[Syntax, str]:
        if templates.is_toolrl_format(own):
            return JSON_IN_TAGS, "toolrl's, which this model's template already holds"
        if tool_format == "toolrl":
            why = "the recipe asks for it"
        elif own is None:
            why = "the model has no chat template"
        elif problem := templates.what_template_drops(self._renderer(own)):
            why = f"the model's template {problem}"
        elif syntax := templates.native_syntax(self._renderer(own), self.tokenizer, self.until_stop):
            return syntax, f"the model's own ({syntax.name})"
        else:
            why = "no parser knows the model's call syntax"
        if tool_format == "native":
            raise InputError(f"`model.tool_format` is native, but {why}. Use auto.")
        self.template = templates.with_toolrl_format(own, self._renderer)
        return JSON_IN_TAGS, f"toolrl's, because {why}"

    def _renderer(self, template: str) -> templates.Render:
        def render(messages: list[Message], tools: list[ToolSchema], prompt: bool = True) -> str:
            return self.tokenizer.apply_chat_template(
                self._escaper.escape([with_thinking_field(message) for message in messages]),
                tools=self._escaper.escape(tools) or None,
                chat_template=template,
                add_generation_prompt=prompt,
                tokenize=False,
                **self.options,
            )

        return render

    def _find_end_of_turn(self, stop_ids: frozenset[int]) -> int:
        def after_answer(*then: Message) -> int | None:
            text = self.render([*templates.SAMPLE_QUESTION, templates.SAMPLE_ANSWER, *then], [], prompt=False)
            token = self._escaper.control_token.match(text.partition(templates.SAMPLE_ANSWER["content"])[2].lstrip())
            return self.tokenizer.convert_tokens_to_ids(token[0]) if token else None

        found = after_answer()
        if found is None:  # a model may end its turn by opening the user's
            opening = after_answer(*templates.SAMPLE_QUESTION)
            found = opening if opening in stop_ids else self.tokenizer.eos_token_id
        if found is None:
            raise InputError("The tokenizer has no end-of-turn or end-of-text token, so a turn could never end.")
        return found

    def _find_end_of_call(self) -> int:
        text = self.render(templates.SAMPLE_EXCHANGE, templates.SAMPLE_TOOLS)
        between = text.partition(templates.SAMPLE_CALL.arguments["place"])[2]
        return next((token for token in self.encode(between) if token in self.stop_ids), self.end_of_turn)

    def stop_for(self, turn: Turn) -> int:
        """Some families end a call with another token than an answer."""
        return self._end_of_call if turn.calls else self.end_of_turn

    def render(self, messages: list[Message], tools: list[ToolSchema], prompt: bool = True) -> str:
        """Text for `encode`. Control tokens spelled out in the messages are marked as ordinary text."""
        try:
            return self._renderer(self.template)(self._quirks.translate(messages), tools, prompt)
        except Exception as error:  # a template can raise anything
            raise InputError(f"The model's chat template refuses this conversation: {describe(error)}") from error

    def encode(self, text: str) -> list[int]:
        return self._escaper.encode(text)

    def decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def split_at_control_tokens(self, text: str) -> list[str]:
        return self._escaper.control_token.split(text)

    def until_stop(self, text: str) -> str:
        return text[: min((text.find(stop) for stop in self._stop_texts if stop in text), default=len(text))]

    def after_last_stop(self, text: str) -> str | None:
        ends = [text.rfind(stop) + len(stop) for stop in self._stop_texts if stop in text]
        return text[max(ends) :] if ends else None

    def write(self, message: Message, tools: list[ToolSchema]) -> str:
        """An assistant's message as the model would write it."""
        text = self.until_stop(templates.turn_text(self.render, templates.SAMPLE_QUESTION, message, tools))
        closes_itself = not self._thinking_is_open or "</think>" in text
        return text if closes_itself else f"\n</think>\n\n{text}"

    def ids_of(self, turn: Turn, tools: list[ToolSchema]) -> list[int]:
        """The tokens in which the model would write this turn."""
        schemas = {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in tools}
        calls = [
            replace(call, arguments=in_schema_order(call.arguments, schemas.get(call.name))) for call in turn.calls
        ]
        return [*self.encode(self.write(replace(turn, calls=calls).to_message(), tools)), self.stop_for(turn)]

    def with_open_thinking(self, text: str) -> str:
        """A turn's text, with the tag that some templates write for the model."""
        return OPEN_THINK + text if self._thinking_is_open else text

    def read(self, ids: list[int], finished: bool, tools: list[ToolSchema]) -> Turn:
        text = self.decode(ids[:-1] if finished else ids)
        turn = self.syntax.parse(text if self.syntax.knows_prompt else self.with_open_thinking(text), tools)
        turn.text, turn.cut_off = text, not finished
        if turn.cut_off:  # what it would have gone on to say is unknown, so nothing runs
            turn.calls = []
        return turn

    @functools.cached_property
    def close_thinking(self) -> list[int]:
        return self.encode("\n</think>\n\n")


# A Unicode noncharacter. Put inside a control token's spelling, it carries "only text" through the template.
MARK = "\ufdd0"


class SpecialTokenEscaper:
    """Keeps text from tasks and tools from being encoded as control tokens."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.get_added_vocab()
        # Some vocabularies add runs of whitespace, which are ordinary text.
        self._ids = {text: id_ for text, id_ in added.items() if len(text) > 1 and not text.isspace()}
        any_token = "|".join(map(re.escape, sorted(self._ids, key=len, reverse=True))) or "(?!)"
        self._starts = re.compile(f"(?=(?:{any_token})).", re.DOTALL)
        self.control_token = re.compile(f"({any_token})")

    def escape(self, value: Any) -> Any:
        """Mark every control token's spelling in a text, or in the texts of a message or schema."""
        if isinstance(value, str):
            return self._starts.sub(rf"\g<0>{MARK}", value.encode(errors="replace").decode())
        if isinstance(value, dict):
            return {self.escape(key): self.escape(member) for key, member in value.items()}
        return [self.escape(member) for member in value] if isinstance(value, list) else value

    def encode(self, text: str) -> list[int]:
        if MARK not in text:
            return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
        ids: list[int] = []
        for piece in self.control_token.split(text):
            if piece in self._ids:
                ids.append(self._ids[piece])
            else:
                ids += self._plain.encode(piece.replace(MARK, ""), add_special_tokens=False).ids
        return ids

    @functools.cached_property
    def _plain(self) -> Any:
        """The same tokenizer without its added tokens."""
        backend = self._tokenizer.backend_tokenizer
        return type(backend).from_str(json.dumps(json.loads(backend.to_str()) | {"added_tokens": []}))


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
