"""When the training loop saves and stops, and which checkpoint a resumed run goes on from."""

import contextlib
import json
import signal
import threading
import time
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from toolrl.errors import InputError, WorkError, describe
from toolrl.recipe.schema import Train
from toolrl.runs.folder import PROGRESS_FILE, RunFolder
from toolrl.runs.observer import Observer
from toolrl.training.learner import Learner
from toolrl.training.monitor import Monitor
from toolrl.training.rollouts import Rollouts

# Slurm signals every process, and their launcher then passes its own signal on.
_ECHO_SECONDS = 1.0


class Checkpoints:
    """Saves every `train.save_every` steps, at the last step and the best, and before it stops the run early."""

    kind = "step"

    def __init__(
        self, run: RunFolder, learner: Learner, rollouts: Rollouts, monitor: Monitor, observer: Observer
    ) -> None:
        self._run, self._learner, self._rollouts, self._monitor = run, learner, rollouts, monitor
        self._observer, self._ranks = observer, learner.ranks
        self._settings: Train = learner.recipe.train
        self._interrupted_at: float | None = None

    @contextlib.contextmanager
    def saving_on_interrupt(self) -> Iterator[None]:
        """A first Ctrl-C lets the step finish and be saved. A second stops at once."""

        def on_interrupt(*_: object) -> None:
            if self._interrupted_at is None:
                self._interrupted_at = time.monotonic()
                self._observer.note("Stopping", "after this step is saved. Ctrl-C again stops at once.")
            elif time.monotonic() > self._interrupted_at + _ECHO_SECONDS:
                raise KeyboardInterrupt

        with contextlib.ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, on_interrupt))
            yield
        if self._interrupted_at is not None:
            raise KeyboardInterrupt

    def save_if_due(self, step: int) -> None:
        """Raises, once the step is saved, if any rank was interrupted or an alarm stops the run."""
        interrupted, alarm = any(self._ranks.all_gather(lambda: self._interrupted_at)), self._monitor.stopped_by
        is_due = step % self._settings.save_every == 0 or step in (self._learner.last_step, self._monitor.best_step)
        if is_due or interrupted or alarm:
            self._save(step)
            self._ranks.broadcast(lambda: self._tidy(step))
        if alarm:
            raise WorkError(f"The alarm `{alarm.code}` has stopped the run, which is saved. --resume goes on past it.")
        if interrupted:
            raise KeyboardInterrupt

    def _save(self, step: int) -> None:
        with self._run.new_model(self._run.checkpoint(step, self.kind)) as folder:
            self._learner.save(folder)
            if folder:
                write_checksums(folder, self._rollouts.state() | {"updates": self._learner.version})

    def _tidy(self, step: int) -> None:
        if step == self._monitor.best_step:
            self._run.publish(step, self._run.best)
        self._run.prune(self._settings.keep_checkpoints, self._monitor.best_step)


class WarmStartCheckpoints(Checkpoints):
    """Keeps only the newest. The last update is saved as `warm_start/`, with no optimizer, and then none is needed."""

    kind = "warm"

    def _save(self, step: int) -> None:
        if step < self._learner.last_step:
            super()._save(step)
        else:
            with self._run.new_model(self._run.warm_start) as folder:
                self._learner.save(folder, resumable=False)

    def _tidy(self, step: int) -> None:
        self._run.prune(1 if step < self._learner.last_step else 0, kind=self.kind)


def last_whole_checkpoint(run: RunFolder, observer: Observer) -> tuple[int, Path | None]:
    """Damaged ones after it are renamed, never removed."""
    damaged: dict[Path, str] = {}
    for step, folder in reversed(run.checkpoints().items()):
        if (problem := find_damage(folder)) is None:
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


def last_warm_checkpoint(run: RunFolder, observer: Observer) -> tuple[int, Path | None]:
    """Of a warm start that was stopped part of the way."""
    for update, folder in [] if run.warm_start.exists() else reversed(run.checkpoints("warm").items()):
        if (problem := find_damage(folder)) is None:
            return update, folder
        observer.warn(f"{folder} is damaged: {problem}. The warm start does those updates again.")
    run.prune(0, kind="warm")
    return 0, None


_BLOCK = 2**22
_NEEDED = ("optimizer.pt", "scheduler.pt", "trainer_state.json")


def _checksum(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while block := file.read(_BLOCK):
            value = zlib.crc32(block, value)
    return value


def write_checksums(folder: Path, progress: dict[str, Any]) -> None:
    checksums = {path.name: _checksum(path) for path in sorted(folder.iterdir()) if path.is_file()}
    (folder / PROGRESS_FILE).write_text(json.dumps(progress | {"checksums": checksums}), encoding="utf-8")


def read_progress(folder: Path) -> dict[str, Any]:
    return json.loads((folder / PROGRESS_FILE).read_text(encoding="utf-8"))


def find_damage(folder: Path) -> str | None:
    try:
        checksums = read_progress(folder).get("checksums", {})  # the first runs of format 1 have none
        if missing := next((name for name in (*_NEEDED, *checksums) if not (folder / name).is_file()), None):
            return f"{missing} is missing"
        changed = [name for name, value in checksums.items() if _checksum(folder / name) != value]
        changed += [path.name for path in folder.glob("*.pt") if not zipfile.is_zipfile(path)]
    except (OSError, ValueError, AttributeError) as error:
        return f"{PROGRESS_FILE} can't be read ({describe(error)})"
    return f"{changed[0]} is not what was written" if changed else None
