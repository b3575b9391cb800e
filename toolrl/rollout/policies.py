"""What writes an episode's turns: an engine's tokens, or a script. `served.py` adds a model at a URL."""

import contextlib
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from toolrl.chat.format import closing_ids, thinking_tokens
from toolrl.chat.transcript import RequestTranscripts, Transcript
from toolrl.engines.base import Completion, Engine, GenerationRequest, ScriptEnded
from toolrl.envs.environment import Environment
from toolrl.episode import ANSWER_TOOLS, ChatRequest, Episode, StopReason, Task, ToolCall, Turn
from toolrl.errors import InputError
from toolrl.recipe.schema import Recipe
from toolrl.rollout.replies import Draft
from toolrl.runtime.event_loop import EventLoopThread
from toolrl.runtime.seeds import seed_of

if TYPE_CHECKING:  # opening a context plays its examples, which needs a policy
    from toolrl.rollout.context import RolloutContext


@dataclass(frozen=True)
class Fork:
    """Repeat an episode up to one of its tokens, and write another there."""

    episode: Episode
    turn: int
    position: int  # In that turn's output.


@dataclass(frozen=True)
class Branch:
    """Repeat an episode's first turns, which brings its world back, and sample from there."""

    episode: Episode
    position: int  # Of that episode, in its group.
    turn: int  # The first that is sampled.


@dataclass(frozen=True)
class RolloutRequest:
    """An episode to run."""

    env: Environment
    task: Task
    seed: int = 0
    temperature: float = 0.0
    guided: bool = False  # Put the worked examples before the task.
    rewards: bool = True  # Score the training rewards, and not only the check and the rules.
    fork: Fork | None = None
    branch: Branch | None = None
    prefix: tuple[list[int], ...] = ()  # The start of the task's reference, as each turn's tokens.


class Policy(ABC):
    """Writes the turns of one episode."""

    @abstractmethod
    async def next_turn(self, episode: Episode) -> Turn | StopReason:
        """The turn that follows the episode so far, or the reason that there is none."""

    def explain(self, stop: StopReason, episode: Episode) -> StopReason:
        """A more exact reason, if the policy knows one."""
        return stop


class Sampler(ABC):
    """A model that many episodes share. It gives each a policy."""

    recipe: Recipe
    max_batch: int
    """How many episodes are worth having in flight."""
    event_loop: EventLoopThread | None = None
    """The loop that its episodes must run on, if it has one of its own."""

    @abstractmethod
    def policy(self, number: int, request: RolloutRequest) -> contextlib.AbstractContextManager[Policy]: ...


class ScriptedPolicy(Policy):
    """Plays turns that are already written, as the worked examples and the audit's strategies are."""

    def __init__(self, turns: Iterable[Turn]) -> None:
        self._turns = iter(turns)

    async def next_turn(self, episode: Episode) -> Turn | StopReason:
        turn = next(self._turns, StopReason.SCRIPT_ENDED)
        return _as_the_agent_wants(turn, episode.pending) if episode.pending and isinstance(turn, Turn) else turn


def _as_the_agent_wants(turn: Turn, request: ChatRequest) -> Turn:
    """An example gives its answer as text, and some agents take one only through a tool."""
    function = next((t["function"] for t in request.tools if t["function"]["name"] in ANSWER_TOOLS), None)
    if function is None or not request.required or turn.calls or turn.malformed or turn.cut_off:
        return turn
    fields, value = function["parameters"].get("properties", {}), turn.content
    if [field.get("type") for field in fields.values()] != ["string"]:
        with contextlib.suppress(ValueError):
            value = json.loads(value)
    is_whole = isinstance(value, dict) and value.keys() <= fields.keys()
    arguments: Any = value if is_whole else dict.fromkeys([*fields][:1], value)
    return replace(turn, content="", calls=[ToolCall(function["name"], arguments)])


