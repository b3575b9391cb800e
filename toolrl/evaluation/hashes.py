"""Hashes of what a result was measured with, so that unlike results can be told apart."""

import hashlib
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from toolrl.envs.environment import Environment
from toolrl.episode import Task
from toolrl.recipe.schema import Recipe

_OF_NO_CONSEQUENCE = {"name", "weight", "timeout", "retries", "concurrency", "api_key"}


def _as_json(value: Any) -> str:
    return json.dumps(
        value, sort_keys=True, default=lambda other: sorted(other) if isinstance(other, frozenset) else str(other)
    )


def _hashed(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def digest(value: Any) -> str:
    return _hashed(_as_json(value))


def files_digest(paths: list[Path]) -> str:
    hashes = []
    for path in paths:
        with path.open("rb") as file:
            hashes.append(hashlib.file_digest(file, "sha256").hexdigest())
    return digest(hashes)


def tasks_digest(tasks: list[Task]) -> str:
    """Where a task came from is left out, so that a file can move."""
    found = hashlib.sha256()
    written: dict[int, str] = {}

    def once(value: Any) -> str:
        """The tasks of one conversation share their messages, columns and tools."""
        return written.get(id(value)) or written.setdefault(id(value), _as_json(value))

    for task in tasks:
        if task.conversation is None:
            written.clear()
        messages = ", ".join(map(once, task.messages))
        calls = _as_json([*map(asdict, task.expected_calls or ())])
        parts = task.index, f"[{messages}]", _as_json(task.answer), once(task.columns), once(task.tools), calls
        found.update(_hashed(f"[{', '.join(map(str, parts))}]").encode())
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
    world = getattr(env.spec.world or env.spec.agent, "ref", None) if spec.type == "env_score" else None
    return [{key: _by_content(value) for key, value in settings.items()}, _by_content(world)]


def _tools(env: Environment) -> Any:
    if (agent := env.spec.agent) is None:
        return env.schemas(Task(0, []))
    named = [_by_content(str(Path(agent.cwd, word))) for word in agent.command or ()]
    return [_by_content(agent.ref), agent.verifiers, agent.command, [each for each in named if isinstance(each, list)]]


def provenance(recipe: Recipe, envs: list[Environment], model: str, template: str | None) -> dict[str, Any]:
    """A served model's template can't be seen, so it has none."""
    held_out = {env.name: env.evaluated(env.eval_tasks_as_read, recipe.eval.tasks) for env in envs}
    return {
        "model": model,
        "tasks": digest({name: tasks_digest(tasks) for name, tasks in held_out.items()}),
        "template": template and digest([template, recipe.model.template_options]),
        "check": digest([_check(env) for env in envs]),
        "tools": digest([[env.spec.system, env.spec.max_turns, _tools(env)] for env in envs]),
        "sampling": {
            "temperature": recipe.eval.temperature,
            "samples": recipe.eval.samples,
            **recipe.generation.model_dump(include={"max_new_tokens", "max_thinking_tokens", "history"}),
        },
    }
