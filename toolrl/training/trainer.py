"""TRL's GRPO trainer and loss, fed with toolrl's rows. Every use of TRL's private methods is in this file."""

import contextlib
import copy
import itertools
import math
import statistics
import time
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

import torch
from datasets import Dataset
from torch.utils.data import DataLoader
from transformers import PrinterCallback
from trl import GRPOConfig, GRPOTrainer
from trl.trainer.utils import add_fused_lm_head, use_adapter

from toolrl.engines.fused import can_fuse
from toolrl.engines.hardware import Hardware, computing_in
from toolrl.engines.team import Team
from toolrl.engines.tree_attention import why_not_tree
from toolrl.engines.whole import save_whole, whole
from toolrl.errors import WorkError
from toolrl.recipe.schema import Recipe
from toolrl.training.rows import Batch, Row, computed_tokens
from toolrl.training.shards import load_optimizer, save_optimizer, shard
from toolrl.training.sharing import pad_evenly, share_rows
from toolrl.training.sizing import Sizing
from toolrl.training.tree_pass import Fused, Targets, add_tree_head, trie_inputs
from toolrl.training.trl_configs import require_finite

_Places = tuple[list[int], list[int]]
_MEANS = {"entropy": "entropy", "kl": "kl", "sampling/frac_modified_importance_sampling_ratio": "truncated_share"}


class Course(Protocol):
    """What the trainer asks of a run."""

    @property
    def stop_wanted(self) -> bool: ...

    def is_best(self, step: int) -> bool: ...

    def collect(self, step: int, skip_zero: bool) -> Batch: ...

    def finish(self, step: int, metrics: dict[str, Any]) -> dict[str, Any]:
        """Returns what the trackers should get."""

    def checkpoint(self, step: int) -> AbstractContextManager[Path | None]: ...


