"""Chooses and opens an engine, and lets it sample while the learner's weights are sharded or changing."""

import asyncio
import contextlib
import copy
import gc
import importlib.util
import os
from typing import Any

import torch

from toolrl.distributed.fsdp import full_state_dict
from toolrl.engines.base import Busy, Completion, Engine, GenerationRequest
from toolrl.engines.hf_generate import HFGenerateEngine
from toolrl.engines.local.engine import LocalEngine
from toolrl.errors import InputError, WorkError, describe, install_hint
from toolrl.modeling.fast_path import fast_path
from toolrl.modeling.hardware import Hardware, why_no_cuda
from toolrl.modeling.loading import load_model
from toolrl.modeling.source import ModelSource
from toolrl.recipe.schema import Recipe
from toolrl.runtime.event_loop import EventLoopThread


def choose_engine(wanted: str, hardware: Hardware, training: bool = False) -> tuple[str, str]:
    """An engine's name, and why. Servers are for training: other commands would have to change their weights."""
    wanted = "auto" if wanted == "server" and not training else wanted
    has_vllm = importlib.util.find_spec("vllm") is not None
    if wanted == "vllm" and not has_vllm:
        raise InputError(f"`generation.engine` is vllm, which is not installed. {install_hint('vllm')}")
    name = wanted if wanted != "auto" else "vllm" if hardware.is_cuda and has_vllm else "local"
    note = f"vLLM servers, and training on {hardware}" if name == "server" else f"{name} on {hardware}"
    if wanted == "auto" and name == "local" and hardware.is_cuda:
        note += f". vLLM would be faster. {install_hint('vllm')}"
    elif wanted == "auto" and name == "local" and not torch.cuda.is_available():
        note += f", as {why_no_cuda()}"
    return name, note


def _open_vllm(recipe: Recipe, source: ModelSource, context: int, hardware: Hardware, trained: Any) -> Engine:
    from toolrl.engines.vllm.colocated import StepSize, VllmEngine

    train = recipe.train
    episodes = train.tasks_per_step * train.group_size * (1 + train.max_staleness)
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    copies = 2 / ranks if train.sharding == "fsdp2" else 2 + (ranks > 1)
    copies += bool(train.trl.get("beta")) and not recipe.model.lora
    budget = train.token_budget(hardware.is_cuda, hardware.dtype.itemsize)
    step = StepSize(episodes * context, budget, copies) if trained else None
    # An engine that samples while the trainer steps can't sleep.
    settings = {"enable_sleep_mode": False} if train.max_staleness else {}
    return VllmEngine(source, settings | recipe.generation.vllm, context, hardware, trained, step)


def open_engine(
    name: str, recipe: Recipe, source: ModelSource, context: int, hardware: Hardware, trained: Any = None
) -> Engine:
    """`trained` is the trainer's model, which the local engine shares. Without one, the source is loaded."""
    warning = None
    if name == "vllm":
        try:
            return _open_vllm(recipe, source, context, hardware, trained)
        except (WorkError, ImportError, OSError) as error:
            # One of several processes can't fall back alone, as the others wait for it in vLLM's start-up.
            if recipe.generation.engine == "vllm" or int(os.environ.get("WORLD_SIZE", 1)) > 1:
                raise
            warning = f"The local engine samples instead, which is slower. {describe(error).splitlines()[0]}"
        gc.unfreeze()  # so that what vLLM had built is freed before the local engine sizes its cache
        gc.collect()
    if trained is None:
        # On a CPU, float32 weights stay so, to give just the figures that the evaluation after training gave.
        saved_in_full = hardware.device.type == "cpu" and getattr(source.config, "dtype", None) == torch.float32
        trained = load_model(source, hardware.device, torch.float32 if saved_in_full else hardware.dtype)
    engine = (LocalEngine if fast_path(trained, context) else HFGenerateEngine)(trained, hardware.dtype)
    engine.warning = warning
    return engine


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


async def _use_gpu(index: int) -> None:
    torch.cuda.set_device(index)


class AsyncEngine(_Wrapper):
    """Samples on a loop of its own. A sync waits for the turns in flight, so each turn has one policy version."""

    def __init__(self, inner: Engine) -> None:
        super().__init__(inner)
        self.event_loop: EventLoopThread = EventLoopThread()
        self._open = asyncio.Event()
        if torch.cuda.is_initialized():  # each thread has its own current device, which starts as the first
            self.event_loop.wait_for(_use_gpu(torch.cuda.current_device()))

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
