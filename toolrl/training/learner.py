"""One update: TRL's `GRPOTrainer` lends its loss, optimizer, DDP wrapping and trackers, and toolrl drives them.

Every use of the trainer's private methods is in this file, and `tests/training/test_learner.py` holds TRL to them.
"""

import contextlib
import copy
import itertools
import math
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import PrinterCallback
from transformers.trainer_utils import align_special_tokens
from trl import GRPOConfig, GRPOTrainer
from trl.trainer.utils import use_adapter

from toolrl.algorithms.losses import TOKEN_LOSSES, LossInputs, LossKind
from toolrl.distributed.fsdp import full_tensor, load_optimizer, save_model, save_optimizer, shard
from toolrl.distributed.process_group import ProcessGroup
from toolrl.errors import WorkError
from toolrl.modeling.fused import FusedModel, can_fuse
from toolrl.modeling.hardware import Hardware, computing_in
from toolrl.modeling.logprobs import TokenScorer, TokenScores
from toolrl.modeling.tree_attention import why_not_tree
from toolrl.recipe.schema import Recipe
from toolrl.runtime.seeds import seed_of
from toolrl.training.batch import TrainingBatch, TrainingSample, computed_tokens, pad_evenly, split_across_ranks

_TRL_METRICS = {
    "entropy": "entropy",
    "kl": "kl",
    "sampling/frac_modified_importance_sampling_ratio": "truncated_share",
    **dict.fromkeys(("clip_ratio/region_mean", "cispo_clip_ratio"), "clipped_share"),
}


