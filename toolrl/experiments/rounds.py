"""Specialists in rounds: train one for each environment, merge, and go on from the merge.

Workers share nothing but the folder. `round-N/ENV` is an ordinary run, and `merges/N` adds to the merge before it
the updates that had come in. A late update is measured from where it started, and added to the newest merge.
"""

import json
import math
import time
from collections.abc import Sequence
from pathlib import Path

from toolrl.distributed.process_group import ProcessGroup
from toolrl.envs.spec import EnvSpec
from toolrl.errors import InputError
from toolrl.launch import launch
from toolrl.recipe.load import RECIPE_FILE, dump_recipe, load_recipe
from toolrl.recipe.schema import Recipe
from toolrl.runs.folder import RunFolder
from toolrl.runs.observer import Observer
from toolrl.runs.resume import recipe_changes, with_saved_settings
from toolrl.runtime.files import PARTIAL, read_json, write_atomically
from toolrl.weights.merge.merge import MERGE_FILE, Parent, write_merge
from toolrl.weights.merge.method import Method
from toolrl.weights.merge.saved import SavedModel

_POLL_SECONDS = 1.0
_PLAN_FILE, _METHOD_FILE = "rounds.yaml", "rounds.json"


class Rounds:
    """One worker's part in training specialists and merging them."""

    def __init__(self, recipe: Recipe, folder: Path, method: Method, observer: Observer, scale: float = 1.0) -> None:
        """`scale` multiplies what each merge adds."""
        recipe = with_saved_settings(recipe, folder / _PLAN_FILE)
        if len(recipe.environments) < 2:
            raise InputError("Specialists need a recipe with at least two `envs`.")
        if not 0 < scale < math.inf:
            raise InputError(f"The scale is a number above 0, not {scale}.")
        if recipe.warm_start and recipe.warm_start.logs:
            raise InputError(
                "Each specialist would learn all of `warm_start.logs`, with the others' held-out tasks. Warm up once, "
                "with `toolrl train`, and start from that: --set model.name=RUN/warm_start --set warm_start=false"
            )
        if recipe.train.steps == 0:
            raise InputError("Rounds need RL, as only the first has a warm start. Raise `train.steps` above 0.")
        self._scale = scale
        self._recipe, self._folder, self._method, self._observer = recipe, folder.absolute(), method, observer
        self._envs = {env.name: env for env in recipe.environments}

    def work(self, rounds: int, only: Sequence[str], patience: float | None) -> Path:
        """Returns the newest merge. `patience` is how long to wait for the others before merging without them."""
        own = [self._recipe.environment(name) for name in only] or self._recipe.environments
        if rounds > 1 and self._recipe.model.lora and self._recipe.generation.engine == "server":
            raise InputError(
                "A server gets only the adapter, and after round 1 that belongs on the merge, which the server lacks. "
                "Use --rounds 1, another `generation.engine`, or no LoRA."
            )
        ranks = ProcessGroup.join()
        ranks.broadcast(self._claim)
        for number in range(1, rounds + 1):
            for env in own:
                if recipe := ranks.broadcast(lambda: self._to_train(number, env)):  # noqa: B023
                    self._observer.note(f"Round {number} of {rounds}", env.name)
                    run = self._run(number, env.name)
                    launch(recipe, run.path, run.exists, self._observer)
                    ranks = ProcessGroup.join()  # vLLM ends the process group as it closes
            ranks.broadcast(lambda: self._end_round(number, patience))  # noqa: B023
        return self._merges()[-1]

    def _claim(self) -> None:
        plan, spec = self._folder / _PLAN_FILE, self._recipe.model
        merging = {"method": self._method.name, "density": self._method.density, "scale": self._scale}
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
                flags = " ".join(f"--{key} {value}" for key, value in chosen.items())
                raise InputError(f"These rounds merge with {flags}. Give that again, or choose another --out.")

    def _run(self, number: int, env: str) -> RunFolder:
        return RunFolder(self._folder / f"round-{number}" / env)

    def _merges(self) -> list[Path]:
        return sorted(self._folder.glob("merges/[0-9]*"), key=lambda path: int(path.name))

    def _folded(self) -> set[str]:
        return {name for merge in self._merges() for name in read_json(merge / MERGE_FILE)["models"]}

    def _to_train(self, number: int, env: EnvSpec) -> Recipe | None:
        run, recipe = self._run(number, env.name), self._recipe
        if any(line["phase"] == "after" for line in run.metrics("eval")):
            return None
        if (run.path / RECIPE_FILE).exists():
            start = load_recipe(run.path, check_files=False).model.model_dump(include={"name", "revision"})
        else:
            start = {"name": str(merges[-1]), "revision": None} if (merges := self._merges()) else {}
        train = recipe.train.model_copy(update={"seed": (recipe.train.seed + number - 1) % 2**32})  # other tasks
        train = train if env.tasks.is_solved else train.model_copy(update={"from_reference": None})
        changes = {"model": recipe.model.model_copy(update=start), "train": train, "envs": [env]}
        warm = recipe.warm_start
        warms_up = number == 1 and warm and (warm.logs or warm.teacher or env.tasks.is_solved)
        return recipe.model_copy(update=changes | ({} if warms_up else {"warm_start": None}))

    def _end_round(self, number: int, patience: float | None) -> None:
        deadline, told = time.monotonic() + (float("inf") if patience is None else patience), False
        while missing := [name for name in self._envs if not self._run(number, name).final.exists()]:
            if time.monotonic() >= deadline or any(name.startswith(f"round-{number}/") for name in self._folded()):
                self._observer.warn(f"Round {number} goes on without {', '.join(missing)}. They join when they finish.")
                break
            if not told:
                self._observer.note("Waiting for", ", ".join(missing))
                told = True
            time.sleep(_POLL_SECONDS)
        with RunFolder(self._folder).locked(wait=True):
            self._fold(number)

    def _fold(self, number: int) -> None:
        """Later rounds are left to their own ends, or a worker that starts again would merge them piecemeal."""
        runs = (self._run(each, name) for each in range(1, number + 1) for name in self._envs)
        finals = {str(run.path.relative_to(self._folder)): run.final for run in runs if run.final.exists()}
        merges, spec, fresh = self._merges(), self._recipe.model, sorted(finals.keys() - self._folded())
        # A late update must count as it would have on time. So an average is a sum of shares, and `ties`, which
        # takes the mean of those that it is given, gets their share of all.
        averaged = self._method.name == "average"
        count = {"average": 1, "ties": len(fresh)}.get(self._method.name, len(self._envs))
        unit = self._scale * count / sum(env.weight for env in self._envs.values())
        parents = {}
        for name in fresh:
            start = load_recipe(finals[name], check_files=False).model
            weight = self._envs[finals[name].parent.name].weight * unit
            parents[name] = Parent(SavedModel(str(finals[name])), SavedModel(start.name, start.revision), weight)
        if parents:
            base = SavedModel(str(merges[-1])) if merges else SavedModel(spec.name, spec.revision)
            method = Method("task_arithmetic" if averaged else self._method.name, self._method.density, len(merges))
            merges.append(self._folder / "merges" / str(len(merges) + 1))
            write_merge(parents, base, method, merges[-1], self._recipe, self._observer)
            self._observer.note("Merged", f"{', '.join(parents)} into {merges[-1]}")
        link = self._folder / f"{PARTIAL}final"
        link.unlink(missing_ok=True)
        link.symlink_to(merges[-1].relative_to(self._folder))
        link.replace(self._folder / "final")
