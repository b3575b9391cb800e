"""A run's files. Whatever is there after a crash is whole, or is cleared away on resuming."""

import contextlib
import fcntl
import json
import math
import os
import platform
import re
import shutil
from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from toolrl.episode import Episode
from toolrl.errors import InputError
from toolrl.recipe.load import dump_recipe
from toolrl.recipe.schema import Recipe

FORMAT_VERSION = 1
RECIPE_FILE = "recipe.yaml"
PROGRESS_FILE = "progress.json"
_LIBRARIES = ("toolrl", "torch", "transformers", "trl", "peft", "vllm")
_STEP = re.compile(r"step-(\d+)(\.jsonl)?")
_PARTIAL = ".partial-"
_ONLY_FOR_RESUMING = ("*.pt", "*.pth", "training_args.bin", "trainer_state.json", PROGRESS_FILE)


def library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _LIBRARIES:
        with contextlib.suppress(PackageNotFoundError):
            versions[name] = version(name)
    return versions


def write_whole(path: Path, text: str) -> None:
    partial = path.with_name(_PARTIAL + path.name)
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)


def _numbered(folder: Path) -> dict[int, Path]:
    found = {int(match[1]): path for path in folder.glob("step-*") if (match := _STEP.fullmatch(path.name))}
    return dict(sorted(found.items()))


def _discard(folder: Path) -> None:
    """Renamed first, so that half a checkpoint is never left under a checkpoint's name."""
    shutil.rmtree(folder.rename(folder.with_name(f"{_PARTIAL}old-{folder.name}")))


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.final = path / "final"
        self._metrics = path / "metrics.jsonl"

    @property
    def exists(self) -> bool:
        return (self.path / "run.json").is_file()

    def check_version(self) -> None:
        try:
            found = int(json.loads((self.path / "run.json").read_text(encoding="utf-8"))["format_version"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{self.path / 'run.json'} is damaged: it has no readable `format_version`.") from error
        if found > FORMAT_VERSION:
            raise InputError(
                f"{self.path} has format {found}, and this toolrl reads up to {FORMAT_VERSION}. Upgrade it."
            )

    def check_free(self) -> None:
        if self.exists:
            raise InputError(
                f"{self.path} already holds a run. Add --resume to go on with it, or choose another --out."
            )
        if self.path.exists() and (not self.path.is_dir() or any(p.name[0] != "." for p in self.path.iterdir())):
            raise InputError(f"{self.path} is not an empty folder. Choose another --out.")

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / ".lock").open("w")
        except OSError as error:
            raise InputError(f"Can't write to {self.path}: {error.strerror}.") from error
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"Another toolrl is using {self.path}.") from None
            yield

    def begin(self, recipe: Recipe) -> None:
        if not self.exists:
            record = {"format_version": FORMAT_VERSION, "versions": library_versions()}
            write_whole(self.path / "run.json", json.dumps(record, indent=2) + "\n")
        write_whole(self.path / RECIPE_FILE, dump_recipe(recipe))
        for name in ("episodes", "checkpoints"):
            (self.path / name).mkdir(exist_ok=True)

    def log(self, record: dict[str, Any]) -> None:
        record = {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in record.items()}
        with self._metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")

    def metrics(self, kind: str | None = None) -> list[dict[str, Any]]:
        text = self._metrics.read_text(encoding="utf-8") if self._metrics.exists() else ""
        records = [json.loads(line) for line in text.split("\n")[:-1]]  # a line with no end was cut by a crash
        return [record for record in records if kind in (None, record["kind"])]

    def save_episodes(self, name: str, episodes: list[Episode]) -> None:
        lines = "".join(json.dumps(episode.to_json()) + "\n" for episode in episodes)
        write_whole(self.path / "episodes" / f"{name}.jsonl", lines)

    def checkpoints(self) -> dict[int, Path]:
        return _numbered(self.path / "checkpoints")

    @contextlib.contextmanager
    def new_checkpoint(self, step: int) -> Iterator[Path]:
        """A folder to fill. It gets its name only when it is complete and on the disk."""
        partial = self.path / "checkpoints" / f"{_PARTIAL}step-{step}"
        partial.mkdir()
        try:
            yield partial
            shutil.copy(self.path / RECIPE_FILE, partial)
            for path in (*partial.rglob("*"), self._metrics):
                if path.is_file():
                    with path.open("rb") as file:
                        os.fsync(file.fileno())
            partial.rename(partial.with_name(f"step-{step}"))
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def prune(self, keep: int | None) -> None:
        for path in list(self.checkpoints().values())[: -keep if keep else 0]:
            _discard(path)

    def make_final(self) -> None:
        """The newest checkpoint's model, without a second copy of its weights on the disk."""
        partial, newest = self.path / f"{_PARTIAL}final", list(self.checkpoints().values())[-1]
        shutil.copytree(
            newest, partial, ignore=shutil.ignore_patterns(*_ONLY_FOR_RESUMING), copy_function=_link_or_copy
        )
        if self.final.exists():
            _discard(self.final)
        partial.rename(self.final)

    def rewind(self, step: int) -> None:
        """Forget what came after a checkpoint, because it is about to happen again."""
        for path in [*self.path.glob(f"{_PARTIAL}*"), *self.path.glob(f"*/{_PARTIAL}*")]:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        kept = [record for record in self.metrics() if record["step"] <= step]
        write_whole(self._metrics, "".join(json.dumps(record) + "\n" for record in kept))
        for number, path in _numbered(self.path / "episodes").items():
            if number > step:
                path.unlink()
