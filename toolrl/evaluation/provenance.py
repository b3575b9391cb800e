"""What a result was measured with, as hashes, so that unlike results can be told apart."""

import hashlib
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from toolrl.envs.environment import Environment
from toolrl.episode import Task
from toolrl.recipe.schema import Recipe

_OF_NO_CONSEQUENCE = {"name", "weight", "timeout", "retries", "concurrency", "api_key"}


def digest(value: Any) -> str:
    def plain(other: Any) -> Any:
        return sorted(other) if isinstance(other, frozenset) else str(other)

    return hashlib.sha256(json.dumps(value, sort_keys=True, default=plain).encode()).hexdigest()[:16]


def files_digest(paths: list[Path]) -> str:
    hashes = []
    for path in paths:
        with path.open("rb") as file:
            hashes.append(hashlib.file_digest(file, "sha256").hexdigest())
    return digest(hashes)


def tasks_digest(tasks: list[Task]) -> str:
    """Where a task came from is left out, so that a file can move."""
    found = hashlib.sha256()
    for task in tasks:
        calls = [asdict(call) for call in task.expected_calls or ()]
        found.update(digest([task.index, task.messages, task.answer, task.columns, task.tools, calls]).encode())
    return found.hexdigest()[:16]


def _by_content(value: Any) -> Any:
    """A setting that names a file stands for what the file holds."""
    if isinstance(value, str) and value.startswith("/"):
        for path, name in ((value, ""), value.rpartition(":")[::2]):
            if len(path) < 1024 and Path(path).is_file():
                return [files_digest([Path(path)]), name]
    return value


def _check(env: Environment) -> Any:
    spec = env.rubric.check.spec
    settings = spec.model_dump(mode="json", exclude=_OF_NO_CONSEQUENCE, exclude_defaults=True)
    world = getattr(env.spec.world, "ref", None) if spec.type == "env_score" else None
    return [{key: _by_content(value) for key, value in settings.items()}, _by_content(world)]


def provenance(recipe: Recipe, envs: list[Environment], model: str, template: str | None) -> dict[str, Any]:
    """A served model's template can't be seen, so it has none."""
    held_out = {env.name: env.eval_tasks_as_read[: recipe.eval.tasks] for env in envs}
    return {
        "model": model,
        "tasks": digest({name: tasks_digest(tasks) for name, tasks in held_out.items()}),
        "template": template and digest([template, recipe.model.template_options]),
        "check": digest([_check(env) for env in envs]),
        "tools": digest([[env.spec.system, env.spec.max_turns, env.schemas(Task(0, []))] for env in envs]),
        "sampling": {
            "temperature": recipe.eval.temperature,
            "samples": recipe.eval.samples,
            **recipe.generation.model_dump(include={"max_new_tokens", "max_thinking_tokens", "history"}),
        },
    }