class Trainer(GRPOTrainer):
    entropy_coef: float
    temperature: float

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        config: GRPOConfig,
        recipe: Recipe,
        hardware: Hardware,
        course: Course,
        team: Team,
    ) -> None:
        # TRL would load the reference by name, without the revision or an adapter that was merged in.
        beta = config.beta
        reference = copy.deepcopy(model).requires_grad_(False) if beta and not hasattr(model, "peft_config") else None
        config.beta = beta if reference is None else 0.0
        super().__init__(
            model,
            reward_funcs=_scored_elsewhere,
            args=config,
            train_dataset=Dataset.from_dict({"prompt": [""]}),
            processing_class=tokenizer,
        )
        if reference is not None:
            add_fused_lm_head(reference.eval(), temperature=self.temperature)
            self.ref_model, self.beta, config.beta = reference, beta, beta
        self.remove_callback(PrinterCallback)
        self.use_vllm = True  # only now, so that TRL corrects for the sampler without starting one
        self.shares_prefixes = why_not_tree(model.config) is None
        if self.shares_prefixes:
            self.aux_loss_enabled = False
            for each in filter(None, (self.model, self.ref_model)):
                add_tree_head(each.get_base_model() if hasattr(each, "peft_config") else each)
        self._recipe, self._hardware, self._course, self._team = recipe, hardware, course, team
        self._sizing = Sizing.of(recipe, hardware.is_cuda)
        self._rows: list[Row] = []
        self._fused: Fused | None = None
        self._gradients: dict[torch.Tensor, torch.Tensor] = {}
        self._gaps: list[float] = []
        self.measured: dict[str, Any] = {}
        self._backward_ended = 0.0

    def run(self, resumed: Path | None, has_steps_left: bool, sharded: bool) -> None:
        if resumed:
            super()._load_from_checkpoint(str(resumed))
        if has_steps_left:
            if sharded:
                shard(self.model, self._hardware, self._team)
            self.train(resume_from_checkpoint=resumed and str(resumed))

    def _load_from_checkpoint(self, *arguments: Any, **keywords: Any) -> None:
        """`run` has done so, while the model was still whole."""

    def get_train_dataloader(self) -> DataLoader[Any]:
        """One empty item a step. The tasks come from the course."""
        return DataLoader([{}] * self.args.max_steps, batch_size=None)  # type: ignore[arg-type]

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        batch = self._course.collect(self.state.global_step + 1, not (self.beta or self._entropy_bonus_enabled))
        started = time.perf_counter()
        loss = self.backward(model, batch)
        self._backward_ended = time.perf_counter()
        self.measured["seconds/backward"] = self._backward_ended - started
        return loss

    def backward(self, model: Any, batch: Batch) -> torch.Tensor:
        """Add up a step's gradient. With no rows every gradient stays None, and the optimizer moves nothing."""
        model.train()
        self.current_gradient_accumulation_steps = 1
        shares = share_rows(batch.rows, self._team.size, self._sizing.micro_batch_tokens, self.shares_prefixes)
        parts, total = pad_evenly(shares, self._team.rank), torch.zeros((), device=self.args.device)
        # The fused layers write gradients past autograd, where DDP and FSDP would not see them.
        fuses = self._team.size == 1 and self.shares_prefixes and not self._sizing.gradient_checkpointing
        if parts and fuses and can_fuse(self.model):
            self._fused = Fused.of(self.model, self._hardware.dtype, self._gradients)
        coefficient, self._gaps = self.entropy_coef, []
        for rows in parts:
            # TRL's entropy bonus is a mean over the micro-batch, and has to become one over the step.
            share = sum(len(row.trained) for row in rows) / batch.sampled_tokens
            self.entropy_coef = coefficient * share * self._team.size
            waits = rows is not parts[-1] and hasattr(model, "no_sync")
            with model.no_sync() if waits else contextlib.nullcontext():
                with computing_in(self._hardware.dtype, self._hardware.device):
                    loss = self._compute_loss(model, self._inputs(model, rows, batch.sampled_tokens))
                self.accelerator.backward(loss)
            total += loss.detach()
        self.entropy_coef, self._fused = coefficient, None
        self.measured = self._summary(shares)
        self._check(sum(self._team.each(total.item)))
        return total

    def _inputs(self, model: Any, rows: list[Row], sampled_tokens: int) -> dict[str, torch.Tensor]:
        """TRL's padded layout, in which the first token is the prompt and `tool_mask` marks the trained ones."""
        width, device = max(len(row.ids) for row in rows), self.args.device
        ids = torch.tensor([row.ids + [0] * (width - len(row.ids)) for row in rows], device=device)
        present = torch.arange(width, device=device) < torch.tensor([[len(row.ids)] for row in rows], device=device)
        places = _trained_places(rows)

        def spread(values: list[float]) -> torch.Tensor:
            spread = torch.zeros(len(rows), width - 1, device=device)
            spread[places] = torch.tensor(values, dtype=spread.dtype, device=device)
            return spread

        self._rows = rows
        inputs = {
            "prompt_ids": ids[:, :1],
            "prompt_mask": present[:, :1].long(),
            "completion_ids": ids[:, 1:],
            "completion_mask": present[:, 1:].long(),
            "tool_mask": spread([1.0] * len(places[0])).long(),
            "advantages": spread([value for row in rows for value in row.advantages]),
            "sampling_per_token_logps": spread([value for row in rows for value in row.logprobs]),
            "num_items_in_batch": torch.tensor(float(sampled_tokens), device=device),
        }
        if self.beta:
            with torch.no_grad(), self._reference(model) as reference:
                found = self._get_per_token_logps_and_entropies(reference, ids, present.long(), width - 1)
            inputs["ref_per_token_logps"] = found[0]
        return inputs

    @contextlib.contextmanager
    def _reference(self, model: Any) -> Any:
        if self.ref_model is not None:
            yield self.ref_model
        else:
            with use_adapter(self.model, adapter_name="ref" if "ref" in self.model.peft_config else None):
                yield model

    def _get_per_token_logps_and_entropies(
        self, model: Any, input_ids: torch.Tensor, attention_mask: torch.Tensor, logits_to_keep: int, **options: Any
    ) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
        places = _trained_places(self._rows)
        if self.shares_prefixes:
            found = (*self._tree_pass(model, places, (len(input_ids), logits_to_keep)), None)
        else:
            found = super()._get_per_token_logps_and_entropies(
                model, input_ids, attention_mask, logits_to_keep, **options
            )
        if torch.is_grad_enabled():
            sampled = torch.tensor([value for row in self._rows for value in row.logprobs])
            gaps = (found[0].detach()[places].cpu() - sampled).abs()
            self._gaps += gaps[~sampled.isnan()].tolist()
        return found

    def _tree_pass(self, model: Any, places: _Places, shape: tuple[int, int]) -> tuple[torch.Tensor, torch.Tensor]:
        rows = self._rows
        if not places[0]:  # only padding, which must still reach every weight. TRL's mask takes it out again.
            rows, places = [Row([0, 0], [1])], ([0], [0])
        inputs, nodes = trie_inputs(rows, self.args.device)
        tokens = [row.ids[position] for row in rows for position in row.trained]
        fused = None if model is self.ref_model else self._fused
        recompute = self._sizing.gradient_checkpointing
        targets = Targets(nodes, tokens, self.temperature, self._entropy_bonus_enabled, recompute, fused)
        found = model(**inputs, targets=targets)
        logprobs, entropies = (each.new_zeros(shape) for each in found)
        logprobs[places], entropies[places] = found
        return logprobs, entropies

    def _summary(self, shares: list[list[list[Row]]]) -> dict[str, Any]:
        """TRL's figures for each pass, which are of all processes, weighted into the step's."""
        found, passes = self._metrics["train"], itertools.zip_longest(*shares, fillvalue=[])
        trained = [sum(len(row.trained) for rows in each for row in rows) for each in passes]
        summary: dict[str, Any] = {
            "tokens_trained": sum(trained),
            "tokens_computed": sum(computed_tokens(rows, self.shares_prefixes) for share in shares for rows in share),
            "micro_batches": len(trained),
        }
        for theirs, ours in _MEANS.items():
            if found[theirs] and any(trained):
                summary[ours] = statistics.fmean(found[theirs], trained)
        found.clear()
        own = len(self._gaps), math.fsum(self._gaps), max(self._gaps, default=0.0)
        counts, sums, largest = zip(*self._team.each(lambda: own), strict=True)
        if any(counts):
            summary |= {"logprob_gap": sum(sums) / sum(counts), "logprob_gap_max": max(largest)}
        return summary

    def _check(self, loss: float) -> None:
        gap, limit = self.measured.get("logprob_gap", 0.0), self._recipe.train.gap_limit
        if gap > limit:
            raise WorkError(
                f"The sampler's and the trainer's log-probabilities differ by {gap:.2f} a token, over the limit of "
                f"{limit:g} (`train.max_logprob_gap`). The sampler is probably not getting the new weights. "
                "Try `generation.engine: local` or `model.dtype: float32`."
            )
        require_finite(loss, "loss")

    def _clip_grad_norm(self, model: Any) -> Any:
        norm = super()._clip_grad_norm(model)
        norm = whole(norm)
        require_finite(float(norm), "gradient")
        return norm

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            metrics = logs | self.measured | {"seconds/optimizer": time.perf_counter() - self._backward_ended}
            super().log(self._course.finish(self.state.global_step, metrics), start_time)
            self.state.log_history.clear()  # metrics.jsonl has it
            self.control.should_save |= self._course.is_best(self.state.global_step)
            if self._course.stop_wanted:
                self.control.should_save = self.control.should_training_stop = True

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """A checkpoint would also bring back the settings that a resumed run may change."""
        self.state.save_steps, schedule = self.args.save_steps, self.lr_scheduler
        if checkpoint is None:
            return
        load_optimizer(self.optimizer, Path(checkpoint) / "optimizer.pt")
        schedule.load_state_dict(torch.load(Path(checkpoint) / "scheduler.pt", weights_only=True))
        if (change := self.args.learning_rate / schedule.base_lrs[0]) != 1:
            schedule.base_lrs = [self.args.learning_rate] * len(schedule.base_lrs)
            schedule._last_lr = [rate * change for rate in schedule._last_lr]
            for group in self.optimizer.param_groups:
                group["lr"] *= change

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        with self._course.checkpoint(self.state.global_step) as folder:
            save_whole(self.model, folder)
            save_optimizer(self.optimizer, folder and folder / "optimizer.pt")
            if folder is not None:
                self.processing_class.save_pretrained(folder)
                torch.save(self.lr_scheduler.state_dict(), folder / "scheduler.pt")
                self._save_rng_state(str(folder))
                self.state.save_to_json(folder / "trainer_state.json")
        self._team.wait()


def _trained_places(rows: list[Row]) -> _Places:
    return [n for n, row in enumerate(rows) for _ in row.trained], [p - 1 for row in rows for p in row.trained]


def _scored_elsewhere(**batch: Any) -> list[float]:
    raise AssertionError("TRL insists on a reward function, but episodes reach it already scored")
