"""Reads a recipe, with its `--set` changes, and writes it again."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from toolrl.envs.spec import EnvSpec
from toolrl.errors import InputError, suggest
from toolrl.recipe.schema import Eval, Generation, ModelSpec, Recipe, Train
from toolrl.recipe.shipped import shipped_recipes
from toolrl.recipe.trl_settings import our_name
from toolrl.runs.migrate import HEADER, migrate_recipe
from toolrl.settings import is_url
from toolrl.tasks.readers.text import read_text
from toolrl.yaml_document import Document, Place, to_yaml

RECIPE_FILE = "recipe.yaml"
"""Its name in a run, or beside a model."""
LARGEST_RECIPE = 2_000_000
_PROBLEMS_SHOWN = 5
_SECTIONS: dict[str, Any] = {"train": Train, "generation": Generation, "env": EnvSpec, "model": ModelSpec, "eval": Eval}
_PLAINER = {
    "missing": "this key is required",
    "model_type": "expected a mapping of keys and values",
    "dict_type": "expected a mapping of keys and values",
    "list_type": "expected a list",
    "string_type": "expected text",
    "int_type": "expected a whole number",
    "float_type": "expected a number",
    "bool_type": "expected true or false",
}


def find_recipe(name: str | Path) -> Path:
    if os.path.isfile(name):
        return Path(name)
    shipped = shipped_recipes()
    if str(name) in shipped:
        return shipped[str(name)]
    if os.path.isfile(saved := Path(name) / RECIPE_FILE):
        return saved
    raise InputError(f"There is no file or shipped recipe called {name}. {suggest(Path(name).stem, shipped)}")


def load_recipe(recipe: str | Path, overrides: Sequence[str] = (), *, check_files: bool = True) -> Recipe:
    """Read a recipe file or a shipped recipe. Each override is `dotted.key=value`."""
    path = find_recipe(recipe)
    if path.stat().st_size > LARGEST_RECIPE:
        raise InputError(f"{path} is over {LARGEST_RECIPE:,} bytes. Is it a data file?")
    return read_recipe(read_text(path), path, overrides, check_files)


def read_recipe(text: str, path: Path, overrides: Sequence[str] = (), check_files: bool = True) -> Recipe:
    """`path` is what errors call it, and what its own paths are relative to."""
    document = Document.parse(text, str(path))
    if not isinstance(document.value, dict):
        raise InputError(f"{path}:1: a recipe is a mapping with at least `model` and `env`. `toolrl init` writes one.")
    migrate_recipe(text, document.value)
    overridden: dict[Place, str] = {}
    texts: set[str] = set()
    for override in overrides:
        place, value = apply_override(document, override)
        overridden[place] = override
        texts.update(texts_in(value))
    context = {"folder": path.parent, "overridden": texts, "check_files": check_files}
    while True:
        try:
            return Recipe.model_validate(document.value, context=context)
        except ValidationError as error:
            problems = error.errors()
            if not [problem for problem in problems if _restore_text(document, problem)]:
                lines = dict.fromkeys(_explain(problem, document, overridden) for problem in problems)
                raise InputError("\n".join(list(lines)[:_PROBLEMS_SHOWN])) from None


def migration_notes(stored: Path) -> list[str]:
    """What has changed for a recipe that an earlier toolrl stored."""
    text = read_text(stored)
    return migrate_recipe(text, Document.parse(text, str(stored)).value)


def dump_recipe(recipe: Recipe) -> str:
    """The recipe with its defaults and absolute paths. `${VARIABLE}`s stay as written."""
    return HEADER + to_yaml(recipe.model_dump(mode="json"))


def _restore_text(document: Document, problem: ErrorDetails) -> bool:
    """Where text is wanted, `5906` or `1.50` is the text as typed."""
    place = problem["loc"]
    if problem["type"] != "string_type" or place not in document.typed:
        return False
    container: Any = document.value
    for key in place[:-1]:
        container = container[key]
    container[place[-1]] = document.typed.pop(place)
    return True


def _without_union_members(place: Place, value: Any) -> Place:
    """Pydantic adds the name of each type that it tried."""
    kept: list[str | int] = []
    for key in place:
        if isinstance(key, str) and (key == "str" or "[" in key) and not (isinstance(value, dict) and key in value):
            continue
        kept.append(key)
        value = value.get(key) if isinstance(value, dict) else value[key] if isinstance(value, list) else None  # type: ignore[index]
    return tuple(kept)


def _explain(problem: ErrorDetails, document: Document, overridden: dict[Place, str]) -> str:
    place = _without_union_members(problem["loc"], document.value)
    message = _PLAINER.get(problem["type"]) or problem["msg"].removeprefix("Value error, ").replace("Input s", "s")
    if problem["type"] == "unknown_key" and len(place) <= 2 and "Did you mean" not in message:
        homes = [name for name, section in _SECTIONS.items() if place[-1] in section.model_fields]
        message = f"unknown key here. It belongs under `{homes[0]}`." if homes else message
        message = (
            f"unknown key. Did you mean `{ours}`?" if not homes and (ours := our_name(str(place[-1]))) else message
        )
    elif problem["type"] not in ("missing", "value_error", "refused", "unknown_key"):
        message += f", got {problem['input']!r:.60}"
    outwards = [place[:length] for length in range(len(place), -1, -1)]
    by_override = [overridden[outer] for outer in outwards if outer in overridden]
    if not by_override and place not in document.lines:
        by_override = [text for inner, text in overridden.items() if inner[: len(place)] == place]
    line = next(document.lines[outer] for outer in outwards if outer in document.lines)
    where = f"--set {by_override[0]}" if by_override else f"{document.source}:{line}"
    return ": ".join(filter(None, (where, ".".join(map(str, place)), message)))


_SHORTHANDS = {"model": "name", "tasks": "path", "eval_tasks": "path", "corpus": "path"}
_SHORTHANDS |= {"server": "urls", "teacher": "url", "agent": "ref"}


def _long_form(key: str | int, value: Any, section: str | int) -> Any:
    """A section that the recipe gave as one word, or left out, as a mapping that can take another key."""
    if value is None or isinstance(value, bool):
        return {}
    if not isinstance(value, str):
        return value
    if key == "teacher" and section != "warm_start":
        return {"name": value}
    if key in _SHORTHANDS:
        return {_SHORTHANDS[str(key)]: value}
    if key == "world" and ":" in value:
        return {"type": "openenv", "url": value} if is_url(value) else {"type": "class", "ref": value}
    return {"type": "function", "ref": value} if ":" in value or value.endswith(".py") else {"type": value}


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
        container[key] = _long_form(
            key, container.get(key) if isinstance(container, dict) else container[key], place[0]
        )
        container = container[key]
    place.append(key := _key(container, parts[-1], override))
    container[key] = new.value
    document.typed |= {(*place, *inner): typed for inner, typed in new.typed.items()}
    return tuple(place), new.value


def overridden_keys(overrides: Sequence[str], section: str) -> set[str]:
    """Those of a section that these overrides set, one at a time or in a mapping."""
    document = Document.parse("{}", "--set")
    for override in overrides:
        if override.partition("=")[0].strip().split(".")[0] == section:
            apply_override(document, override)
    return set(document.value.get(section) or ())


def texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for member in value.values() if isinstance(value, dict) else value:
            yield from texts_in(member)


_SECRET_KEY = re.compile(r"api_key|password|.*_token|token")
_SENT_TO_A_TOOL = ("headers", "query", "body", "env", "command", "auth")
_LOGIN_OR_QUERY = re.compile(r"(://)(?:[^/@\s]*@)?([^?\s]*)(?:\?\S*)?")


def _shareable(value: Any, key: str = "", parent: dict[str, Any] | None = None) -> Any:
    on_a_tool = parent is not None and bool(
        parent.keys() & {"url", "command", "ref", "verifiers", "auth", "operations", "headers"}
    )
    if _SECRET_KEY.fullmatch(str(key)) or (on_a_tool and key in _SENT_TO_A_TOOL):
        return "(left out)"
    if isinstance(value, dict):
        return {name: _shareable(member, name, value) for name, member in value.items()}
    if isinstance(value, list):
        return [_shareable(member) for member in value]
    if not isinstance(value, str):
        return value
    return os.path.basename(value) if re.fullmatch(r"/[^\n]+/[^\n]+", value) else _LOGIN_OR_QUERY.sub(r"\1\2", value)


def shareable_yaml(recipe: Recipe) -> str:
    """For a model card or a report. Those get passed on, so it has no local folders and no passwords."""
    return to_yaml(_shareable(recipe.model_dump(mode="json", exclude_defaults=True)))
