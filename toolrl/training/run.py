"""A whole run, from top to bottom: evaluate, warm up, train, evaluate again."""

import contextlib
import gc
import json
import time
from pathlib import Path
from typing import Any

from toolrl.engines.hardware import Hardware
from toolrl.engines.loading import choose_engine
from toolrl.engines.team import Team
from toolrl.engines.whole import save_whole
from toolrl.evaluation.evaluate import Evaluation, evaluate_with
from toolrl.evaluation.subjects import provenance_of
from toolrl.findings import Finding
from toolrl.models import ModelSource
from toolrl.recipe.warm_start import WarmStart
from toolrl.rollout.setup import Setup
from toolrl.runs.checkpoints import last_whole_checkpoint
from toolrl.runs.events import Observer
from toolrl.runs.folder import INPUTS_FILE, TOOLS_FILE, RunFolder
from toolrl.training.policy import load_policy, open_sampler, wants_shards
from toolrl.training.result import TrainResult
from toolrl.training.sharing import TeamPlayer
from toolrl.training.steps import Steps
from toolrl.training.trainer import Trainer
from toolrl.training.trl_configs import grpo_config


class Run:
    """Each stage is skipped if the folder already holds its result, so resuming is just running again."""

    def __init__(self, setup: Setup, folder: RunFolder, observer: Observer, team: Team) -> None:
        self._setup, self._recipe, self._folder = setup, setup.recipe, folder
        self._observer, self._team = observer, team
        self._hardware = Hardware.detect(setup.recipe.model.dtype, several=team.size > 1)
        self._sharded = wants_shards(setup.recipe, team)
        self._model: Any = None
        self._player: TeamPlayer

    def complete(self, inputs: dict[str, Any], findings: list[Finding], before: Evaluation | None) -> TrainResult:
        recipe, folder, team, started = self._recipe, self._folder, self._team, time.monotonic()
        choice = choose_engine(recipe.generation.engine, self._hardware, self._setup.source.config, training=True)
        self._observer.note("Engine", choice.note)
        if team.size > 1:
            self._observer.note("Processes", f"{team.size}, with {'FSDP2' if self._sharded else 'DDP'}")
        config = grpo_config(recipe, self._hardware, folder.path)
        done, resumed = team.from_main(lambda: last_whole_checkpoint(folder, self._observer))
        self._model = load_policy(self._setup, self._setup.source, self._hardware)
        engine = open_sampler(choice.name, self._setup, self._model, self._hardware, team, folder.path, self._sharded)
        with contextlib.closing(engine):
            team.from_main(lambda: self._prepare_folder(done, inputs, findings))
            self._player = TeamPlayer(self._setup, engine, team)
            before = self._evaluated("before", 0, None, before)
            warmed = self._warm_start(recipe.warm_start) if recipe.warm_start else None
            steps = Steps(self._player, self._model, folder, self._observer, resumed)
            if not done:
                steps.validate(0)
            engine.rest()
            trainer = Trainer(self._model, self._setup.chat.tokenizer, config, recipe, self._hardware, steps, team)
            if resumed:
                self._observer.note("Resuming", f"from step {done}")
            self._observer.begin("Training", recipe.train.steps, done)
            with steps.saving_on_interrupt():
                trainer.run(resumed, done < recipe.train.steps, self._sharded)
            best = steps.watch.best_step
            team.from_main(lambda: self._publish(best))
            steps.sync()
            after = self._evaluated("after", recipe.train.steps, folder.final)
        return TrainResult(folder.path, before, after, time.monotonic() - started, best, warmed)

    def _prepare_folder(self, done: int, inputs: dict[str, Any], findings: list[Finding]) -> None:
        folder = self._folder
        if done < self._recipe.train.steps:  # or the saved recipe would claim settings that were never used
            folder.begin(self._recipe)
            folder.write(INPUTS_FILE, json.dumps(inputs, indent=2))
            folder.write(TOOLS_FILE, json.dumps({env.name: env.interface() for env in self._setup.envs}, indent=2))
        folder.rewind(done)
        known = [finding["message"] for finding in folder.findings()]
        for finding in findings:
            if finding.message not in known:
                folder.add_finding(0, finding)

    def _evaluated(self, phase: str, step: int, weights: Path | None, known: Evaluation | None = None) -> Evaluation:
        folder, team = self._folder, self._team
        lines = team.from_main(lambda: folder.metrics("eval"))
        if earlier := [line for line in lines if (line["step"], line["phase"]) == (step, phase)]:
            return Evaluation.from_json(earlier[-1])
        if not step:
            self._player.engine.sync(self._model, int(phase == "warm_start"))
        title = "Evaluating the warm start" if phase == "warm_start" else f"Evaluating {phase}"
        about = team.from_main(lambda: provenance_of(self._setup, weights))
        result = known or evaluate_with(self._player, self._observer, about, title)
        folder.save_episodes("warm-0" if phase == "warm_start" else f"eval-{step}", result.episodes)
        folder.log({"kind": "eval", "step": step, "phase": phase, **result.to_json()})
        return result

    def _warm_start(self, settings: WarmStart) -> Evaluation:
        """RL starts from the saved model either way, so that a resumed run is the same as an unbroken one."""
        from toolrl.training.warm_start import gather_lessons, train_on

        setup, folder, team = self._setup, self._folder, self._team
        if not team.from_main(folder.warm_start.exists):
            rows = team.from_main(lambda: gather_lessons(setup, settings, folder, self._observer))
            self._player.engine.rest()
            train_on(rows, self._model, setup, self._hardware, folder, self._observer, team if self._sharded else None)
            with folder.new_model(folder.warm_start) if team.is_main else contextlib.nullcontext() as target:
                save_whole(self._model, target)
                if target:
                    setup.chat.tokenizer.save_pretrained(target)
            team.wait()
        source = ModelSource.find(str(folder.warm_start.absolute()), None, setup.source.trust_remote_code)
        self._model = None
        gc.collect()
        self._model = load_policy(setup, source, self._hardware)
        return self._evaluated("warm_start", 0, folder.warm_start)

    def _publish(self, best: int | None) -> None:
        self._folder.publish(self._recipe.train.steps, self._folder.final)
        if best is not None and best in self._folder.checkpoints():
            self._folder.publish(best, self._folder.best)
