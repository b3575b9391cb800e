"""What every engine provides."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from toolrl.runtime.event_loop import EventLoopThread

if TYPE_CHECKING:
    from toolrl.modeling.forward_record import ForwardRecord

Hints = tuple[tuple[int, ...], ...]
LOCAL_CACHE_PART = 4  # The local engine's KV cache takes at most one part in this many of the free memory.


@dataclass(frozen=True, slots=True)
class GenerationRequest:
    """One turn to sample."""

    episode: int
    prompt_ids: list[int]
    max_tokens: int
    stop_ids: frozenset[int]
    temperature: float  # 0 is greedy.
    seed: int
    hints: Hints = ()  # Outputs that this one may resemble. They can make it faster, and never change it.
    banned: int | None = None  # A token that may not be drawn.
    allowed: list[int] | None = None  # The only tokens that may be. For a request of one token.
    missed: tuple[int, ...] = ()  # For vLLM alone: further tokens that may not.
    top_p: float = 1.0  # Only for serving: training always samples the whole distribution.

    @property
    def logit_bias(self) -> dict[int, float] | None:
        """The bans, as vLLM takes it."""
        return {token: -100.0 for token in (self.banned, *self.missed) if token is not None} or None


@dataclass(frozen=True, slots=True)
class Completion:
    """The tokens that were sampled for a request."""

    ids: list[int]  # With the stop token, if there was one.
    logprobs: list[float]  # Under the tempered distribution that was sampled from.
    finished: bool  # It ended with a stop token, rather than at the cap.
    policy_version: int = 0
    cached_tokens: int = 0  # Of the prompt, where the engine tells.


@dataclass(frozen=True, slots=True)
class TokenLogprob:
    """One token of an output, and the likeliest in its place."""

    token: int
    logprob: float
    top: list[tuple[int, float]]


def default_max_batch(accelerated: bool) -> int:
    return 512 if accelerated else 64


class Engine(ABC):
    """Samples from a model, token ids in and out."""

    max_batch = default_max_batch(accelerated=False)
    """How many episodes are worth having in flight."""
    busy_seconds = 0.0
    """The time spent running the model so far."""
    note: str | None = None
    """Why it is slower than it might be."""
    warning: str | None = None
    """Why it is not the engine that was chosen."""
    event_loop: EventLoopThread | None = None
    """The loop that its requests must come from, if it has one of its own."""
    can_inspect = False
    """Whether it gives `final_states` and `token_logprobs`."""
    can_constrain = True
    """Whether a turn can be taken up again from any of its tokens."""

    @abstractmethod
    async def generate(self, request: GenerationRequest) -> Completion: ...

    def final_states(self, prompts: list[list[int]]) -> NDArray[Any]:
        """The last hidden state of each prompt's last token: (prompts, width)."""
        raise NotImplementedError

    def token_logprobs(self, prompt_ids: list[int], output_ids: list[int], top: int = 0) -> list[TokenLogprob]:
        """Under the model's own distribution, however the output was drawn."""
        raise NotImplementedError

    def episode(self, number: int) -> AbstractContextManager[None]:
        """Held while an episode may still send requests."""
        return nullcontext()

    def metrics(self) -> dict[str, float]:
        """Its own figures for the step that has just ended."""
        return {}

    def load_weights(self, model: Any, version: int) -> None:  # noqa: B027
        """Sample with this model's weights from now on. The same version means the same weights."""

    def record_into(self, record: "ForwardRecord") -> None:  # noqa: B027
        """Keep the forward pass for the trainer, if it is the trainer's own, until `sleep` or other weights."""

    def start_afresh(self) -> None:  # noqa: B027
        """Forget earlier requests, unless some are still open. What it has cached changes how it rounds."""

    def expect(self, outputs: list[list[int]]) -> None:  # noqa: B027
        """Outputs like those to come, for `start_afresh` until the next `load_weights`. They only make it faster."""

    def keep_prompts(self, count: int) -> None:  # noqa: B027
        """Keep this many ended episodes in the cache while there is room, for the requests that will follow them."""

    def sleep(self) -> None:  # noqa: B027
        """Give memory back to the trainer, until the next `sync`."""

    def close(self) -> None:  # noqa: B027
        pass


class Busy:
    """Adds to an engine's `busy_seconds` the time in which any request is in flight."""

    def __init__(self) -> None:
        self.count = 0
        self._since = 0.0

    def _change(self, engine: Engine, by: int) -> None:
        now = time.perf_counter()
        engine.busy_seconds += now - self._since if self.count else 0.0
        self.count = self.count + by
        self._since = now

    @contextmanager
    def working(self, engine: Engine) -> Iterator[None]:
        self._change(engine, 1)
        try:
            yield
        finally:
            self._change(engine, -1)


class ScriptEnded(Exception):
    """The episode wants another turn, and the script has none."""


class ScriptedEngine(Engine):
    """Gives the next written turn, whatever the prompt."""

    can_constrain = False

    def __init__(self, replies: list[list[list[int]]]) -> None:
        """For each episode, the ids of each whole turn."""
        self._replies = [iter(turns) for turns in replies]

    async def generate(self, request: GenerationRequest) -> Completion:
        ids = next(self._replies[request.episode], None)
        if ids is None:
            raise ScriptEnded
        return Completion(ids, [0.0] * len(ids), finished=ids[-1] in request.stop_ids)
