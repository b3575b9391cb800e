"""What happens around each gradient: sample groups, give them advantages, record the step, save."""

import contextlib
import json
import signal
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from toolrl.episode import Episode, Group
from toolrl.errors import WorkError
from toolrl.rollout.guidance import Fading
from toolrl.rollout.loop import Player
from toolrl.rollout.schedule import Schedule
from toolrl.runs.events import Observer
from toolrl.runs.folder import PROGRESS_FILE, RunFolder
from toolrl.training.groups import sample_groups, step_metrics
from toolrl.training.rows import Batch, episode_rows
from toolrl.training.watch import Watch

_UNSCORED_STEPS_TO_STOP = 3


class Steps:
    def __init__(self, player: Player, model: Any, run: RunFolder, observer: Observer, resumed: Path | None) -> None:
        self._player, self._model, self._run, self._observer = player, model, run, observer
        self._settings = player.setup.recipe.train
        progress = json.loads((resumed / PROGRESS_FILE).read_text(encoding="utf-8")) if resumed else {}
        self._schedule = Schedule(player.setup.envs, self._settings.seed, progress.get("taken"))
        self._fading = Fading(self._settings.guidance, progress.get("success", {}))
        self._updates: int = progress.get("updates", 0)
        self.watch = Watch(player, run, observer)
        self._groups: list[Group] = []
        self._started = 0.0
        self._seconds: dict[str, float] = {}
        self._unscored_steps = 0
        self._warned_of_unscored = False
        self._interrupted = False

    @property
    def stop_wanted(self) -> bool:
        return self._interrupted or self.watch.stopped_by is not None

    def is_best(self, step: int) -> bool:
        return self.watch.best_step == step

    def validate(self, step: int) -> dict[str, float]:
        if not self.watch.validation_is_due(step):
            return {}
        self.sync()
        return self.watch.validate(step)

    @contextlib.contextmanager
    def saving_on_interrupt(self) -> Iterator[None]:
        """A first Ctrl-C lets the step finish and be saved. A second stops at once."""

        def on_interrupt(*_: object) -> None:
            if self._interrupted:
                raise KeyboardInterrupt
            self._interrupted = True
            self._observer.note("Stopping", "after this step is saved. Ctrl-C again stops at once.")

        with contextlib.ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, on_interrupt))
            yield
        if self._interrupted:
            raise KeyboardInterrupt
        if alarm := self.watch.stopped_by:
            raise WorkError(f"The alarm `{alarm.code}` has stopped the run, which is saved. --resume goes on past it.")

    def sync(self) -> None:
        self._player.engine.sync(self._model, self._updates)

    def collect(self, step: int, skip_zero: bool) -> Batch:
        engine = self._player.engine
        self._started = time.perf_counter()
        self.sync()
        synced, busy = time.perf_counter(), engine.busy_seconds
        self._groups = self._sample(step)
        generating = engine.busy_seconds - busy
        waiting = time.perf_counter() - synced - generating
        self._seconds = {"sync": synced - self._started, "generate": generating, "tools": waiting}
        self._fading.observe(self._episodes)
        self._unscored_steps = self._unscored_steps + 1 if all(each.unscored for each in self._episodes) else 0
        if self._unscored_steps == min(_UNSCORED_STEPS_TO_STOP, self._settings.steps):
            raise WorkError(f"No episode can be scored, so training has stopped: {self._episodes[0].unscored}")
        if all(group.flat for group in self._groups):
            return Batch([], 0)
        self._updates += 1
        engine.rest()
        replaced = [group for group in self._groups if group.flat][: len(self._groups) - self._settings.tasks_per_step]
        kept = [e for group in self._groups if not any(group is other for other in replaced) for e in group.episodes]
        rows = [row for e in kept if e.unscored is None for row in episode_rows(e, skip_zero or e.guided)]
        return Batch(rows, sum(turn.sampled_tokens for episode in kept for turn in episode.turns))

    def _sample(self, step: int) -> list[Group]:
        """The step's groups, and more in the place of flat ones while `resample_flat` lasts."""
        groups: list[Group] = []
        wanted = count = self._settings.tasks_per_step
        while count > 0:
            tasks = [self._schedule.take() for _ in range(count)]
            groups += sample_groups(self._player, tasks, self._fading, (step, len(groups)))
            missing = wanted - sum(not group.flat for group in groups)
            count = min(missing, wanted + self._settings.resample_flat - len(groups))
        return groups

    @property
    def _episodes(self) -> list[Episode]:
        return [episode for group in self._groups for episode in group.episodes]

    def finish(self, step: int, metrics: dict[str, Any]) -> dict[str, Any]:
        episodes = self._episodes
        self._run.save_episodes(f"step-{step}", episodes)
        metrics = step_metrics(self._groups, len(self._player.setup.envs) > 1) | metrics
        metrics |= {f"seconds/{phase}": seconds for phase, seconds in self._seconds.items()}
        metrics["seconds/step"] = time.perf_counter() - self._started
        line = {"kind": "train", "step": step, **metrics}
        self._run.log(line)
        self._observer.step(line, episodes)
        metrics |= self.validate(step)
        self.watch.raise_alarms(line, self._groups)
        if not self._warned_of_unscored and (cause := next((e.unscored for e in episodes if e.unscored), None)):
            self._warned_of_unscored = True
            self._observer.warn(f"An episode is unscored and left out: {cause}. `unscored_rate` counts these.")
        return metrics

    @contextlib.contextmanager
    def checkpoint(self, step: int) -> Iterator[Path]:
        progress = {
            "taken": self._schedule.taken,
            "success": self._fading.success,
            "updates": self._updates,
        }
        with self._run.new_checkpoint(step) as folder:
            yield folder
            (folder / PROGRESS_FILE).write_text(json.dumps(progress), encoding="utf-8")
        if self.is_best(step):
            self._run.publish(step, self._run.best)
        self._run.prune(self._settings.keep_checkpoints, self.watch.best_step)
