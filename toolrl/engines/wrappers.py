"""What lets an engine sample while the trainer's weights are sharded, or changing."""

import asyncio
import contextlib
import copy
from typing import Any

import torch

from toolrl.engines.base import Busy, Engine, Request, Sample
from toolrl.engines.whole import whole_weights
from toolrl.envs.background import Background


class _Wrapper(Engine):
    def __init__(self, inner: Engine) -> None:
        self.inner, self.max_batch = inner, inner.max_batch
        self._busy = Busy()
        self._synced: int | None = None

    async def generate(self, request: Request) -> Sample:
        with self._busy.working(self):
            return await self.inner.generate(request)

    def episode(self, number: int) -> contextlib.AbstractContextManager[None]:
        return self.inner.episode(number)

    def metrics(self) -> dict[str, float]:
        return self.inner.metrics()

    def close(self) -> None:
        self.inner.close()


class OwnCopy(_Wrapper):
    """For an engine that would otherwise share the trainer's model."""

    def __init__(self, inner: Engine, model: Any) -> None:
        super().__init__(inner)
        self._copy = copy.deepcopy(model).requires_grad_(False)

    def sync(self, model: Any, version: int) -> None:
        if version != self._synced:
            self.inner.rest()
            own = dict(self._copy.named_parameters())
            with torch.no_grad():
                for name, weight in whole_weights(model, trained_only=True):
                    own[name].copy_(weight)
        self._synced = version
        self.inner.sync(self._copy, version)

    def rest(self) -> None:
        self.inner.rest()


class Gated(_Wrapper):
    """Samples on a loop of its own. A sync waits for the turns in flight, so each turn has one policy version."""

    def __init__(self, inner: Engine) -> None:
        super().__init__(inner)
        self.background: Background = Background()
        self._open = asyncio.Event()

    async def generate(self, request: Request) -> Sample:
        while not self._open.is_set():
            await self._open.wait()
        return await super().generate(request)

    def sync(self, model: Any, version: int) -> None:
        async def shut() -> None:
            self._open.clear()
            while self._busy.count:
                await asyncio.sleep(0.002)

        async def reopen() -> None:
            self._open.set()

        if version != self._synced:
            self.background.wait_for(shut())
            self.inner.sync(model, version)
            self._synced = version
            self.background.wait_for(reopen())

    def close(self) -> None:
        self.background.close()
        super().close()
