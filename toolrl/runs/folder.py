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
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import filelock

from toolrl.episode import Episode
from toolrl.errors import InputError
from toolrl.findings import Finding
from toolrl.recipe.load import RECIPE_FILE, dump_recipe
from toolrl.recipe.schema import Recipe
from toolrl.runtime.debug_log import DEBUG_LOG
from toolrl.runtime.files import PARTIAL, flush, new_folder, read_json, write_atomically

FORMAT_VERSION = 1
TOOLS_FILE = "tools.json"
INPUTS_FILE = "inputs.json"
PROGRESS_FILE = "progress.json"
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


def best_step(validations: list[dict[str, Any]]) -> int | None:
    """Of equals, the latest. The untrained model is no checkpoint. Under a budget, 0 is the warm start."""
    trained = [line for line in validations if line["step"] or line.get("phase") == "warm_start"]
    return max((line["metrics"]["accuracy"]["mean"], line["step"]) for line in trained)[1] if trained else None


class RunFolder:
    """Reads and writes the files of one run."""

    def __init__(self, path: Path, writes: bool = True) -> None:
        """Of a run's processes, only the first `writes`."""
        self.path, self._writes = path, writes
        self.warm_start = path / "warm_start"
        self.final = path / "final"
        self.best = path / "best"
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

    def model(self) -> Path | None:
        """The one that the run stands for: its newest, or under a budget its best on validation."""
        if self.best.is_dir() and any("seconds_spent" in line for line in self.metrics("validation")):
            return self.best
        return next(filter(Path.is_dir, [*reversed(self.checkpoints().values()), self.final, self.warm_start]), None)

    def step_of(self, model: Path) -> int | None:
        """For a checkpoint, `final/`, `best/` or `warm_start/`."""
        if model == self.warm_start:
            return 0
        steps = {path: step for step, path in self.checkpoints().items()}
        if model in steps:
            return steps[model]
        if model == self.best:
            return best_step(self.metrics("validation"))
        return max((line["step"] for line in self.metrics("eval")), default=None) if model == self.final else None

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
        """Removes earlier checkpoints that were made only by the clock."""
        for step, path in self.checkpoints().items():
            with contextlib.suppress(InputError):
                if step < newest and step != best and read_json(path / PROGRESS_FILE).get("interim"):
                    _discard(path)

    def publish(self, step: int, target: Path) -> None:
        """A checkpoint's model, or at 0 the warm start's, as `final/` or `best/`, with no second copy on the disk."""
        partial, ignored = self.path / f"{PARTIAL}{target.name}", shutil.ignore_patterns(*_ONLY_FOR_RESUMING)
        shutil.copytree(
            self.checkpoint(step) if step else self.warm_start, partial, ignore=ignored, copy_function=_link_or_copy
        )
        if target.exists():
            _discard(target)
        partial.rename(target)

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


@dataclass(frozen=True)
class Checkpoint:
    """The model that a name on the command line stands for, and where it came from."""

    model: str  # A folder with weights, or a hub id.
    recipe: Path | None
    run: RunFolder | None = None
    step: int | None = None


def enclosing_run(folder: Path) -> RunFolder | None:
    """The run that this folder is, or of which it is a model."""
    return next((run for run in map(RunFolder, (folder, *folder.parents[:2])) if run.exists), None)


def find_checkpoint(name: str | Path) -> Checkpoint:
    path = Path(os.path.abspath(os.path.expanduser(name)))
    if not path.is_dir():
        if path.exists():
            raise InputError(f"{name} is a file. Name a run folder, a checkpoint, a model folder or a hub id.")
        if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", str(name)) or path.parent.is_dir():
            raise InputError(f"There is no folder called {name}. Name a run, a checkpoint, a model or a hub id.")
        return Checkpoint(str(name), None)
    own = enclosing_run(path)
    recipe = path / RECIPE_FILE if (path / RECIPE_FILE).is_file() else None
    if own is None:
        return Checkpoint(str(path), recipe)
    own.check_version()
    if own.path == path:
        if (model := own.model()) is None:
            raise InputError(f"The run {name} has no checkpoint yet.")
        path = model
    return Checkpoint(str(path), recipe, own, own.step_of(path))


def default_run_folder(name: str, resume: bool) -> Path:
    """`runs/NAME`, then `runs/NAME-2` and so on: the first that is free, or to resume, the last that is not."""
    paths = (RUNS / (name if number == 1 else f"{name}-{number}") for number in itertools.count(1))
    taken = list(itertools.takewhile(Path.exists, paths))
    if resume and taken:
        return taken[-1]
    return RUNS / (f"{name}-{len(taken) + 1}" if taken else name)