class EngineSampler(Sampler):
    """A model behind an engine, which takes and gives token ids."""

    def __init__(self, context: "RolloutContext", engine: Engine) -> None:
        self.context, self.engine = context, engine
        self.recipe, self.max_batch, self.event_loop = context.recipe, engine.max_batch, engine.event_loop
        self.example_ids = {env.name: [context.turn_ids(env, each) for each in env.examples] for env in context.envs}
        """By environment, example and turn. The local engine guesses its next tokens from them."""

    @contextlib.contextmanager
    def policy(self, number: int, request: RolloutRequest) -> Iterator[Policy]:
        with self.engine.episode(number):
            yield (AgentPolicy if request.env.agent else EnginePolicy)(self, number, request)


class EnginePolicy(Policy):
    """Samples each turn as token ids. The next prompt grows by those very ids, which are never encoded again."""

    def __init__(self, sampler: EngineSampler, number: int, request: RolloutRequest) -> None:
        self._context, self._engine, self._number, self._request = sampler.context, sampler.engine, number, request
        self._example_ids, self._settings = sampler.example_ids[request.env.name], sampler.recipe.generation
        self._transcripts: list[Transcript] = []
        """The episode without worked examples, and then with them if it is guided. The last is sampled from."""
        self._turns_seen = 0

    async def next_turn(self, episode: Episode) -> Turn | StopReason:
        self._catch_up(episode)
        if not self._is_on_its_branch(episode):
            return StopReason.SCRIPT_ENDED
        prompt = self._transcripts[-1].ids
        if len(prompt) >= self._context.max_context:
            return StopReason.CONTEXT_FULL
        try:
            turn = await self._sample(prompt, len(episode.turns))
        except ScriptEnded:
            return StopReason.SCRIPT_ENDED
        turn.unguided_prompt_ids = self._transcripts[0].ids if self._transcripts[1:] else None
        return turn

    def explain(self, stop: StopReason, episode: Episode) -> StopReason:
        if stop != StopReason.MAX_TOKENS or not episode.turns:
            return stop
        length = len(episode.turns[-1].prompt_ids) + len(episode.turns[-1].output_ids)
        return StopReason.CONTEXT_FULL if length >= self._context.max_context else stop

    def _mark_help(self, episode: Episode) -> None:
        episode.forked, episode.from_reference = self._request.fork is not None, bool(self._request.prefix)
        episode.guided = episode.forked or episode.from_reference

    def _is_on_its_branch(self, episode: Episode) -> bool:
        """Whether the replay has gone as the first time. It is marked as a branch once it has reached that state."""
        if (branch := self._request.branch) is None or (count := len(episode.turns)) > branch.turn:
            return True
        said = [[each.observations for each in own.turns[:count]] for own in (episode, branch.episode)]
        if (is_same := said[0] == said[1] and episode.opening == branch.episode.opening) and count == branch.turn:
            episode.branch = branch.position, branch.turn
        return is_same

    def _catch_up(self, episode: Episode) -> None:
        """Extend each transcript's `ids` by the new turns' sampled ids, and by their tool results' tokens."""
        context, env = self._context, self._request.env
        if not self._transcripts:
            self._transcripts = [context.transcript(env, episode.task, episode.opening)]
            self._mark_help(episode)
            guided = context.guided_transcript(env, episode) if self._request.guided else None
            if guided and len(guided.ids) + self._settings.max_new_tokens <= context.max_context:
                self._transcripts.append(guided)
                episode.guided = True
        for turn in episode.turns[self._turns_seen :]:
            for transcript in self._transcripts:
                transcript.add(turn)
        self._turns_seen = len(episode.turns)

    async def _generate(self, request: GenerationRequest, turn: int) -> Completion:
        """A fork's tokens are only ever imitated, so it needs no log-probabilities of those that it repeats."""
        fork = self._request.fork
        if fork is None or turn > fork.turn:
            return await self._engine.generate(request)
        old = fork.episode.turns[turn]
        ids, version = old.output_ids[: fork.position if turn == fork.turn else None], old.policy_version
        if turn == fork.turn:
            for banned in (old.output_ids[fork.position], None):
                if (room := request.max_tokens - len(ids)) > 0 and not request.stop_ids & set(ids[-1:]):
                    count, seed = room if banned is None else 1, seed_of(request.seed, banned)
                    rest = replace(request, prompt_ids=request.prompt_ids + ids, max_tokens=count, seed=seed)
                    ids = ids + (await self._engine.generate(replace(rest, banned=banned))).ids
        return Completion(ids, [0.0] * len(ids), ids[-1] in request.stop_ids, version)

    async def _sample(self, prompt: list[int], position: int, asked: ChatRequest | None = None) -> Turn:
        chat, env, room = self._context.chat, self._request.env, self._context.max_context - len(prompt)
        tools, cap = env.schemas(self._request.task), min(self._settings.max_new_tokens, room)
        if asked:
            tools, cap = asked.tools, min(cap, asked.max_tokens or cap)
        budget, seed = min(self._settings.max_thinking_tokens or cap, cap), seed_of(self._request.seed, position)
        hints = tuple(tuple(turns[position]) for turns in self._example_ids if position < len(turns))
        request = GenerationRequest(self._number, prompt, budget, chat.stop_ids, self._request.temperature, seed, hints)
        given = self._request.prefix[position][:budget] if position < len(self._request.prefix) else []
        if (branch := self._request.branch) and position < branch.turn:
            given = branch.episode.turns[position].output_ids
        completion = Completion([], [], bool(given) and given[-1] in chat.stop_ids, 0)
        if not completion.finished and len(given) < budget:
            rest = replace(request, prompt_ids=prompt + given, max_tokens=budget - len(given))
            completion = await self._generate(rest, position)
        ids, logprobs = [*given, *completion.ids], list[float | None]([*[None] * len(given), *completion.logprobs])
        if not completion.finished and budget < cap:  # the thinking is closed by force, and those tokens carry no loss
            forced = closing_ids(chat, ids, tools, env.has_scratchpad)[: room - len(ids)]
            ids, logprobs = ids + forced, logprobs + [None] * len(forced)
            if ids[-1] not in chat.stop_ids and len(ids) < cap:
                rest = replace(request, prompt_ids=prompt + ids, max_tokens=cap - len(ids), seed=seed_of(seed))
                completion = await self._engine.generate(rest)
                ids, logprobs = ids + completion.ids, [*logprobs, *completion.logprobs]
        if asked:
            turn = await Draft(chat, self._engine, replace(request, max_tokens=cap), asked, ids, logprobs).finish()
        else:
            turn = chat.read(ids, ids[-1] in chat.stop_ids, tools)
            turn.prompt_ids, turn.output_ids, turn.logprobs = prompt, ids, logprobs
        turn.policy_version = completion.policy_version
        turn.thinking_tokens = thinking_tokens(chat, turn, tools, env.has_scratchpad)
        return turn


