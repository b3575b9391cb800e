"""A whole run, from top to bottom: evaluate, warm-start, train by RL, and evaluate again."""

import contextlib
import functools
import gc
import json
import math
import os
import random
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import set_seed
from trl import GRPOConfig

from toolrl.algorithms.step_size import TrustRegion
from toolrl.distributed.process_group import ProcessGroup
from toolrl.engines.base import Engine
from toolrl.engines.factory import AsyncEngine, WithOwnWeights, choose_engine, open_engine
from toolrl.engines.vllm.server import ServerEngine
from toolrl.errors import InputError, describe
from toolrl.evaluation.compare import TrainResult
from toolrl.evaluation.evaluate import Evaluation, evaluate_with
from toolrl.evaluation.subjects import provenance_of
from toolrl.findings import Finding
from toolrl.guidance.explore import Explorer
from toolrl.modeling.fast_path import fast_path
from toolrl.modeling.hardware import Hardware
from toolrl.modeling.loading import load_model
from toolrl.modeling.source import ModelSource, copy_model
from toolrl.recipe.schema import NO_LIMIT, WarmStart
from toolrl.rollout.context import RolloutContext
from toolrl.rollout.engine_policy import EngineSampler
from toolrl.rollout.outages import recall_known_calls
from toolrl.rollout.references import play_references
from toolrl.rollout.runner import RolloutRunner
from toolrl.runs.best import Choice
from toolrl.runs.folder import INPUTS_FILE, TOOLS_FILE, RunFolder
from toolrl.runs.migrate import last_step_of
from toolrl.runs.observer import Observer
from toolrl.runs.resume import last_warm_checkpoint, last_whole_checkpoint, read_progress
from toolrl.tasks.records import LeftOut
from toolrl.training.budget import Budget, Phase
from toolrl.training.checkpoints import Checkpoints, WarmStartCheckpoints
from toolrl.training.learner import Learner, Pace
from toolrl.training.loop import train_loop
from toolrl.training.monitor import Monitor, RLMonitor
from toolrl.training.rollouts import AsyncRollouts, ReferenceRollouts, SyncRollouts
from toolrl.training.sampler_check import SamplerCheck
from toolrl.training.sft_data import sft_episodes
from toolrl.training.teachers import Teachers
from toolrl.training.trl_config import auto_warm_start_rate, rl_config, warm_start_config
from toolrl.training.validation import Validator
from toolrl.training.verdict import verdict

_FOR_REFERENCES = 0.3  # of what is left of a budget
_ALL_OF_THE_BUDGET = 1.0
_UNTRAINED = Choice(0, is_untrained=True)


