"""What happens around each gradient: sample groups, record the step, save."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from toolrl.episode import Episode, Group
from toolrl.errors import WorkError
from toolrl.runs.checkpoints import read_progress, seal
from toolrl.runs.events import Observer
from toolrl.runs.folder import RunFolder
from toolrl.training.groups import step_metrics
from toolrl.training.rows import Batch, episode_rows
from toolrl.training.sharing import TeamPlayer
from toolrl.training.supply import Supply, SupplyAhead
from toolrl.training.watch import Watch

_UNSCORED_STEPS_TO_STOP = 3
# Slurm signals every process, and their launcher then passes its own signal on.
_ECHO_SECONDS = 1.0


class Steps:
    def __init__(
        self, player: TeamPlayer, model: Any, run: RunFolder, observer: Observer, resumed: Path | None
    ) -> None:
        self._player, self._model, self._run, self._observer = player, model, run, observer
        self._settings = player.recipe.train
        progress = read_progress(resumed) if resumed else {}
        self._supply = (SupplyAhead if self._settings.max_staleness else Supply)(player, progress)
        self._version: int = progress.get("updates", int(player.recipe.warm_start is not None))
        self.watch = Watch(player, run, observer)
        self._groups: list[Group] = []
        self._started = self._busy_before = 0.0
        self._seconds: dict[str, float] = {}
        self._unscored_steps = 0
        self._warned_of_unscored = self._interrupted = self.stop_wanted = False

    @contextlib.contextmanager
    def saving_on_interrupt(self) -> Iterator[None]:
        """A first Ctrl-C lets the step finish and be saved. A second stops at once."""
        first = 0.0

        def on_interrupt(*_: object) -> None:
            nonlocal first
            if self._interrupted:
                if time.monotonic() > first + _ECHO_SECONDS:
                    raise KeyboardInterrupt
                return
            self._interrupted, first = True, time.monotonic()
            self._observer.note("Stopping", "after this step is saved. Ctrl-C again stops at once.")

        with contextlib.ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, on_interrupt))
            yield
        if alarm := self.watch.stopped_by:
            raise WorkError(f"The alarm `{alarm.code}` has stopped the run, which is saved. --resume goes on past it.")
        if self.stop_wanted or self._interrupted:
            raise KeyboardInterrupt

    def sync(self) -> None:
        self._player.engine.sync(self._model, self._version)

    def is_best(self, step: int) -> bool:
        return self.watch.best_step == step

    def validate(self, step: int) -> dict[str, float]:
        if not self.watch.validation_is_due(step):
            return {}
        self.sync()
        return self.watch.validate(step)

    def collect(self, step: int, skip_zero: bool) -> Batch:
        engine = self._player.engine
        self._started, self._busy_before = time.perf_counter(), engine.busy_seconds
        self.sync()
        synced, busy = time.perf_counter(), engine.busy_seconds
        groups, replaced = self._supply.take(step, self._version)
        self._groups, waited = groups + replaced, time.perf_counter() - synced
        generating = min(engine.busy_seconds - busy, waited)
        self._seconds = {"sync": synced - self._started, "generate": generating, "tools": waited - generating}
        self._unscored_steps = self._unscored_steps + 1 if all(each.unscored for each in self._episodes) else 0
        if self._unscored_steps == min(_UNSCORED_STEPS_TO_STOP, self._settings.steps):
            raise WorkError(f"No episode can be scored, so training has stopped: {self._episodes[0].unscored}")
        if all(group.flat for group in groups):
            return Batch([], 0)
        self._version += 1
        engine.rest()
        kept = [episode for group in groups for episode in group.episodes]
        rows = [row for e in kept if e.unscored is None for row in episode_rows(e, skip_zero or e.guided)]
        return Batch(rows, sum(turn.sampled_tokens for episode in kept for turn in episode.turns))

    @property
    def _episodes(self) -> list[Episode]:
        return [episode for group in self._groups for episode in group.episodes]

    def _timings(self) -> dict[str, float]:
        whole, sampling = time.perf_counter() - self._started, self._player.engine.busy_seconds - self._busy_before
        idle = {"trainer_idle": sum(self._seconds.values()), "sampler_idle": max(0.0, whole - sampling)}
        return {f"seconds/{phase}": seconds for phase, seconds in (self._seconds | idle | {"step": whole}).items()}

    def finish(self, step: int, metrics: dict[str, Any]) -> dict[str, Any]:
        episodes = self._episodes
        self._run.save_episodes(f"step-{step}", episodes)
        metrics = step_metrics(self._groups, len(self._player.envs) > 1) | metrics
        metrics |= self._supply.metrics | self._player.engine.metrics() | self._timings()
        line = {"kind": "train", "step": step, **metrics}
        self._run.log(line)
        self._observer.step(line, episodes)
        metrics |= self.validate(step)
        self.watch.raise_alarms(line, self._groups)
        if not self._warned_of_unscored and (cause := next((e.unscored for e in episodes if e.unscored), None)):
            self._warned_of_unscored = True
            self._observer.warn(f"An episode is unscored and left out: {cause}. `unscored_rate` counts these.")
        self.stop_wanted = any(self._player.team.each(lambda: self._interrupted or self.watch.stopped_by is not None))
        return metrics

    @contextlib.contextmanager
    def checkpoint(self, step: int) -> Iterator[Path | None]:
        """Only the first process gets a folder."""
        if not self._player.team.is_main:
            yield None
            return
        with self._run.new_checkpoint(step) as folder:
            yield folder
            seal(folder, self._supply.progress | {"updates": self._version})
        if self.is_best(step):
            self._run.publish(step, self._run.best)
        self._run.prune(self._settings.keep_checkpoints, self.watch.best_step)
