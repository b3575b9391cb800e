"""The paths that this machine has, and a run of each."""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from toolrl.errors import describe
from toolrl.modeling.hardware import Hardware, gpu_count
from toolrl.modeling.random_model import save_random_model
from toolrl.self_test.trial import Outcome, run_trial, write_project

_SECONDS = 600
_FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {},
    "granite": {"embedding_multiplier": 3.0, "logits_scaling": 2.0, "residual_multiplier": 0.3},
    "gemma2": {"sliding_window": 7, "head_dim": 64, "attn_logit_softcapping": 2.0},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}


@dataclass(frozen=True)
class Route:
    """One way to train."""

    name: str
    overrides: list[str]
    family: str = "llama"
    resumes: bool = False
    processes: int = 0  # 0 runs it in this one.


def paths_here() -> Iterator[Route]:
    hardware, full, lora = Hardware.detect(), "model.dtype=float32", "model.lora=true"
    device, dtypes = hardware.device.type, dict.fromkeys(("float32", hardware.dtype_name))
    for dtype in dtypes:
        for name, changes in {"all weights": [], "LoRA": [lora]}.items():
            for recomputes in (False, True):
                label = f"{device}, {dtype}, {name}" + ", gradient checkpointing" * recomputes
                yield Route(label, [f"model.dtype={dtype}", f"train.gradient_checkpointing={recomputes}", *changes])
    yield from (Route(f"{device}, a {family} model", [full], family) for family in list(_FAMILIES)[1:])
    # Without momentum, Adam's update follows from one gradient, and so can be checked.
    defaults = ["train.learning_rate=auto", "train.trl={adam_beta1: 0, adam_beta2: 0, max_grad_norm: 0}"]
    yield Route(f"{device}, fused AdamW and the `auto` rate", [full, *defaults])
    yield Route(f"{device}, resumed", [full], resumes=True)
    if torch.backends.mps.is_available():
        yield Route("mps, float32, all weights", [full, "model.device=mps"], processes=1)
    if importlib.util.find_spec("vllm"):
        yield Route("vLLM, all weights", ["generation.engine=vllm"], processes=1)
        yield Route("vLLM, LoRA", ["generation.engine=vllm", lora], processes=1)
    if gpu_count() > 1 if hardware.is_cuda else (os.cpu_count() or 1) > 1:
        for sharding in ("ddp", "fsdp2"):
            yield Route(f"{device}, 2 processes, {sharding}", [full, f"train.sharding={sharding}"], processes=2)


def _apart(path: Route, recipe: Path, overrides: list[str], out: Path) -> Outcome:
    """vLLM, Accelerate and process groups each keep state for the life of a process."""
    command = [sys.executable, "-P", "-m", "toolrl.self_test.trial", str(path.processes), str(recipe), str(out)]
    ended = subprocess.run([*command, *overrides], capture_output=True, text=True, timeout=_SECONDS)
    if ended.returncode:
        return Outcome(False, None, ended.stderr.strip().rpartition("\n")[2][:500])
    return Outcome(**json.loads((out / "outcome.json").read_text(encoding="utf-8")))


def self_test() -> Iterator[dict[str, Any]]:
    """For each path: `{path, passed, gap}`, with a `problem` if it failed."""
    with tempfile.TemporaryDirectory(prefix="toolrl-self-test-") as scratch:
        folder = Path(scratch)
        recipe = write_project(folder)
        texts = [recipe.read_text(encoding="utf-8")]
        for family, changes in _FAMILIES.items():
            save_random_model(folder / family, "tiny", texts, family, initializer_range=0.08, **changes)
        for number, path in enumerate(paths_here()):
            model = f"model.name={json.dumps(str(folder / path.family))}"
            given = recipe, [model, *path.overrides], folder / f"run-{number}"
            try:
                found = _apart(path, *given) if path.processes else run_trial(*given, path.resumes)
            except Exception as error:  # a report of what is broken must outlive it
                found = Outcome(False, None, describe(error)[:500])
            problem = {"problem": found.problem} if found.problem else {}
            yield {"path": path.name, "passed": found.passed, "gap": found.gap, **problem}
