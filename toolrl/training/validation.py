"""Validates a run's models on the tasks set aside for that, and keeps the best one's weights."""

import math

from toolrl.evaluation.evaluate import validate
from toolrl.evaluation.metrics import reply_scores, silent_tasks
from toolrl.findings import Finding
from toolrl.rollout.runner import RolloutRunner
from toolrl.runs.best import Choice, Line, best_validation
from toolrl.runs.folder import RunFolder
from toolrl.runs.observer import Observer
from toolrl.runs.skills import lost_skills
from toolrl.training.budget import Budget


class Validator:
    """Every rank calls its methods."""

    def __init__(self, runner: RolloutRunner, run: RunFolder, observer: Observer, budget: Budget | None) -> None:
        self._runner = runner
        self._run = run
        self._observer = observer
        self._budget = budget
        tasks = sum(len(env.validation_tasks) for env in runner.envs)
        self._has_tasks = tasks > 0
        self._every = runner.recipe.steps_between_validations(tasks)
        self.lines: list[Line] = runner.ranks.broadcast(run.validations)

    @property
    def best(self) -> Choice | None:
        line = best_validation(self.lines)
        return Choice.of(line) if line else None

    def lacks(self, model: Choice) -> bool:
        return self._has_tasks and model not in map(Choice.of, self.lines)

    def is_due(self, step: int, last_step: int) -> bool:
        if self._every:
            # Unless the recipe names the steps, they count from the last validation, which may have come early.
            last = self.lines[-1]["step"] if self.lines and not self._runner.recipe.eval.every else 0
            is_scheduled = (step - last) % self._every == 0
        else:
            is_scheduled = self._budget is not None and self._budget.validation_is_due()
        return (is_scheduled or step == last_step) and self.lacks(Choice(step))

    def _raise_alarm(self, model: Choice, lost: dict[str, float]) -> None:
        if any("lost_skills" in line for line in self.lines):
            return
        falls = ", and ".join(f"{name} by {100 * fall:.0f} points" for name, fall in lost.items())
        message = (
            f"After {model}, accuracy has fallen on {falls}. That counts against it. Give those tasks more `weight`."
        )
        self._run.add_finding(model.step, finding := Finding("skill_lost", "warning", message))
        self._observer.found(finding)

    def validate(self, model: Choice, runner: RolloutRunner | None = None) -> dict[str, float]:
        """The engine must have that model's weights. `runner` is for one that has its own prompts."""
        budget = self._budget
        started = budget.spent() if budget else math.nan
        result = validate(runner or self._runner, self._observer)
        line: Line = {"kind": "validation", "step": model.step, **result.to_json()}
        if not model.step:
            line["phase"] = "before" if model.is_untrained else "warm_start"
        if "score" in result.metrics and all("replies" in each for each in self.lines):  # all are judged alike
            line["turns_without_calls"] = silent_tasks(result.episodes)
            line["replies"] = reply_scores(result.episodes)
        if self.lines and (lost := lost_skills(result.episodes, self.lines[0].get("by_task", {}), result.by_task)):
            line["lost_skills"] = lost
            self._raise_alarm(model, lost)
        if budget:
            budget.validated_at = budget.spent()
            budget.validation_seconds = budget.validated_at - started
            line |= budget.metrics() | {"seconds/validation": budget.validation_seconds}
        self.lines.append(line)
        is_warm_start = line.get("phase") == "warm_start"
        self._run.save_episodes("warm_validation-0" if is_warm_start else f"validation-{model.step}", result.episodes)
        self._run.log(line)
        said = f"{result.metrics['accuracy'].mean:.1%} of {result.tasks} tasks correct"
        if "score" in result.metrics:
            said = f"a score of {result.metrics['score'].mean:.1%} on {result.tasks} turns"
        is_best = self.best == model and not model.is_untrained
        self._observer.note(f"Validation of {model}", f"{said}, the best so far" if is_best else said)
        return {f"validation/{name}": estimate.mean for name, estimate in result.metrics.items()}
