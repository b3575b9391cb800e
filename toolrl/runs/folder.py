"""A run's files. Whatever is there after a crash is whole, or is cleared away on resuming."""

import contextlib
import itertools
import json
import math
import os
import platform
import re
import shutil
from collections.abc import Callable, Iterator
from dataclasses import asdict
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import filelock

from toolrl.episode import Episode
from toolrl.errors import InputError
from toolrl.findings import Finding
from toolrl.recipe.load import RECIPE_FILE, dump_recipe
from toolrl.recipe.schema import Recipe
from toolrl.runs.best import Choice, best_validation
from toolrl.runs.migrate import migrate_validations, unmarked_best_step
from toolrl.runtime.debug_log import DEBUG_LOG
from toolrl.runtime.files import PARTIAL, flush, new_folder, read_json, write_atomically

FORMAT_VERSION = 1
TOOLS_FILE = "tools.json"
INPUTS_FILE = "inputs.json"
PROGRESS_FILE = "progress.json"
CHOICE_FILE = "choice.json"
_LIBRARIES = ("toolrl", "torch", "transformers", "trl", "peft", "vllm")
_ONLY_FOR_RESUMING = ("*.pt", "*.pth", "training_args.bin", "trainer_state.json", PROGRESS_FILE)


def library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _LIBRARIES:
        with contextlib.suppress(PackageNotFoundError):
            versions[name] = version(name)
    return versions


def _discard(folder: Path) -> None:
    """Renamed first, so that half a checkpoint is never left under a checkpoint's name."""
    shutil.rmtree(folder.rename(folder.with_name(f"{PARTIAL}old-{folder.name}")))


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def episode_lines(episodes: list[Episode]) -> str:
    return "".join(json.dumps(episode.to_json(), default=str) + "\n" for episode in episodes)


