"""Everything that a recipe needs short of weights: the model's chat format and the open environments."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from toolrl.chat.format import ChatFormat
from toolrl.chat.transcript import Transcript
from toolrl.envs.environment import Environment, open_environments
from toolrl.episode import Episode, Message, Task
from toolrl.errors import InputError
from toolrl.modeling.source import ModelSource
from toolrl.recipe.schema import Recipe
from toolrl.rollout.guidance import play_examples
from toolrl.rollout.lengths import drop_unplayable


@dataclass(frozen=True)
class RolloutContext:
    """A recipe's open environments, and how its model sees their episodes as tokens."""

    recipe: Recipe
    source: ModelSource
    chat: ChatFormat
    envs: list[Environment]
    max_context: int  # The most tokens in an episode's context.

    def transcript(
        self, env: Environment, task: Task, opening: list[Message], before: list[int] | None = None
    ) -> Transcript:
        generation = self.recipe.generation
        shorten_to = self.max_context - generation.max_new_tokens if generation.when_full == "shorten" else None
        return Transcript(self.chat, opening, env.schemas(task), generation.history, before, shorten_to)

    def guided_transcript(self, env: Environment, episode: Episode) -> Transcript:
        """Examples go in as earlier turns. One with its own tools is a whole conversation, ahead of this one."""
        before: list[int] = []
        earlier: list[Message] = []
        for example in env.examples:
            if example.task.tools is None:
                earlier += example.messages
            else:
                before += self.chat.encode(self.chat.render(example.messages, env.schemas(example.task), prompt=False))
        system = [message for message in episode.opening if message["role"] == "system"]
        others = [message for message in (*earlier, *episode.opening) if message["role"] != "system"]
        return self.transcript(env, episode.task, system + others, before)

    def turn_ids(self, env: Environment, episode: Episode) -> list[list[int]]:
        """A written episode's turns, as the model would write them."""
        return [self.chat.ids_of(turn, env.schemas(episode.task)) for turn in episode.turns]

    def with_tokens(self, env: Environment, episode: Episode) -> Episode:
        """A written episode with the tokens that it would have had if the model had sampled it. No tool runs again."""
        transcript, turns = self.transcript(env, episode.task, episode.opening), []
        for turn, ids in zip(episode.turns, self.turn_ids(env, episode), strict=True):
            text, logprobs = self.chat.decode(ids[:-1]), [0.0] * len(ids)
            turns.append(replace(turn, text=text, prompt_ids=transcript.ids, output_ids=ids, logprobs=[*logprobs]))
            if turn.observations:
                transcript.add(turns[-1])
        return replace(episode, turns=turns)

    def prompt_ids(self, env: Environment, task: Task) -> list[int]:
        try:
            return self.transcript(env, task, env.opening(task)).ids
        except InputError as error:
            raise InputError(f"{task.origin}: {error}") from error


@contextmanager
def open_context(recipe: Recipe, model: str | None = None) -> Iterator[RolloutContext]:
    """`model` takes the place of the recipe's, as a checkpoint does."""
    with open_environments(recipe.environments, recipe.validation_tasks) as envs:
        for env in envs:
            env.examples = play_examples(env)
        spec, name = recipe.model, model or recipe.model.name
        source = ModelSource.find(name, spec.revision if name == spec.name else None, spec.trust_remote_code)
        chat = ChatFormat(
            source.tokenizer, source.stop_ids, spec.tool_format, spec.template_options, recipe.tool_prompt
        )
        context = RolloutContext(recipe, source, chat, envs, source.context(recipe.generation.max_context))
        for env in envs:
            drop_unplayable(context, env)
        yield context
