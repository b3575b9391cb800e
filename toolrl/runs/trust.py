"""Whether a run's recipe may act on this machine. A folder can't vouch for itself, so the record is kept at home."""

import contextlib
import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import platformdirs

from toolrl.errors import InputError
from toolrl.recipe.load import load_recipe
from toolrl.recipe.schema import Recipe
from toolrl.runs.names import enclosing_run
from toolrl.runtime.secrets import VARIABLE
from toolrl.settings import is_url

# Sections that hold only data for the model, whatever their keys are called.
_ONLY_DATA = ("examples", "template_options")
# These run whatever Python lies beside the weights, so they are trusted for one folder at a time.
_OF_THE_FOLDER = ("generation.vllm", "model.trust_remote_code")
_SHOWN = 8


def _powers(value: Any, folder: Path, place: str = "") -> Iterator[tuple[str, Any]]:
    """Each thing that a recipe does beyond reading data, with the section that holds it."""
    members = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, member in members:
        if key in _ONLY_DATA and place.count(".") <= 1:
            continue
        text, where = member if isinstance(member, str) else "", f"{place}.{key}".lstrip(".")
        if key == "ref" or (key in ("generator", "advantage", "convert") and ":" in text):
            yield f"runs the Python of {member}", value if key != "advantage" else member
        elif key in ("python", "verifiers") and place.endswith("agent"):
            yield f"runs {key} {member}", value
        elif (key, member) == ("type", "openapi"):
            yield f"sends requests to the servers that {value.get('path')} names", value
        elif key == "command":
            yield f"runs the command {member}", value
        elif key in ("url", "urls") or (is_url(text) and key != "path" and key != "database" and type(key) is str):
            yield f"sends requests to {member}", value if key != "urls" else member
        elif where in _OF_THE_FOLDER:
            yield f"sets {where} to {member}", str(folder.resolve())
        elif names := VARIABLE.findall(text):
            yield f"fills in ${{{names[0]}}}", value
        else:
            yield from _powers(member, folder, where)


def _marks(recipe: Recipe, folder: Path) -> dict[Path, str]:
    home = platformdirs.user_state_path("toolrl") / "trusted"
    powers = _powers(recipe.model_dump(mode="json", exclude_defaults=True), folder)
    return {home / hashlib.sha256(json.dumps(each, sort_keys=True).encode()).hexdigest(): each[0] for each in powers}


def remember(recipe: Recipe, folder: Path) -> None:
    with contextlib.suppress(OSError):  # with no home to write to, --trust is needed each time
        for mark in _marks(recipe, folder):
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()


def require_trust(where: Path, granted: bool) -> None:
    """`where` is the recipe that came with a model."""
    recipe = load_recipe(where, check_files=False)
    folder = run.path if (run := enclosing_run(where.parent)) else where.parent
    if granted:
        remember(recipe, folder)
    elif unknown := list(dict.fromkeys(what for mark, what in _marks(recipe, folder).items() if not mark.exists())):
        lines = "".join(f"\n  {what[:200]}" for what in unknown[:_SHOWN])
        more = f"\n  and {len(unknown) - _SHOWN} more" if unknown[_SHOWN:] else ""
        raise InputError(
            f"You have not trained with {where}, and it:{lines}{more}\n"
            "Read it. Add --trust if you accept that, or name a recipe of your own with --recipe."
        )
