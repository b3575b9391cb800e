"""What toolrl and stock TRL learn of WikiSQL in the same minutes, from the same start."""

import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from benchmarks.trial import run_trial

_RECIPE = "wikisql"
_RATES = (1e-5, 3e-5, 1e-4)
_MICRO_BATCH = 8
_MOST_STEPS = 2000


def train_ours(overrides: list[str], out: str) -> dict[str, Any]:
    from toolrl.evaluation.evaluate import Evaluation
    from toolrl.launch import launch
    from toolrl.recipe.load import load_recipe
    from toolrl.runs.folder import RunFolder
    from toolrl.runs.observer import Observer

    launch(load_recipe(_RECIPE, [*overrides, "eval.tasks=1"]), Path(out), False, Observer(), Evaluation(0, {}, {}))
    run = RunFolder(Path(out))
    return {"tasks": sum(line["groups"] + line["searched_tasks"] for line in run.metrics("train"))}


def train_trl(overrides: list[str], out: str, minutes: float, rate: float) -> dict[str, Any]:
    """An episode is one call, so TRL gets the rendered prompt and needs no tool loop. toolrl's world scores it."""
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    from toolrl.modeling.hardware import Hardware
    from toolrl.recipe.load import load_recipe
    from toolrl.rollout.context import open_context
    from toolrl.rollout.script import ScriptLine, play_script
    from toolrl.rollout.task_sampler import TaskSampler

    class Clock(TrainerCallback):
        def on_train_begin(self, *arguments: Any, **keywords: Any) -> None:
            self.end = time.monotonic() + 60 * minutes

        def on_step_end(self, settings: Any, state: Any, control: Any, **keywords: Any) -> None:
            control.should_training_stop |= time.monotonic() > self.end

    recipe = load_recipe(_RECIPE, overrides)
    train = recipe.train
    with open_context(recipe) as context, tempfile.TemporaryDirectory() as scratch:
        (env,) = context.envs
        chat = context.chat
        schedule = TaskSampler(context.envs, train.seed)
        tasks = [schedule.take()[1] for _ in range(_MOST_STEPS * train.tasks_per_step)]
        rows = [{"prompt": chat.decode(context.prompt_ids(env, task)), "task": n} for n, task in enumerate(tasks)]
        if chat.tokenizer(rows[0]["prompt"])["input_ids"] != context.prompt_ids(env, tasks[0]):
            raise AssertionError("TRL's prompt differs from toolrl's")

        def reward(completions: list[str], task: list[int], **others: Any) -> list[float]:
            lines = [ScriptLine(env, tasks[n], [text]) for n, text in zip(task, completions, strict=True)]
            return [episode.total_reward for episode in play_script(context, lines)]

        hardware = Hardware.detect()
        settings: dict[str, Any] = {"learning_rate": rate, "lr_scheduler_type": "constant", "max_steps": _MOST_STEPS}
        settings |= {"num_generations": train.group_size, "per_device_train_batch_size": _MICRO_BATCH}
        settings |= {"gradient_accumulation_steps": train.tasks_per_step * train.group_size // _MICRO_BATCH}
        settings |= {"max_completion_length": recipe.generation.max_new_tokens, "shuffle_dataset": False}
        settings |= {"temperature": recipe.generation.temperature, "optim": "adamw_torch_fused"}
        # Weights in bfloat16 would round such small updates away.
        settings |= {"bf16": hardware.dtype_name == "bfloat16", "use_cpu": not hardware.is_cuda}
        settings |= {"save_strategy": "no", "report_to": "none", "gradient_checkpointing": False}
        settings |= {"activation_checkpointing": False} if hasattr(GRPOConfig, "activation_checkpointing") else {}
        chat.tokenizer.padding_side = "left"
        trainer = GRPOTrainer(
            AutoModelForCausalLM.from_pretrained(context.source.base, dtype="float32"),
            reward_funcs=reward,
            args=GRPOConfig(scratch, **settings),
            train_dataset=Dataset.from_list(rows),
            processing_class=chat.tokenizer,
            callbacks=[Clock()],
        )
        trainer.train()
        trainer.save_model(out)
    return {"tasks": trainer.state.global_step * train.tasks_per_step}


def accuracy(overrides: list[str], model: str, held_out: bool) -> dict[str, Any]:
    from toolrl.evaluation.evaluate import evaluate_with, validate
    from toolrl.evaluation.subjects import open_sampler
    from toolrl.recipe.load import load_recipe
    from toolrl.rollout.context import open_context
    from toolrl.rollout.runner import RolloutRunner
    from toolrl.runs.observer import Observer

    silent = Observer()
    with open_context(load_recipe(_RECIPE, overrides), model) as context, open_sampler(context, silent) as sampler:
        runner = RolloutRunner(sampler, context.envs)
        result = evaluate_with(runner, silent, {}) if held_out else validate(runner, silent)
    return {"of": result.tasks, **vars(result.metrics["accuracy"])}


def learning(
    source: Annotated[Path, typer.Argument(help="WikiSQL's archive, or a folder with its files.")],
    minutes: Annotated[float, typer.Option(min=0, help="For each side.")] = 20,
    trial_minutes: Annotated[float, typer.Option(min=0, help="For each of TRL's rates.")] = 5,
    rates: Annotated[list[float] | None, typer.Option("--rate", help="One for TRL to try. Repeat it.")] = None,
    overrides: Annotated[list[str] | None, typer.Option("--set", help="Change a recipe key on both sides.")] = None,
    as_json: Annotated[bool, typer.Option("--json")] = False,
) -> None:
    """Train on WikiSQL's answers with toolrl and with stock GRPOTrainer in turn, and score both.

    Both start from a model that has imitated the recipe's examples. An untrained one never calls, and TRL would see
    no reward.
    """
    data = [f"env.{key}.options.source={json.dumps(str(source.absolute()))}" for key in ("tasks", "eval_tasks")]
    data += overrides or []
    with tempfile.TemporaryDirectory() as folder:
        imitating = ["train.steps=0", "warm_start={examples: true, epochs: 2}"]
        run_trial("learning:train_ours", overrides=[*data, *imitating], out=f"{folder}/start")
        common = [*data, f"model.name={json.dumps(f'{folder}/start/last')}"]

        def scored(name: str, held_out: bool = True) -> dict[str, Any]:
            return run_trial("learning:accuracy", overrides=common, model=f"{folder}/{name}", held_out=held_out)

        def on_validation(rate: float) -> float:
            run_trial("learning:train_trl", overrides=common, out=f"{folder}/trial", minutes=trial_minutes, rate=rate)
            found = scored("trial", held_out=False)
            print(f"TRL at {rate:g}: {found['mean']:.1%} of {found['of']} validation tasks", file=sys.stderr)
            return found["mean"]

        rates = rates or list(_RATES)
        rate = max(rates, key=on_validation) if rates[1:] else rates[0]
        theirs = run_trial("learning:train_trl", overrides=common, out=f"{folder}/trl", minutes=minutes, rate=rate)
        ours = run_trial("learning:train_ours", overrides=[*common, f"train.minutes={minutes}"], out=f"{folder}/ours")
        sides = {"The start": scored("start/last") | {"tasks": 0}}
        sides |= {f"TRL at a rate of {rate:g}": theirs | scored("trl"), "toolrl": ours | scored("ours/final")}
    line = "{name}: {mean:.1%} ({low:.1%} to {high:.1%}) of {of:,} test questions, after {tasks:,} for training"
    print(json.dumps(sides) if as_json else "\n".join(line.format(name=name, **side) for name, side in sides.items()))
