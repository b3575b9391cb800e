"""What every engine provides."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

Hints = tuple[tuple[int, ...], ...]


@dataclass(frozen=True, slots=True)
class Request:
    episode: int
    prompt_ids: list[int]
    max_tokens: int
    stop_ids: frozenset[int]
    temperature: float
    """0 is greedy."""
    seed: int
    hints: Hints = ()
    """Outputs that this one may resemble. They can make it faster, and never change it."""


@dataclass(frozen=True, slots=True)
class Sample:
    ids: list[int]
    """With the stop token, if there was one."""
    logprobs: list[float]
    """Under the tempered distribution that was sampled from."""
    finished: bool
    """It ended with a stop token, rather than at the cap."""
    policy_version: int = 0


def default_max_batch(accelerated: bool) -> int:
    return 512 if accelerated else 64


class Engine(ABC):
    max_batch = default_max_batch(accelerated=False)
    """How many episodes are worth having in flight."""
    busy_seconds = 0.0
    """The time spent running the model so far."""

    @abstractmethod
    async def generate(self, request: Request) -> Sample: ...

    @contextmanager
    def episode(self, number: int) -> Iterator[None]:
        """Held while an episode may still send requests."""
        yield

    def sync(self, model: Any, version: int) -> None:  # noqa: B027
        """Sample with this model's weights from now on. The same version means the same weights."""

    def rest(self) -> None:  # noqa: B027
        """Give memory back to the trainer, until the next `sync`."""

    def close(self) -> None:  # noqa: B027
        pass
