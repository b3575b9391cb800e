"""The calls that a turn might have made instead, with the smallest and likeliest edits first.

An edit changes a value, a word in one, an argument's name or the tool, or adds or drops an argument, an item or a call.
Edits combine, and their costs add up.
"""

import functools
import itertools
import math
from collections import Counter
from operator import itemgetter
from typing import Any

from toolrl.episode import ToolCall, ToolSchema
from toolrl.guidance.evidence import Evidence
from toolrl.guidance.schemas import Schema
from toolrl.guidance.search.ranked import Ranked, dearer, mapped, merged, product
from toolrl.guidance.spans import PIECE, Context, shape
from toolrl.guidance.tagger import Tag

NOTHING: Any = object()
"""In the place of a value to edit: one is made up from the evidence."""
Member = tuple[str, Any]

# In nats. A new value also costs its own surprise.
_CHANGE, _DROP, _OTHER_TOOL = 1.0, 2.5, 2.0
_UNFOUNDED = 4.0  # to keep a value that is neither in the context nor ever was right
_SEEN_IN_A_SAMPLE, _OVERLAPS = 0.15, 4.0  # added to a value's chance; its factor if it shares a word with the old one
_LEAST_CHANCE = 1e-4
_TEMPLATES, _MOST_PIECES, _WORDS_OFFERED = 8, 40, 16
_TOOLS_OFFERED, _DEEPEST = 16, 6
_MOST_LOOKED_AT = 20_000
_KEYS_OFFERED = 20
# By `Context.gap`, the factor on a pair's odds.
_NEARBY: dict[int | None, float] = {-2: 2, -1: 6, 1: 6, 2: 8, 3: 8, 4: 3}


def _surprise(chance: float) -> float:
    return -math.log(min(1.0, max(chance, _LEAST_CHANCE)))


def _ranked(chances: dict[Any, float]) -> list[tuple[float, Any]]:
    return [(_surprise(chance), value) for value, chance in Counter(chances).most_common()]


def _alone(value: Any) -> tuple[Any, ...]:
    return (value,)


def _words_in(value: Any) -> set[str]:
    """Those of its values, at any depth."""
    if isinstance(value, dict | list):
        return {word for each in (value.values() if isinstance(value, dict) else value) for word in _words_in(each)}
    return {piece for piece in PIECE.findall(str(value).lower()) if shape(piece) != "mark"}


def _with_item(call: ToolCall, name: str, item: Any) -> ToolCall:
    old = call.arguments[name]
    return ToolCall(call.name, call.arguments | {name: old | dict([item]) if isinstance(old, dict) else [*old, item]})


