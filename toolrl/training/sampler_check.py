"""Shows that an engine with weights of its own takes the learner's. vLLM ignores an adapter that it can't place."""

from collections.abc import Callable

from toolrl.errors import WorkError
from toolrl.rollout.policies import RolloutRequest
from toolrl.rollout.runner import RolloutRunner

_CLEAR_KL = 1e-3  # a smaller update can be lost in 16-bit weights


class SamplerCheck:
    """Samples one seeded episode before training, and again after the first update that clearly moves the policy."""

    def __init__(self, runner: RolloutRunner, sync: Callable[[], None]) -> None:
        self._runner = runner
        self._sync = sync
        self._before: list[float | None] | None = self._sample()

    def _sample(self) -> list[float | None]:
        self._sync()
        env = self._runner.envs[0]
        (episode,) = self._runner.run([RolloutRequest(env, env.train_tasks[0], temperature=1.0, rewards=False)])
        return episode.turns[0].logprobs if episode.turns else []

    def after_update(self, update_kl: float) -> None:
        if self._before and update_kl > _CLEAR_KL:
            before = self._before
            self._before = None
            if self._sample() == before:
                raise WorkError(
                    "The model has changed, but vLLM samples exactly as before, so it is not getting the new "
                    "weights. It may not know their names. Try `generation.engine: local`, or train without LoRA."
                )
