"""Trains for two steps, and checks the second against transformers' own forward pass and a loss written out in full.

The optimizer is mostly SGD, so the change in the weights is the gradient. The reference runs on the CPU, in float32.
"""

import json
import os
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from toolrl.distributed.launch import run_processes
from toolrl.distributed.process_group import own_rank
from toolrl.episode import Episode
from toolrl.launch import launch
from toolrl.modeling.fast_path import flex_agrees
from toolrl.modeling.hardware import Hardware
from toolrl.modeling.loading import load_model
from toolrl.modeling.source import ModelSource
from toolrl.recipe.load import load_recipe
from toolrl.runs.folder import RunFolder
from toolrl.runs.observer import Observer

# The random model's turns are all cut off, unless it happens to stop. A reward by hash tells them apart.
_REWARD = "import zlib\n\ndef noise(messages):\n    return zlib.crc32(repr(messages).encode()) % 5\n"
_RECIPE = """\
model: {name: any}
env:
  system: Work out each sum with the calculator, and then answer with the number alone.
  tasks: {generator: arithmetic, count: 60}
  tools: [calculator]
  rewards: {outcome: ["reward.py:noise"]}
generation: {max_new_tokens: 12, max_context: 512, engine: local}
train:
  {steps: 2, tasks_per_step: 3, group_size: 4, learning_rate: 0.05, micro_batch_tokens: 64, save_every: 1,
   guidance: false, audit: false, trl: {optim: sgd, max_grad_norm: 0}}
eval: {tasks: 1}
"""
_ADAM_EPSILON = 1e-8
# Relative errors in the gradient, and absolute ones in the sampler's log-probabilities, that rounding explains.
_TOLERANCE = {"float32": 5e-3, "bfloat16": 0.1, "float16": 0.1}


@dataclass(frozen=True)
class Outcome:
    """`gap` is the larger of the gradient's relative error, and the mean error of the sampler's log-probabilities."""

    passed: bool
    gap: float | None
    problem: str | None = None


class _LastStep(Observer):
    """Keeps the episodes, with their tokens."""

    def step(self, metrics: dict[str, Any], episodes: list[Episode]) -> None:
        self.metrics, self.episodes = metrics, episodes


def write_project(folder: Path) -> Path:
    (folder / "reward.py").write_text(_REWARD, encoding="utf-8")
    (folder / "recipe.yaml").write_text(_RECIPE, encoding="utf-8")
    return folder / "recipe.yaml"


def _load(checkpoint: Path) -> Any:
    return load_model(ModelSource.find(str(checkpoint)), torch.device("cpu"), torch.float32, trainable=True).eval()


def _gaps(before: Any, after: Any, episodes: list[Episode], rate: float, by_adam: bool) -> tuple[float, float]:
    turns, errors = [turn for episode in episodes for turn in episode.turns], []
    total = sum(len(turn.output_ids) for turn in turns)
    for turn in turns:
        logits = before(input_ids=torch.tensor([turn.prompt_ids + turn.output_ids])).logits[0]
        predicted = logits[len(turn.prompt_ids) - 1 : -1].log_softmax(-1)
        logprobs = predicted[range(len(predicted)), turn.output_ids]
        errors.append(logprobs.detach() - torch.tensor(turn.logprobs))
        (-turn.advantage * errors[-1].exp().clamp(max=3) @ logprobs / total).backward()
    pairs = [(old, new) for old, new in zip(before.parameters(), after.parameters(), strict=True) if old.requires_grad]
    expected = torch.cat([old.grad.flatten() for old, _ in pairs])
    found = torch.cat([(old - new).detach().flatten() / rate for old, new in pairs])
    if by_adam:  # it moves each weight by the rate, against its gradient's sign
        found *= expected.abs() + _ADAM_EPSILON
    return float((found - expected).norm() / expected.norm()), float(torch.cat(errors).abs().mean())


def run_trial(path: Path, overrides: list[str], out: Path, resumes: bool = False) -> Outcome:
    recipe, last, run = load_recipe(path, overrides), _LastStep(), RunFolder(out)
    if resumes:
        launch(load_recipe(path, [*overrides, "train.steps=1"]), out, False, Observer())
    launch(recipe, out, resumes, last)
    if own_rank():
        return Outcome(True, None)
    hardware = Hardware.detect(recipe.model.dtype, recipe.model.device)
    dtype = hardware.vllm_dtype(bool(recipe.model.lora)) if recipe.generation.engine == "vllm" else hardware.dtype_name
    by_adam = recipe.train.trl.get("optim") != "sgd"
    gaps = _gaps(
        _load(run.checkpoint(1)), _load(run.checkpoint(2)), last.episodes, last.metrics["learning_rate"], by_adam
    )
    problems = [] if last.metrics["fast_path"] else ["the tree pass disagrees with transformers' own, and was not used"]
    if hardware.is_cuda and not flex_agrees(_load(run.checkpoint(1)).to(hardware.device), hardware.dtype):
        problems.append("FlexAttention fails or disagrees, so training used tiles, which are slower")
    for what, gap in zip(("the gradient is", "the sampler's log-probabilities are"), gaps, strict=True):
        problems += [] if gap <= _TOLERANCE[dtype] else [f"{what} off by {gap:.2g}"]
    return Outcome(not problems, max(gaps) if sum(gaps) < torch.inf else None, "; ".join(problems) or None)


def main(processes: str, recipe: str, out: str, *overrides: str) -> int:
    if int(processes) > 1 and "WORLD_SIZE" not in os.environ:
        return run_processes(int(processes), "toolrl.self_test.trial")
    outcome = run_trial(Path(recipe), list(overrides), Path(out))
    if not own_rank():
        (Path(out) / "outcome.json").write_text(json.dumps(asdict(outcome)), encoding="utf-8")
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
