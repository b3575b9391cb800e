"""A whole run, from top to bottom: evaluate, train, evaluate again."""

import contextlib
import time
from typing import Any

import torch
from transformers import set_seed

from toolrl.engines.hardware import Hardware
from toolrl.engines.loading import choose_engine, load_model, open_engine
from toolrl.errors import InputError, describe
from toolrl.evaluation.evaluate import Evaluation, evaluate_with
from toolrl.evaluation.subjects import provenance_of
from toolrl.findings import Finding
from toolrl.rollout.loop import Player
from toolrl.rollout.setup import Setup
from toolrl.runs.events import Observer
from toolrl.runs.folder import RunFolder
from toolrl.training.result import TrainResult
from toolrl.training.steps import Steps
from toolrl.training.trainer import Trainer, grpo_config


def load_policy(setup: Setup, hardware: Hardware) -> Any:
    """Weights that are trained stay in float32, where a small step is not rounded away."""
    lora, source = setup.recipe.model.lora, setup.source
    set_seed(setup.recipe.train.seed)
    model = load_model(source, hardware.device, hardware.dtype if lora else torch.float32, trainable_adapter=bool(lora))
    model.generation_config.eos_token_id = sorted(setup.chat.stop_ids)
    if not lora or source.adapter:
        return model
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=lora.r, lora_alpha=lora.alpha, target_modules=lora.target_modules, task_type="CAUSAL_LM")
    try:
        return get_peft_model(model, config, revision=source.revision)
    except ValueError as error:
        raise InputError(f"model.lora: {describe(error)}") from error


def run_training(
    setup: Setup, run: RunFolder, observer: Observer, before: Evaluation | None, findings: list[Finding]
) -> TrainResult:
    """Goes on from the folder's newest checkpoint, if it has one."""
    recipe, started = setup.recipe, time.monotonic()
    hardware = Hardware.detect(recipe.model.dtype)
    choice = choose_engine(recipe.generation.engine, hardware, setup.source.config)
    observer.note("Engine", choice.note)
    config = grpo_config(recipe, hardware, run.path)
    model = load_policy(setup, hardware)
    done, resumed = max(run.checkpoints().items(), default=(0, None))
    engine = open_engine(choice.name, recipe, setup.source, setup.context, hardware, model)

    def evaluated(phase: str, step: int, known: Evaluation | None = None) -> Evaluation:
        if earlier := [line for line in run.metrics("eval") if line["step"] == step]:
            return Evaluation.from_json(earlier[-1])
        steps.sync()
        result = known or evaluate_with(
            player, observer, provenance_of(setup, run.final if step else None), f"Evaluating {phase}"
        )
        run.save_episodes(f"eval-{step}", result.episodes)
        run.log({"kind": "eval", "step": step, "phase": phase, **result.to_json()})
        return result

    with contextlib.closing(engine):
        if done < recipe.train.steps:  # or the saved recipe would claim settings that were never used
            run.begin(recipe)
        run.rewind(done)
        known = [finding["message"] for finding in run.findings()]
        for finding in findings:
            if finding.message not in known:
                run.add_finding(0, finding)
        player = Player(setup, engine)
        steps = Steps(player, model, run, observer, resumed)
        before = evaluated("before", 0, before)
        if not done:
            steps.validate(0)
        engine.rest()
        trainer = Trainer(model, setup.chat.tokenizer, config, recipe, hardware, steps)
        if resumed:
            observer.note("Resuming", f"from step {done}")
        observer.begin("Training", recipe.train.steps, done)
        if done < recipe.train.steps:
            with steps.saving_on_interrupt():
                trainer.train(resume_from_checkpoint=resumed and str(resumed))
        else:
            trainer.load_weights(resumed)
        run.publish(recipe.train.steps, run.final)
        if (best := steps.watch.best_step) in run.checkpoints():
            run.publish(best, run.best)
        after = evaluated("after", recipe.train.steps)
    return TrainResult(run.path, before, after, time.monotonic() - started, best)
