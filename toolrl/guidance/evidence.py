"""What the examples and successes show about each argument: how often it is given, and where its values are from.

A slot is a place in a tool's arguments: `query.column`, a list's items `tag.names[]`, or a free mapping's keys
`query.where{}` and values `query.where.*`. Each choice of an enum has a slot too: `query.aggregate="max"`.
"""

import itertools
import json
import math
from collections import Counter
from dataclasses import astuple, dataclass, field
from typing import Any

from toolrl.episode import Episode, ToolCall, ToolSchema
from toolrl.guidance.schemas import Schema
from toolrl.guidance.spans import PIECE, Context, Form, Span, shape
from toolrl.guidance.tagger import Tag, Tagger

_SHARED = ""  # the slot whose span weights count for all
_TAGGER = " tagger"  # its key in a checkpoint, which no slot has
_RATE = 0.2
_SHARED_RATE = 0.05
_CUE_RATE = 5.0
_NOTABLE_CHANCE = 0.02
_SELDOM = 0.1
_MOST_TAGGED = 24
_MOST_ENTRIES = 2000  # of each of a slot's tables
_SPANS_OFFERED = 40
_CONSTANTS_OFFERED = 20
_LONGEST_CONSTANT = 200
# Before any evidence: short spans of whole words.
_FIRST_WEIGHTS = {f"pieces {n}": -0.4 * n for n in range(1, 13)} | {
    "starts with a mark": -2.0,
    "ends with a mark": -1.5,
    "joins a word before": -1.0,
    "joins a word after": -1.0,
}


@dataclass
class Slot:
    """The evidence on one slot. Its fields are JSON, as checkpoints hold them."""

    uses: int = 0
    parts: int = 0  # A list's or a mapping's items, in all uses.
    empties: int = 0  # Its uses with no item.
    overlaps: int = 0  # A tool's uses in which two arguments were copied from the same words.
    copies: int = 0
    forms: dict[str, float] = field(default_factory=dict)  # Counts of copies, by their span's shape and `Form`.
    leads: dict[str, float] = field(default_factory=dict)  # The same, by a word before the span and `Form`.
    weights: dict[str, float] = field(default_factory=dict)  # Of a log-linear choice among spans, by feature.
    cues: dict[str, float] = field(default_factory=dict)  # How each word of the context moves its odds of a use.
    constants: dict[str, float] = field(default_factory=dict)  # Counts of the values that were not copied, as JSON.
    pieces: dict[str, float] = field(default_factory=dict)  # Counts of the words and marks in those that were not.

    @property
    def copied_share(self) -> float:
        return (self.copies + 0.5) / (self.uses + 1)


