"""Everything that can refuse a run, before its folder is made or its weights are loaded."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from toolrl.checks.disk import check_disk
from toolrl.checks.dry_run import check_environments
from toolrl.checks.memory import check_memory
from toolrl.distributed.process_group import ProcessGroup
from toolrl.episode import ToolSchema
from toolrl.errors import InputError
from toolrl.evaluation.compare import TrainResult
from toolrl.evaluation.evaluate import Evaluation
from toolrl.evaluation.hashes import files_digest, tasks_digest
from toolrl.findings import Finding
from toolrl.modeling.source import weight_files
from toolrl.recipe.load import RECIPE_FILE, migration_notes
from toolrl.recipe.schema import Recipe
from toolrl.rollout.context import RolloutContext, open_context
from toolrl.runs.folder import INPUTS_FILE, TOOLS_FILE, RunFolder
from toolrl.runs.migrate import READERS, is_read_as_today
from toolrl.runs.observer import Observer
from toolrl.runs.resume import check_resume
from toolrl.runs.trust import remember
from toolrl.runtime.debug_log import DEBUG_LOG, debug_log
from toolrl.runtime.faults import Patience
from toolrl.runtime.files import read_json


def _check_folder(run: RunFolder, recipe: Recipe, resume: bool, observer: Observer) -> Recipe:
    if resume and run.exists:
        recipe = check_resume(run, recipe)
        for note in migration_notes(stored) if (stored := run.path / RECIPE_FILE).exists() else ():
            observer.warn(note)
        return recipe
    run.check_free()
    if resume:  # no error, so that a cluster job can always pass it
        observer.warn(f"There is no run to resume in {run.path}, so this one starts from the beginning.")
    return recipe


def _check_context(context: RolloutContext, run: RunFolder, observer: Observer) -> list[Finding]:
    from toolrl.modeling.hardware import Hardware

    recipe = context.recipe
    findings = check_disk(context, run) + check_environments(context)
    hardware = Hardware.detect(recipe.model.dtype, recipe.model.device)
    findings += check_memory(context, hardware)[1] if recipe.train.sharding == "ddp" else []  # it knows of no shards
    findings = [finding for finding in findings if finding.level != "info"]
    for finding in findings:
        if finding.level == "error":
            raise InputError(finding.message)
        observer.found(finding)
    return findings


def launch(
    recipe: Recipe, out: Path, resume: bool, observer: Observer, before: Evaluation | None = None
) -> TrainResult:
    """`before` is the untrained model's evaluation, if it is already known."""
    ranks = ProcessGroup.join(recipe.model.device)
    run = RunFolder(ranks.broadcast(lambda: out), writes=ranks.is_main)
    observer = observer if ranks.is_main else Observer()
    recipe = ranks.broadcast(lambda: _check_folder(run, recipe, resume, observer))
    patience = Patience(recipe.train.patience, observer.warn)
    with debug_log() as open_log, open_context(recipe, patience=patience) as context, contextlib.ExitStack() as stack:
        inputs = describe_inputs(context)
        if any(each != inputs["tasks"] for each in ranks.all_gather(lambda: inputs["tasks"])):
            raise InputError("The processes have loaded different tasks. Each machine needs the same data.")
        findings = ranks.broadcast(lambda: _check_context(context, run, observer))

        def claim() -> None:
            stack.enter_context(run.locked())
            # Another run may have taken the folder meanwhile.
            check_inputs(run, inputs, observer) if resume else run.check_free()
            _check_tools(run, context, observer)
            remember(recipe, run.path)

        ranks.broadcast(claim)
        open_log(run.path / (DEBUG_LOG if ranks.is_main else f"{DEBUG_LOG}.rank{ranks.rank}"))
        observer.note("Tool format", context.chat.note)
        observer.note("Run folder", str(run.path))
        from toolrl.training.run import Run

        return Run(context, run, observer, ranks).complete(inputs, findings, before)


def _python_files(value: Any) -> Iterator[str]:
    if isinstance(value, str) and value.startswith("/"):
        yield from (path for path in (value, value.rpartition(":")[0]) if path.endswith(".py"))
    elif isinstance(value, dict | list):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _python_files(member)


