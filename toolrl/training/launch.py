"""Everything that can refuse a run, before its folder is made or its weights are loaded."""

from pathlib import Path

from toolrl.errors import InputError
from toolrl.evaluation.evaluate import Evaluation
from toolrl.recipe.schema import Recipe
from toolrl.rollout.setup import open_setup
from toolrl.runs.events import Observer
from toolrl.runs.folder import RunFolder
from toolrl.runs.resume import check_resume
from toolrl.runs.trust import remember
from toolrl.training.dry_run import check_environments
from toolrl.training.result import TrainResult


def launch(
    recipe: Recipe, out: Path, resume: bool, observer: Observer, before: Evaluation | None = None
) -> TrainResult:
    """`before` is the untrained model's evaluation, if it is already known."""
    run = RunFolder(out)
    if resume and run.exists:
        check_resume(run, recipe)
    else:
        run.check_free()
        if resume:  # no error, so that a cluster job can always pass it
            observer.warn(f"There is no run to resume in {out}, so this one starts from the beginning.")
    with open_setup(recipe) as setup:
        findings = [finding for finding in check_environments(setup) if finding.level != "info"]
        for finding in findings:
            if finding.level == "error":
                raise InputError(finding.message)
            observer.found(finding)
        remember(recipe)
        observer.note("Tool format", setup.chat.note)
        with run.locked():
            from toolrl.training.run import run_training

            if not resume:
                run.check_free()  # another run may have taken it meanwhile
            observer.note("Run folder", str(run.path))
            return run_training(setup, run, observer, before, findings)
