"""Watches a run from step to step: validates it, knows its best checkpoint, and raises alarms."""

from typing import Any

from toolrl.audit.alarms import History, new_alarms
from toolrl.episode import Group
from toolrl.evaluation.evaluate import validate
from toolrl.findings import Finding
from toolrl.rollout.loop import Player
from toolrl.runs.events import Observer
from toolrl.runs.folder import RunFolder, best_step

# Alarms read only the first steps and the latest, so memory need not grow with the run.
_FIRST_KEPT, _LATEST_KEPT = 10, 200


class Watch:
    def __init__(self, player: Player, run: RunFolder, observer: Observer) -> None:
        self._player, self._run, self._observer = player, run, observer
        self._steps, self._validations, findings = player.team.from_main(
            lambda: (run.metrics("train"), run.metrics("validation"), run.findings())
        )
        self._raised = {finding["code"] for finding in findings if finding["step"]}
        self.stopped_by: Finding | None = None

    @property
    def best_step(self) -> int | None:
        return best_step(self._validations)

    def validation_is_due(self, step: int) -> bool:
        recipe = self._player.recipe
        due = recipe.eval.every is not None and (step % recipe.eval.every == 0 or step == recipe.train.steps)
        return due and all(line["step"] != step for line in self._validations)

    def validate(self, step: int) -> dict[str, float]:
        """Returns what the trackers should get."""
        result = validate(self._player, self._observer)
        self._validations.append({"kind": "validation", "step": step, **result.to_json()})
        self._run.log(self._validations[-1])
        self._run.save_episodes(f"validation-{step}", result.episodes)
        best = ", the best so far" if self.best_step == step else ""
        accuracy = result.metrics["accuracy"].mean
        self._observer.note(f"Validation at step {step}", f"{accuracy:.1%} of {result.tasks} tasks correct{best}")
        return {f"validation/{name}": estimate.mean for name, estimate in result.metrics.items()}

    def raise_alarms(self, line: dict[str, Any], groups: list[Group]) -> None:
        self._steps.append(line)
        del self._steps[_FIRST_KEPT:-_LATEST_KEPT]
        for finding in new_alarms(History(self._player.setup, self._steps, self._validations, groups), self._raised):
            self._raised.add(finding.code)
            self._run.add_finding(line["step"], finding)
            self._observer.found(finding)
            if finding.code in self._player.recipe.train.stop_on:
                self.stopped_by = finding
