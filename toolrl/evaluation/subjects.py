"""Opens what is to be evaluated, and hashes what it is measured with, so that unlike results can be told apart."""

import contextlib
import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from toolrl.envs.environment import Environment, open_environments
from toolrl.episode import Task
from toolrl.errors import InputError, describe
from toolrl.evaluation.evaluate import Evaluation, evaluate_with
from toolrl.modeling.source import weight_files
from toolrl.recipe.load import load_recipe
from toolrl.recipe.schema import Recipe
from toolrl.rollout.context import RolloutContext, open_context
from toolrl.rollout.engine_policy import EngineSampler
from toolrl.rollout.runner import RolloutRunner
from toolrl.rollout.served import ServedSampler
from toolrl.runs.names import find_checkpoint
from toolrl.runs.observer import Observer
from toolrl.runs.trust import require_trust
from toolrl.runtime.faults import Patience
from toolrl.runtime.openai_client import Endpoint
from toolrl.settings import is_url
from toolrl.tasks.readers.text import read_text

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
    found, written = hashlib.sha256(), dict[int, str]()

    def once(value: Any) -> str:
        """The tasks of one conversation share their messages, columns and tools."""
        return written.get(id(value)) or written.setdefault(id(value), _as_json(value))

    for task in tasks:
        if task.conversation is None:
            written.clear()
        messages, calls = ", ".join(map(once, task.messages)), _as_json([*map(asdict, task.expected_calls or ())])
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


RecipeLike = Recipe | str | Path
"""A loaded recipe, a file, a run folder or the name of a shipped recipe."""


@dataclass(frozen=True)
class Subject:
    """Exactly one of the first three is set."""

    weights: str | None = None
    endpoint: Endpoint | None = None
    saved: Evaluation | None = None
    recipe: Path | None = None  # The one that it was trained with.

    @classmethod
    def find(cls, name: str | Path | Endpoint, observer: Observer) -> "Subject":
        if isinstance(name, Endpoint) or is_url(str(name)):
            return cls(endpoint=name if isinstance(name, Endpoint) else Endpoint(url=str(name)))
        if Path(name).suffix.lower() == ".json" and Path(name).is_file():
            try:
                saved = Evaluation.from_json(json.loads(read_text(Path(name))))
                assert "accuracy" in saved.metrics
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError, AssertionError) as error:
                raise InputError(f"{name} is not a result from `toolrl eval --json` ({describe(error)}).") from None
            return cls(saved=saved)
        found = find_checkpoint(name, observer)
        return cls(weights=found.model, recipe=found.recipe)


def choose_recipe(own: Path | None, given: RecipeLike | None, overrides: Sequence[str], trust: bool) -> Recipe:
    """A recipe that the user names is theirs. One that only came with a model has to be trusted."""
    if isinstance(given, Recipe):
        if overrides:
            raise InputError("A loaded recipe takes no overrides. Give them to `load_recipe`.")
        return given
    if given is not None:
        return load_recipe(given, overrides)
    if own is None:
        raise InputError("That is not a run, so it has no recipe of its own. Name one with --recipe.")
    require_trust(own, trust)
    return load_recipe(own, overrides)


@contextlib.contextmanager
def open_sampler(context: RolloutContext, observer: Observer) -> Iterator[EngineSampler]:
    from toolrl.engines.factory import choose_engine, open_engine
    from toolrl.modeling.hardware import Hardware

    hardware = Hardware.detect(context.recipe.model.dtype, context.recipe.model.device)
    name, why = choose_engine(context.recipe.generation.engine, hardware)
    observer.note("Tool format", context.chat.note)
    observer.note("Engine", why)
    with contextlib.closing(open_engine(name, context.recipe, context.source, context.max_context, hardware)) as engine:
        if engine.note:
            observer.warn(engine.note)
        yield EngineSampler(context, engine)


def provenance_of(context: RolloutContext, trained: Path | None = None) -> dict[str, object]:
    """`trained` holds weights that have taken the place of the context's."""
    source = context.source
    files = weight_files(str(trained or source.adapter or source.base), source.revision)
    if any(file.name.startswith("adapter_") for file in files):
        files += weight_files(source.base, source.revision)
    return provenance(context.recipe, context.envs, files_digest(files), context.chat.template)


def measure(
    subject: Subject, recipe: Recipe, observer: Observer, reliance: bool = False, overrides: Sequence[str] = ()
) -> Evaluation:
    """A model is shown its tools as it was trained to see them, unless the `overrides` say how."""
    keeps_tool_prompt = any("tool_prompt" in each for each in overrides)
    patience = Patience(recipe.train.patience, observer.warn)
    if subject.endpoint is not None:
        with open_environments(recipe.environments, patience=patience) as envs:
            served = ServedSampler(recipe, envs[0], subject.endpoint)
            observer.note("Served model", served.model)
            about = provenance(recipe, envs, f"served: {served.model}", None)
            return evaluate_with(RolloutRunner(served, envs), observer, about, reliance=reliance)
    with open_context(recipe, subject.weights, guides=False, patience=patience) as opened:
        context = opened if keeps_tool_prompt else opened.as_trained()
        if context is not opened:
            observer.note("Tool prompt", f"{context.trained_tool_prompt}, which is what {subject.weights} knows")
        with open_sampler(context, observer) as sampler:
            runner = RolloutRunner(sampler, context.envs)
            return evaluate_with(runner, observer, provenance_of(context), reliance=reliance)