class Learner(GRPOTrainer):
    """Holds the model and its optimizer, and makes one update from each batch. TRL's own loop is never run."""

    entropy_coef: float
    aux_loss_enabled: bool
    learning_rate_key = "train.learning_rate"
    """The setting to blame for a NaN."""

    def __init__(
        self, model: Any, tokenizer: Any, config: GRPOConfig, recipe: Recipe, hardware: Hardware, ranks: ProcessGroup
    ) -> None:
        # TRL would load the KL's reference by name, without the revision or an adapter that was merged in.
        beta = config.beta
        reference = copy.deepcopy(model).requires_grad_(False) if beta and not hasattr(model, "peft_config") else None
        config.beta = beta if reference is None else 0.0
        unused = {"reward_funcs": lambda **batch: [], "train_dataset": Dataset.from_dict({"prompt": [""]})}
        super().__init__(model, args=config, processing_class=tokenizer, **unused)
        self.ref_model, self.beta, config.beta = reference and reference.eval(), beta, beta
        self.remove_callback(PrinterCallback)
        self.use_vllm = True  # only now, so that TRL corrects for the sampler without starting one
        self.current_gradient_accumulation_steps = 1
        self.recipe, self.ranks, self._hardware = recipe, ranks, hardware
        self.version, self.last_step = 0, config.max_steps
        """`version` counts the updates that the weights have had."""
        self.is_regularized = bool(beta or self.entropy_coef)
        recompute, uses_tree = recipe.train.recomputes(hardware.is_cuda), not why_not_tree(model.config)
        self.scorer = TokenScorer(config.temperature, uses_tree, bool(self.entropy_coef), recompute)
        self.scorer.with_aux_loss, self.aux_loss_enabled = self.aux_loss_enabled, False  # TRL adds it for each pass
        for each in filter(None, (model, reference)):
            self.scorer.attach(each)
        self._gradients: dict[torch.Tensor, torch.Tensor] = {}

    def step(self, batch: TrainingBatch) -> dict[str, float]:
        """An empty batch leaves every gradient None, so that the optimizer moves nothing."""
        started = time.perf_counter()
        torch.manual_seed(seed_of(self.args.seed, self.state.global_step))  # so a checkpoint needs no random state
        metrics = self.backward(batch)
        middle = time.perf_counter()
        norm = self.accelerator.clip_grad_norm_(self.model.parameters(), self.args.max_grad_norm or math.inf)
        metrics["grad_norm"] = self._finite(float(full_tensor(norm)), "gradient")
        metrics["learning_rate"] = self.lr_scheduler.get_last_lr()[0]
        self.optimizer.step()
        self.lr_scheduler.step()
        self.model.zero_grad()
        self.version += bool(batch.samples)
        self.state.global_step += 1
        return metrics | {"seconds/backward": middle - started, "seconds/optimizer": time.perf_counter() - middle}

    def backward(self, batch: TrainingBatch) -> dict[str, float]:
        """Add up the batch's gradient, one micro-batch at a time. Returns its metrics."""
        model, scorer = self.model_wrapped.train(), self.scorer
        budget = self.recipe.train.token_budget(self._hardware.is_cuda)
        by_rank = split_across_ranks(batch.samples, self.ranks.size, budget, scorer.uses_tree)
        micro_batches = pad_evenly(by_rank, self.ranks.rank)
        # A faster copy of the model's layers for a CPU. DDP and FSDP would not see the gradients that it writes.
        fuses = batch.samples and self.ranks.size == 1 and scorer.uses_tree and not scorer.recompute and can_fuse(model)
        fused = FusedModel(self.model, self._hardware.dtype, self._gradients) if fuses else None
        total, gaps, right = 0.0, [], 0
        for rows in micro_batches:
            is_last = rows is micro_batches[-1]
            with contextlib.nullcontext() if is_last or not hasattr(model, "no_sync") else model.no_sync():
                with computing_in(self._hardware.dtype, self._hardware.device):
                    scores = self._score(model, rows, fused)
                    inputs = _loss_inputs(rows, scores)
                    loss = self._loss(rows, inputs, batch.total_tokens)
                if scores.aux_loss is not None:  # the micro-batches' mean, weighted by their tokens
                    share = len(scores.logprobs) * self.ranks.size / sum(len(row.trained) for row in batch.samples)
                    loss = loss + self.router_aux_loss_coef * share * scores.aux_loss
                self.accelerator.backward(loss)
            gap = (inputs.logprobs.detach() - inputs.sampler_logprobs).abs()[inputs.mask]
            total, right = total + loss.item(), right + int(scores.is_top1.sum())
            gaps += gap[~gap.isnan()].tolist()
        return self._step_metrics(by_rank, total, gaps, right)

    def _score(self, model: Any, rows: list[TrainingSample], fused: FusedModel | None = None) -> TokenScores:
        if any(row.trained for row in rows):
            return self.scorer(model, rows, fused)
        # A rank that has only padding must still reach every weight, or the others would wait for its gradient.
        logprobs, entropies, is_top1, _ = self.scorer(model, [TrainingSample([0, 0], [1])])
        return TokenScores(logprobs[:0], entropies[:0], is_top1[:0])

    def _loss(self, rows: list[TrainingSample], inputs: LossInputs, total_tokens: int) -> torch.Tensor:
        """This micro-batch's share of the step's loss, times the number of ranks, as DDP and FSDP take their mean.

        TRL is set to its `dapo` loss with token-level truncated importance sampling: the formula in docs/concepts.md.
        """
        mask, share = inputs.mask.long(), self.ranks.size / total_tokens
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
                for_trl["ref_per_token_logps"] = _loss_inputs(rows, self._score(reference, rows)).logprobs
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

    def _step_metrics(
        self, by_rank: list[list[list[TrainingSample]]], loss: float, gaps: list[float], right: int
    ) -> dict[str, float]:
        """From this rank's figures, and TRL's for each micro-batch, which are of all ranks already."""
        own = loss, len(gaps), math.fsum(gaps), max(gaps, default=0.0), right
        losses, counts, sums, largest, rights = zip(*self.ranks.all_gather(lambda: own), strict=True)
        passes = itertools.zip_longest(*by_rank, fillvalue=[])
        trained = [sum(len(row.trained) for rows in each for row in rows) for each in passes]
        metrics: dict[str, float] = {
            "loss": statistics.fmean(losses),
            "tokens_trained": sum(trained),
            "tokens_computed": sum(computed_tokens(rows, self.scorer.uses_tree) for own in by_rank for rows in own),
            "micro_batches": len(trained),
            "clipped_share": 0.0,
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
            remedy = f"Lower `{self.learning_rate_key}`, and use --resume."
            raise WorkError(f"The {what} is {value}, so nothing was saved from it. {remedy}")
        return value

    @contextlib.contextmanager
    def training(self, done: int, checkpoint: Path | None, sharded: bool) -> Iterator[None]:
        """What TRL's `train` does around its loop: wrap the model, make the optimizer, and open the trackers."""
        if self.scorer.recompute:
            enable = getattr(self.model, "activation_checkpointing_enable", self.model.gradient_checkpointing_enable)
            enable(self.args.gradient_checkpointing_kwargs)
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
        self.state.global_step, self.state.max_steps = done, self.last_step
        self.callback_handler.on_train_begin(self.args, self.state, self.control)
        try:
            yield
        finally:
            self.callback_handler.on_train_end(self.args, self.state, self.control)

    def log_to_trackers(self, metrics: dict[str, Any]) -> None:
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


def _loss_inputs(rows: list[TrainingSample], scores: TokenScores) -> LossInputs:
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
