"""One episode with an agent: its requests are the prompts, and what it returns is scored.

Whose fault a failure was (see `runtime/faults.py`):

    Before any reply, or after a request that was refused or given up     The agent's own. It is unscored.
    A service that it uses is away                                       The world's. It is unscored.
    It crashes or hangs on what the model wrote                          The model's, as when a call kills a world.
    It still wants more after `max_turns`                                 The model's. It has no answer.
"""

import asyncio
import time
from dataclasses import replace

from toolrl.endpoint.exchange import Exchange, Reply
from toolrl.endpoint.histories import Histories
from toolrl.envs.agents import results
from toolrl.envs.agents.agent import AgentRun, Result
from toolrl.envs.environment import Environment
from toolrl.envs.session import Session, corrupted
from toolrl.episode import ANSWER_TOOLS, ChatRequest, StopReason, Task, Turn
from toolrl.errors import InputError, ToolError, describe
from toolrl.runtime.faults import is_outage, names_an_address
from toolrl.runtime.workers.pool import JobError

_SECONDS_TO_WIND_UP = 3.0
_MOST_ABANDONED = 10
NEVER_CALLED = "it never called the endpoint. It must take its URL and key from OPENAI_BASE_URL and OPENAI_API_KEY"
HAS_A_CACHE = (
    "The agent answered without asking the model, though it asks at other times, so it seems to cache the model's "
    "replies. Training needs a fresh one each time. Turn its cache off, as with `dspy.LM(..., cache=False)`."
)


def new_session(env: Environment, task: Task, **options: bool) -> Session:
    return (AgentSession if env.agent else Session)(env, task, **options)


