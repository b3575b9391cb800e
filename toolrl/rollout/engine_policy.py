"""Writes an episode's turns by sampling token ids from an engine."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from toolrl.chat.calls import CLOSE_THINK
from toolrl.chat.format import closing_ids, thinking_tokens
from toolrl.chat.transcript import RequestTranscripts, Transcript
from toolrl.engines.base import Completion, Engine, GenerationRequest, ScriptEnded
from toolrl.episode import ChatRequest, Episode, StopReason, Turn
from toolrl.errors import InputError
from toolrl.rollout.context import RolloutContext
from toolrl.rollout.policies import Policy, RolloutRequest, Sampler, Start
from toolrl.rollout.replies import Draft
from toolrl.runtime.seeds import seed_of


class EngineSampler(Sampler):
    """A model behind an engine, which takes and gives token ids."""

    def __init__(self, context: RolloutContext, engine: Engine) -> None:
        self.context = context
        self.engine = engine
        self.recipe = context.recipe
        self.max_batch = engine.max_batch
        self.event_loop = engine.event_loop
        self.example_ids = {env.name: [context.turn_ids(env, each) for each in env.examples] for env in context.envs}
        """By environment, example and turn. The local engine guesses its next tokens from them."""

    @contextlib.contextmanager
    def policy(self, number: int, request: RolloutRequest) -> Iterator[Policy]:
        """One episode's policy. The engine keeps its cache for as long as this is held."""
        with self.engine.episode(number):
            yield (AgentPolicy if request.env.agent else EnginePolicy)(self, number, request)

    def start_afresh(self) -> None:
        self.engine.start_afresh()