def describe_inputs(context: RolloutContext) -> dict[str, Any]:
    tasks = {}
    data: dict[str, str] = {}
    for env in context.envs:
        splits = {"training": env.train_tasks, "validation": env.validation_tasks, "held-out": env.eval_tasks}
        for kind, own in splits.items():
            source = env.spec.eval_tasks if kind == "held-out" and env.spec.eval_tasks else env.spec.tasks
            where = source.path or source.hub or source.generator or "BFCL"
            tasks[f"the {kind} tasks of `{env.name}`"] = {"from": where, "count": len(own), "hash": tasks_digest(own)}
            data |= {where: files_digest([Path(where)])} if where not in data and Path(where).is_file() else {}
    files = [Path(path) for path in _python_files(context.recipe.model_dump(mode="json"))]
    code = {str(path): files_digest([path]) for path in files if path.is_file()}
    model = context.recipe.model.name
    weights = files_digest(weight_files(model)) if Path(model).is_dir() else None
    return {"tasks": tasks, "data": data, "code": code, "weights": weights, "readers": READERS}


def _check_tools(run: RunFolder, context: RolloutContext, observer: Observer) -> None:
    """The model has learned their names, so a change of those is refused. Other wording may be a repair."""
    saved = read_json(run.path / TOOLS_FILE)
    knows_arguments = is_read_as_today(read_json(run.path / INPUTS_FILE))

    def signatures(tools: list[ToolSchema]) -> set[str]:
        functions = [tool["function"] for tool in tools]
        arguments = [sorted(each["parameters"].get("properties", ())) * knows_arguments for each in functions]
        return {f"{each['name']}({', '.join(own)})" for each, own in zip(functions, arguments, strict=True)}

    for env in (each for each in context.envs if each.name in saved):
        then = saved[env.name]["tools"]
        now = env.interface()["tools"]
        gone = signatures(then) - signatures(now)
        new = signatures(now) - signatures(then)
        if (gone or new) and (knows_arguments or not env.spec.tasks.expects_calls):
            changes = [f"\n  {how}: {', '.join(sorted(own)[:5])}" for how, own in (("gone", gone), ("new", new)) if own]
            raise InputError(f"The tools differ from those of {run.path}:{''.join(changes)}\n{_anew(run)}")
        if json.loads(json.dumps(now)) != then:
            observer.warn(f"The tools' schemas have changed since {run.path} last trained.")


def _anew(run: RunFolder) -> str:
    return f"Restore it, or start a new run from this one's weights: --set model={run.newest_model() or run.last}"


def check_inputs(run: RunFolder, now: dict[str, Any], observer: Observer, remedy: str = "") -> None:
    """Changed data is refused, as the run would lose its place in it. Changed code or reading may be a repair."""
    try:
        then = json.loads((run.path / INPUTS_FILE).read_text(encoding="utf-8"))
    except (FileNotFoundError, ValueError):  # the first runs of format 1 have none
        return

    def is_untouched(file: str) -> bool:
        if file == "seeds":  # it reads nothing but the recipe, which is checked apart
            return True
        if "data" in then:
            return file in now["data"] and then["data"].get(file) == now["data"][file]
        # Earlier runs have no hashes of their files.
        return file in now["data"] and Path(file).stat().st_mtime <= (run.path / INPUTS_FILE).stat().st_mtime

    changes = []
    for name, new in now["tasks"].items():
        if (old := then["tasks"].get(name, new))["hash"] == new["hash"]:
            continue
        how = f"were {old['count']:,}, are {new['count']:,}" if old["count"] != new["count"] else "edited or reordered"
        is_unknown = not (is_read_as_today(then) or new["from"] in now["data"]) and old["count"] == new["count"]
        if is_untouched(new["from"]) or is_unknown:
            observer.warn(f"This version of toolrl reads {new['from']} differently, so {name} have changed ({how}).")
        else:
            changes.append(f"\n  {name}, from {new['from']}: {how}")
    if then.get("weights") not in (None, now["weights"]):
        changes.append("\n  the weights of the model that it started from")
    if changes:
        raise InputError(f"The data differs from that of {run.path}:{''.join(changes)}\n{remedy or _anew(run)}")
    for path, digest in now["code"].items():
        if then["code"].get(path, digest) != digest:
            observer.warn(f"{path} has changed since this run last trained.")
