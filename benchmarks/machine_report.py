"""The self-test and the benchmark against TRL in one command, as a short text for a bug report."""

import json
import subprocess
import sys
from typing import Annotated, Any

import typer

from benchmarks.trial import machine


def _json_from(*arguments: str) -> tuple[dict[str, Any], str]:
    """What a module prints, or else the end of its error."""
    ended = subprocess.run([sys.executable, "-m", *arguments, "--json"], capture_output=True, text=True)
    try:
        return json.loads(ended.stdout), ""
    except ValueError:
        return {}, " ".join(ended.stderr.strip().splitlines()[-3:])[:600]


def report(size: Annotated[str, typer.Option("--random", help="The random model's size.")] = "135m") -> None:
    """Run the self-test, time a step against TRL, and print a report to paste. It needs no network."""
    from toolrl.runs.folder import library_versions

    print(f"Machine: {machine()}")
    print("Versions:", ", ".join(f"{name} {version}" for name, version in library_versions().items()), flush=True)
    doctor, problem = _json_from("toolrl", "doctor", "--self-test")
    paths = doctor.get("self_test", [])
    failed = [f"  {each['path']}: {each.get('problem')}" for each in paths if not each["passed"]]
    print(
        f"Self-test: {problem or f'{len(paths) - len(failed)} of {len(paths)} paths pass'}",
        *failed,
        sep="\n",
        flush=True,
    )
    timed, problem = _json_from("benchmarks", "step", "--random", size, "--steps", "3", "--trl-steps", "2")
    if timed:
        sides = (
            f"{name} {timed[name]['median']:.2f} s and {timed[name]['peak_gb']:.1f} GB" for name in ("toolrl", "trl")
        )
        print(f"A step of a random {size} model: {', '.join(sides)}. The ratio is {timed['ratio']:.1f}.")
    else:
        print(f"The benchmark failed: {problem}")
    if failed or not (paths and timed):
        raise typer.Exit(1)