class Evidence:
    """One environment's slots."""

    def __init__(self, state: dict[str, Any] | None = None) -> None:
        state = dict(state or {})
        self.tagger = Tagger(state.pop(_TAGGER, {}))
        self._slots = {name: Slot(**slot) for name, slot in state.items()}
        self._slots.setdefault(_SHARED, Slot(weights=dict(_FIRST_WEIGHTS)))

    def state(self) -> dict[str, Any]:
        return {name: vars(slot) for name, slot in self._slots.items()} | {_TAGGER: self.tagger.weights}

    def __getitem__(self, name: str) -> Slot:
        return self._slots.get(name) or Slot()

    def share(self, name: str, parent: str, context: Context) -> float:
        """The chance that a use of `parent` holds `name`: its share so far, moved by the context's words."""
        share = min((self[name].uses + 0.25) / (self[parent].uses + 1), 0.99)
        cues = self[name].cues
        odds = share / (1 - share) * math.exp(max(-10.0, min(10.0, sum(cues.get(word, 0.0) for word in context.cues))))
        return odds / (1 + odds)

    def _learn_cues(self, name: str, parent: str, context: Context, is_there: bool) -> None:
        """One step of logistic regression."""
        if abs(error := is_there - self.share(name, parent, context)) >= _NOTABLE_CHANCE:
            slot = self._slots.setdefault(name, Slot())
            for word in context.cues:
                _add(slot.cues, word, _CUE_RATE * error / len(context.cues))

    def learn(self, success: Episode, tools: list[ToolSchema]) -> None:
        schemas = {tool["function"]["name"]: Schema.of(tool) for tool in tools}
        messages = list(success.opening)
        for turn in success.turns:
            context = Context(messages)
            calls = [call for call in turn.tool_calls if call.name in schemas and not call.error]
            for tool in schemas if calls else ():
                self._learn_cues(tool, _SHARED, context, any(call.name == tool for call in calls))
            for call in calls:
                self._learn_value(call.name, call.arguments, schemas[call.name], context)
                self._slots[call.name].overlaps += context.overlap(call.arguments)
                self._learn_tags(call, schemas[call.name], context)
            self._slots[_SHARED].uses += bool(calls)
            self._slots[_SHARED].parts += len(calls)
            messages += turn.observations

    def tagged(self, tool: str, schema: Schema) -> list[str]:
        """The arguments that the tagger chooses: plain ones that are nearly always copied, from words of their own.

        There are none for a tool that it has seen no use of.
        """
        plain = {name: self[f"{tool}.{name}"] for name, each in schema.members.items() if each.fitting().is_open_scalar}
        names = [name for name, slot in plain.items() if slot.uses - slot.copies <= _SELDOM * slot.uses]
        names = sorted(names, key=lambda name: (name not in schema.required, -plain[name].uses))[:_MOST_TAGGED]
        return names if len(names) > 1 and self[tool].overlaps < _SELDOM * self[tool].uses else []

    def _learn_tags(self, call: ToolCall, schema: Schema, context: Context) -> None:
        if not (names := self.tagged(call.name, schema)):
            return
        tags: list[Tag] = []
        for name in (each for each in call.arguments if each in names):
            _, sources = context.sources(str(call.arguments[name])) or (None, [])
            free = (a for a in sources if all(a.end <= b.span.start or b.span.end <= a.start for b in tags))
            tags += [Tag(name, span) for span in itertools.islice(free, 1)]
        self.tagger.learn(call.name, schema.only(names), tags, context)

    def copy_of(self, name: str, schema: Schema, span: Span) -> Any:
        """The span as a value of that slot, in its usual form. None if it can't be one."""
        forms = _forms_after(self[name], _forms_by_shape(self[name]), span)
        return schema.read(max(forms, key=forms.__getitem__).of(span.text))

    def tool_share(self, tool: str, context: Context) -> float:
        return self.share(tool, _SHARED, context)

    @property
    def calls_a_turn(self) -> float:
        return self[_SHARED].parts / max(1, self[_SHARED].uses)

    def _learn_value(self, name: str, value: Any, schema: Schema, context: Context) -> None:
        schema = schema.fitting(value)
        for member in (each for each in schema.members if isinstance(value, dict) and each not in schema.required):
            self._learn_cues(f"{name}.{member}", name, context, member in value)
        for choice in schema.choices:
            self._learn_cues(_of_choice(name, choice), name, context, choice == value)
        if value in schema.choices:
            self._slots.setdefault(_of_choice(name, value), Slot()).uses += 1
        slot = self._slots.setdefault(name, Slot())
        slot.uses += 1
        if isinstance(value, list | dict):
            slot.parts += len(value)
            slot.empties += not value
        if isinstance(value, list):
            for item in value:
                self._learn_value(f"{name}[]", item, schema.items, context)
        elif isinstance(value, dict):
            for key, member in value.items():
                if schema.is_free_mapping:
                    self._learn_value(f"{name}{{}}", key, schema.keys, context)
                    self._learn_value(f"{name}.*", member, schema.values, context)
                elif key in schema.members:
                    self._learn_value(f"{name}.{key}", member, schema.members[key], context)
        elif not schema.choices and (found := context.sources(str(value))):
            self._learn_copy(slot, *found, context)
        elif len(text := json.dumps(value)) <= _LONGEST_CONSTANT:
            _add(slot.constants, text, 1)
            for piece in PIECE.findall(value) if isinstance(value, str) and not schema.choices else ():
                if piece not in context.words:
                    _add(slot.pieces, piece, 1)

    def _learn_copy(self, slot: Slot, form: Form, sources: list[Span], context: Context) -> None:
        """One step of gradient ascent on the log-probability of the likeliest source."""
        slot.copies += 1
        _add(slot.forms, json.dumps([shape(sources[0].text), *astuple(form)]), 1)
        chances = self._span_chances(slot, context)
        source = next(span for _, span in chances if span in sources)
        for word in source.lead:
            _add(slot.leads, f"{word} {form}", 1)
        gradient: Counter[str] = Counter(source.features)
        for chance, span in chances[: round(1 / _NOTABLE_CHANCE)]:
            if chance >= _NOTABLE_CHANCE:
                gradient.subtract(dict.fromkeys(span.features, chance))
        for feature, slope in gradient.items():
            _add(slot.weights, feature, _RATE * slope)
            _add(self._slots[_SHARED].weights, feature, _SHARED_RATE * slope)

    def _span_chances(self, slot: Slot, context: Context) -> list[tuple[float, Span]]:
        """The likeliest first."""
        own = slot.weights.get
        shared = self._slots[_SHARED].weights.get
        scores = [sum([own(each, 0.0) + shared(each, 0.0) for each in span.features]) for span in context.spans]
        top = max(scores, default=0.0)
        odds = [math.exp(score - top) for score in scores]
        total = sum(odds)
        return sorted(((each / total, span) for each, span in zip(odds, context.spans, strict=True)), key=_less_likely)

    def values(self, name: str, schema: Schema, context: Context) -> dict[Any, float]:
        """The chance of each value that is worth trying in a slot for a text, a number or a choice."""
        slot = self[name]
        if schema.choices:
            shares = {each: self.share(_of_choice(name, each), name, context) for each in schema.choices}
            return {each: share / sum(shares.values()) for each, share in shares.items()}
        chances: dict[Any, float] = {}

        def offer(value: Any, chance: float) -> None:
            if value is not None:
                chances[value] = chances.get(value, 0.0) + chance

        forms = _forms_by_shape(slot)
        fitting = [each for each in self._span_chances(slot, context) if schema.read(each[1].text) is not None]
        fitting_chance = sum(chance for chance, _ in fitting) or 1.0
        for chance, span in fitting[:_SPANS_OFFERED]:
            for form, share in _forms_after(slot, forms, span).items():
                offer(schema.read(form.of(span.text)), slot.copied_share * share * chance / fitting_chance)
        for text, count in Counter(slot.constants).most_common(_CONSTANTS_OFFERED):
            offer(json.loads(text), count / (slot.uses + 1))
        return chances


