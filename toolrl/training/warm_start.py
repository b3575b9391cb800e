"""TRL's SFT trainer, on rows that toolrl has already rendered."""

import json
from dataclasses import asdict
from typing import Any

from datasets import Dataset
from transformers import PrinterCallback, TrainerCallback
from trl import SFTConfig, SFTTrainer

from toolrl.engines.hardware import Hardware, computing_in
from toolrl.engines.team import Team
from toolrl.errors import InputError
from toolrl.recipe.schema import Recipe
from toolrl.recipe.warm_start import WarmStart
from toolrl.rollout.setup import Setup
from toolrl.runs.events import Observer
from toolrl.runs.folder import RunFolder
from toolrl.tasks.rows import LeftOut
from toolrl.training.lessons import lesson_rows, logged_episodes, taught_episodes
from toolrl.training.rows import Row
from toolrl.training.shards import shard
from toolrl.training.sizing import Sizing
from toolrl.training.trl_configs import require_finite, trl_config

_NO_LOSS = -100
_TEACHER_ROWS = "teacher_rows.json"


def gather_lessons(setup: Setup, settings: WarmStart, run: RunFolder, observer: Observer) -> list[Row]:
    """A teacher's rows are saved, so that a resumed run doesn't pay for them twice."""
    left_out, saved = LeftOut(), run.path / _TEACHER_ROWS
    rows = lesson_rows(setup, logged_episodes(setup, settings, left_out), left_out)
    if settings.teacher is not None:
        if not saved.exists():
            taught = taught_episodes(setup, settings.teacher, observer)
            run.save_episodes("teacher-0", taught)
            run.write(_TEACHER_ROWS, json.dumps([asdict(row) for row in lesson_rows(setup, taught, left_out)]))
        rows += [Row(**each) for each in json.loads(saved.read_text(encoding="utf-8"))]
    if left_out:
        observer.warn(f"Warm start: {left_out}")
    if not rows:
        raise InputError("The warm start has nothing left to learn from.")
    return rows


def sft_config(recipe: Recipe, settings: WarmStart, hardware: Hardware, longest_row: int, folder: str | None) -> Any:
    fitting = max(1, Sizing.of(recipe, hardware.is_cuda).micro_batch_tokens // longest_row)
    at_once = max(size for size in range(1, min(fitting, settings.batch_size) + 1) if settings.batch_size % size == 0)
    ours = {
        "output_dir": folder,
        "num_train_epochs": settings.epochs,
        "learning_rate": settings.learning_rate or (5e-4 if recipe.model.lora else 1e-4),
        "per_device_train_batch_size": at_once,
        "gradient_accumulation_steps": settings.batch_size // at_once,
        "max_length": None,
        "dataset_kwargs": {"skip_prepare_dataset": True},
        "save_strategy": "no",
        "dataloader_pin_memory": False,
    }
    return trl_config(SFTConfig, ours, settings.trl, "warm_start.trl", recipe, hardware)


class _Reporter(TrainerCallback):
    def __init__(self, run: RunFolder, observer: Observer) -> None:
        self._run, self._observer = run, observer

    def on_train_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        self._observer.begin("Warm start", state.max_steps)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **others: Any) -> None:
        if "loss" in logs:
            require_finite(float(logs["loss"]), "loss", "warm_start.learning_rate")
            self._run.log({"kind": "warm_start", "step": 0, "update": state.global_step, **logs})
            self._observer.advance()


def train_on(
    rows: list[Row],
    model: Any,
    setup: Setup,
    hardware: Hardware,
    run: RunFolder,
    observer: Observer,
    sharded_over: Team | None,
) -> None:
    def labels(row: Row) -> list[int]:
        trained = set(row.trained)
        return [token if position in trained else _NO_LOSS for position, token in enumerate(row.ids)]

    class Trainer(SFTTrainer):
        def compute_loss(self, *arguments: Any, **keywords: Any) -> Any:
            with computing_in(hardware.dtype, hardware.device):
                return super().compute_loss(*arguments, **keywords)

    assert setup.recipe.warm_start is not None
    config = sft_config(
        setup.recipe, setup.recipe.warm_start, hardware, max(len(row.ids) for row in rows), str(run.path)
    )
    dataset = Dataset.from_dict({"input_ids": [row.ids for row in rows], "labels": [labels(row) for row in rows]})
    observer.note("Warm start", f"{len(rows):,} rows, with loss on {sum(len(row.trained) for row in rows):,} tokens")
    trainer = Trainer(model, config, train_dataset=dataset, processing_class=setup.chat.tokenizer)
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(_Reporter(run, observer))
    if sharded_over:
        shard(model, hardware, sharded_over)
    trainer.train()
    trainer.accelerator.free_memory()