class Run:
    """One run's phases. Each is skipped if the folder already holds its result, so resuming is just running again.

    `context` is the loaded recipe with its environments open and its model's tokenizer, but no weights yet.
    """

    def __init__(self, context: RolloutContext, folder: RunFolder, observer: Observer, ranks: ProcessGroup) -> None:
        self._context = context
        self._recipe = context.recipe
        self._folder = folder
        self._observer = observer
        self._ranks = ranks
        self._hardware = Hardware.detect(context.recipe.model.dtype, context.recipe.model.device, ranks.size > 1)
        self._sharded = (_accelerate_asks_for_fsdp() or context.recipe.train.sharding == "fsdp2") and ranks.size > 1
        self._model: Any = None
        self._teachers: Teachers
        self._engine: Engine
        self._runner: RolloutRunner
        self._untrained_context = context.as_trained()
        self._untrained_runner: RolloutRunner
        self._validator: Validator
        self._budget: Budget | None = None  # With `train.minutes`.

    def complete(self, inputs: dict[str, Any], findings: list[Finding], before: Evaluation | None) -> TrainResult:
        """Runs each phase that is still to do. `before` is the untrained model's evaluation, if that is known."""
        recipe = self._recipe
        context = self._context
        folder = self._folder
        ranks = self._ranks
        started = time.monotonic()
        engine_name, why = choose_engine(recipe.generation.engine, self._hardware, training=True)
        self._observer.note("Engine", why)
        if ranks.size > 1:
            self._observer.note("Processes", f"{ranks.size}, with {'FSDP2' if self._sharded else 'DDP'}")
        config = rl_config(recipe, self._hardware, folder.path)
        done, checkpoint = ranks.broadcast(lambda: last_whole_checkpoint(folder, self._observer))
        warm_done, warm_checkpoint = ranks.broadcast(lambda: last_warm_checkpoint(folder, self._observer))
        self._model = _load_policy(context, context.source, self._hardware)
        if not (path := fast_path(self._model, context.max_context)):
            self._observer.warn(path.note)
        self._teachers = Teachers(context, self._hardware, ranks)  # before vLLM, which takes the memory that is left
        self._engine = self._open_engine(engine_name)
        self._runner = RolloutRunner(EngineSampler(context, self._engine), context.envs, ranks)
        self._untrained_runner = RolloutRunner(
            EngineSampler(self._untrained_context, self._engine), context.envs, ranks
        )
        with contextlib.closing(self._engine):
            ranks.broadcast(lambda: self._prepare_folder(done, warm_done, inputs, findings))
            if recipe.train.minutes:
                self._budget = Budget(recipe.train.minutes, ranks.broadcast(folder.metrics), ranks)
            self._validator = Validator(self._runner, folder, self._observer, self._budget)
            recall_known_calls(context.envs, read_progress(checkpoint).get("known_calls", {}) if checkpoint else {})
            before = self._evaluate("before", 0, 0, None, before)
            warmed = None
            with self._on_the_clock():
                if not self._validator.lines:
                    self._validate(_UNTRAINED, version=0)
                self._play_references(done)
                if recipe.warm_start:
                    self._warm_start(recipe.warm_start, warm_done, warm_checkpoint)
                if recipe.warm_start and not done:
                    self._validate(Choice(0), version=1)
            if recipe.warm_start:
                warmed = self._evaluate("warm_start", 0, 1, folder.warm_start)
            with self._on_the_clock():
                version, last = self._train_by_rl(config, done, checkpoint, checks_sampler=engine_name != "local")
            final = ranks.broadcast(lambda: self._publish(Choice(last)))
            if final.step not in (0, last):  # an earlier step was the best
                self._load(folder.final)
                version += 1
            of_step_zero = before if final.is_untrained else warmed
            known = None if final.step else of_step_zero
            after = self._evaluate("after", final.step, version, folder.final, known, last)
        best_step = final.step if self._validator.lines else None
        return TrainResult(
            folder.path, before, after, time.monotonic() - started, best_step, warmed, final.is_untrained
        )

    def _validate(self, model: Choice, version: int) -> None:
        if self._validator.lacks(model):
            self._engine.load_weights(self._model, version)
            self._validator.validate(model, self._untrained_runner if model.is_untrained else None)

    @contextlib.contextmanager
    def _on_the_clock(self) -> Iterator[None]:
        """Evaluations on the held-out tasks come on top of the budget."""
        if self._budget:
            self._budget.start()
        yield
        if self._budget:
            self._budget.stop()

    def _play_references(self, done: int) -> None:
        """Under a budget, only as many as leave most of it for learning."""
        recipe = self._recipe
        observer = self._observer
        budget = self._budget
        imitates = recipe.warm_start and not self._ranks.broadcast(self._folder.warm_start.exists)
        rl = Phase(done, recipe.train.most_steps, budget)
        if not (imitates or (recipe.train.guidance and done < rl.most and rl.has_time())):
            return
        most_seconds = _FOR_REFERENCES * (budget.seconds - budget.spent()) if budget else math.inf
        for env in self._context.envs:
            if tasks := [task for task in env.train_tasks if task.reference]:
                random.Random(recipe.train.seed).shuffle(tasks)
                observer.begin("Playing references", len(tasks))
                settings = (left_out := LeftOut()), observer.advance, most_seconds / len(self._context.envs)
                env.references = self._ranks.broadcast(functools.partial(play_references, env, tasks, *settings))
                if left_out:
                    observer.warn(f"References: {left_out}")
                if (played := len(env.references) + len(left_out)) < len(tasks):
                    observer.warn(f"Only {played:,} of {len(tasks):,} references were played in the time for that.")
                if not env.references:
                    raise InputError("No reference reaches a right answer. See them with `toolrl rollout --dry-run`.")

    def _train_by_rl(
        self, config: GRPOConfig, done: int, checkpoint: Path | None, checks_sampler: bool
    ) -> tuple[int, int]:
        """RL. Returns the last version of the weights, and the last step."""
        recipe = self._recipe
        folder = self._folder
        engine = self._engine
        observer = self._observer
        state = read_progress(checkpoint) if checkpoint else {}
        is_auto = recipe.train.learning_rate == "auto"
        pace = Pace(
            trust_region=TrustRegion(state.get("step_scale", 1.0)) if is_auto else None,
            peak_imitation_rate=self._imitation_rate(),  # before a checkpoint changes the weights that it goes by
            cools_down=self._budget is not None and recipe.train.steps is None,
        )
        learner = self._learner(config, checkpoint, pace)
        learner.version = state.get("updates", int(recipe.warm_start is not None))
        kind = AsyncRollouts if recipe.train.max_staleness else SyncRollouts
        rollouts = kind(self._runner, engine, state)

        def sync() -> None:
            engine.load_weights(learner.model, learner.version)

        check = SamplerCheck(self._runner, sync) if checks_sampler else None
        monitor = RLMonitor(self._context, self._ranks, self._validator, sync, folder, observer, self._budget, check)
        steps = self._phase(done, recipe.train.most_steps, _ALL_OF_THE_BUDGET, learner, monitor)
        has_steps_left = done < steps.most and (steps.has_time() or not (done or recipe.warm_start))
        if done:
            observer.note("Resuming", f"from step {done}")
            monitor.last_step = monitor.last_step if has_steps_left else done
            monitor.validate_if_due(done)  # an outage may have cut it short
        self._ranks.broadcast(lambda: folder.keep_best(monitor.best))
        if has_steps_left and not monitor.has_nothing_to_gain():
            observer.begin("Training", steps.most if steps.most < NO_LIMIT else 0, done)
            on_a_cpu = not self._hardware.is_cuda and recipe.generation.engine != "server"
            explorer = Explorer(self._context, self._runner, recipe.train.guidance, state, observer.note, on_a_cpu)
            checkpoints = Checkpoints(folder, learner, lambda: rollouts.state() | explorer.state(), monitor, observer)
            engine.sleep()
            with learner.training(done, checkpoint, self._sharded):
                train_loop(steps, rollouts, explorer, self._teachers, learner, monitor, checkpoints)
            done = learner.state.global_step
        return learner.version, done

    def _phase(self, done: int, most: int, share: float, learner: Learner, monitor: Monitor) -> Phase:
        def fit(last: int) -> None:
            monitor.last_step = last
            learner.fit_schedule(last)

        return Phase(done, most, self._budget, share, fit)

    def _warm_start(self, settings: WarmStart, done: int, checkpoint: Path | None) -> None:
        """SFT. RL starts from the saved model either way, so that a resumed run is the same as an unbroken one."""
        if not self._ranks.broadcast(self._folder.warm_start.exists):
            self._imitate(settings, done, checkpoint)
        self._load(self._folder.warm_start)

    def _load(self, model: Path) -> None:
        context = self._context
        source = ModelSource.find(str(model.absolute()), None, context.source.trust_remote_code)
        self._model = None
        gc.unfreeze()  # vLLM froze all that was alive when it started, these weights included
        gc.collect()
        self._model = _load_policy(context, source, self._hardware)
        fast_path(self._model, context.max_context)

    def _imitate(self, settings: WarmStart, done: int, checkpoint: Path | None) -> None:
        recipe = self._recipe
        folder = self._folder
        observer = self._observer
        episodes, batch_size = self._ranks.broadcast(lambda: sft_episodes(self._context, settings, folder, observer))
        state = read_progress(checkpoint) if checkpoint else {}
        weights = {env.name: env.weight for env in recipe.environments}
        rollouts = ReferenceRollouts(episodes, weights, batch_size * self._ranks.size, recipe.train.seed, state)
        (share, epochs) = recipe.warm_start_limits
        monitor = Monitor(folder, observer, self._budget)
        updates = epochs * rollouts.steps_per_epoch if epochs else NO_LIMIT
        config = warm_start_config(recipe, settings, self._hardware, folder.path, updates, self._imitation_rate())
        learner = self._learner(config, checkpoint, Pace("warm_start.learning_rate", measures_kl=False))
        if done:
            observer.note("Resuming", f"the warm start from update {done}")
        observer.begin("Warm start", 0 if self._budget else updates, done)
        checkpoints = WarmStartCheckpoints(folder, learner, rollouts.state, monitor, observer)
        no_guidance = Explorer(self._context, self._runner, None, {})
        with learner.training(done, checkpoint, self._sharded):
            steps = self._phase(done, updates, share, learner, monitor)
            train_loop(steps, rollouts, no_guidance, self._teachers, learner, monitor, checkpoints)
        learner.accelerator.free_memory()

    def _imitation_rate(self) -> float:
        return auto_warm_start_rate(self._model, bool(self._recipe.model.lora), self._context.chat.is_native)

    def _open_engine(self, name: str) -> Engine:
        recipe = self._recipe
        context = self._context
        hardware = self._hardware
        ranks = self._ranks
        is_async = recipe.train.max_staleness > 0
        servers = recipe.generation.server
        engine: Engine
        if name != "server":
            engine = open_engine(name, recipe, context.source, context.max_context, hardware, self._model)
        elif servers.sync == "nccl" and not hardware.is_cuda:
            raise InputError("`generation.server.sync` is nccl, which needs an NVIDIA GPU. Use `folder`.")
        else:
            sharers = 1 if is_async else ranks.size
            engine = ServerEngine(servers, context.source, self._folder.path, hardware.dtype, ranks, sharers)
        if engine.warning:
            self._observer.warn(engine.warning)
        if engine.can_inspect and (self._sharded or is_async):
            engine = WithOwnWeights(engine, self._model)
        return AsyncEngine(engine) if is_async else engine

    def _learner(self, config: GRPOConfig, checkpoint: Path | None, pace: Pace) -> Learner:
        self._engine.sleep()  # the local engine may have altered the model that they share
        learner = Learner(
            self._model, self._context.chat.tokenizer, config, self._recipe, self._hardware, self._ranks, pace
        )
        if checkpoint:
            learner.load_weights(checkpoint)
        return learner

    def _prepare_folder(self, done: int, warm_done: int, inputs: dict[str, Any], findings: list[Finding]) -> None:
        folder = self._folder
        # Otherwise the saved recipe would claim settings that were never used.
        if not done or done < self._recipe.train.most_steps:
            folder.begin(self._recipe)
            folder.write(INPUTS_FILE, json.dumps(inputs, indent=2))
            folder.write(TOOLS_FILE, json.dumps({env.name: env.interface() for env in self._context.envs}, indent=2))
        folder.rewind(done, warm_done)
        best = folder.best_choice()
        folder.keep_best(best)
        if kept := self._recipe.train.keep_checkpoints:  # before a save, as the disk may be full
            folder.prune(kept, best.step if best and kept > 1 else None)
        known = [finding["message"] for finding in folder.findings()]
        for finding in findings:
            if finding.message not in known:
                folder.add_finding(0, finding)

    def _evaluate(
        self,
        phase: str,
        step: int,
        version: int,
        weights: Path | None,
        known: Evaluation | None = None,
        last_step: int | None = None,
    ) -> Evaluation:
        """On the held-out tasks. `last_step` is how far the run got, for the evaluation that closes it."""
        folder = self._folder
        ranks = self._ranks
        lines = ranks.broadcast(lambda: folder.metrics("eval"))
        earlier = [line for line in lines if (line["step"], line["phase"]) == (step, phase)]
        if earlier and last_step in (None, last_step_of(earlier[-1])):
            return Evaluation.from_json(earlier[-1])
        result = known or (Evaluation.from_json(earlier[-1]) if earlier else self._measure(phase, version, weights))
        if not earlier and (step or phase != "after"):  # which is then an earlier one again
            folder.save_episodes("warm-0" if phase == "warm_start" else f"eval-{step}", result.episodes)
        closing = {} if last_step is None else {"last_step": last_step}
        folder.log({"kind": "eval", "step": step, "phase": phase, **closing, **result.to_json()})
        return result

    def _measure(self, phase: str, version: int, weights: Path | None) -> Evaluation:
        self._engine.load_weights(self._model, version)
        title = "Evaluating the warm start" if phase == "warm_start" else f"Evaluating {phase}"
        context = self._context if weights else self._untrained_context
        about = self._ranks.broadcast(lambda: provenance_of(context, weights))
        return evaluate_with(self._runner if weights else self._untrained_runner, self._observer, about, title)

    def _publish(self, last: Choice) -> Choice:
        """Writes `last/` and `final/`, and returns the model that the run stands for."""
        folder = self._folder
        best = self._validator.best
        folder.publish(last, folder.last)
        if best and best.is_untrained:
            with folder.untrained_as_best() as target:
                copy_model(self._context.source, target)
                self._untrained_context.chat.tokenizer.save_pretrained(target)
        folder.keep_best(best)
        source = folder.best if best and folder.best.is_dir() else folder.last
        final = folder.choice_in(source) or last
        folder.publish(final, folder.final, source)
        if finding := verdict(folder, self._recipe, self._validator.lines):
            if finding.message not in [each["message"] for each in folder.findings()]:
                folder.add_finding(last.step, finding)
            self._observer.found(finding)
        return final


@functools.cache
def _accelerate_asks_for_fsdp() -> bool:
    """The variable is taken away, to keep Accelerate from applying it a second time."""
    return os.environ.pop("ACCELERATE_USE_FSDP", "").lower() == "true"


def _load_policy(context: RolloutContext, source: ModelSource, hardware: Hardware) -> Any:
    """Weights that are trained stay in float32, where a small step is not rounded away."""
    lora = context.recipe.model.lora
    set_seed(context.recipe.train.seed)
    model = load_model(source, hardware.device, hardware.dtype if lora else torch.float32, trainable=bool(lora))
    model.generation_config.eos_token_id = sorted(context.chat.stop_ids)
    if not lora or source.adapter:
        return model
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=lora.r, lora_alpha=lora.alpha, target_modules=lora.target_modules, task_type="CAUSAL_LM")
    try:
        return get_peft_model(model, config, revision=source.revision)
    except ValueError as error:
        raise InputError(f"model.lora: {describe(error)}") from error
