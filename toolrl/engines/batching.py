"""What the engines in this process share: batching, one step at a time, and seeded sampling.

Sampling is by inverse CDF, so a request's seed alone fixes its draws, whatever else is in the batch.
"""

import asyncio
import contextlib
import random
import time
from abc import abstractmethod
from collections.abc import Iterator

import torch

from toolrl.engines.base import Completion, Engine, GenerationRequest
from toolrl.errors import WorkError
from toolrl.runtime.workers.pool import WorkerPool

GRACE_SECONDS = 0.25
_TICKS = 25


class BatchingEngine(Engine):
    """Before each step it waits briefly for episodes that are with their tools, and admits them in a fixed order.

    Batches, and so rounding, are then the same in every run. Once a tool overruns the wait, it waits no more until
    the next sync, so that a slow tool holds up only its own episode.
    """

    def __init__(self) -> None:
        self.version = 0
        self._patient = True
        self._away: set[int] = set()
        self._waiting: dict[int, GenerationRequest] = {}
        self._replies: dict[int, asyncio.Future[Completion]] = {}
        self._pump: asyncio.Task[None] | None = None
        self._someone_back: asyncio.Event | None = None

    @abstractmethod
    def _admit(self, request: GenerationRequest) -> None: ...

    @abstractmethod
    def _step(self) -> dict[int, Completion]:
        """Advance every admitted request, and return those that ended, by episode."""

    @abstractmethod
    def _forget(self, episode: int) -> None:
        """Drop an episode's cache, and its request if it has one."""

    def _start_version(self, version: int) -> None:
        self.version = version
        self._patient = True

    @contextlib.contextmanager
    def episode(self, number: int) -> Iterator[None]:
        self._away.add(number)
        try:
            yield
        finally:
            self._waiting.pop(number, None)
            self._replies.pop(number, None)
            self._forget(number)
            self._came_back(number)

    def _came_back(self, episode: int) -> None:
        self._away.discard(episode)
        if self._someone_back is not None:
            self._someone_back.set()

    async def generate(self, request: GenerationRequest) -> Completion:
        reply = self._replies[request.episode] = asyncio.get_running_loop().create_future()
        self._waiting[request.episode] = request
        self._came_back(request.episode)
        if self._pump is None or self._pump.done():
            self._pump = asyncio.create_task(self._run())
        return await reply

    async def _run(self) -> None:
        try:
            while self._replies:
                await self._wait_for_tools()
                for episode in sorted(self._waiting):
                    self._admit(self._waiting.pop(episode))
                started = time.perf_counter()
                ended = self._step() if self._replies else {}
                self.busy_seconds += time.perf_counter() - started
                for episode, completion in ended.items():
                    self._away.add(episode)
                    if not (reply := self._replies.pop(episode)).done():
                        reply.set_result(completion)
        except Exception as error:
            for reply in self._replies.values():
                if not reply.done():
                    reply.set_exception(error)
        finally:
            self._someone_back = None

    async def _wait_for_tools(self) -> None:
        """The wait is counted in ticks, so that a pause of the whole process or a worker's start can't use it up."""
        await asyncio.sleep(0)
        self._someone_back = asyncio.Event()
        ticks = 0
        while self._patient and self._away:
            self._someone_back.clear()
            try:
                async with asyncio.timeout(GRACE_SECONDS / _TICKS):
                    await self._someone_back.wait()
            except TimeoutError:
                ticks += not WorkerPool.starting
                self._patient = ticks < _TICKS


def _nucleus(probabilities: torch.Tensor, top_p: float) -> torch.Tensor:
    ordered, places = probabilities.sort(-1, descending=True)
    return probabilities.scatter(1, places, ordered * (ordered.cumsum(-1) - ordered < top_p))


def uniforms_for(request: GenerationRequest) -> list[float]:
    rng = random.Random(request.seed)
    return [rng.random() for _ in range(request.max_tokens)]


def draw(logits: torch.Tensor, rule: GenerationRequest, uniforms: list[list[float]]) -> list[list[tuple[int, float]]]:
    """For each row of logits, a token and its log-probability for each of that row's uniform numbers."""
    logits = logits.float()
    temperature = rule.temperature
    if rule.banned is not None:
        logits = logits.index_fill(1, torch.tensor(rule.banned, device=logits.device), -torch.inf)
    if rule.allowed is not None:
        allowed = torch.tensor(rule.allowed, device=logits.device)
        logits = torch.full_like(logits, -torch.inf).index_copy_(1, allowed, logits[:, allowed])
    probabilities = (logits if temperature in (0, 1) else logits / temperature).softmax(-1)
    width = max(map(len, uniforms))
    if temperature == 0:
        tokens = logits.max(-1, keepdim=True).indices.expand(-1, width)
    else:
        cumulative = (probabilities if rule.top_p == 1 else _nucleus(probabilities, rule.top_p)).cumsum(-1)
        padded = torch.tensor([row + [0.0] * (width - len(row)) for row in uniforms], device=logits.device)
        # Kept below the total, so that rounding can't land on a token of probability 0.
        targets = padded.clamp_(max=1 - 2**-23) * cumulative[:, -1:]
        tokens = torch.searchsorted(cumulative, targets, right=True).clamp_(max=logits.shape[-1] - 1)
    logprobs = probabilities.gather(1, tokens).log()
    if logprobs.isnan().any():
        raise WorkError("The model's output is NaN. If it was training, lower `train.learning_rate`.")
    return [list(zip(*row, strict=True)) for row in zip(tokens.tolist(), logprobs.tolist(), strict=True)]
