"""One update: TRL's `GRPOTrainer` lends its loss, optimizer, DDP wrapping and trackers, and toolrl drives them.

Every use of the trainer's private methods is in this file, and `tests/training/test_learner.py` holds TRL to them.
"""

import contextlib
import copy
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import PrinterCallback
from transformers.trainer_utils import align_special_tokens
from trl import GRPOConfig, GRPOTrainer
from trl.trainer.utils import use_adapter

from toolrl.algorithms.losses import TOKEN_LOSSES, LossInputs, LossKind
from toolrl.algorithms.step_size import TrustRegion, cooled, imitation_rate, region_width
from toolrl.distributed.fsdp import full_tensor, load_optimizer, save_model, save_optimizer, shard
from toolrl.distributed.process_group import ProcessGroup
from toolrl.episode import Episode
from toolrl.errors import WorkError
from toolrl.modeling.fast_path import fast_path, flex_agrees
from toolrl.modeling.forward_record import ForwardRecord
from toolrl.modeling.fused_training import FusedModel
from toolrl.modeling.hardware import Hardware, computing_in
from toolrl.modeling.loading import skip_adapter_casts
from toolrl.modeling.logprobs import Prefix, TokenScorer, TokenScores
from toolrl.modeling.shape import Shape
from toolrl.recipe.schema import Recipe
from toolrl.runtime.seeds import seed_of
from toolrl.training.batch import TrainingBatch, TrainingSample, episode_samples
from toolrl.training.micro_batches import MicroBatch, Plan, pad_evenly, plan_passes, split_across_ranks
from toolrl.training.update import Update, token_kl

_PROBE_ROWS = 4
_TRL_METRICS = {
    "entropy": "entropy",
    "kl": "kl",
    "sampling/frac_modified_importance_sampling_ratio": "truncated_share",
    **dict.fromkeys(("clip_ratio/region_mean", "cispo_clip_ratio"), "clipped_share"),
}


@dataclass
class _Passes:
    """What one step's passes on this rank share, and what they have found so far."""

    total_tokens: int
    trained_tokens: int
    fused: FusedModel | None
    last: MicroBatch | None  # DDP sums the gradients in this one.
    loss: float = 0.0
    top1: int = 0
    gaps: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class Pace:
    """How the size of an update is chosen and watched, in one phase of a run."""

    learning_rate_key: str = "train.learning_rate"  # The setting to blame for a NaN.
    measures_kl: bool = True
    trust_region: TrustRegion | None = None  # With `learning_rate: auto`.
    peak_imitation_rate: float = 0.0  # Likewise: the highest that a warm start would take.
    cools_down: bool = False  # Likewise, where `train.minutes` sets the end.


_AS_GIVEN = Pace()


