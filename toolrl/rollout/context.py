"""Everything that a recipe needs short of weights: the model's chat format and the open environments."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from toolrl.chat.format import ChatFormat
from toolrl.chat.templates import saved_tool_prompt
from toolrl.chat.transcript import RequestTranscripts, Transcript
from toolrl.envs.environment import Environment, open_environments
from toolrl.episode import ChatRequest, Episode, Message, Task, ToolSchema, Turn, tool_message
from toolrl.errors import InputError
from toolrl.modeling.source import ModelSource
from toolrl.recipe.schema import Recipe
from toolrl.rollout.examples import play_examples
from toolrl.rollout.lengths import drop_unplayable
from toolrl.runtime.faults import Patience


def _after_examples(earlier: list[Message], opening: list[Message]) -> list[Message]:
    system = [message for message in opening if message["role"] == "system"]
    return system + [message for message in (*earlier, *opening) if message["role"] != "system"]


def _messages_like(example: Episode, request: ChatRequest) -> Iterator[Message]:
    def names(tools: list[ToolSchema]) -> list[str]:
        return [tool["function"]["name"] for tool in tools]

    turns = [turn for turn in example.turns if turn.request and names(turn.request.tools) == names(request.tools)]
    yield from turns[0].request.messages if turns and turns[0].request else ()
    for turn in turns:  # a template wants a result for each call, also for one at which the agent ended
        yield turn.to_message()
        yield from turn.observations or [tool_message(n, call.name, "Done.") for n, call in enumerate(turn.calls)]


@dataclass(frozen=True)
class RolloutContext:
    """A recipe's open environments, and how its model sees their episodes as tokens."""

    recipe: Recipe
    source: ModelSource
    chat: ChatFormat
    envs: list[Environment]
    max_context: int  # The most tokens in an episode's context.
    trained_tool_prompt: str = "full"  # The one that the model knows.

    def as_trained(self) -> "RolloutContext":
        """For measuring a model as it is. One that never learned short prompts gets the whole schemas, if they fit."""
        if self.trained_tool_prompt == self.recipe.tool_prompt:
            return self
        spec = self.recipe.model
        tokenizer = copy.deepcopy(self.source.tokenizer)
        tokenizer.chat_template = self.chat.saved_template
        chat = ChatFormat(
            tokenizer, self.source.stop_ids, spec.tool_format, spec.template_options, self.trained_tool_prompt
        )
        own = replace(self, chat=chat)
        lengths = (len(own.prompt_ids(env, task)) for env in self.envs for task in env.eval_tasks[:1])
        return own if max(lengths, default=0) < self.max_context - self.recipe.generation.max_new_tokens else self

    def transcript(
        self, env: Environment, task: Task, opening: list[Message], before: list[int] | None = None
    ) -> Transcript:
        return self.transcript_with(opening, env.schemas(task), before)

    def transcript_with(
        self, opening: list[Message], tools: list[ToolSchema], before: list[int] | None = None
    ) -> Transcript:
        generation = self.recipe.generation
        shorten_to = self.max_context - generation.max_new_tokens if generation.when_full == "shorten" else None
        return Transcript(self.chat, opening, tools, generation.history, before, shorten_to)

    def guided_transcript(self, env: Environment, episode: Episode) -> Transcript:
        """Examples go in as earlier turns. One with its own tools is a whole conversation, ahead of this one."""
        before: list[int] = []
        earlier: list[Message] = []
        for example in env.examples:
            if example.task.tools is None:
                earlier += example.messages
            else:
                before += self.chat.encode(self.chat.render(example.messages, env.schemas(example.task), prompt=False))
        return self.transcript(env, episode.task, _after_examples(earlier, episode.opening), before)

    def request_transcripts(self, examples: list[Episode]) -> RequestTranscripts:
        """For an agent's episode, guided by these examples. A sub-agent sees their turns that had the same tools."""

        def start(request: ChatRequest) -> Transcript:
            earlier = [message for example in examples for message in _messages_like(example, request)]
            return self.transcript_with(
                _after_examples(earlier, request.opening) if earlier else request.opening, request.tools
            )

        return RequestTranscripts(start)

    def turn_ids(self, env: Environment, episode: Episode) -> list[list[int]]:
        """A written episode's turns, as the model would write them."""
        tools = env.schemas(episode.task)
        return [self.chat.ids_of(turn, turn.request.tools if turn.request else tools) for turn in episode.turns]

    def with_tokens(self, env: Environment, episode: Episode) -> Episode:
        """A written episode with the tokens that it would have had if the model had sampled it. No tool runs again."""
        transcript = self.transcript(env, episode.task, episode.opening)
        turns: list[Turn] = []
        of_requests = self.request_transcripts([])
        for turn, ids in zip(episode.turns, self.turn_ids(env, episode), strict=True):
            text = self.chat.decode(ids[:-1])
            logprobs = [0.0] * len(ids)
            prompt = of_requests.prompt(turn.request, turns) if turn.request else transcript.ids
            turns.append(replace(turn, text=text, prompt_ids=prompt, output_ids=ids, logprobs=[*logprobs]))
            if turn.observations and not turn.request:
                transcript.add(turns[-1])
        return replace(episode, turns=turns)

    def prompt_ids(self, env: Environment, task: Task) -> list[int]:
        try:
            return self.transcript(env, task, env.opening(task)).ids
        except InputError as error:
            raise InputError(f"{task.origin}: {error}") from error


@contextmanager
def open_context(
    recipe: Recipe, model: str | None = None, guides: bool = True, patience: Patience | None = None
) -> Iterator[RolloutContext]:
    """`model` takes the place of the recipe's, as a checkpoint does. With `patience`, outages are waited out.

    Where nothing `guides` episodes, examples only speed up sampling, which is no reason to run one with side effects.
    """
    trains_on_all = not recipe.eval.set_aside
    with open_environments(recipe.environments, recipe.validation_tasks, patience, trains_on_all) as envs:
        for env in envs:
            env.examples = play_examples(env, side_effects=guides)
        spec = recipe.model
        name = model or recipe.model.name
        source = ModelSource.find(name, spec.revision if name == spec.name else None, spec.trust_remote_code)
        trained_tool_prompt = saved_tool_prompt(source.tokenizer)
        chat = ChatFormat(
            source.tokenizer, source.stop_ids, spec.tool_format, spec.template_options, recipe.tool_prompt
        )
        max_context = source.context(recipe.generation.max_context)
        context = RolloutContext(recipe, source, chat, envs, max_context, trained_tool_prompt)
        for env in envs:
            drop_unplayable(context, env)
        yield context
