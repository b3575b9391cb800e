"""YAML read so that values mean what was typed, and each remembers its line."""

import re
from dataclasses import dataclass, field
from typing import Any

import yaml

from toolrl.errors import InputError

Place = tuple[str | int, ...]

MOST_VALUES = 200_000
MOST_CHARACTERS = 10_000_000
DEEPEST = 64
_WORDS = {"true": True, "false": False, "null": None, "~": None, "": None}
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]{0,99}|[1-9][0-9]{0,2}(_[0-9]{3}){1,9})")
_FLOAT = re.compile(r"[-+]?(((0|[1-9][0-9]*)\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[1-9][0-9]*[eE][-+]?[0-9]+)")
_STANDARD_TAG = re.compile(r"tag:yaml.org,2002:(str|map|seq)")


class _TooLarge(Exception):
    """It has more values than the limit."""


class _Loader(yaml.SafeLoader):
    """Leaves plain scalars untagged: YAML 1.1 would read `no` as false, `010` as 8 and `1e-5` as text."""

    def __init__(self, text: str, most_values: int) -> None:
        super().__init__(text)
        self._most_values = most_values
        self._composed = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._composed += 1
        if self._composed > self._most_values * (1 if isinstance(index, int) else 2):
            raise _TooLarge
        return super().compose_node(parent, index)

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        return "" if kind is yaml.ScalarNode and implicit[0] else super().resolve(kind, value, (False, False))


def _scalar(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if _FLOAT.fullmatch(text) else text


@dataclass
class Document:
    """A YAML file's value, with the line and the typed text of each part."""

    source: str
    value: Any = None
    lines: dict[Place, int] = field(default_factory=dict)
    typed: dict[Place, str] = field(default_factory=dict)
    """The text of each value that was read as a number or a bool, for keys that turn out to want text."""
    _scale: int = 1
    _count: int = 0
    _characters: int = 0

    @classmethod
    def parse(cls, text: str, source: str, scale: int = 1) -> "Document":
        """`scale` multiplies the limits on its size, which suit a recipe."""
        document = cls(source, _scale=scale)
        try:
            root = _Loader(text, scale * MOST_VALUES).get_single_node()
        except _TooLarge:
            raise InputError(f"{source}: it holds over {scale * MOST_VALUES:,} values, which is the limit.") from None
        except yaml.MarkedYAMLError as error:
            mark = error.problem_mark or error.context_mark
            hint = " Indent with spaces." if "\\t" in str(error.problem) else ""
            hint = hint or " Check the indentation, and put quotes around text that holds any of : , ? { [ #"
            raise document._error(mark.line if mark else 0, f"not valid YAML: {error.problem}.{hint}") from None
        except (yaml.YAMLError, ValueError, OverflowError) as error:
            raise InputError(f"{source}: not valid YAML: {str(error).splitlines()[0]}") from None
        except RecursionError:
            raise InputError(f"{source}: nested more than {DEEPEST} deep.") from None
        document.value = None if root is None else document._read(root, ())
        return document

    def _error(self, line: int, message: str) -> InputError:
        return InputError(f"{self.source}:{line + 1}: {message}")

    def _add_text(self, node: yaml.Node) -> None:
        self._characters += len(node.value)
        if self._characters > (most := self._scale * MOST_CHARACTERS):
            raise self._error(node.start_mark.line, f"over {most:,} characters, once aliases are expanded.")

    def _read(self, node: yaml.Node, place: Place, depth: int = 0) -> Any:
        line = node.start_mark.line
        self._count += 1
        if self._count > (most := self._scale * MOST_VALUES) or depth > DEEPEST:
            raise self._error(line, f"over {most:,} values or {DEEPEST} levels, once aliases are expanded.")
        self._add_text(node)
        if node.tag and not _STANDARD_TAG.fullmatch(node.tag):
            raise self._error(line, f"YAML tags such as {node.tag} are not supported. Put quotes around text.")
        self.lines.setdefault(place, line + 1)
        if isinstance(node, yaml.SequenceNode):
            return [self._read(item, (*place, n), depth + 1) for n, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, place, depth + 1)
        value = node.value if node.tag else _scalar(node.value)
        if isinstance(value, int | float):
            self.typed[place] = node.value
        return value

    def _mapping(self, node: yaml.MappingNode, place: Place, depth: int) -> dict[str, Any]:
        inherited: dict[str, Any] = {}
        values: dict[str, Any] = {}
        seen: dict[str, int] = {}
        for key, value in sorted(node.value, key=lambda pair: pair[0].value != "<<"):
            line = key.start_mark.line
            if not isinstance(key, yaml.ScalarNode):
                raise self._error(line, "a key must be text. Put quotes around a value that starts with `{`.")
            self._add_text(key)
            if key.value in seen:
                raise self._error(line, f"`{key.value}` is given twice, on lines {seen[key.value]} and {line + 1}.")
            seen[key.value] = line + 1
            if key.value == "<<":
                for parent in reversed(value.value) if isinstance(value, yaml.SequenceNode) else [value]:
                    if not isinstance(parent, yaml.MappingNode):
                        raise self._error(line, "`<<` takes a mapping or a list of them.")
                    inherited |= self._read(parent, place, depth)
                continue
            self.lines[(*place, key.value)] = line + 1
            values[key.value] = self._read(value, (*place, key.value), depth)
        return inherited | values


class _Dumper(yaml.SafeDumper):
    """Writes YAML that `Document` reads back the same."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        """Quote what this module's reader, too, would take for something else."""
        style = "'" if not isinstance(_scalar(text), str) else "|" if "\n" in text else None
        if re.search("[\x85\u2028\u2029]", text):  # line breaks to YAML, which only escapes keep
            style = '"'
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)


def to_yaml(value: Any) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)
