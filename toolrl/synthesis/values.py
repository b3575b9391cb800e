"""Draws a call's arguments: from the user's lists, the schema, what tools have returned, or the writer's ideas."""

import datetime
import json
import math
import random
import re
import uuid
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from toolrl.errors import InputError, suggest
from toolrl.tasks.readers.text import read_text
from toolrl.tools.base import Tool
from toolrl.tools.executor import argument_problems
from toolrl.yaml_document import Document

Lists = dict[str, list[Any]]
"""Values by `argument` or `tool.argument`."""
_DEEPEST, _MOST_SEEN, _LONGEST_VALUE = 6, 200, 80
_OPTIONAL_COUNTS = (0, 1, 1, 2, 2, 2, 3, 3, 4)
_FIRST_DAY = datetime.date(2025, 1, 1)
MISSING: Any = object()


def read_lists(path: Path, tools: list[Tool]) -> Lists:
    """A YAML or JSON mapping of arguments to lists, or of tools to such mappings."""
    text = read_text(path)
    try:
        document = Document(str(path), json.loads(text)) if path.suffix == ".json" else Document.parse(text, str(path))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(document.value, dict):
        raise InputError(f"{path} must map each argument to a list of values, as in `city: [Oslo, Lima]`.")
    given: dict[tuple[str, ...], Any] = {}
    for key, value in document.value.items():
        given |= {(key, name): each for name, each in value.items()} if isinstance(value, dict) else {(key,): value}
    takers: dict[str, list[tuple[Tool, Any]]] = defaultdict(list)
    for tool in tools:
        for name, schema in _properties_in(tool.parameters):
            for key in (name, f"{tool.name}.{name}"):
                takers[key] += [(tool, schema), (tool, {"anyOf": [*_items_of(schema)] or [False]})]
    lists: Lists = {}
    for place, values in given.items():
        if (key := ".".join(place)) not in takers:
            raise InputError(f"{path}: no tool has the argument `{key}`. {suggest(key, takers)}"[:600])
        if not (isinstance(values, list) and values):
            raise InputError(f"{path}: `{key}` must be a list of values.")
        # Where text is wanted, `3.10` and `+47` are the text as typed.
        lists[key] = [
            document.typed.get((*place, n), value) if all(_wants_text(*each, value) for each in takers[key]) else value
            for n, value in enumerate(values)
        ]
        if all(fitted(*taker, value) is MISSING for value in lists[key] for taker in takers[key]):
            raise InputError(
                f"{path}: none of the values of `{key}` fits its schema, {json.dumps(takers[key][0][1])[:200]}."
            )
    return lists


def _wants_text(tool: Tool, schema: Any, value: Any) -> bool:
    return isinstance(value, int | float) and fitted(tool, schema, value) is not value


def _items_of(schema: Any) -> Iterator[Any]:
    for each in [schema, *schema.get("anyOf", ())] if isinstance(schema, dict) else ():
        yield from [each["items"]] if isinstance(each, dict) and "items" in each else ()


def is_a_choice(tool: Tool, argument: str) -> bool:
    text = json.dumps(tool.parameters.get("properties", {}).get(argument))
    defined = [tool.parameters.get("$defs", {}).get(name) for name in re.findall(r'#/\$defs/([^"]+)', text)]
    return '"enum"' in text + json.dumps(defined)


def _properties_in(schema: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(schema, dict):
        yield from schema["properties"].items() if isinstance(schema.get("properties"), dict) else ()
    for member in schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list) else ():
        yield from _properties_in(member)


def words_of(name: str) -> list[str]:
    """In the singular, so that `listPets` and `pet_id` share one."""
    return [word.lower().removesuffix("s") or "s" for word in re.findall(r"[A-Z]?[a-z0-9]+|[A-Z]+(?![a-z])", name)]


def key_of(name: str) -> str:
    return "_".join(words_of(name))


