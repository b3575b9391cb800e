"""When the training loop saves, and when it stops early."""

import contextlib
import copy
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from toolrl.errors import OutageError, WorkError
from toolrl.recipe.schema import Train
from toolrl.runs.best import Choice
from toolrl.runs.folder import RunFolder
from toolrl.runs.observer import Observer
from toolrl.runs.resume import write_checksums
from toolrl.training.learner import Learner
from toolrl.training.monitor import Monitor

# Slurm signals every process, and their launcher then passes its own signal on.
_ECHO_SECONDS = 1.0
_WORK_FOR_A_SAVE = 10  # so that a large model, which is slow to save, still spends its time training


class Checkpoints:
    """Saves by steps and by the clock, at the last step and the best, and before it stops the run early."""

    kind = "step"

    def __init__(
        self,
        run: RunFolder,
        learner: Learner,
        state: Callable[[], dict[str, Any]],
        monitor: Monitor,
        observer: Observer,
    ) -> None:
        """`state` gives what is needed to go on, beside the learner's own."""
        self._run = run
        self._learner = learner
        self._state = state
        self._monitor = monitor
        self._observer = observer
        self._ranks = learner.ranks
        self._settings: Train = learner.recipe.train
        self._interrupted_at: float | None = None
        self._saved = 0
        self._due_at = time.monotonic() + 60 * self._settings.save_minutes
        self._finished: tuple[int, dict[str, Any]] = -1, {}  # A step, and the state after it.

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
            self._saved = self._learner.state.global_step
            try:
                yield
            except OutageError:
                if (step := self._learner.state.global_step) > self._saved:
                    self._save_and_tidy(step, interim=not self._settings.keeps_several)
                raise
        if self._interrupted_at is not None:
            raise KeyboardInterrupt

    def save_if_due(self, step: int) -> None:
        """Raises, once the step is saved, if any rank was interrupted or an alarm stops the run."""
        self._finished = step, copy.deepcopy(self._state())
        own = self._interrupted_at is not None, time.monotonic() >= self._due_at
        interrupted, is_late = map(any, zip(*self._ranks.all_gather(lambda: own), strict=True))
        alarm = self._monitor.stopped_by
        is_due = step % self._settings.save_every == 0 and self._settings.saves_by_steps
        is_last = step == self._learner.last_step or self._monitor.has_nothing_to_gain()
        is_due |= is_last or interrupted or alarm is not None
        if is_due or is_late or self._monitor.best == Choice(step):
            self._save_and_tidy(step, interim=not (is_due and self._settings.keeps_several))
        if alarm:
            raise WorkError(f"The alarm `{alarm.code}` has stopped the run, which is saved. --resume goes on past it.")
        if interrupted:
            raise KeyboardInterrupt

    def _save_and_tidy(self, step: int, interim: bool) -> None:
        started = time.monotonic()
        self._save(step, interim)
        self._ranks.broadcast(lambda: self._tidy(step))
        wait = max(60 * self._settings.save_minutes, _WORK_FOR_A_SAVE * (time.monotonic() - started - 1))
        self._saved = step
        self._due_at = time.monotonic() + wait

    def _save(self, step: int, interim: bool) -> None:
        state = self._finished[1] if self._finished[0] == step else self._state()  # not a failed step's
        with self._run.new_model(self._run.checkpoint(step, self.kind)) as folder:
            self._learner.save(folder)
            if folder:
                region = self._learner.trust_region
                own = {"updates": self._learner.version} | ({"step_scale": region.scale} if region else {})
                write_checksums(folder, state | own | ({"interim": True} if interim else {}))

    def _tidy(self, step: int) -> None:
        best = self._monitor.best
        self._run.keep_best(best)
        spared = best.step if best and self._settings.keeps_several else None
        self._run.drop_interim(step, spared)
        self._run.prune(self._settings.keep_checkpoints, spared)


class WarmStartCheckpoints(Checkpoints):
    """Keeps only the newest. The last update is saved as `warm_start/`, with no optimizer, and then none is needed."""

    kind = "warm"

    def _save(self, step: int, interim: bool) -> None:
        if step < self._learner.last_step:
            super()._save(step, interim)
        else:
            with self._run.new_model(self._run.warm_start) as folder:
                self._learner.save(folder, resumable=False)

    def _tidy(self, step: int) -> None:
        self._run.prune(1 if step < self._learner.last_step else 0, kind=self.kind)