class Learner(GRPOTrainer):
    """Holds the model and its optimizer, and makes one update from each batch. TRL's own loop is never run."""

    entropy_coef: float
    lr_scheduler: Any
    aux_loss_enabled: bool

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        config: GRPOConfig,
        recipe: Recipe,
        hardware: Hardware,
        ranks: ProcessGroup,
        pace: Pace = _AS_GIVEN,
    ) -> None:
        # TRL would load the KL's reference by name, without the revision or an adapter that was merged in.
        beta = config.beta
        path = fast_path(model)
        reference = copy.deepcopy(model).requires_grad_(False) if beta and not hasattr(model, "peft_config") else None
        config.beta = beta if reference is None else 0.0
        unused = {"reward_funcs": lambda **batch: [], "train_dataset": Dataset.from_dict({"prompt": [""]})}
        super().__init__(model, args=config, processing_class=tokenizer, **unused)
        self.ref_model = reference and reference.eval()
        self.beta = beta
        config.beta = beta
        self.remove_callback(PrinterCallback)
        self.use_vllm = True  # only now, so that TRL applies its importance sampling without starting a vLLM
        self.current_gradient_accumulation_steps = 1
        self._pace = pace
        self.trust_region = pace.trust_region
        self.recipe = recipe
        self.ranks = ranks
        self._hardware = hardware
        self.version = 0  # How many steps have changed the weights.
        self.last_step = config.max_steps
        self.is_regularized = bool(beta or self.entropy_coef)
        recompute = recipe.train.recomputes(hardware.is_cuda)
        # The fused layers are a faster copy of the model's, for a CPU. DDP and FSDP would not see their gradients.
        self._fuses = path.fuses(model, hardware.dtype) and ranks.size == 1 and not recompute
        self._fuses &= config.disable_dropout
        node_bytes = Shape.of(model.config).linear_outputs * hardware.dtype.itemsize
        nodes = hardware.forward_record_bytes // node_bytes if self._fuses else 0
        self.forward_record = ForwardRecord(nodes) if nodes else None
        if hardware.is_cuda and hardware.dtype == torch.bfloat16:
            skip_adapter_casts(model)
        self.scorer = TokenScorer(
            config.temperature,
            bool(path),
            bool(self.entropy_coef),
            recompute,
            uses_flex=flex_agrees(model, hardware.dtype),
        )
        self.scorer.with_aux_loss = self.aux_loss_enabled
        self.aux_loss_enabled = False  # TRL adds it for each pass
        for each in filter(None, (model, reference)):
            self.scorer.attach(each)
        self._gradients: dict[torch.Tensor, torch.Tensor] = {}
        self._scored: list[tuple[TrainingSample, torch.Tensor]] = []  # This rank's rows, and their log-probabilities.

    def _send_telemetry(self) -> None:
        """TRL would tell the Hub of every run, with its model's type and its hardware."""

    def step(self, batch: TrainingBatch) -> dict[str, float]:
        """An empty batch leaves every gradient None, so that the optimizer moves nothing."""
        started = time.perf_counter()
        torch.manual_seed(seed_of(self.args.seed, self.state.global_step))  # so a checkpoint needs no random state
        metrics = self.backward(batch)
        middle = time.perf_counter()
        metrics["grad_norm"] = self._clip_gradient()
        scale, is_limited = self._rate_scale(batch)
        update = Update(self.optimizer, scale, resizable=is_limited)
        share = 1.0
        self.model.zero_grad()
        end = time.perf_counter()
        kl = self._update_kl() if self._pace.measures_kl and batch.samples else 0.0
        if self.trust_region and is_limited and batch.samples:
            may_grow = self._cooled(self.state.global_step) == 1
            # Imitation is meant to overturn choices, so the entropy doesn't limit it.
            width = region_width(batch.competence, math.inf if batch.imitation else metrics.get("entropy", math.inf))
            share, kl = self.trust_region.enforce(kl, self._resizer(update), width, may_grow)
        metrics |= {"update_kl": kl} if self._pace.measures_kl else {}
        metrics |= {"learning_rate": self.lr_scheduler.get_last_lr()[0] * scale * share, "taken_back": 1 - share}
        self.lr_scheduler.step()
        self.version += bool(batch.samples)
        self.state.global_step += 1
        seconds = {"backward": middle - started, "optimizer": end - middle, "update_kl": time.perf_counter() - end}
        return metrics | {f"seconds/{name}": value for name, value in seconds.items()}

    def imitate_further(self, batches: list[TrainingBatch], imitation: float) -> dict[str, float]:
        """An update for each batch, after a step whose own batch had that `imitation`.

        These imitate every task, so of the two shares that it is the mean of, only the failed one counts.
        """
        started = time.perf_counter()
        step = self.state.global_step
        rate = imitation_rate(self._pace.peak_imitation_rate, math.sqrt(imitation), step) * self._cooled(step - 1)
        for batch in batches:
            self.backward(batch)
            self._clip_gradient()
            Update(self.optimizer, rate / self.args.learning_rate if self.trust_region else 1.0, resizable=False)
            self.model.zero_grad()
        return {"seconds/imitate": time.perf_counter() - started} if batches else {}

    def _clip_gradient(self) -> float:
        """Returns its norm before."""
        norm = self.accelerator.clip_grad_norm_(self.model.parameters(), self.args.max_grad_norm or math.inf)
        return self._finite(float(full_tensor(norm)), "gradient")

    def _rate_scale(self, batch: TrainingBatch) -> tuple[float, bool]:
        """The factor on the learning rate, and whether the trust region limits this update."""
        if self.trust_region is None:
            return 1.0, False
        of_imitation = imitation_rate(self._pace.peak_imitation_rate, batch.imitation, self.state.global_step)
        scale = max(self.trust_region.scale, of_imitation / self.args.learning_rate)
        return scale * self._cooled(self.state.global_step), scale == self.trust_region.scale

    def _cooled(self, steps_done: int) -> float:
        return cooled(steps_done, self.last_step) if self._pace.cools_down else 1.0

    def log_likelihoods(self, episodes: list[Episode]) -> list[float]:
        """Of each episode's turns, in the context that they would be trained in."""
        by_episode = list(map(episode_samples, episodes))
        rows = [row for own in by_episode for row in own]
        mine = range(self.ranks.rank, len(rows), self.ranks.size)
        sums = {n: float(each.sum()) for n, each in zip(mine, self._logprobs([rows[n] for n in mine]), strict=True)}
        sums = {n: value for part in self.ranks.all_gather(lambda: sums) for n, value in part.items()}
        in_order = (sums[n] for n in range(len(rows)))
        return [sum(itertools.islice(in_order, len(own))) for own in by_episode]

    @torch.no_grad()
    def _logprobs(self, rows: list[TrainingSample]) -> list[torch.Tensor]:
        """Of each row's trained tokens. All ranks call this together, each with its own rows."""
        # No activations are kept, so a pass has room for more.
        batches = list(plan_passes(rows, self._budget * _PROBE_ROWS, self.scorer.uses_tree).all_micro_batches())
        fused = self._fused()
        found: dict[int, torch.Tensor] = {}
        for n in range(max(self.ranks.all_gather(lambda: len(batches)))):  # FSDP needs as many on each rank
            some = batches[n] if n < len(batches) else []
            with self._autocast():
                logprobs = self._score(self.model_wrapped, some, fused, None).logprobs
            found |= dict(
                zip(map(id, some), logprobs.split([len(row.trained) for row in some]) if some else (), strict=True)
            )
        return [found[id(row)] for row in rows]

    def backward(self, batch: TrainingBatch) -> dict[str, float]:
        """Add up the batch's gradient, one micro-batch at a time. Returns its metrics."""
        plans = split_across_ranks(batch.samples, self.ranks.size, self._budget, self.scorer.uses_tree)
        plan = pad_evenly([*plans], self.ranks.rank)
        trained = sum(len(row.trained) for row in batch.samples)
        last = plan.micro_batches[-1] if plan.micro_batches else None
        passes = _Passes(batch.total_tokens, trained, self._fused() if batch.samples else None, last)
        self._scored = []
        self.model_wrapped.train()
        if record := self.forward_record:
            record.nodes_read = 0
        self._run_plan(plan, passes, None, None)
        if record:  # every update follows a backward pass
            record.clear()
        return self._step_metrics(plans, plan, passes) | {"tokens_reused": record.nodes_read if record else 0}

    def _run_plan(self, plan: Plan, passes: _Passes, prefix: Prefix | None, of_reference: Prefix | None) -> None:
        """A shared prefix goes forward once, before all that follows it, and backward once, after."""
        if plan.prefix:
            with self._no_sync(), self._autocast():
                prefix = self.scorer.share(self.model_wrapped, plan.prefix, passes.fused, prefix)
                if self.beta:
                    with torch.no_grad(), self._reference() as reference:
                        of_reference = self.scorer.share(reference, plan.prefix, None, of_reference)
        for child in plan.children:
            self._run_plan(child, passes, prefix, of_reference)
        for rows in plan.micro_batches:
            with contextlib.nullcontext() if rows is passes.last else self._no_sync():
                self._run_micro_batch(rows, passes, prefix, of_reference)
        if prefix and plan.prefix:
            with self._no_sync():
                prefix.backward()

    def _run_micro_batch(
        self, rows: MicroBatch, passes: _Passes, prefix: Prefix | None, of_reference: Prefix | None
    ) -> None:
        with self._autocast():
            scores = self._score(self.model_wrapped, rows, passes.fused, prefix)
            inputs = _loss_inputs(rows, scores)
            loss = self._loss(rows, inputs, passes.total_tokens, of_reference)
        if scores.aux_loss is not None:  # the micro-batches' mean, weighted by their tokens
            share = len(scores.logprobs) * self.ranks.size / passes.trained_tokens
            loss = loss + self.router_aux_loss_coef * share * scores.aux_loss
        self.accelerator.backward(loss)
        gap = (inputs.logprobs.detach() - inputs.sampler_logprobs).abs()[inputs.mask]
        passes.loss = passes.loss + loss.item()
        passes.top1 = passes.top1 + int(scores.is_top1.sum())
        passes.gaps += gap[~gap.isnan()].tolist()
        by_row = scores.logprobs.detach().split([len(row.trained) for row in rows])
        self._scored += [(row, logprobs) for row, logprobs in zip(rows, by_row, strict=True) if row.trained]

    def _score(self, model: Any, rows: MicroBatch, fused: FusedModel | None, prefix: Prefix | None) -> TokenScores:
        if any(row.trained for row in rows):
            return self.scorer(model, rows, fused, prefix)
        # A rank that has only padding must still reach every weight, or the others would wait for its gradient.
        logprobs, entropies, is_top1, _ = self.scorer(model, [TrainingSample([0, 0], [1])])
        return TokenScores(logprobs[:0], entropies[:0], is_top1[:0])

    def _update_kl(self) -> float:
        """How far the weights have moved the policy since `backward`: the mean for a token of a few of its rows."""
        count = min(_PROBE_ROWS, len(self._scored))
        probes = [self._scored[(2 * n + 1) * len(self._scored) // (2 * count)] for n in range(count)]
        old = [logprobs for _, logprobs in probes]
        new = self._logprobs([row for row, _ in probes])
        total = float(token_kl(torch.cat(old), torch.cat(new)).sum()) if probes else 0.0
        totals, counts = zip(*self.ranks.all_gather(lambda: (total, sum(map(len, old)))), strict=True)
        return sum(totals) / sum(counts)

    def _resizer(self, update: Update) -> Callable[[float], float]:
        def resize(share: float) -> float:
            update.resize(share)
            return self._update_kl()

        return resize

    @property
    def _budget(self) -> int:
        return self.recipe.train.token_budget(self._hardware.is_cuda, self._hardware.dtype.itemsize)

    def _fused(self) -> FusedModel | None:
        return (
            FusedModel(self.model, self._hardware.dtype, self._gradients, self.forward_record) if self._fuses else None
        )

    def _autocast(self) -> torch.autocast:
        return computing_in(self._hardware.dtype, self._hardware.device)

    def _no_sync(self) -> contextlib.AbstractContextManager[None]:
        return getattr(self.model_wrapped, "no_sync", contextlib.nullcontext)()

    def _loss(self, rows: MicroBatch, inputs: LossInputs, total_tokens: int, prefix: Prefix | None) -> torch.Tensor:
        """This micro-batch's share of the step's loss, times the number of ranks, as DDP and FSDP take their mean.

        `trl_config.py` has set TRL to the formula in docs/concepts.md. `prefix` is the reference model's.
        """
        mask = inputs.mask.long()
        share = self.ranks.size / total_tokens
        # π_old is the policy that sampled a token. For a fresh one that is this policy, so its ratio is 1.
        stale = (inputs.versions < self.version) & ~inputs.sampler_logprobs.isnan()
        for_trl = {  # TRL sees the trained tokens alone, as completions with no prompt
            **dict.fromkeys(("prompt_ids", "prompt_mask"), mask[:, :0]),
            **dict.fromkeys(("completion_ids", "completion_mask"), mask),
            "advantages": inputs.weights_of(LossKind.POLICY_GRADIENT),
            "old_per_token_logps": torch.where(stale & inputs.mask, inputs.sampler_logprobs, inputs.logprobs.detach()),
            "sampling_per_token_logps": inputs.sampler_logprobs,
            "num_items_in_batch": inputs.weights.new_tensor(total_tokens),
        }
        if self.beta:
            with torch.no_grad(), self._reference() as reference:
                scores = self._score(reference, rows, None, prefix)
            for_trl["ref_per_token_logps"] = _loss_inputs(rows, scores).logprobs
        # TRL's entropy bonus is a mean over the micro-batch, and has to become one over the step.
        self.entropy_coef = self.args.entropy_coef * int(mask.sum()) * share
        policy_gradient = self.compute_loss(inputs, for_trl)  # `inputs` goes in the model's place: see the next method
        return policy_gradient + sum(loss(inputs).sum() for loss in TOKEN_LOSSES) * share  # imitation's cross-entropy

    def _get_per_token_logps_and_entropies(self, inputs: LossInputs, *_: Any, **__: Any) -> tuple[Any, ...]:
        """TRL's loss asks here for the forward pass. It is done, and `_loss` has passed it in the model's place."""
        return inputs.logprobs, inputs.entropies, None

    @contextlib.contextmanager
    def _reference(self) -> Iterator[Any]:
        if self.ref_model is not None:
            yield self.ref_model
        else:
            with use_adapter(self.model, adapter_name="ref" if "ref" in self.model.peft_config else None):
                yield self.model_wrapped

    def _step_metrics(self, plans: list[Plan], padded: Plan, passes: _Passes) -> dict[str, float]:
        """From this rank's figures, and TRL's for each micro-batch, which are of all ranks already."""
        gaps = passes.gaps
        by_pass = [sum(len(row.trained) for row in rows) for rows in padded.all_micro_batches()]
        own = passes.loss, len(gaps), math.fsum(gaps), max(gaps, default=0.0), passes.top1, by_pass
        losses, counts, sums, largest, rights, by_rank = zip(*self.ranks.all_gather(lambda: own), strict=True)
        trained = list(map(sum, zip(*by_rank, strict=True)))
        metrics: dict[str, float] = {
            "loss": statistics.fmean(losses),
            "tokens_trained": sum(trained),
            "tokens_computed": sum(plan.tokens(self.scorer.uses_tree) for plan in plans),
            "micro_batches": len(trained),
            "clipped_share": 0.0,
            "fast_path": int(self.scorer.uses_tree),
        }
        if any(trained):
            metrics["mean_token_accuracy"] = sum(rights) / sum(trained)
            found = self._metrics.pop("train")
            metrics |= {ours: statistics.fmean(found[key], trained) for key, ours in _TRL_METRICS.items() if found[key]}
            self._metrics["train"] = type(found)(list)
        if any(counts):
            metrics |= {"logprob_gap": sum(sums) / sum(counts), "logprob_gap_max": max(largest)}
        if (gap := metrics.get("logprob_gap", 0.0)) > (limit := self.recipe.train.gap_limit):
            raise WorkError(
                f"The sampler's and the trainer's log-probabilities differ by {gap:.2f} a token, over the limit of "
                f"{limit:g} (`train.max_logprob_gap`). The sampler is probably not getting the new weights. "
                "Try `generation.engine: local` or `model.dtype: float32`."
            )
        self._finite(metrics["loss"], "loss")
        return metrics

    def _finite(self, value: float, what: str) -> float:
        if not math.isfinite(value):
            remedy = f"Lower `{self._pace.learning_rate_key}`, and use --resume."
            raise WorkError(f"The {what} is {value}, so nothing was saved from it. {remedy}")
        return value

    @contextlib.contextmanager
    def training(self, done: int, checkpoint: Path | None, sharded: bool) -> Iterator[None]:
        """What TRL's `train` does around its loop: wrap the model, make the optimizer, and open the trackers."""
        if self.scorer.recompute:
            enable = getattr(self.model, "activation_checkpointing_enable", self.model.gradient_checkpointing_enable)
            # The reentrant kind hides a shared prefix's keys from autograd.
            enable((self.args.gradient_checkpointing_kwargs or {}) | {"use_reentrant": False})
        align_special_tokens(self.model, self.processing_class)
        if sharded:
            shard(self.model, self._hardware.device.type, self.ranks.size)
        self.model_wrapped, self.optimizer = self.accelerator.prepare(self.model, self.create_optimizer())
        schedule = self.create_scheduler(self.last_step)
        if checkpoint:
            load_optimizer(self.optimizer, checkpoint / "optimizer.pt")
            schedule.load_state_dict(torch.load(checkpoint / "scheduler.pt", weights_only=True))
            if (change := self.args.learning_rate / schedule.base_lrs[0]) != 1:  # a resumed run may change it
                schedule.base_lrs = [self.args.learning_rate] * len(schedule.base_lrs)
                schedule._last_lr = [rate * change for rate in schedule._last_lr]
                for group in self.optimizer.param_groups:
                    group["lr"] *= change
        self.state.global_step = done
        self.state.max_steps = self.last_step
        self.callback_handler.on_train_begin(self.args, self.state, self.control)
        try:
            yield
        finally:
            self.callback_handler.on_train_end(self.args, self.state, self.control)

    def fit_schedule(self, last_step: int) -> None:
        """Stretch the learning rate's schedule to end there. Under a budget, the end is only known as it nears."""
        self.last_step = last_step
        self.lr_scheduler = None
        for group in self.optimizer.param_groups:
            group["initial_lr"] = self.args.learning_rate
        schedule = self.create_scheduler(last_step)
        done = self.state.global_step
        schedule.last_epoch = done
        schedule._last_lr = [self.args.learning_rate * at(done) for at in schedule.lr_lambdas]
        for group, rate in zip(self.optimizer.param_groups, schedule._last_lr, strict=True):
            group["lr"] = rate

    def log_to_trackers(self, metrics: dict[str, Any]) -> None:
        """Sends a step's metrics to whatever `report_to` names."""
        self.callback_handler.on_log(self.args, self.state, self.control, metrics)

    def load_weights(self, checkpoint: Path) -> None:
        """Before `training`, while the model is still whole."""
        self._load_from_checkpoint(str(checkpoint))

    def save(self, folder: Path | None, resumable: bool = True) -> None:
        """Every rank calls this, to gather any shards. Only the one with a folder writes."""
        save_model(self.model, folder)
        if resumable:
            save_optimizer(self.optimizer, folder and folder / "optimizer.pt")
        if folder:
            self.processing_class.save_pretrained(folder)
        if folder and resumable:
            torch.save(self.lr_scheduler.state_dict(), folder / "scheduler.pt")
            self.state.save_to_json(folder / "trainer_state.json")


def _loss_inputs(rows: MicroBatch, scores: TokenScores) -> LossInputs:
    """Lays the flat (tokens,) out as (rows, tokens). TRL would take a width of 1 for one value a row."""
    counts = torch.tensor([[len(row.trained)] for row in rows], device=scores.logprobs.device)
    mask = torch.arange(max(2, int(counts.max())), device=counts.device) < counts

    def padded(values: Any) -> torch.Tensor:
        values = torch.as_tensor(values, dtype=torch.float32, device=mask.device)
        return values.new_zeros(mask.shape).masked_scatter(mask, values)

    def column(name: str) -> torch.Tensor:
        return padded([value for row in rows for value in getattr(row, name)])

    current = padded(scores.logprobs), padded(scores.entropies)
    return LossInputs(mask, column("kinds"), column("weights"), *current, column("logprobs"), column("versions"))
