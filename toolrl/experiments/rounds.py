"""Specialists in rounds: train one for each environment, merge, and go on from the merge.

Workers share nothing but the folder. `round-N/ENV` is an ordinary run, and `merges/N` adds to the merge before it
the updates that had come in. A late update is measured from where it started, and added to the newest merge.
"""

import contextlib
import json
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from toolrl.distributed.process_group import ProcessGroup
from toolrl.envs.spec import EnvSpec
from toolrl.errors import InputError, ToolrlError
from toolrl.evaluation.metrics import Estimate
from toolrl.experiments.distill import distil, steps_taken, student_recipe
from toolrl.experiments.validation import (
    Accuracies,
    choose_scale,
    mean_accuracy,
    own_accuracies,
    validated,
    warn_of_lost_skills,
)
from toolrl.launch import launch
from toolrl.recipe.load import RECIPE_FILE, dump_recipe, load_recipe
from toolrl.recipe.schema import Recipe, WarmStart
from toolrl.runs.folder import RunFolder
from toolrl.runs.observer import Observer
from toolrl.runs.resume import recipe_changes, with_saved_settings
from toolrl.runtime.files import PARTIAL, read_json, write_atomically
from toolrl.weights.merge.merge import MERGE_FILE, Parent, write_merge
from toolrl.weights.merge.method import Merge, Method, Scale
from toolrl.weights.merge.saved import Named, SavedModel

_POLL_SECONDS = 1.0
_PLAN_FILE, _METHOD_FILE, _VALIDATION_FILE = "rounds.yaml", "rounds.json", "validation.json"