def found_in(tool: Tool, result: str) -> dict[str, list[Any]]:
    """A result's values, under each name that an argument might have for them: `id`, and `pet_id` too."""
    found: dict[str, list[Any]] = defaultdict(list)

    def walk(value: Any, name: str | None, owners: list[str], depth: int) -> None:
        if isinstance(value, dict | list) and depth < 2 * _DEEPEST:
            for key, member in value.items() if isinstance(value, dict) else ((name, each) for each in value):
                above = [*owners, key_of(name)] if name and isinstance(value, dict) else owners
                walk(member, key, above, depth + 1)
        elif isinstance(value, str | int | float) and 0 < len(str(value)) <= _LONGEST_VALUE:
            # A bare value is whatever the tool's name, or the end of its description, says that it gets.
            own = [key_of(name)] if name else [*owners, *words_of(tool.description.partition("\n")[0])[-1:], "id"]
            for key in dict.fromkeys([*own, *(f"{owner}_{each}" for owner in owners for each in own)]):
                found[key] += [value] * (value not in found[key])

    parts, position, decoder, text = list[Any](), 0, json.JSONDecoder(), result.strip()
    try:
        while position < len(text):  # an MCP server gives a list as one JSON value after another
            part, position = decoder.raw_decode(text, position)
            parts.append(part)
            position += len(text[position:]) - len(text[position:].lstrip())
    except (ValueError, RecursionError):
        parts = text.splitlines()
    walk(parts, None, words_of(tool.name)[1:] or words_of(tool.name), 0)
    return found


@dataclass
class Values:
    """Every source of values. `ideas` are the writer's, for texts that nothing else supplies."""

    lists: Lists
    ideas: Lists
    seen: Lists = field(default_factory=lambda: defaultdict(list))
    lacking: dict[str, tuple[Tool, str, dict[str, Any]]] = field(default_factory=dict)
    """The texts that a draw has wanted and had no source for, by `tool.argument`."""

    def remember(self, tool: Tool, result: str) -> None:
        for key, values in found_in(tool, result).items():
            self.seen[key] = [*self.seen[key], *(each for each in values if each not in self.seen[key])][:_MOST_SEEN]

    def arguments(self, tool: Tool, rng: random.Random, given: dict[str, Any] | None = None) -> dict[str, Any] | None:
        """None if no draw fits the schema."""
        for _ in range(8):
            drawn = _Draw(self, tool, rng).members(tool.parameters, 0, given or {})
            if drawn is not MISSING and not argument_problems(tool.parameters, drawn):
                return drawn
        return None


def fitted(tool: Tool, schema: Any, value: Any) -> Any:
    """The value, or its text, if the schema takes that."""
    wrapped = {"type": "object", "properties": {"it": schema}, "$defs": tool.parameters.get("$defs", {})}
    options = (value, str(value)) if type(value) in (int, float) else (value,)
    return next((each for each in options if not argument_problems(wrapped, {"it": each})), MISSING)


