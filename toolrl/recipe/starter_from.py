"""The recipe that `toolrl init --from` writes: it goes on from a run, with new data and a replay of the old."""

import itertools
import os
from pathlib import Path
from typing import Any

from toolrl.errors import InputError
from toolrl.recipe.schema import Recipe
from toolrl.recipe.starter_logs import most_turns, read_logs, tokens_a_turn
from toolrl.tasks.load import load_tasks
from toolrl.yaml_document import to_yaml

_HEAD = """\
# Goes on from an earlier run. Check it with `toolrl rollout --dry-run`.
# The last environment has the new data, and half of the training. The others replay the old data.
"""
_MINUTES = 15


def _env_of_logs(logs: Path, folder: Path) -> tuple[dict[str, Any], int]:
    source, tasks = read_logs(logs, folder)
    return {"tasks": source, "max_turns": most_turns(tasks)}, tokens_a_turn(tasks)


def _env_of_tasks(old: Recipe, stated: dict[str, Any], tasks: Path, folder: Path) -> dict[str, Any]:
    """The run's first environment, on a new file with the same columns."""
    elsewhere = dict.fromkeys(("hub", "generator", "bfcl", "database", "limit", "sheet", "encoding", "subset"))
    source = old.environments[0].tasks.model_copy(update=elsewhere | {"path": str(tasks), "options": {}})
    load_tasks(source)
    section = source.model_dump(mode="json", exclude_defaults=True, exclude={"count", "seed", "split"})
    kept = {key: value for key, value in stated.items() if key != "eval_tasks"}
    return kept | {"tasks": section | {"path": os.path.relpath(tasks, folder)}}


def from_run(old: Recipe, model: str, logs: Path | None, tasks: Path | None, folder: Path) -> str:
    """`model` is the folder of the run's weights."""
    stated = old.model_dump(mode="json", exclude_defaults=True)
    envs = stated.get("envs") or [stated["env"]]
    generation = stated.get("generation", {})
    if logs and not tasks:
        new, tokens = _env_of_logs(logs, folder)
        generation |= {"max_new_tokens": max(tokens, old.generation.max_new_tokens)}
    elif tasks and not logs:
        new = _env_of_tasks(old, envs[0], tasks, folder)
    else:
        raise InputError("--from needs new data to go on with. Give either --logs or --tasks.")
    taken = {env.name for env in old.environments}
    name = next(each for n in itertools.count(1) if (each := f"new{n if n > 1 else ''}") not in taken)
    weight = sum(env.weight for env in old.environments)
    replayed = [{"name": env.name} | own for env, own in zip(old.environments, envs, strict=True)]
    imitates = bool(logs) or any(env.tasks.is_solved for env in old.environments)
    old_logs = (stated.get("warm_start") or {}).get("logs")
    train = {key: value for key, value in stated.get("train", {}).items() if key != "steps"}
    recipe = {
        "model": {key: value for key, value in stated["model"].items() if key != "revision"} | {"name": model},
        "envs": [*replayed, {"name": name} | new | {"name": name, "weight": weight, "tool_prompt": old.tool_prompt}],
        "generation": generation,
        "warm_start": {"logs": old_logs} if old_logs else imitates,
        "train": train | {"minutes": _MINUTES},
        "eval": stated.get("eval", {}),
    }
    return _HEAD + to_yaml({key: value for key, value in recipe.items() if value})
