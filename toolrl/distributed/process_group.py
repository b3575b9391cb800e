"""The processes of one run. A lone process is a group of one, and nothing here costs it anything."""

import atexit
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

from toolrl.errors import InputError, ToolrlError, WorkError, describe

T = TypeVar("T")
RENDEZVOUS = "TOOLRL_RENDEZVOUS"
# One process may wait while another asks a teacher or plays slow tools. A dead one is noticed at once.
_PATIENCE = timedelta(days=1)
_SECONDS_TO_SETTLE = 0.5


def own_rank() -> int:
    return int(os.environ.get("RANK", 0)) if int(os.environ.get("WORLD_SIZE", 1)) > 1 else 0


def _let_gloo_settle() -> None:
    """Gloo's threads need the GIL to free a collective's tensors, and abort the process if Python is ending by then.

    `destroy_process_group` does not join them while DDP or a device mesh still holds the group, and nothing else can.
    """
    time.sleep(_SECONDS_TO_SETTLE)


@dataclass(frozen=True)
class ProcessGroup:
    """The ranks of a run, and the collectives by which they exchange Python objects."""

    rank: int = 0
    size: int = 1
    _group: Any = None

    @classmethod
    def join(cls, device: str = "auto") -> "ProcessGroup":
        """With the others that `--processes`, `torchrun` or `accelerate launch` started."""
        if (size := int(os.environ.get("WORLD_SIZE", 1))) == 1:
            return cls()
        if os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true":
            raise InputError("DeepSpeed is not supported. Set `train.sharding: fsdp2` instead.")
        import torch
        import torch.distributed as distributed

        if on_gpu := device != "cpu" and torch.cuda.is_available():
            if (local := int(os.environ.get("LOCAL_RANK", 0))) >= torch.cuda.device_count():
                raise InputError(f"There are more processes than this machine's {torch.cuda.device_count()} GPUs.")
            torch.cuda.set_device(local)
        if not distributed.is_initialized():
            meeting = os.environ.get(RENDEZVOUS, "env://")
            distributed.init_process_group("nccl" if on_gpu else "gloo", meeting, world_size=size, rank=own_rank())
        atexit.unregister(_let_gloo_settle)  # once, however often a process joins
        atexit.register(_let_gloo_settle)
        return cls(own_rank(), size, distributed.new_group(backend="gloo", timeout=_PATIENCE))

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def all_gather(self, work: Callable[[], T]) -> list[T]:
        """Every process's result. If one fails they all do, so that none is left waiting."""
        if self.size == 1:
            return [work()]
        import torch.distributed as distributed

        own: Exception | None = None
        try:
            outcome: tuple[Any, ToolrlError | None] = work(), None
        except Exception as error:
            own = error
            told = error if isinstance(error, ToolrlError) else WorkError(f"Process {self.rank}: {describe(error)}")
            outcome = None, told
        outcomes: list[Any] = [None] * self.size
        try:
            distributed.all_gather_object(outcomes, outcome, self._group)
        except RuntimeError as error:
            raise own or WorkError("Another process of this run has died. Go on with --resume.") from error
        if failure := own or next((error for _, error in outcomes if error), None):
            raise failure
        return [result for result, _ in outcomes]

    def broadcast(self, work: Callable[[], T]) -> T:
        """The first process does the work, and all get its result."""
        return self.all_gather(work if self.is_main else lambda: None)[0]  # type: ignore[return-value]