@dataclass
class _Draw:
    """One call's draw."""

    values: Values
    tool: Tool
    rng: random.Random

    def members(self, schema: dict[str, Any], depth: int, given: dict[str, Any]) -> Any:
        properties, required = schema.get("properties") or {}, schema.get("required") or []
        optional = [name for name in properties if name not in required and name not in given]
        self.rng.shuffle(optional)
        if self.rng.random() < 0.7:  # those that the user has listed matter most
            optional.sort(key=lambda name: not self._listed(name))
        count = max(self.rng.choice(_OPTIONAL_COUNTS) if depth < 2 else 0, not (required or given))
        drawn = {name: self.value(name, properties.get(name, {}), depth + 1) for name in required if name not in given}
        if any(each is MISSING for each in drawn.values()):
            return MISSING
        for name in optional[: min(count, len(optional) // 2 + 1)]:
            value = self.value(name, properties[name], depth + 1)
            if value is not MISSING and not (
                isinstance(properties[name], dict) and value == properties[name].get("default")
            ):
                drawn[name] = value
        return {name: (drawn | given)[name] for name in properties if name in drawn | given}

    def _listed(self, name: str) -> list[Any] | None:
        return self.values.lists.get(f"{self.tool.name}.{name}") or self.values.lists.get(name)

    def _resolved(self, schema: Any) -> dict[str, Any]:
        for _ in range(2 * _DEEPEST):
            if not isinstance(schema, dict):
                return {}
            rest = {key: value for key, value in schema.items() if key not in ("$ref", "anyOf", "oneOf", "allOf")}
            options = [each for each in schema.get("anyOf") or schema.get("oneOf") or () if each != {"type": "null"}]
            if "$ref" in schema:
                parts = [self.tool.parameters.get("$defs", {}).get(schema["$ref"].rpartition("/")[2])]
            elif not (parts := [self.rng.choice(options)] if options else schema.get("allOf") or []):
                return schema
            schema = rest
            for part in map(self._resolved, parts) if parts[1:] else (each for each in parts if isinstance(each, dict)):
                joined = (
                    {"properties": part["properties"] | schema.get("properties", {})} if "properties" in part else {}
                )
                required = {"required": [*part["required"], *schema.get("required", ())]} if "required" in part else {}
                schema = part | schema | joined | required
        return {}

    def value(self, name: str, whole: Any, depth: int) -> Any:
        schema, rng, key = self._resolved(whole), self.rng, key_of(name)
        listed = schema.get("type") or (
            "object" if "properties" in schema else "array" if "items" in schema else "string"
        )
        kind = next((each for each in listed if each != "null"), "null") if isinstance(listed, list) else listed
        seen = self.values.seen
        of_own_kind = [each for word in words_of(self.tool.name)[1:] for each in seen.get(f"{word}_{key}", ())]
        closed = (
            [schema["const"]] if "const" in schema else [each for each in schema.get("enum", ()) if each is not None]
        )
        for source in (self._listed(name), closed, kind != "boolean" and (of_own_kind or seen.get(key))):
            for each in rng.sample(source, min(len(source), 4)) if source else ():
                if (value := fitted(self.tool, whole, each)) is not MISSING:
                    return value
        if depth > _DEEPEST:
            return MISSING
        if kind == "object":
            if schema.get("properties"):
                return self.members(schema, depth, {}) or MISSING
            values = schema.get("additionalProperties")
            pair = (
                self.value(f"{name}_name", {}, depth + 1),
                self.value(name, values if isinstance(values, dict) else {}, depth + 1),
            )
            return MISSING if any(each is MISSING for each in pair) else {str(pair[0]): pair[1]}
        if kind == "array":
            count = min(max(rng.randint(1, 3), schema.get("minItems", 0)), schema.get("maxItems", 8), 8)
            items = [
                self.value(name, each, depth + 1)
                for each in schema.get("prefixItems") or [schema.get("items", {})] * count
            ]
            return MISSING if any(each is MISSING for each in items) else items
        if kind in ("integer", "number"):
            return _number(schema, kind, rng)
        if kind == "boolean":
            return rng.random() < 0.5
        if (text := _formatted(schema.get("format"), rng)) is not None:
            return text
        place = f"{self.tool.name}.{name}"
        if not self.values.ideas.get(place):
            self.values.lacking[place] = self.tool, name, schema
        ideas = [*self.values.ideas.get(place, ()), *(schema.get("examples") or ())]
        return rng.choice(ideas) if ideas else MISSING


def _number(schema: dict[str, Any], kind: str, rng: random.Random) -> float:
    """Mostly small, as the numbers in requests are."""
    low = schema.get("minimum", schema.get("exclusiveMinimum", min(0, schema.get("maximum", 1) - 1)))
    high = schema.get("maximum", schema.get("exclusiveMaximum", math.inf))
    low, high = max(low, min(0, high - 1)), min(high, max(low, 0) + rng.choice((10, 10, 100, 1000)))
    if step := schema.get("multipleOf"):
        return round(step * math.ceil(rng.uniform(low, high) / step), 10)
    if kind == "integer" or (high - low > 2 and rng.random() < 0.6):
        return rng.randint(math.ceil(low), max(math.ceil(low), math.floor(high)))
    return round(rng.uniform(low, high), 2)


def _formatted(kind: str | None, rng: random.Random) -> str | None:
    day, clock = (
        _FIRST_DAY + datetime.timedelta(rng.randrange(1000)),
        f"{rng.randrange(24):02}:{rng.choice((0, 15, 30)):02}:00",
    )
    made = {
        "date": str(day),
        "date-time": f"{day}T{clock}Z",
        "time": clock,
        "uuid": str(uuid.UUID(int=rng.getrandbits(128))),
    }
    return made.get(kind or "")
