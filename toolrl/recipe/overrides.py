"""`--set dotted.key=value`."""

from collections.abc import Iterator
from typing import Any

from toolrl.errors import InputError
from toolrl.recipe.document import Document, Place
from toolrl.settings import is_url

_SHORTHANDS = {"model": "name", "tasks": "path", "eval_tasks": "path", "corpus": "path"}
_SHORTHANDS |= {"server": "urls", "teacher": "url"}


def _long_form(key: str | int, value: Any) -> Any:
    """A section that the recipe gave as one word, or left out, as a mapping that can take another key."""
    if value is None or isinstance(value, bool):
        return {}
    if not isinstance(value, str):
        return value
    if key in _SHORTHANDS:
        return {_SHORTHANDS[str(key)]: value}
    if key == "world" and ":" in value:
        return {"type": "openenv", "url": value} if is_url(value) else {"type": "class", "ref": value}
    return {"type": "function", "ref": value} if ":" in value else {"type": value}


def _key(container: Any, part: str, override: str) -> str | int:
    if isinstance(container, dict):
        return part
    if not isinstance(container, list):
        raise InputError(f"--set {override}: what comes before `{part}` is a single value, with no keys inside it.")
    if not part.isdecimal() or len(part) > 9 or int(part) >= len(container):
        raise InputError(f"--set {override}: `{part}` must be a position in a list of {len(container)}, from 0.")
    return int(part)


def apply_override(document: Document, override: str) -> tuple[Place, Any]:
    """Change the document. Returns where, and the new value."""
    path, equals, text = override.partition("=")
    parts = path.strip().split(".")
    if not equals or not all(parts):
        raise InputError(f"--set {override}: expected dotted.key=value, as in --set train.steps=10")
    new = Document.parse(text, f"--set {override}")
    container, place = document.value, list[str | int]()
    for part in parts[:-1]:
        place.append(key := _key(container, part, override))
        container[key] = _long_form(key, container.get(key) if isinstance(container, dict) else container[key])
        container = container[key]
    place.append(key := _key(container, parts[-1], override))
    container[key] = new.value
    document.typed |= {(*place, *inner): typed for inner, typed in new.typed.items()}
    return tuple(place), new.value


def texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for member in value.values() if isinstance(value, dict) else value:
            yield from texts_in(member)