class AgentPolicy(EnginePolicy):
    """Takes each prompt from the agent's request. It samples as the recipe says, whatever the agent would like."""

    _by_request: list[RequestTranscripts] | None = None
    """Without worked examples, and then with them if it is guided."""

    async def next_turn(self, episode: Episode) -> Turn | StopReason:
        assert episode.pending is not None
        if not self._is_on_its_branch(episode):
            return StopReason.SCRIPT_ENDED
        try:
            self._by_request = self._by_request or self._begin(episode, episode.pending)
            *unguided, prompt = [each.prompt(episode.pending, episode.turns) for each in self._by_request]
            if len(prompt) >= self._context.max_context:
                return StopReason.CONTEXT_FULL
            turn = await self._sample(prompt, len(episode.turns), episode.pending)
        except ScriptEnded:
            return StopReason.SCRIPT_ENDED
        except InputError as error:
            episode.leave_unscored(f"the agent's request can't be answered. {error}")
            return StopReason.ENV_FAILED
        turn.unguided_prompt_ids = unguided[0] if unguided else None
        return turn

    def _begin(self, episode: Episode, first: ChatRequest) -> list[RequestTranscripts]:
        context, plain = self._context, self._context.request_transcripts([])
        self._mark_help(episode)
        if self._request.guided:
            guided = context.request_transcripts(self._request.env.examples)
            if len(guided.prompt(first, [])) + self._settings.max_new_tokens <= context.max_context:
                episode.guided = True
                return [plain, guided]
        return [plain]