class RunFolder:
    """Reads and writes the files of one run."""

    def __init__(self, path: Path, writes: bool = True) -> None:
        """Of a run's processes, only the first `writes`."""
        self.path, self._writes = path, writes
        self.warm_start = path / "warm_start"
        self.final = path / "final"
        self.best = path / "best"
        self.last = path / "last"
        self._metrics, self._findings = Journal(path / "metrics.jsonl"), Journal(path / "findings.jsonl")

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
            raise InputError(f"{self.path} already holds a run. Add --resume to continue it, or choose another --out.")

        ours = ".", DEBUG_LOG  # what a start that failed leaves behind
        if self.path.is_file() or not all(path.name.startswith(ours) for path in self.path.glob("*")):
            raise InputError(f"{self.path} is not an empty folder. Choose another --out.")

    def locked(self, wait: bool = False) -> contextlib.AbstractContextManager[object]:
        """Makes the folder if need be."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            return filelock.FileLock(self.path / ".lock").acquire(blocking=wait)
        except filelock.Timeout:
            raise InputError(f"Another toolrl is using {self.path}.") from None
        except OSError as error:
            raise InputError(f"Can't write to {self.path}: {error.strerror}.") from error

    def begin(self, recipe: Recipe) -> None:
        if not self.exists:
            record = {"format_version": FORMAT_VERSION, "versions": library_versions()}
            write_atomically(self.path / "run.json", json.dumps(record, indent=2) + "\n")
        write_atomically(self.path / RECIPE_FILE, dump_recipe(recipe))
        for name in ("episodes", "checkpoints"):
            (self.path / name).mkdir(exist_ok=True)

    def write(self, name: str, text: str) -> None:
        if self._writes:
            write_atomically(self.path / name, text)

    def log(self, record: dict[str, Any]) -> None:
        finite = {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in record.items()}
        if self._writes:
            self._metrics.add(finite)

    def metrics(self, kind: str | None = None) -> list[dict[str, Any]]:
        return [record for record in self._metrics.read() if kind in (None, record.get("kind"))]

    def validations(self) -> list[dict[str, Any]]:
        return migrate_validations(self.metrics("validation"), self.warm_start.exists())

    def add_finding(self, step: int, finding: Finding) -> None:
        if self._writes:
            self._findings.add({"step": step, **finding.to_json()})

    def findings(self) -> list[dict[str, Any]]:
        return self._findings.read()

    def save_episodes(self, name: str, episodes: list[Episode]) -> None:
        self.write(f"episodes/{name}.jsonl", episode_lines(episodes))

    def checkpoint(self, step: int, kind: str = "step") -> Path:
        """The kind `warm` counts the warm start's updates."""
        return self.path / "checkpoints" / f"{kind}-{step}"

    def checkpoints(self, kind: str = "step") -> dict[int, Path]:
        found = ((re.fullmatch(rf"{kind}-(\d+)", path.name), path) for path in self.path.glob("checkpoints/*"))
        return dict(sorted((int(match[1]), path) for match, path in found if match))

    def best_choice(self) -> Choice | None:
        """None if the run has not validated."""
        line = best_validation(self.validations())
        return Choice.of(line) if line else None

    def newest_model(self) -> Path | None:
        candidates = [*reversed(self.checkpoints().values()), self.last, self.final, self.warm_start]
        return next(filter(Path.is_dir, candidates), None)

    def choice_in(self, model: Path) -> Choice | None:
        """Which model one of the run's folders holds."""
        if stated := read_json(model / CHOICE_FILE):
            return Choice(stated.get("step", 0), stated.get("is_untrained", False))
        steps: dict[Path, int | None] = {path: step for step, path in self.checkpoints().items()}
        steps[self.warm_start] = 0
        if model == self.best:
            steps[model] = unmarked_best_step(self.metrics("validation"))
        elif model == self.final:
            steps[model] = max((line["step"] for line in self.metrics("eval")), default=None)
        return None if (step := steps.get(model)) is None else Choice(step)

    @contextlib.contextmanager
    def new_model(self, path: Path) -> Iterator[Path | None]:
        """A folder for rank 0 to fill. It gets its name only when it and the metrics before it are on the disk."""
        if not self._writes:
            yield None
            return
        with new_folder(path) as partial:
            yield partial
            shutil.copy(self.path / RECIPE_FILE, partial)
            flush(self._metrics.path, self._findings.path)

    def prune(self, keep: int | None, best: int | None = None, kind: str = "step") -> None:
        """`keep` is how many of the newest stay, or None for all."""
        for step, path in [] if keep is None else list(self.checkpoints(kind).items())[::-1][keep:]:
            if step != best:
                _discard(path)

    def drop_interim(self, newest: int, best: int | None = None) -> None:
        """Removes earlier checkpoints that the recipe did not ask to keep."""
        for step, path in self.checkpoints().items():
            with contextlib.suppress(InputError):
                if step < newest and step != best and read_json(path / PROGRESS_FILE).get("interim"):
                    _discard(path)

    def publish(self, model: Choice, target: Path, source: Path | None = None) -> None:
        """Puts a model's weights in `best/`, `final/` or `last/`, with no second copy on the disk."""
        source = source or (self.checkpoint(model.step) if model.step else self.warm_start)
        partial = self.path / f"{PARTIAL}{target.name}"
        ignored = shutil.ignore_patterns(*_ONLY_FOR_RESUMING, CHOICE_FILE)
        shutil.copytree(source, partial, ignore=ignored, copy_function=_link_or_copy)
        (partial / CHOICE_FILE).write_text(json.dumps(asdict(model)), encoding="utf-8")
        if target.exists():
            _discard(target)
        partial.rename(target)

    def keep_best(self, best: Choice | None) -> None:
        """Brings `best/` up to date with a trained model. The untrained one is written only when the run ends."""
        if best is None or best.is_untrained or (self.best.is_dir() and self.choice_in(self.best) == best):
            return
        if not best.step or best.step in self.checkpoints():
            self.publish(best, self.best)

    @contextlib.contextmanager
    def untrained_as_best(self) -> Iterator[Path]:
        """A folder to fill with the untrained model."""
        folder = self.path / f"{PARTIAL}untrained"
        folder.mkdir()
        yield folder
        shutil.copy(self.path / RECIPE_FILE, folder)
        flush(*folder.iterdir())
        self.publish(Choice(0, is_untrained=True), self.best, folder)
        shutil.rmtree(folder)

    def rewind(self, step: int, warm_updates: int) -> None:
        """Forget what came after a checkpoint, because it is about to happen again."""
        for path in [*self.path.glob(f"{PARTIAL}*"), *self.path.glob(f"*/{PARTIAL}*")]:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        warmed = self.warm_start.exists()
        self._metrics.keep(lambda line: line["step"] <= step and (warmed or line.get("update", 0) <= warm_updates))
        self._findings.keep(lambda line: line["step"] <= step)
        for _, number, path in self.episode_files():
            if number > step:
                path.unlink()

    def episode_files(self) -> list[tuple[str, int, Path]]:
        """Each file's kind (`step`, `eval` or `validation`) and step, in order."""
        found = ((re.fullmatch(r"(\w+)-(\d+)\.jsonl", path.name), path) for path in self.path.glob("episodes/*"))
        return sorted(((match[1], int(match[2]), path) for match, path in found if match), key=lambda each: each[1])


class Journal:
    """JSON Lines that only grow. Each record has a `step`."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def add(self, record: dict[str, Any]) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(record, default=str) + "\n")

    def read(self) -> list[dict[str, Any]]:
        *lines, last = self.path.read_bytes().split(b"\n") if self.path.exists() else [b""]
        records = []
        for number, line in enumerate([*lines, last], 1):
            try:
                record = json.loads(line)
            except (ValueError, RecursionError):
                record = None
            if isinstance(record, dict) and type(record.get("step")) is int:
                records.append(record)
            elif line.strip() and number <= len(lines):  # the last may have been cut short by a crash
                raise InputError(f"{self.path}, line {number} is damaged. Remove that line.")
        return records

    def keep(self, wanted: Callable[[dict[str, Any]], bool]) -> None:
        if self.path.exists():
            write_atomically(self.path, "".join(json.dumps(each) + "\n" for each in self.read() if wanted(each)))


RUNS = Path("runs")


def default_run_folder(name: str, resume: bool) -> Path:
    """`runs/NAME`, then `runs/NAME-2` and so on: the first that is free, or to resume, the last that is not."""
    paths = (RUNS / (name if number == 1 else f"{name}-{number}") for number in itertools.count(1))
    taken = list(itertools.takewhile(Path.exists, paths))
    if resume and taken:
        return taken[-1]
    return RUNS / (f"{name}-{len(taken) + 1}" if taken else name)
