"""What lets an engine sample while the trainer's weights are sharded, or changing."""

import asyncio
import contextlib
import copy
from typing import Any

import torch

from toolrl.distributed.fsdp import full_state_dict
from toolrl.engines.base import Busy, Completion, Engine, GenerationRequest
from toolrl.runtime.event_loop import EventLoopThread


class _Wrapper(Engine):
    """Passes everything on to another engine."""

    def __init__(self, inner: Engine) -> None:
        self.inner, self.max_batch = inner, inner.max_batch
        self._busy = Busy()
        self._synced: int | None = None

    async def generate(self, request: GenerationRequest) -> Completion:
        with self._busy.working(self):
            return await self.inner.generate(request)

    def episode(self, number: int) -> contextlib.AbstractContextManager[None]:
        return self.inner.episode(number)

    def metrics(self) -> dict[str, float]:
        return self.inner.metrics()

    def close(self) -> None:
        self.inner.close()


class WithOwnWeights(_Wrapper):
    """For an engine that would otherwise share the trainer's model."""

    def __init__(self, inner: Engine, model: Any) -> None:
        super().__init__(inner)
        self._copy = copy.deepcopy(model).requires_grad_(False)

    def load_weights(self, model: Any, version: int) -> None:
        if version != self._synced:
            self.inner.sleep()
            own = dict(self._copy.named_parameters())
            with torch.no_grad():
                for name, weight in full_state_dict(model, trained_only=True):
                    own[name].copy_(weight)
        self._synced = version
        self.inner.load_weights(self._copy, version)

    def sleep(self) -> None:
        self.inner.sleep()


class AsyncEngine(_Wrapper):
    """Samples on a loop of its own. A sync waits for the turns in flight, so each turn has one policy version."""

    def __init__(self, inner: Engine) -> None:
        super().__init__(inner)
        self.event_loop: EventLoopThread = EventLoopThread()
        self._open = asyncio.Event()

    async def generate(self, request: GenerationRequest) -> Completion:
        while not self._open.is_set():
            await self._open.wait()
        return await super().generate(request)

    def load_weights(self, model: Any, version: int) -> None:
        async def shut() -> None:
            self._open.clear()
            while self._busy.count:
                await asyncio.sleep(0.002)

        async def reopen() -> None:
            self._open.set()

        if version != self._synced:
            self.event_loop.wait_for(shut())
            self.inner.load_weights(model, version)
            self._synced = version
            self.event_loop.wait_for(reopen())

    def close(self) -> None:
        self.event_loop.close()
        super().close()
