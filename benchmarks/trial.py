"""Runs one measurement in a process of its own, so that its peak memory is its own."""

import importlib
import json
import os
import platform
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

_ROOT = Path(__file__).parents[1]


class TrialFailed(Exception):
    pass


def run_trial(function: str, python: str = sys.executable, **arguments: Any) -> dict[str, Any]:
    """`function` is `module:name`, in this package."""
    with tempfile.TemporaryDirectory() as scratch:
        result = Path(scratch) / "result.json"
        command = [python, "-m", "benchmarks.trial", function, json.dumps(arguments), str(result)]
        ended = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(_ROOT)}, capture_output=True, text=True)
        if not result.exists():
            raise TrialFailed(ended.stderr.strip()[-1500:] or f"exit status {ended.returncode}")
        return json.loads(result.read_text())


def summarise(steps: list[dict[str, float]]) -> dict[str, Any]:
    times = [step["seconds/step"] for step in steps]
    keys = dict.fromkeys(key for step in steps for key in step)
    return {
        "median": statistics.median(times),
        "low": min(times),
        "high": max(times),
        "steps": len(steps),
        "means": {key: statistics.fmean(step[key] for step in steps if key in step) for key in keys},
    }


def machine() -> str:
    import torch

    if torch.cuda.is_available():
        return torch.cuda.get_device_name()
    info = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    name = next((line.partition(": ")[2] for line in info.splitlines() if line.startswith("model name")), None)
    return f"{name or platform.processor()}, {torch.get_num_threads()} threads"


def _peak_bytes() -> int:
    import torch

    if torch.cuda.is_available():
        return torch.cuda.max_memory_reserved()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


if __name__ == "__main__":
    module, _, name = sys.argv[1].partition(":")
    found = getattr(importlib.import_module(f"benchmarks.{module}"), name)(**json.loads(sys.argv[2]))
    Path(sys.argv[3]).write_text(json.dumps(found | {"peak_gb": _peak_bytes() / 1e9, "machine": machine()}))
