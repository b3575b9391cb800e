"""Long shared prompts: the warm start against TRL's `SFTTrainer`, and how memory grows with the context."""

import contextlib
import itertools
import json
import random
import statistics
import tempfile
import time
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.table import Table

from benchmarks.models import SNIPS_TOOLS
from benchmarks.trial import run_trial
from toolrl.display.text import make_console
from toolrl.runs.observer import Observer

_ROWS = 32


class _Enough(Exception):
    pass


class _Timer(Observer):
    def __init__(self, updates: int) -> None:
        self.lines: list[dict[str, Any]] = []
        self._updates = updates

    def warm_start_step(self, metrics: dict[str, Any]) -> None:
        self.lines.append(metrics)
        if len(self.lines) == self._updates:
            raise _Enough


def our_updates(recipe: str, updates: int) -> dict[str, Any]:
    from toolrl.evaluation.evaluate import Evaluation
    from toolrl.launch import launch
    from toolrl.recipe.load import load_recipe

    timer = _Timer(updates + 1)
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(_Enough):
        launch(load_recipe(recipe), Path(folder), False, timer, before=Evaluation(0, {}, {}))
    keys = {"seconds": "seconds/step", "tokens": "tokens_computed"}
    return {name: statistics.median(line[key] for line in timer.lines[1:]) for name, key in keys.items()}


