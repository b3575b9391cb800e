"""Everything that can refuse a run, before its folder is made or its weights are loaded."""

import contextlib
from pathlib import Path

from toolrl.engines.team import Team
from toolrl.errors import InputError
from toolrl.evaluation.evaluate import Evaluation
from toolrl.findings import Finding
from toolrl.recipe.schema import Recipe
from toolrl.rollout.setup import Setup, open_setup
from toolrl.runs.events import Observer
from toolrl.runs.folder import RunFolder
from toolrl.runs.resume import check_resume
from toolrl.runs.trust import remember
from toolrl.training.dry_run import check_environments
from toolrl.training.inputs import check_inputs, describe_inputs
from toolrl.training.result import TrainResult


def _check_folder(run: RunFolder, recipe: Recipe, resume: bool, observer: Observer) -> None:
    if resume and run.exists:
        check_resume(run, recipe)
        return
    run.check_free()
    if resume:  # no error, so that a cluster job can always pass it
        observer.warn(f"There is no run to resume in {run.path}, so this one starts from the beginning.")


def _check_setup(setup: Setup, observer: Observer) -> list[Finding]:
    findings = [finding for finding in check_environments(setup) if finding.level != "info"]
    for finding in findings:
        if finding.level == "error":
            raise InputError(finding.message)
        observer.found(finding)
    return findings


def launch(
    recipe: Recipe, out: Path, resume: bool, observer: Observer, before: Evaluation | None = None
) -> TrainResult:
    """`before` is the untrained model's evaluation, if it is already known."""
    team = Team.join()
    run = RunFolder(team.from_main(lambda: out), writes=team.is_main)
    observer = observer if team.is_main else Observer()
    team.from_main(lambda: _check_folder(run, recipe, resume, observer))
    with open_setup(recipe) as setup, contextlib.ExitStack() as stack:
        inputs = describe_inputs(setup)
        if any(each != inputs["tasks"] for each in team.each(lambda: inputs["tasks"])):
            raise InputError("The processes have loaded different tasks. Each machine needs the same data.")
        findings = team.from_main(lambda: _check_setup(setup, observer))

        def claim() -> None:
            stack.enter_context(run.locked())
            # Another run may have taken the folder meanwhile.
            check_inputs(run, inputs, observer) if resume else run.check_free()
            remember(recipe, run.path)

        team.from_main(claim)
        observer.note("Tool format", setup.chat.note)
        observer.note("Run folder", str(run.path))
        from toolrl.training.run import Run

        return Run(setup, run, observer, team).complete(inputs, findings, before)