class AgentSession(Session):
    """Requests are answered one at a time, in order. The one that waits for a turn is `episode.pending`."""

    _run: AgentRun | None = None
    _exchange: Exchange

    async def start(self) -> StopReason | None:
        assert self.env.agent is not None
        self._timeout = self.env.agent.spec.timeout
        self._histories, self._abandoned = Histories[Turn](), 0
        self._last_arrived = False  # Whether the reply to its latest request did.
        self.episode.opening = self.env.opening(self.episode.task)
        try:
            self._run = await self._stack.enter_async_context(self.env.agent.start(self.episode.task))
        except Exception as error:
            return self._fail("the agent failed to start", error)
        self._reset_limits()
        return await self._next_request()

    async def respond(self, turn: Turn) -> StopReason | None:
        episode, exchange = self.episode, self._exchange
        assert self._run is not None and episode.pending is not None
        turn.request, episode.pending = episode.pending, None
        for call in turn.calls:
            call.is_thought = call.name in ANSWER_TOOLS
        if not self._run.result.done():
            exchange.events.put_nowait(Reply(turn, f"{episode.key} {len(episode.turns)}"))
            await asyncio.wait([exchange.received], timeout=self._timeout)
        # A reply that the agent never got had no part in the outcome, so it is not trained.
        self._last_arrived = exchange.received.done() and exchange.received.result()
        if self._last_arrived:
            episode.turns.append(turn)
            self._histories.remember(turn.request, turn, turn)
        elif (abandoned := self._abandoned + 1) > _MOST_ABANDONED:
            return self._fail("the agent failed", ToolError(f"it gave up on {abandoned} replies. Raise its timeout"))
        else:
            self._abandoned = abandoned
        return await self._next_request()

    async def _next_request(self) -> StopReason | None:
        assert self._run is not None
        run, turns, deadline = self._run, self.episode.turns, time.monotonic() + self._timeout
        while True:
            arrival = asyncio.ensure_future(run.requests.get())
            try:
                either = (arrival, run.result)
                await asyncio.wait(either, timeout=deadline - time.monotonic(), return_when=asyncio.FIRST_COMPLETED)
            finally:
                arrival.cancel()
            if run.result.done():
                return self._ended()
            if not arrival.done():
                run.result.cancel()
                return self._failed(ToolError(f"it hung for {self._timeout:g} s (`env.agent.timeout`)"))
            if not (exchange := arrival.result()).received.done():
                break
            self._last_arrived = False
        request = self._as_shown(exchange.request)
        if exchange.is_retry and self._last_arrived and turns[-1].request == request:  # it was lost on the way
            turns.pop()
        self._exchange, self.episode.pending = exchange, self._placed(request)
        if not turns and self.env.agent:
            self.env.agent.asked_about.add(self.episode.task.origin)
            self.episode.opening = request.opening
        if self._with_limits and len(turns) >= self.env.spec.max_turns:
            return StopReason.MAX_TURNS
        if self._with_limits and time.monotonic() > self._deadline:
            return StopReason.TIMEOUT
        exchange.events.put_nowait("")
        return None

    def _as_shown(self, request: ChatRequest) -> ChatRequest:
        def shown(role: str, text: str) -> str:
            is_result = role == "tool" or (role == "user" and text.startswith("Observation:"))
            spoiled = is_result and self.env.ablation == "corrupted_results"
            return self.env.secrets.hide(corrupted(text) if spoiled else text).encode(errors="replace").decode()

        messages = [message | {"content": shown(message["role"], message["content"])} for message in request.messages]
        if self.env.ablation == "no_tools":
            tools = [tool for tool in request.tools if tool["function"]["name"] in ANSWER_TOOLS]
            request = replace(request, tools=tools, required=tuple(n for n in request.required if n in ANSWER_TOOLS))
        return replace(request, messages=messages)

    def _placed(self, request: ChatRequest) -> ChatRequest:
        """Finds the turn that it goes on from, and reads the results that it brings."""
        turn, added = self._histories.find(request) or (None, [])
        position = next((n for n, each in enumerate(self.episode.turns) if each is turn), None)
        if turn is None or position is None:
            results.observe_rewritten(self.episode.turns, request)
            return request
        if not turn.observations:
            results.observe(turn, added)
        return replace(request, follows=position, added=added)

    def _ended(self) -> StopReason:
        assert self._run is not None
        episode, error = self.episode, self._run.result.exception()
        if error is not None:
            return self._failed(error)
        if not episode.turns:
            cause = self._run.refusal or ("it waited for no reply" if self._abandoned else NEVER_CALLED)
            if cause is NEVER_CALLED and self.env.agent and episode.task.origin in self.env.agent.asked_about:
                raise InputError(HAS_A_CACHE)
            return self._fail("the agent failed", ToolError(cause))
        result, last = self._run.result.result(), episode.turns[-1]
        # An agent takes a broken call for text, and may pass that on as its answer.
        episode.answer = None if last.malformed and result.answer == last.content else result.answer
        return StopReason.MAX_TOKENS if last.cut_off else StopReason.ANSWERED

    def _failed(self, error: BaseException) -> StopReason:
        assert self._run is not None and isinstance(error, Exception)
        episode, refusal = self.episode, self._run.refusal
        if refusal and refusal.code == "request_too_large" and episode.turns:
            return StopReason.CONTEXT_FULL
        if refusal:
            return self._fail("the agent failed after a request was refused", ToolError(refusal))
        if not self._last_arrived:
            return self._fail("the agent failed before it had a reply", error)
        if is_outage(error) and not any(names_an_address(call.arguments) for call in episode.turns[-1].calls):
            return self._fail("a service that the agent uses is away", error)
        cause = str(error) if isinstance(error, JobError | ToolError) else describe(error)
        episode.failure = self.env.secrets.hide(f"the agent failed: {cause}")[:1000]
        return StopReason.ENV_CRASHED

    async def finish(self, reason: StopReason, rewards: bool = True) -> None:
        episode = self.episode
        if reason == StopReason.CONTEXT_FULL and not episode.turns:
            episode.leave_unscored("the agent's first request is longer than the model's context")
        ended_by_itself = self._run is not None and self._run.result.done()
        if result := await self._wind_up(reason):
            episode.env_score, episode.state = result.score, result.state
        # One that catches being stopped may return some words and no score. That is still the model's doing.
        was_stopped = not result or (result.score is None and not ended_by_itself)
        if was_stopped and episode.unscored is None and episode.failure is None:
            episode.failure = f"the agent was stopped: {reason.value}"
        results.settle(episode.turns, ended_well=episode.failure is None)
        episode.pending = None
        await super().finish(reason, rewards)

    async def _wind_up(self, reason: StopReason) -> Result | None:
        """An agent that is refused mostly raises at once. That saves its worker, and it may still give a state."""
        if self._run is None:
            return None
        result = self._run.result
        if not result.done():
            self._run.end(reason.value)
            await asyncio.wait([result], timeout=min(_SECONDS_TO_WIND_UP, self._timeout))
        return result.result() if result.done() and not result.cancelled() and not result.exception() else None
