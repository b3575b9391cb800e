"""What a JSON Schema says about the values to try. Whatever else it demands is checked when a call runs."""

import functools
import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from toolrl.episode import ToolSchema

_MOST_CHOICES = 32
_DEEPEST = 8  # a schema may refer to itself
_SAY_THE_KIND = {"type", "properties", "$ref", "anyOf", "oneOf", "enum", "const"}
_KINDS = {dict: "object", list: "array", str: "string", bool: "boolean", int: "integer", float: "number"}


@dataclass(frozen=True)
class Schema:
    """One part of a tool's parameters, which are the `root`."""

    keys_and_values: dict[str, Any]
    root: dict[str, Any]
    depth: int = 0

    @classmethod
    def of(cls, tool: ToolSchema) -> "Schema":
        parameters = {"type": "object", "properties": {}} | (tool["function"].get("parameters") or {})
        return cls(parameters, parameters)

    def _get(self, key: str, kind: type | tuple[type, ...], default: Any = None) -> Any:
        """Data sets hold schemas that are not valid."""
        value = self.keys_and_values.get(key)
        return value if isinstance(value, kind) else default

    def _part(self, part: Any) -> "Schema":
        usable = isinstance(part, dict) and self.depth < _DEEPEST
        return replace(self, keys_and_values=part if usable else {}, depth=self.depth + 1)

    @functools.cached_property
    def alternatives(self) -> list["Schema"]:
        if reference := self._get("$ref", str):
            definitions = self.root.get("$defs") or self.root.get("definitions") or {}
            parts = [definitions.get(reference.rpartition("/")[2])]
        elif kinds := self._get("type", list):
            parts = [self.keys_and_values | {"type": kind} for kind in kinds]
        else:
            shared = {key: value for key, value in self.keys_and_values.items() if key not in ("anyOf", "oneOf")}
            listed = self._get("anyOf", list) or self._get("oneOf", list) or []
            parts = [shared | part for part in listed if isinstance(part, dict)]
        found = [each for part in parts for each in self._part(part).alternatives]
        return [each for each in found if each.kind != "null"] or [self]

    def fitting(self, value: Any = None) -> "Schema":
        """The alternative that this value is of, or else the first."""
        kind = _KINDS.get(type(value))
        if kind and not self.keys_and_values.keys() & _SAY_THE_KIND:  # anything goes, so keep to what was written
            return replace(self, keys_and_values={"type": kind})
        return next((each for each in self.alternatives if each.kind == kind), self.alternatives[0])

    @property
    def kind(self) -> str:
        return self._get("type", str, "object" if "properties" in self.keys_and_values else "string")

    @functools.cached_property
    def members(self) -> dict[str, "Schema"]:
        return {name: self._part(part) for name, part in self._get("properties", dict, {}).items()}

    def only(self, names: Collection[str]) -> "Schema":
        kept = {name: part for name, part in self._get("properties", dict, {}).items() if name in names}
        return replace(self, keys_and_values=self.keys_and_values | {"properties": kept})

    @property
    def required(self) -> list[str]:
        return self._get("required", list, [])

    @property
    def is_free_mapping(self) -> bool:
        return self.kind == "object" and "properties" not in self.keys_and_values

    @functools.cached_property
    def items(self) -> "Schema":
        return self._part(self._get("items", dict) or next(iter(self._get("prefixItems", list, [])), None))

    @functools.cached_property
    def keys(self) -> "Schema":
        return self._part(self._get("propertyNames", dict))

    @functools.cached_property
    def values(self) -> "Schema":
        return self._part(self._get("additionalProperties", dict))

    @functools.cached_property
    def choices(self) -> list[Any]:
        """All of its values, where they are few."""
        listed = [self.keys_and_values["const"]] if "const" in self.keys_and_values else self._get("enum", list)
        if listed:
            return [each for each in listed if not isinstance(each, dict | list)]
        if self.kind == "boolean":
            return [False, True]
        lowest = self._get("minimum", (int, float), -math.inf)
        highest = self._get("maximum", (int, float), math.inf)
        is_few = self.kind == "integer" and highest - lowest < _MOST_CHOICES
        return list(range(math.ceil(lowest), math.floor(highest) + 1)) if is_few else []

    @property
    def is_open_scalar(self) -> bool:
        """A text or a number, with too many values to list."""
        return self.kind in ("string", "integer", "number") and not self.choices

    def read(self, text: str) -> str | float | None:
        """A copied text as a value of this type, if it is one."""
        if self.kind not in ("integer", "number"):
            return text
        digits = text.replace(",", "")
        if digits.isdecimal() and len(digits) < 100:  # a long id has more digits than a float
            return int(digits)
        try:
            number = float(digits)
        except ValueError:
            return None
        if number.is_integer():
            return int(number)
        return number if self.kind == "number" and math.isfinite(number) else None
