"""An epoch over whole dialogues: the warm start against TRL's `SFTTrainer`."""

import json
import tempfile
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from benchmarks.trial import run_trial
from toolrl.recipe.shipped import CONFIGS


def our_epoch(recipe: str) -> dict[str, Any]:
    from toolrl.evaluation.evaluate import Evaluation
    from toolrl.launch import launch
    from toolrl.recipe.load import load_recipe
    from toolrl.runs.folder import RunFolder
    from toolrl.runs.observer import Observer

    with tempfile.TemporaryDirectory() as folder:
        launch(load_recipe(recipe), Path(folder), False, Observer(), before=Evaluation(0, {}, {}))
        lines = RunFolder(Path(folder)).metrics("warm_start")
    seconds = sum(line["seconds/step"] for line in lines)
    return {"seconds": seconds, "tokens": sum(line["tokens_computed"] for line in lines), "updates": len(lines)}


def trl_epoch(recipe: str, updates: int, padded: bool) -> dict[str, Any]:
    """The same token ids and loss mask, and as many updates. Unless `padded`, a pass has one dialogue."""
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, TrainerCallback
    from trl import SFTConfig, SFTTrainer

    from benchmarks.trl_settings import fastest
    from toolrl.modeling.hardware import Hardware
    from toolrl.recipe.load import load_recipe
    from toolrl.rollout.context import open_context
    from toolrl.tasks.records import LeftOut
    from toolrl.training.sft_data import logged_episodes, tokenized_rows

    marks = []

    class Timer(TrainerCallback):
        def on_epoch_begin(self, *arguments: Any, **keywords: Any) -> None:
            marks.append(time.perf_counter())

        on_epoch_end = on_epoch_begin

    loaded = load_recipe(recipe)
    assert loaded.warm_start
    with open_context(loaded) as context, tempfile.TemporaryDirectory() as folder:
        rows = tokenized_rows(context, logged_episodes(context, loaded.warm_start, LeftOut()), LeftOut())
        masks = [[int(n in trained) for n in range(len(row.ids))] for row in rows for trained in [set(row.trained)]]
        data = Dataset.from_dict({"input_ids": [row.ids for row in rows], "completion_mask": masks})
        hardware = Hardware.detect()
        together = -(-len(rows) // updates)
        settings: dict[str, Any] = {"num_train_epochs": 1, "completion_only_loss": True, "max_length": None}
        settings |= fastest(SFTConfig) | {"bf16": False}
        settings |= {"per_device_train_batch_size" if padded else "gradient_accumulation_steps": together}
        config = SFTConfig(folder, **{"per_device_train_batch_size": 1} | settings)
        model = AutoModelForCausalLM.from_pretrained(context.source.base, dtype=hardware.dtype)
        SFTTrainer(model, config, None, data, None, context.chat.tokenizer, callbacks=[Timer()]).train()
    return {"seconds": marks[-1] - marks[0], "tokens": sum(len(row.ids) for row in rows)}


def dialogues(
    folder: Annotated[Path, typer.Argument(help="Schema-Guided Dialogue, as `convert_sgd.py` reads it.")],
    count: Annotated[int, typer.Option(min=3, help="Dialogues of Services_1, of which a tenth is held out.")] = 178,
    model: Annotated[str, typer.Option()] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    as_json: Annotated[bool, typer.Option("--json")] = False,
) -> None:
    """Time an epoch of the warm start, and of stock SFTTrainer on whole dialogues, padded and not."""
    with tempfile.TemporaryDirectory() as scratch:
        tasks = {"generator": f"{CONFIGS / 'convert_sgd.py'}:logs", "conversations": "messages", "count": count}
        env = {"tasks": tasks | {"options": {"folder": str(folder.absolute()), "split": "train"}}}
        sections = {"warm_start": {"epochs": 1}, "train": {"steps": 0, "audit": False}}
        sections |= {"eval": {"tasks": 1, "set_aside": False}}
        recipe = Path(scratch, "recipe.yaml")
        recipe.write_text(json.dumps({"model": model, "env": env | {"tool_prompt": "compact"}, **sections}))
        ours = run_trial("dialogues:our_epoch", recipe=str(recipe))
        sides = {"toolrl": ours}
        for name, padded in (("TRL, a dialogue a pass", False), ("TRL, padded", True)):
            sides[name] = run_trial("dialogues:trl_epoch", recipe=str(recipe), updates=ours["updates"], padded=padded)
    ratio = min(side["seconds"] for side in sides.values() if side is not ours) / ours["seconds"]
    lines = [f"{name}: {side['seconds']:.1f} s for {side['tokens']:,} tokens" for name, side in sides.items()]
    print(json.dumps({"ratio": ratio, **sides}) if as_json else "\n".join([*lines, f"{ratio:.2f} times as fast"]))