def _of_choice(slot: str, choice: Any) -> str:
    return f"{slot}={json.dumps(choice)}"


def _less_likely(pair: tuple[float, Span]) -> float:
    return -pair[0]


def _forms_by_shape(slot: Slot) -> dict[str, dict[Form, float]]:
    """Each form's share, among the copies of spans of that shape."""
    counts = {kind: {Form(): 0.5} for kind in ("number", "word", "mark")}
    for key, count in slot.forms.items():
        kind, *parts = json.loads(key)
        counts[kind][Form(*parts)] = counts[kind].get(Form(*parts), 0.0) + count
    return {kind: {form: n / sum(own.values()) for form, n in own.items()} for kind, own in counts.items()}


def _forms_after(slot: Slot, by_shape: dict[str, dict[Form, float]], span: Span) -> dict[Form, float]:
    """Each form's share, moved by the words before the span: `over 5` may be written `>5`."""
    usual = by_shape[shape(span.text)]
    if len(usual) == 1:
        return usual
    odds = dict(usual)
    for word in span.lead:
        for form, share in usual.items():
            odds[form] *= (slot.leads.get(f"{word} {form}", 0.0) + share) / share
    return {form: each / sum(odds.values()) for form, each in odds.items()}


def _add(table: dict[str, float], key: str, amount: float) -> None:
    """A full table keeps its larger half, so that a checkpoint doesn't grow with the run."""
    table[key] = table.get(key, 0.0) + amount
    if len(table) > _MOST_ENTRIES:
        for small in sorted(table, key=lambda each: abs(table[each]))[: _MOST_ENTRIES // 2]:
            del table[small]
