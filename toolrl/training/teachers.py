"""On-policy distillation: a sampled token's advantage gains the teacher's log-probability less the student's.

In expectation that is the gradient of KL(student ‖ teacher), in the contexts that the student itself reaches.
"""

import statistics
import time
from collections.abc import Iterator

import torch

from toolrl.distributed.process_group import ProcessGroup
from toolrl.episode import Group, Origin, Turn
from toolrl.modeling.fast_path import fast_path
from toolrl.modeling.fused_training import FusedModel
from toolrl.modeling.hardware import Hardware, computing_in
from toolrl.modeling.loading import load_model
from toolrl.modeling.logprobs import Prefix, TokenScorer
from toolrl.modeling.source import ModelSource
from toolrl.rollout.context import RolloutContext
from toolrl.training.batch import TrainingSample
from toolrl.training.micro_batches import Plan, split_across_ranks
from toolrl.training.teacher_sources import teacher_source


class Teacher:
    """A frozen model that scores rows over their prefix tree."""

    def __init__(self, context: RolloutContext, source: ModelSource, hardware: Hardware, ranks: ProcessGroup) -> None:
        self._hardware = hardware
        self._ranks = ranks
        self._budget = context.recipe.train.token_budget(hardware.is_cuda, hardware.dtype.itemsize)
        self._model = model = load_model(source, hardware.device, hardware.dtype).requires_grad_(False).eval()
        path = fast_path(model, context.max_context)
        self._fused = FusedModel(model, hardware.dtype, {}) if path.fuses(model, hardware.dtype) else None
        self._scorer = TokenScorer(context.recipe.generation.temperature, bool(path), False, False)
        self._scorer.attach(model)

    def logprobs(self, turns: list[Turn]) -> list[list[float]]:
        """Of each turn's output ids. A student with wider logits may sample an id that the teacher lacks."""
        width = self._model.get_input_embeddings().num_embeddings
        rows = [
            TrainingSample([each if each < width else 0 for each in ids], [*range(len(turn.prompt_ids), len(ids))])
            for turn in turns
            for ids in [turn.prompt_ids + turn.output_ids]
        ]
        numbers = {id(row): n for n, row in enumerate(rows)}
        plan = split_across_ranks(rows, self._ranks.size, self._budget, self._scorer.uses_tree)[self._ranks.rank]
        with torch.no_grad(), computing_in(self._hardware.dtype, self._hardware.device):
            parts = self._ranks.all_gather(lambda: {numbers[id(row)]: own for row, own in self._score(plan, None)})
        found = {number: own for part in parts for number, own in part.items()}
        return [
            [value if token < width else -torch.inf for token, value in zip(turn.output_ids, found[n], strict=True)]
            for n, turn in enumerate(turns)
        ]

    def _score(self, plan: Plan, prefix: Prefix | None) -> Iterator[tuple[TrainingSample, list[float]]]:
        prefix = self._scorer.share(self._model, plan.prefix, self._fused, prefix) if plan.prefix else prefix
        for child in plan.children:
            yield from self._score(child, prefix)
        for rows in plan.micro_batches:
            scores = self._scorer(self._model, rows, self._fused, prefix).logprobs
            yield from zip(rows, (part.tolist() for part in scores.split([len(r.trained) for r in rows])), strict=True)


class Teachers:
    """Each environment's. Those that name one model share it."""

    def __init__(self, context: RolloutContext, hardware: Hardware, ranks: ProcessGroup) -> None:
        self._specs = {env.name: env.spec.teacher for env in context.envs if env.spec.teacher}
        distinct = {(spec.name, spec.revision): spec for spec in self._specs.values()}
        self._models = {
            key: Teacher(context, teacher_source(context, s), hardware, ranks) for key, s in distinct.items()
        }
        self._metrics: dict[str, float] = {}

    def add_advantages(self, groups: list[Group]) -> None:
        """Fills in `distilled` for each turn of the model's own episodes, in the environments that have a teacher."""
        started = time.perf_counter()
        gaps: list[float] = []
        episodes = [each for group in groups if not group.replaced for each in group.of(Origin.POLICY)]
        for name, spec in self._specs.items():
            own = (each for each in episodes if each.env == name and not each.unscored)
            if not (turns := [turn for each in own for turn in each.turns if turn.sampled_tokens]):
                continue
            for turn, teachers in zip(turns, self._models[spec.name, spec.revision].logprobs(turns), strict=True):
                turn.distilled = [0.0] * len(teachers)
                for n, students in enumerate(turn.logprobs):
                    if students is not None:
                        gaps.append(min(max(teachers[n] - students, -spec.clip), spec.clip))
                        turn.distilled[n] = spec.weight * gaps[-1]
        seconds = time.perf_counter() - started
        self._metrics = {"teacher_kl": -statistics.fmean(gaps), "seconds/teacher": seconds} if gaps else {}

    def metrics(self) -> dict[str, float]:
        """Of the step that has just ended."""
        return self._metrics