class Rounds:
    """One worker's part in training specialists and merging them."""

    def __init__(
        self,
        recipe: Recipe,
        folder: Path,
        method: Method,
        observer: Observer,
        scale: Scale = 1.0,
        momentum: float = 0.0,
        shared_start: bool = False,
    ) -> None:
        """`scale` multiplies what each merge adds."""
        if len(recipe.environments) < 2:
            raise InputError("Specialists need a recipe with at least two `envs`.")
        if shared_start and not recipe.warm_start:
            if not any(env.examples or env.tasks.is_solved for env in recipe.environments):
                raise InputError("A shared start needs `examples`, references or a `warm_start` to learn from.")
            recipe = recipe.model_copy(update={"warm_start": WarmStart()})
        recipe = with_saved_settings(recipe, folder / _PLAN_FILE)
        replace(method, scale=1.0 if scale == "auto" else scale)  # which checks it
        if not 0 <= momentum < 1:
            raise InputError(f"The momentum is a share, from 0 to below 1, not {momentum}.")
        if recipe.train.steps == 0:
            raise InputError("Rounds need RL, as only the first has a warm start. Raise `train.steps` above 0.")
        # A specialist that learned all the logs by itself would learn the others' held-out tasks.
        self._shares_start = (
            shared_start or bool(recipe.warm_start and recipe.warm_start.logs) or recipe.imitates_examples
        )
        self._scale, self._momentum = scale, momentum
        self._recipe, self._folder, self._method, self._observer = recipe, folder.absolute(), method, observer
        self._envs = {env.name: env for env in recipe.environments}

    def work(self, rounds: int, only: Sequence[str], patience: float | None) -> Path:
        """Returns the newest merge. `patience` is how long to wait for the others before merging without them."""
        own = [self._recipe.environment(name) for name in only] or self._recipe.environments
        if (
            (rounds > 1 or self._method.name == "distill")
            and self._recipe.model.lora
            and self._recipe.generation.engine == "server"
        ):
            raise InputError(
                "A server gets only the adapter, and after round 1 that belongs on the merge, which the server lacks. "
                "Use --rounds 1, another `generation.engine`, or no LoRA."
            )
        ranks = ProcessGroup.join()
        ranks.broadcast(self._claim)
        if self._shares_start:
            self._warm_up(ranks)
            ranks = ProcessGroup.join()
        for number in range(1, rounds + 1):
            for env in own:
                if recipe := ranks.broadcast(lambda: self._to_train(number, env)):  # noqa: B023
                    self._observer.note(f"Round {number} of {rounds}", env.name)
                    run = self._run(number, env.name)
                    launch(recipe, run.path, run.exists, self._observer)
                    ranks = ProcessGroup.join()  # vLLM ends the process group as it closes
                    ranks.broadcast(lambda: self._prune(number, env.name))  # noqa: B023
            ranks.broadcast(lambda: self._wait(number, patience))  # noqa: B023
            self._fold(number, ranks)
            ranks = ProcessGroup.join()
        return self._merges()[-1]

    def _claim(self) -> None:
        plan, spec = self._folder / _PLAN_FILE, self._recipe.model
        merging = {"method": self._method.name, "density": self._method.density, "scale": self._scale}
        merging |= {"momentum": self._momentum} if self._momentum else {}
        merging |= {"shared-start": ""} if self._shares_start else {}
        SavedModel(spec.name, spec.revision)  # a base that can't be merged is refused before any training
        with RunFolder(self._folder).locked(wait=True):
            if not plan.exists():
                RunFolder(self._folder).check_free()
                write_atomically(plan, dump_recipe(self._recipe))
            elif changes := recipe_changes(plan, self._recipe):
                raise InputError(f"The recipe differs from {plan}:\n{changes}\nChoose another --out.")
            if not (chosen := read_json(self._folder / _METHOD_FILE)):
                write_atomically(self._folder / _METHOD_FILE, json.dumps(merging) + "\n")
            elif chosen != merging:
                flags = " ".join(f"--{key} {value}".strip() for key, value in chosen.items())
                raise InputError(f"These rounds merge with {flags}. Give that again, or choose another --out.")

    def _warm_up(self, ranks: ProcessGroup) -> None:
        """The first worker to come trains the shared start, on every environment. The others wait for the lock."""
        run, train = RunFolder(self._folder / "start"), self._recipe.train.model_copy(update={"steps": 0})
        with RunFolder(self._folder).locked(wait=True) if ranks.is_main else contextlib.nullcontext():
            if not ranks.broadcast(lambda: _has_ended(run)):
                self._observer.note("Shared start", str(run.path))
                launch(self._recipe.model_copy(update={"train": train}), run.path, run.exists, self._observer)

    def _newest(self) -> Named:
        """What the next specialist starts from."""
        if starts := [self._folder / "start" / "final"] * self._shares_start + self._merges():
            return str(starts[-1]), None
        return self._recipe.model.name, self._recipe.model.revision

    def _run(self, number: int, env: str) -> RunFolder:
        return RunFolder(self._folder / f"round-{number}" / env)

    def _prune(self, number: int, env: str) -> None:
        """`keep_checkpoints` counts a specialist's rounds too. An older one keeps its `final/`."""
        if keep := self._recipe.train.keep_checkpoints:
            for earlier in range(1, number + 1 - keep):
                self._run(earlier, env).prune(0)

    def _merges(self) -> list[Path]:
        return sorted(self._folder.glob("merges/[0-9]*"), key=lambda path: int(path.name))

    def _folded(self) -> set[str]:
        return {name for merge in self._merges() for name in read_json(merge / MERGE_FILE)["models"]}

    def _to_train(self, number: int, env: EnvSpec) -> Recipe | None:
        run, recipe = self._run(number, env.name), self._recipe
        if _has_ended(run):
            return None
        if (run.path / RECIPE_FILE).exists():
            start = load_recipe(run.path, check_files=False).model.model_dump(include={"name", "revision"})
        else:
            start = dict(zip(("name", "revision"), self._newest(), strict=True))
        train = recipe.train.model_copy(update={"seed": (recipe.train.seed + number - 1) % 2**32})  # other tasks
        changes = {"model": recipe.model.model_copy(update=start), "train": train, "envs": [env]}
        warm = recipe.warm_start
        warms_up = number == 1 and not self._shares_start and warm and (warm.teacher or env.tasks.is_solved)
        return recipe.model_copy(update=changes | ({} if warms_up else {"warm_start": None}))

    def _wait(self, number: int, patience: float | None) -> None:
        deadline, told = time.monotonic() + (float("inf") if patience is None else patience), False
        while missing := [name for name in self._envs if not self._run(number, name).final.exists()]:
            if time.monotonic() >= deadline or any(name.startswith(f"round-{number}/") for name in self._folded()):
                self._observer.warn(f"Round {number} goes on without {', '.join(missing)}. They join when they finish.")
                break
            if not told:
                self._observer.note("Waiting for", ", ".join(missing))
                told = True
            time.sleep(_POLL_SECONDS)

    def _fold(self, number: int, ranks: ProcessGroup) -> None:
        """Every rank calls this, as all of them distil. The first holds the lock, so that other workers wait."""
        with RunFolder(self._folder).locked(wait=True) if ranks.is_main else contextlib.nullcontext():
            if student := ranks.broadcast(lambda: self._merge_weights(number, ranks.size)):
                out = self._folder / "merges" / str(len(self._merges()) + 1)
                distil(student, self._folder / "distill" / out.name, out, self._recipe, self._observer)
            ProcessGroup.join().broadcast(lambda: self._publish(ranks.size))

    def _merge_weights(self, number: int, processes: int) -> Recipe | None:
        """Returns the recipe that is to distil the result, if one is.

        Later rounds are left to their own ends, or a worker that starts again would merge them piecemeal.
        """
        runs = (self._run(each, name) for each in range(1, number + 1) for name in self._envs)
        finals = {str(run.path.relative_to(self._folder)): run.final for run in runs if run.final.exists()}
        merges, fresh, kind = self._merges(), sorted(finals.keys() - self._folded()), self._method.name
        if not fresh:
            return None
        work = self._folder / "distill" / str(len(merges) + 1)
        out = work / "start" if kind == "distill" else self._folder / "merges" / work.name
        # A late update must count as it would have on time. So an average is a sum of shares, and `ties`, which
        # takes the mean of those that it is given, gets their share of all.
        count = {"average": 1, "distill": 1, "ties": len(fresh)}.get(kind, len(self._envs))
        method = Method(kind if kind in ("ties", "dare") else "task_arithmetic", self._method.density, len(merges))
        base, momentum = SavedModel(*self._newest()), self._momentum_for(fresh)

        def write(scale: float, folder: Path) -> Merge:
            unit, parents = scale * count / sum(env.weight for env in self._envs.values()), {}
            for name in fresh:
                start = load_recipe(finals[name], check_files=False).model
                weight = self._envs[finals[name].parent.name].weight * unit
                parents[name] = Parent(SavedModel(str(finals[name])), SavedModel(start.name, start.revision), weight)
            return write_merge(parents, base, method, folder, self._recipe, self._observer, momentum)

        if not out.exists():  # a distillation that was stopped has its start
            scale, usual = self._scale, {"average": 1, "distill": 1, "ties": 0.5}.get(kind, 1 / len(self._envs))
            if scale == "auto":
                scale, found = choose_scale(write, usual, len(self._envs), self._alone(processes), out, self._observer)
            made = replace(write(scale, out), method=kind)
            self._observer.note("Merged", f"{', '.join(fresh)} into {out}, at scale {scale:g}")
            if kind != "distill":  # whose student is judged instead
                if self._scale == "auto":
                    self._record_validation(out, found)
                elif made.warning and not merges:
                    self._observer.warn(made.warning)
        return self._student(out, finals) if kind == "distill" else None

    def _student(self, start: Path, finals: dict[str, Path]) -> Recipe:
        """Each environment's teacher is its newest specialist that has been merged."""
        models = read_json(start / MERGE_FILE)["models"]
        merged = {*self._folded(), *models}
        newest = {Path(name).name: str(finals[name]) for name in finals if name in merged}
        return student_recipe(self._recipe, newest, start, steps_taken([*models.values()]))

    def _momentum_for(self, fresh: list[str]) -> Parent | None:
        """Heavy-ball momentum: a round's first merge adds a share of all that changed since the last round's did."""
        firsts: dict[int, dict[str, Any]] = {}
        for record in (read_json(merge / MERGE_FILE) for merge in self._merges()):
            firsts.setdefault(max(map(_round_of, record["models"])), record)
        if not (self._momentum and firsts) or max(map(_round_of, fresh)) <= max(firsts):
            return None
        before, spec = firsts[max(firsts)]["base"], self._recipe.model
        start = SavedModel(before, spec.revision if before == spec.name else None)
        return Parent(SavedModel(*self._newest()), start, self._momentum)

    def _alone(self, processes: int) -> Recipe:
        """For the first rank to validate by itself. vLLM would look for the others."""
        generation = self._recipe.generation.model_copy(update={"engine": "local"} if processes > 1 else {})
        return self._recipe.model_copy(update={"generation": generation})

    def _publish(self, processes: int) -> None:
        """Validates each merge that has not been, and points `final` at the newest and `best` at the best."""
        self._link("final", self._merges()[-1])
        try:
            for merge in (each for each in self._merges() if not (each / _VALIDATION_FILE).exists()):
                self._record_validation(merge, validated(merge, self._alone(processes), self._observer))
        except ToolrlError as error:  # a worker need only be able to run its own environment
            self._observer.warn(f"A merge can't be validated here, so `best` may not be the best. {error}")
        saved = {merge: read_json(merge / _VALIDATION_FILE) for merge in reversed(self._merges())}
        scores = {
            m: mean_accuracy({k: Estimate(**v) for k, v in own.items()}) if own else -1 for m, own in saved.items()
        }
        self._link("best", max(scores, key=scores.__getitem__))

    def _record_validation(self, merge: Path, found: Accuracies) -> None:
        write_atomically(
            merge / _VALIDATION_FILE, json.dumps({name: vars(each) for name, each in found.items()}) + "\n"
        )
        figures = ", ".join(f"{name} {each.mean:.0%}" for name, each in found.items())
        self._observer.note(f"Merge {merge.name}, on validation", figures)
        runs = [str(self._folder / name) for name in read_json(merge / MERGE_FILE)["models"]]
        warn_of_lost_skills(found, own_accuracies(runs), self._observer)

    def _link(self, name: str, merge: Path) -> None:
        link = self._folder / f"{PARTIAL}{name}"
        link.unlink(missing_ok=True)
        link.symlink_to(merge.relative_to(self._folder))
        link.replace(self._folder / name)


def _has_ended(run: RunFolder) -> bool:
    return any(line["phase"] == "after" for line in run.metrics("eval"))


def _round_of(run: str) -> int:
    return int(Path(run).parent.name.removeprefix("round-"))
