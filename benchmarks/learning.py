"""What toolrl and stock TRL learn of WikiSQL in the same minutes, from the same start."""

import json
import sys
import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from benchmarks.trial import run_trial
from toolrl.episode import Task
from toolrl.runtime.seeds import seed_of

if TYPE_CHECKING:
    from toolrl.rollout.context import RolloutContext

_RECIPE = "wikisql"
_RATES = (1e-5, 3e-5, 1e-4)
_MICRO_BATCH = 8
_MOST_STEPS = 2000
_LINE = (
    "{name}: {mean:.1%} ({low:.1%} to {high:.1%}) of {of:,} questions, "
    "after {steps} steps on {tasks:,} others in {minutes:.1f} minutes"
)


def train_ours(overrides: list[str], out: str) -> dict[str, Any]:
    from toolrl.evaluation.evaluate import Evaluation
    from toolrl.launch import launch
    from toolrl.recipe.load import load_recipe
    from toolrl.runs.folder import RunFolder
    from toolrl.runs.observer import Observer

    launch(load_recipe(_RECIPE, [*overrides, "eval.tasks=1"]), Path(out), True, Observer(), Evaluation(0, {}, {}))
    run = RunFolder(Path(out))
    steps = run.metrics("train")
    seconds = max(line.get("seconds_spent", 0.0) for line in run.metrics())
    tasks = sum(line["groups"] + line["searched_tasks"] for line in steps)
    return {"tasks": tasks, "steps": len(steps), "minutes": seconds / 60}


def rewards(context: "RolloutContext", tasks: list[Task], completions: list[list[int]]) -> list[float]:
    """A turn that is cut off earns nothing, as in toolrl. A script would end it, and TRL would learn never to stop."""
    from toolrl.rollout.script import ScriptLine, play_script

    lines = [
        ScriptLine(context.envs[0], t, [context.chat.decode(ids)]) for t, ids in zip(tasks, completions, strict=True)
    ]
    episodes = zip(play_script(context, lines), completions, strict=True)
    return [episode.total_reward * (ids[-1] in context.chat.stop_ids) for episode, ids in episodes]


def train_trl(overrides: list[str], out: str, minutes: float, rate: float) -> dict[str, Any]:
    """An episode is one call, so TRL gets the rendered prompt and needs no tool loop. toolrl's world scores it."""
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    from benchmarks.trl_settings import fastest
    from toolrl.modeling.hardware import Hardware
    from toolrl.recipe.load import load_recipe
    from toolrl.rollout.context import open_context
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

        def reward(completion_ids: list[list[int]], task: list[int], **others: Any) -> list[float]:
            return rewards(context, [tasks[n] for n in task], completion_ids)

        settings: dict[str, Any] = {"learning_rate": rate, "lr_scheduler_type": "constant", "max_steps": _MOST_STEPS}
        settings |= {"num_generations": train.group_size, "per_device_train_batch_size": _MICRO_BATCH}
        settings |= {"gradient_accumulation_steps": train.tasks_per_step * train.group_size // _MICRO_BATCH}
        settings |= {"max_completion_length": recipe.generation.max_new_tokens, "shuffle_dataset": False}
        settings |= {"temperature": recipe.generation.temperature} | fastest(GRPOConfig)
        # Weights in bfloat16 would round such small updates away.
        settings |= {"bf16": Hardware.detect().dtype_name == "bfloat16"}
        chat.tokenizer.padding_side = "left"
        trainer = GRPOTrainer(
            AutoModelForCausalLM.from_pretrained(context.source.base, dtype="float32"),
            reward_funcs=reward,
            args=GRPOConfig(scratch, **settings),
            train_dataset=Dataset.from_list(rows),
            processing_class=chat.tokenizer,
            callbacks=[Clock()],
        )
        seconds = trainer.train().metrics["train_runtime"]
        trainer.save_model(out)
    steps = trainer.state.global_step
    return {"tasks": steps * train.tasks_per_step, "steps": steps, "minutes": seconds / 60}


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
    keep: Annotated[Path | None, typer.Option(help="A folder for the models. Its stages are not redone.")] = None,
    as_json: Annotated[bool, typer.Option("--json")] = False,
) -> None:
    """Train on WikiSQL's answers with toolrl and with stock GRPOTrainer in turn, and score both.

    Both start from a model that has imitated the recipe's examples. An untrained one never calls, and TRL would see
    no reward.
    """
    data = [f"env.{key}.options.source={json.dumps(str(source.absolute()))}" for key in ("tasks", "eval_tasks")]
    data += overrides or []
    with tempfile.TemporaryDirectory() as scratch:
        folder = (keep or Path(scratch)).absolute()
        folder.mkdir(parents=True, exist_ok=True)

        def stage(function: str, **arguments: Any) -> dict[str, Any]:
            saved = folder / f"{function}-{seed_of(json.dumps(arguments)):x}.json"
            if not saved.exists():
                saved.write_text(json.dumps(run_trial(f"learning:{function}", **arguments)))
            return json.loads(saved.read_text())

        imitating = ["train.steps=0", "warm_start={examples: true, epochs: 2}", "eval.set_aside=false"]
        stage("train_ours", overrides=[*data, *imitating], out=f"{folder}/start")
        common = [*data, f"model.name={json.dumps(f'{folder}/start/last')}"]

        def scored(model: str, held_out: bool = True) -> dict[str, Any]:
            return stage("accuracy", overrides=common, model=f"{folder}/{model}", held_out=held_out)

        def with_trl(rate: float, minutes: float, held_out: bool) -> dict[str, Any]:
            name = f"trl-{rate:g}-{minutes:g}"
            trained = stage("train_trl", overrides=common, out=f"{folder}/{name}", minutes=minutes, rate=rate)
            return trained | scored(name, held_out)

        def on_validation(rate: float) -> float:
            found = with_trl(rate, trial_minutes, held_out=False)
            print(_LINE.format(name=f"TRL at {rate:g}, on validation", **found), file=sys.stderr)
            return found["mean"]

        rates = rates or list(_RATES)
        rate = max(rates, key=on_validation) if rates[1:] else rates[0]
        ours = stage("train_ours", overrides=[*common, f"train.minutes={minutes}"], out=f"{folder}/ours")
        sides = {"The start": scored("start/last") | dict.fromkeys(("tasks", "steps", "minutes"), 0)}
        sides |= {f"TRL at {rate:g}": with_trl(rate, minutes, held_out=True), "toolrl": ours | scored("ours/final")}
    print(json.dumps(sides) if as_json else "\n".join(_LINE.format(name=name, **side) for name, side in sides.items()))
