"""Everything that a recipe needs short of weights: the model's chat format and the open environments."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from toolrl.chat.format import ChatFormat
from toolrl.chat.transcript import Transcript
from toolrl.envs.environment import Environment, open_environments
from toolrl.episode import Message, Task
from toolrl.errors import InputError
from toolrl.models import ModelSource
from toolrl.recipe.schema import Recipe


@dataclass(frozen=True)
class Setup:
    recipe: Recipe
    source: ModelSource
    chat: ChatFormat
    envs: list[Environment]
    context: int
    """The most tokens in an episode's context."""

    def transcript(
        self, env: Environment, task: Task, opening: list[Message], before: list[int] | None = None
    ) -> Transcript:
        return Transcript(self.chat, opening, env.schemas(task), self.recipe.generation.history, before)

    def prompt_ids(self, env: Environment, task: Task) -> list[int]:
        try:
            return self.transcript(env, task, env.opening(task)).ids
        except InputError as error:
            raise InputError(f"{task.origin}: {error}") from error


@contextmanager
def open_setup(recipe: Recipe, model: str | None = None) -> Iterator[Setup]:
    """`model` takes the place of the recipe's, as a checkpoint does."""
    with open_environments(recipe.environments, recipe.eval.validation_tasks if recipe.eval.every else 0) as envs:
        spec = recipe.model
        source = ModelSource.find(model or spec.name, spec.revision if model in (None, spec.name) else None)
        chat = ChatFormat(source.tokenizer, source.stop_ids, spec.tool_format, spec.template_options)
        setup = Setup(recipe, source, chat, envs, source.context(recipe.generation.max_context))
        for env in envs:
            _check_prompts(setup, env)
        yield setup


def _check_prompts(setup: Setup, env: Environment) -> None:
    """Find a task that can't be played before any sampling. A token is at least a byte, so few need encoding."""
    frames: dict[tuple[str, ...], int] = {}
    for task in (*env.train_tasks, *env.validation_tasks, *env.eval_tasks):
        shape = tuple(message["role"] for message in task.messages)
        if shape not in frames:
            frames[shape] = len(setup.prompt_ids(env, task))
        size = len(json.dumps(task.messages)) + (len(json.dumps(task.tools, indent=4)) if task.tools else 0)
        if frames[shape] + size >= setup.context and (length := len(setup.prompt_ids(env, task))) >= setup.context:
            raise InputError(
                f"{task.origin}: with the system prompt and tool schemas, this task is {length:,} tokens, and the "
                f"context holds {setup.context:,}. Shorten or remove it, or raise `generation.max_context`."
            )
