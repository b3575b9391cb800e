"""Whether a checkpoint is still what was written."""

import json
import zipfile
import zlib
from pathlib import Path
from typing import Any

from toolrl.errors import InputError, WorkError, describe
from toolrl.runs.events import Observer
from toolrl.runs.folder import PROGRESS_FILE, RunFolder

_BLOCK = 2**22
_NEEDED = ("optimizer.pt", "scheduler.pt", "trainer_state.json")


def _checksum(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while block := file.read(_BLOCK):
            value = zlib.crc32(block, value)
    return value


def seal(folder: Path, progress: dict[str, Any]) -> None:
    checksums = {path.name: _checksum(path) for path in sorted(folder.iterdir()) if path.is_file()}
    (folder / PROGRESS_FILE).write_text(json.dumps(progress | {"checksums": checksums}), encoding="utf-8")


def read_progress(folder: Path) -> dict[str, Any]:
    return json.loads((folder / PROGRESS_FILE).read_text(encoding="utf-8"))


def _damage(folder: Path) -> str | None:
    try:
        checksums = read_progress(folder).get("checksums", {})  # the first runs of format 1 have none
        if missing := next((name for name in (*_NEEDED, *checksums) if not (folder / name).is_file()), None):
            return f"{missing} is missing"
        changed = [name for name, value in checksums.items() if _checksum(folder / name) != value]
        changed += [path.name for path in folder.glob("*.pt") if not zipfile.is_zipfile(path)]
    except (OSError, ValueError, AttributeError) as error:
        return f"{PROGRESS_FILE} can't be read ({describe(error)})"
    return f"{changed[0]} is not what was written" if changed else None


def last_whole_checkpoint(run: RunFolder, observer: Observer) -> tuple[int, Path | None]:
    """Damaged ones after it are renamed, never removed."""
    damaged: dict[Path, str] = {}
    for step, folder in reversed(run.checkpoints().items()):
        if (problem := _damage(folder)) is None:
            for path, why in damaged.items():
                copies = len(list(path.parent.glob(f"damaged-*{path.name}")))
                aside = path.rename(path.with_name(f"damaged-{copies or ''}{path.name}"))
                observer.warn(
                    f"{path} is damaged: {why}. It is now {aside.name}, and the run goes on from step {step}."
                )
            return step, folder
        damaged[folder] = problem
    for path, why in damaged.items():
        remedy = "Restore it, or start again with another --out."
        raise WorkError(f"{path} is damaged: {why}. No earlier checkpoint is whole. {remedy}")
    if kept := next(filter(Path.exists, (run.final, run.best)), None):
        raise InputError(
            f"{run.path} has no checkpoint to go on from, and starting again would replace {kept}. "
            f"To train on from those weights, choose another --out and add: --set model={kept}"
        )
    return 0, None