class Editor:
    """Edits one turn's calls. `sampled` are the calls that the model made there, whose values are likelier."""

    def __init__(self, tools: list[ToolSchema], evidence: Evidence, context: Context, sampled: list[ToolCall]) -> None:
        self._tools = {tool["function"]["name"]: Schema.of(tool) for tool in tools}
        self._evidence = evidence
        self._context = context
        self._sampled = {
            (f"{call.name}.{name}", value)
            for call in sampled
            for name, value in call.arguments.items()
            if isinstance(value, str | int | float)
        }
        self._chances: dict[str, dict[Any, float]] = {}
        self._pairs: dict[str, list[tuple[float, Member]]] = {}

    def turns(self, calls: list[ToolCall]) -> Ranked[tuple[ToolCall, ...]]:
        """With no `calls`, they are made up."""
        if not calls:
            return mapped(_alone, self._any_call())
        dropped = [(_DROP, ())] * (len(calls) > 1)
        parts = [merged([mapped(_alone, self._call(call)), dropped]) for call in calls]
        if self._evidence.calls_a_turn > 1:
            parts.append(merged([[(0.0, ())], dearer(_DROP, mapped(_alone, self._any_call()))]))
        return product(parts)

    def extended(self, call: ToolCall) -> Ranked[ToolCall]:
        """The call with one more item in a list or a free mapping, which copies words that it doesn't use yet."""
        used = _words_in(call.arguments)
        lists: list[Ranked[ToolCall]] = []
        for name, schema in self._tools[call.name].members.items() if call.name in self._tools else ():
            old = call.arguments.get(name)
            slot = f"{call.name}.{name}"
            schema = schema.fitting(old)
            if self._evidence[slot].parts <= self._evidence[slot].uses:  # it has never held several
                continue
            if isinstance(old, dict) and schema.is_free_mapping:
                unused = {value for _, value in self._unused(f"{slot}.*", schema.values, used)}
                likely = self._likely_pairs(slot, schema)
                pairs = [(cost, (key, value)) for cost, (key, value) in likely if key not in old and value in unused]
                lists.append(mapped(functools.partial(_with_item, call, name), pairs))
            elif isinstance(old, list):
                items = self._unused(f"{slot}[]", schema.items, used)
                lists.append(mapped(functools.partial(_with_item, call, name), items))
        return merged(lists)

    def _unused(self, slot: str, schema: Schema, used: set[str]) -> Ranked[Any]:
        chances = self._chances_in(slot, schema.fitting())
        copied = (each for each in _ranked(chances) if self._context.sources(str(each[1])))
        return [each for each in copied if (words := _words_in(each[1])) and not words & used]

    def _call(self, call: ToolCall) -> Ranked[ToolCall]:
        same_tool = self._calls_to(call.name, call.arguments) if call.name in self._tools else []
        return merged([same_tool, dearer(_OTHER_TOOL, self._any_call())])

    def _any_call(self) -> Ranked[ToolCall]:
        shares = {name: self._evidence.tool_share(name, self._context) for name in self._tools}
        return merged(dearer(cost, self._calls_to(name, NOTHING)) for cost, name in _ranked(shares)[:_TOOLS_OFFERED])

    def _calls_to(self, tool: str, arguments: Any) -> Ranked[ToolCall]:
        schema = self._tools[tool]
        if arguments is NOTHING and (names := self._evidence.tagged(tool, schema)):
            others = self._object(tool, schema.only(schema.members.keys() - names), NOTHING)
            edited = mapped(dict, product([self._tagged(tool, names), *others]))
        else:
            edited = self._value(tool, schema, arguments)
        if self._evidence[tool].uses and not self._evidence[tool].overlaps:
            edited = (each for each in itertools.islice(edited, _MOST_LOOKED_AT) if not self._context.overlap(each[1]))
        return mapped(functools.partial(ToolCall, tool), edited)

    def _tagged(self, tool: str, names: list[str]) -> Ranked[tuple[Member, ...]]:
        schema = self._tools[tool]
        required = set(names).intersection(schema.required)

        @functools.cache
        def member(tag: Tag) -> Member:
            return tag.name, self._evidence.copy_of(f"{tool}.{tag.name}", schema.members[tag.name].fitting(), tag.span)

        for cost, tags in self._evidence.tagger.ranked(tool, schema.only(names), self._context):
            members = dict(map(member, tags))
            if None not in members.values() and required <= members.keys():
                yield cost, tuple(members.items())

    def _value(self, slot: str, schema: Schema, old: Any) -> Ranked[Any]:
        schema = schema.fitting(old)
        if schema.depth > _DEEPEST:
            return [] if old is NOTHING else [(0.0, old)]
        if schema.kind == "object":
            members = self._free_mapping if schema.is_free_mapping else self._object
            return mapped(dict, product(members(slot, schema, old if isinstance(old, dict) else NOTHING)))
        if schema.kind == "array":
            return mapped(list, product(self._array(slot, schema, old if isinstance(old, list) else NOTHING)))
        return self._scalar(slot, schema, NOTHING if isinstance(old, dict | list) else old)

    def _member(self, slot: str, schema: Schema, name: str, old: Any) -> Ranked[tuple[Member, ...]]:
        return mapped(lambda value: ((name, value),), self._value(f"{slot}.{name}", schema.members[name], old))

    def _object(self, slot: str, schema: Schema, old: Any) -> list[Ranked[tuple[Member, ...]]]:
        given = {} if old is NOTHING else old
        parts = []
        for name, value in given.items():
            kept = self._member(slot, schema, name, value) if name in schema.members else []
            dropped = [] if name in schema.required else [(_DROP, ())]
            parts.append(merged([kept, dropped, self._renamed(slot, schema, name, value)]))
        for name in (each for each in schema.members if each not in given):
            added = self._member(slot, schema, name, NOTHING)
            share = self._evidence.share(f"{slot}.{name}", slot, self._context)
            if name in schema.required:
                parts.append(added)
            elif old is NOTHING:
                parts.append(merged([[(_surprise(1 - share), ())], dearer(_surprise(share), added)]))
            else:
                parts.append(merged([[(0.0, ())], dearer(_CHANGE + _surprise(share), added)]))
        return parts

    def _renamed(self, slot: str, schema: Schema, name: str, value: Any) -> Ranked[tuple[Member, ...]]:
        """The same value under another name. An argument that had that name is replaced, unless it is renamed too."""
        if isinstance(value, dict | list):
            return []
        chances = {
            ((other, value),): self._evidence.share(f"{slot}.{other}", slot, self._context)
            * math.sqrt(self._chances_in(f"{slot}.{other}", member.fitting(value)).get(value, _LEAST_CHANCE))
            for other, member in schema.members.items()
            if other != name and member.fitting(value).kind not in ("object", "array")
        }
        return dearer(_CHANGE, _ranked(chances))

    def _free_mapping(self, slot: str, schema: Schema, old: Any) -> list[Ranked[tuple[Member, ...]]]:
        def pairs(key: Any, value: Any) -> Ranked[tuple[Member, ...]]:
            keys = mapped(_alone, self._value(f"{slot}{{}}", schema.keys, key))
            values = mapped(_alone, self._value(f"{slot}.*", schema.values, value))
            return mapped(_alone, product([keys, values]))

        def new_pair() -> Ranked[tuple[Member, ...]]:
            is_copied = schema.values.fitting().is_open_scalar and self._evidence[f"{slot}.*"].copied_share >= 0.5
            if is_copied and (likely := self._likely_pairs(slot, schema)):
                return mapped(_alone, likely)
            return pairs(NOTHING, NOTHING)

        kept = [] if old is NOTHING else [pairs(key, value) for key, value in old.items()]
        return self._collection(slot, kept, new_pair(), new_pair())

    def _likely_pairs(self, slot: str, schema: Schema) -> list[tuple[float, Member]]:
        """A key and its value are mostly said together, as in `over 40 laps` or `a grid of 6`."""
        if slot not in self._pairs:
            keys = Counter(self._chances_in(f"{slot}{{}}", schema.keys.fitting())).most_common(_KEYS_OFFERED)
            values = self._chances_in(f"{slot}.*", schema.values.fitting())
            odds = {
                (key, value): of_key * of_value * _NEARBY.get(self._context.gap(str(key), str(value)), 1)
                for key, of_key in keys
                for value, of_value in values.items()
            }
            total = sum(odds.values())
            self._pairs[slot] = sorted(
                ((-math.log(each / total), pair) for pair, each in odds.items() if each), key=itemgetter(0)
            )
        return self._pairs[slot]

    def _array(self, slot: str, schema: Schema, old: Any) -> list[Ranked[tuple[Any, ...]]]:
        def items(item: Any) -> Ranked[tuple[Any, ...]]:
            return mapped(_alone, self._value(f"{slot}[]", schema.items, item))

        return self._collection(slot, [] if old is NOTHING else list(map(items, old)), items(NOTHING), items(NOTHING))

    def _collection(
        self, slot: str, kept: list[Ranked[tuple[Any, ...]]], *added: Ranked[tuple[Any, ...]]
    ) -> list[Ranked[tuple[Any, ...]]]:
        """Each item may be dropped, and each of `added` may follow. That is cheap up to the slot's usual size."""
        evidence = self._evidence[slot]
        usual = (evidence.parts + 1) / (evidence.uses + 1)
        # An empty filter matches everything, and so is often right by luck. It must have been seen to be likely.
        to_empty = _DROP + 2 * _surprise((evidence.empties + 0.1) / (evidence.uses + 1))
        parts = [merged([item, [(_DROP if len(kept) > 1 else to_empty, ())]]) for item in kept]
        for size, item in enumerate(added, len(kept) + 1):
            is_expected = size <= round(usual)
            without = [((to_empty if size == 1 else _DROP) * is_expected, ())]
            parts.append(merged([without, dearer(0.0 if is_expected else _CHANGE * (size - usual), item)]))
        return parts

    def _chances_in(self, slot: str, schema: Schema) -> dict[Any, float]:
        if slot not in self._chances:
            chances = self._chances[slot] = self._evidence.values(slot, schema, self._context)
            for value in chances:
                chances[value] += _SEEN_IN_A_SAMPLE * ((slot, value) in self._sampled)
        return self._chances[slot]

    def _scalar(self, slot: str, schema: Schema, old: Any) -> Ranked[Any]:
        chances = dict(self._chances_in(slot, schema))
        evidence = self._evidence[slot]
        is_composed = schema.kind == "string" and not schema.choices and evidence.copied_share <= 0.5
        if old is NOTHING:
            templates = [each for each in chances if isinstance(each, str) and not self._context.sources(each)]
            composed = [self._words(slot, each) for each in templates[:_TEMPLATES]] if is_composed else []
            return merged([_ranked(chances), *(dearer(_CHANGE, each) for each in composed)])
        is_founded = old in chances or (not schema.choices and (is_composed or self._context.sources(str(old))))
        chances.pop(old, None)
        old_words = set(str(old).lower().split())
        for value in chances if isinstance(old, str) else ():
            chances[value] *= _OVERLAPS if old_words & set(str(value).lower().split()) else 1
        if type(old) is int and not schema.choices:
            chances = {old - 1: _SEEN_IN_A_SAMPLE / 2, old + 1: _SEEN_IN_A_SAMPLE / 2} | chances
        if is_composed and isinstance(old, str):
            kept = self._words(slot, old)
        else:
            kept = [(0.0, old)] if is_founded else [] if schema.choices else [(_UNFOUNDED, old)]
        return merged([kept, dearer(_CHANGE if is_founded else 0.0, _ranked(chances))])

    def _words(self, slot: str, text: str) -> Ranked[str]:
        """A text that is put together, such as a sum or a query, with some of its words and marks changed."""
        pieces = list(PIECE.finditer(text))
        if not pieces or len(pieces) > _MOST_PIECES:
            return [(0.0, text)]
        known = [each for each, _ in Counter(self._evidence[slot].pieces).most_common()]
        parts: list[Ranked[tuple[str, ...]]] = []
        gaps = [
            text[end:start]
            for end, start in zip([0, *(p.end() for p in pieces)], [p.start() for p in pieces], strict=False)
        ]
        for gap, match in zip(gaps, pieces, strict=True):
            piece = match[0]
            # Of a word that is the slot's own, its own are the likelier stand-ins. Of any other, the context's are.
            sources = (known, self._context.words) if piece in known else (self._context.words, known)
            alike = (each for each in itertools.chain(*sources) if each != piece and shape(each) == shape(piece))
            others = list(dict.fromkeys(alike))[:_WORDS_OFFERED]
            is_founded = piece in known or piece in self._context.words or shape(piece) == "mark"
            change = _CHANGE * is_founded + math.log(1 + len(others))
            kept = [(0.0 if is_founded else _UNFOUNDED, (gap + piece,))]
            parts.append(merged([kept, [(change + 0.1 * n, (gap + each,)) for n, each in enumerate(others)]]))
        return mapped(lambda chosen: "".join(chosen) + text[pieces[-1].end() :], product(parts))