def trl_updates(recipe: str, updates: int, micro_batch: int) -> dict[str, Any]:
    """The same token ids and loss mask. Only its first micro-batch warms up, as an update takes minutes."""
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, TrainerCallback
    from trl import SFTConfig, SFTTrainer

    from benchmarks.trl_settings import fastest
    from toolrl.modeling.hardware import Hardware
    from toolrl.recipe.load import load_recipe
    from toolrl.rollout.context import open_context
    from toolrl.tasks.records import LeftOut
    from toolrl.training.sft_data import logged_episodes, tokenized_rows

    loaded, marks = load_recipe(recipe), []

    class Timer(TrainerCallback):
        def on_substep_end(self, *arguments: Any, **keywords: Any) -> None:
            marks.append(time.perf_counter())

        on_step_end = on_substep_end

    assert loaded.warm_start
    with open_context(loaded) as context, tempfile.TemporaryDirectory() as folder:
        episodes = logged_episodes(context, loaded.warm_start, LeftOut())[: _ROWS * updates]
        rows = tokenized_rows(context, episodes, LeftOut())
        data = [
            {"input_ids": r.ids, "completion_mask": [int(n >= r.trained[0]) for n in range(len(r.ids))]} for r in rows
        ]
        config = SFTConfig(
            folder,
            max_steps=updates,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=_ROWS // micro_batch,
            completion_only_loss=True,
            max_length=None,
            bf16=False,
            **fastest(SFTConfig),
        )
        model = AutoModelForCausalLM.from_pretrained(context.source.base, dtype=Hardware.detect().dtype)
        SFTTrainer(
            model, config, None, Dataset.from_list(data), None, context.chat.tokenizer, callbacks=[Timer()]
        ).train()
    seconds = (marks[-1] - marks[0]) / (len(marks) - 1) * (_ROWS // micro_batch)
    return {"seconds": seconds, "tokens": sum(len(row.ids) for row in rows) / updates}


def warm_start(
    snips: Annotated[Path, typer.Argument(help="The folder of SNIPS's splits.")],
    model: Annotated[str, typer.Option()] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    updates: Annotated[int, typer.Option(min=1, help="Timed updates of TRL's. toolrl makes three times as many.")] = 1,
    micro_batches: Annotated[list[int], typer.Option("--micro-batch", help="TRL's. The fastest counts.")] = [1, 4],  # noqa: B006
    as_json: Annotated[bool, typer.Option("--json")] = False,
) -> None:
    """Time the warm start and stock SFTTrainer in turn, on SNIPS with the full prompt, at 32 rows an update."""
    with tempfile.TemporaryDirectory() as scratch:
        recipe, options = Path(scratch, "recipe.yaml"), {"folder": str(snips.absolute()), "split": "train"}
        tasks = {"generator": f"{SNIPS_TOOLS.with_name('convert_snips.py')}:tasks", "options": options}
        env = {"tasks": tasks | {"count": 8 * _ROWS * updates, "calls": "calls"}, "tools": [str(SNIPS_TOOLS)]}
        sections = {"warm_start": {"batch_size": _ROWS}, "train": {"audit": False, "guidance": False}}
        recipe.write_text(json.dumps({"model": model, "env": env, **sections}))
        sides = {"toolrl": run_trial("long_prompts:our_updates", recipe=str(recipe), updates=3 * updates)}
        for size in micro_batches:
            found = run_trial("long_prompts:trl_updates", recipe=str(recipe), updates=updates, micro_batch=size)
            sides[f"TRL, micro-batch {size}"] = found
    ours, *theirs = (side["seconds"] for side in sides.values())
    table = Table("", "Rows a second", "Tokens an update", "Peak GB", caption=f"{min(theirs) / ours:.1f} times as fast")
    for name, side in sides.items():
        table.add_row(name, f"{_ROWS / side['seconds']:.2f}", f"{side['tokens']:,.0f}", f"{side['peak_gb']:.1f}")
    make_console(as_json).print(table)
    if as_json:
        print(json.dumps({"ratio": min(theirs) / ours, **sides}))


def one_backward(prompt: int, layers: int) -> dict[str, Any]:
    """32 episodes of 100 tokens after one prompt. Counts the tensors alive, as the allocator keeps what is freed."""
    import torch
    from torch.profiler import ProfilerActivity, profile

    from toolrl.algorithms.losses import LossKind
    from toolrl.distributed.process_group import ProcessGroup
    from toolrl.modeling.hardware import Hardware
    from toolrl.modeling.loading import load_model
    from toolrl.modeling.random_model import save_random_model
    from toolrl.modeling.source import ModelSource
    from toolrl.recipe.schema import Recipe
    from toolrl.training.batch import TrainingBatch, TrainingSample
    from toolrl.training.learner import Learner
    from toolrl.training.trl_config import rl_config

    rng, hardware = random.Random(0), Hardware.detect("float32", "cpu")
    shared, trained = rng.choices(range(500), k=prompt), list(range(prompt, prompt + 100))
    signal = [1.0] * 100, [float("nan")] * 100, [LossKind.IMITATION] * 100, [0] * 100
    rows = [TrainingSample(shared + rng.choices(range(500), k=100), trained, *signal) for _ in range(_ROWS)]
    with tempfile.TemporaryDirectory() as folder:
        # With a small vocabulary, so that the logits don't hide what grows.
        source = ModelSource.find(save_random_model(Path(folder), "135m", [], num_hidden_layers=layers, vocab_size=512))
        recipe = Recipe.model_validate({"model": "any", "env": {"tasks": {"generator": "seeds"}}})
        model, config = load_model(source, hardware.device, torch.float32), rl_config(recipe, hardware, Path(folder))
        learner = Learner(model, source.tokenizer, config, recipe, hardware, ProcessGroup())
        learner.backward(TrainingBatch([TrainingSample([1, 2], [1], *(each[:1] for each in signal))], 1))  # type: ignore[arg-type]
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as found:
            metrics = learner.backward(TrainingBatch(rows, 100 * _ROWS))
    events = sorted(
        (e for e in found.profiler.kineto_results.events() if e.name() == "[memory]"), key=lambda e: e.start_ns()
    )
    return {"tokens": metrics["tokens_computed"], "mb": max(itertools.accumulate(e.nbytes() for e in events)) / 1e6}


def context(
    prompts: Annotated[list[int], typer.Option("--prompt", help="Its tokens.")] = [750, 3000, 12000],  # noqa: B006
    layers: Annotated[int, typer.Option(min=1, help="Of the 135M model's width.")] = 4,
    as_json: Annotated[bool, typer.Option("--json")] = False,
) -> None:
    """Measure a backward pass's memory, above the model and optimizer, as the shared prompt grows."""
    results = {size: run_trial("long_prompts:one_backward", prompt=size, layers=layers) for size in prompts}
    table = Table("Prompt", "Tokens computed", "Peak MB")
    for size, found in results.items():
        table.add_row(f"{size:,}", f"{found['tokens']:,}", f"{found['mb']:,.0f}")
    make_console(as_json).print(table)
    if as_json:
        print(json.dumps(results))