class EnginePolicy(Policy):
    """Samples each turn as token ids. The next prompt grows by those very ids, which are never encoded again."""

    def __init__(self, sampler: EngineSampler, number: int, request: RolloutRequest) -> None:
        self._context = sampler.context
        self._engine = sampler.engine
        self._number = number
        self._request = request
        self._example_ids = sampler.example_ids[request.env.name]
        self._settings = sampler.recipe.generation
        self._start = request.start or Start()
        self._transcripts: list[Transcript] = []
        """The episode without worked examples, and then with them if it is guided. The last is sampled from."""
        self._turns_seen = 0

    async def next_turn(self, episode: Episode) -> Turn | StopReason:
        """Samples the next turn after the transcript so far, and reads it as text and calls."""
        self._catch_up(episode)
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
        """Tells a full context from a turn that reached its own cap."""
        if stop != StopReason.MAX_TOKENS or not episode.turns:
            return stop
        length = len(episode.turns[-1].prompt_ids) + len(episode.turns[-1].output_ids)
        return StopReason.CONTEXT_FULL if length >= self._context.max_context else stop

    def _catch_up(self, episode: Episode) -> None:
        """Extend each transcript's `ids` by the new turns' sampled ids, and by their tool results' tokens."""
        context = self._context
        env = self._request.env
        if not self._transcripts:
            self._transcripts = [context.transcript(env, episode.task, episode.opening)]
            guided = context.guided_transcript(env, episode) if self._start.examples else None
            if guided and len(guided.ids) + self._settings.max_new_tokens <= context.max_context:
                self._transcripts.append(guided)
        for turn in episode.turns[self._turns_seen :]:
            for transcript in self._transcripts:
                transcript.add(turn)
        self._turns_seen = len(episode.turns)

    async def _generate_after_forced(self, request: GenerationRequest, turn_index: int, cap: int) -> Completion:
        """A guided turn, from its forced tokens on. Those count as certain."""
        start = self._start
        ids = start.forced[turn_index][:cap]
        logprobs = [0.0] * len(ids)
        version = 0
        is_banning = start.banned is not None and turn_index == len(start.forced) - 1
        for banned in (start.banned, None) if is_banning else (None,):
            if (room := request.max_tokens - len(ids)) <= 0 or request.stop_ids & set(ids[-1:]):
                break
            rest = replace(request, prompt_ids=request.prompt_ids + ids, seed=seed_of(request.seed, banned))
            more = await self._engine.generate(replace(rest, max_tokens=room if banned is None else 1, banned=banned))
            ids = ids + more.ids
            logprobs = logprobs + more.logprobs
            version = more.policy_version
        return Completion(ids, logprobs, ids[-1] in request.stop_ids, version)

    def _mark_for_imitation(self, turn: Turn, forced: int) -> None:
        """Every token may take a loss, but for forced reasoning, which need not lead to the call that follows it."""
        decode = self._context.chat.decode
        ids = turn.output_ids[:forced]
        ends = (n for n in range(len(ids) + 1) if CLOSE_THINK in decode(ids[:n]))
        thinking = next(ends) if CLOSE_THINK in decode(ids) else 0
        turn.logprobs = [None if n < thinking else logprob or 0.0 for n, logprob in enumerate(turn.logprobs)]
        turn.forced_tokens = len(ids) - thinking

    async def _sample(self, prompt: list[int], turn_index: int, agent_request: ChatRequest | None = None) -> Turn:
        chat = self._context.chat
        env = self._request.env
        start = self._start
        room = self._context.max_context - len(prompt)
        tools = agent_request.tools if agent_request else env.schemas(self._request.task)
        cap = min(self._settings.max_new_tokens, room, (agent_request and agent_request.max_tokens) or room)
        budget = min(self._settings.max_thinking_tokens or cap, cap)
        seed = seed_of(self._request.seed, turn_index)
        hints = tuple(tuple(turns[turn_index]) for turns in self._example_ids if turn_index < len(turns))
        request = GenerationRequest(self._number, prompt, budget, chat.stop_ids, self._request.temperature, seed, hints)
        if turn_index < len(start.forced):
            completion = await self._generate_after_forced(request, turn_index, cap)
        else:
            completion = await self._engine.generate(request)
        ids = completion.ids
        logprobs = list[float | None](completion.logprobs)
        if not completion.finished and budget < cap:  # the thinking is closed by force, and those tokens carry no loss
            forced = closing_ids(chat, ids, tools, env.has_scratchpad)[: room - len(ids)]
            ids = ids + forced
            logprobs = logprobs + [None] * len(forced)
            if ids[-1] not in chat.stop_ids and len(ids) < cap:
                rest = replace(request, prompt_ids=prompt + ids, max_tokens=cap - len(ids), seed=seed_of(seed))
                completion = await self._engine.generate(rest)
                ids = ids + completion.ids
                logprobs = [*logprobs, *completion.logprobs]
        turn = chat.read(ids, ids[-1] in chat.stop_ids, tools)
        turn.prompt_ids = prompt
        turn.output_ids = ids
        turn.logprobs = logprobs
        constraints = agent_request
        if start.grammar and turn_index == len(start.forced):
            names = tuple(tool["function"]["name"] for tool in start.grammar)
            required = (agent_request and agent_request.required) or names
            constraints = replace(agent_request or ChatRequest([], []), tools=list(start.grammar), required=required)
        if constraints:
            turn = await Draft(
                chat, self._engine, replace(request, max_tokens=cap), constraints, ids, logprobs
            ).finish()
        if self._request.start:
            self._mark_for_imitation(turn, len(start.forced[turn_index]) if turn_index < len(start.forced) else 0)
        turn.policy_version = completion.policy_version
        turn.thinking_tokens = thinking_tokens(chat, turn, tools, env.has_scratchpad)
        return turn


class AgentPolicy(EnginePolicy):
    """Takes each prompt from the agent's request. It samples as the recipe says, whatever the agent would like."""

    _by_request: list[RequestTranscripts] | None = None
    """Without worked examples, and then with them if it is guided."""

    async def next_turn(self, episode: Episode) -> Turn | StopReason:
        """Samples the reply to the agent's pending request."""
        assert episode.pending is not None
        try:
            self._by_request = self._by_request or self._begin(episode.pending)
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

    def _begin(self, first: ChatRequest) -> list[RequestTranscripts]:
        context = self._context
        plain = self._context.request_transcripts([])
        if self._start.examples:
            guided = context.request_transcripts(self._request.env.examples)
            if len(guided.prompt(first, [])) + self._settings.max_new_tokens <= context.max_context:
                return [plain, guided]
        return [plain]
