"""Reads run folders, running nothing in them, into one page. Their text is in it only as packed data."""

import base64
import gzip
import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from toolrl.errors import InputError, describe
from toolrl.evaluation.diagnosis import FATES, fate
from toolrl.evaluation.metrics import METRICS
from toolrl.recipe.load import RECIPE_FILE, load_recipe, shareable_yaml
from toolrl.runs.folder import RunFolder
from toolrl.runs.observer import Observer
from toolrl.runtime.files import write_atomically

CHUNK = 500
"""Episodes that are packed together. The page unpacks only those chunks that it is asked to show."""
_KINDS = {
    "step": "Training",
    "eval": "Held-out",
    "validation": "Validation",
    "warm": "Held-out after the warm start",
    "teacher": "Teacher",
    "warm_validation": "Validation of the warm start",
}
_INDEXED = ("run", "kind", "step", "env", "fate", "guided")


def packed(text: str) -> str:
    return base64.b64encode(gzip.compress(text.encode(errors="replace"), 6, mtime=0)).decode()


def _strict(line: str | bytes) -> Any:
    """A browser's JSON has no NaN."""
    return json.loads(line, parse_constant=lambda name: None)


def _names(paths: list[Path]) -> list[str]:
    """As few of each path's last parts as tell them apart."""
    parts = [path.resolve().parts for path in paths]
    depth = next((n for n in range(1, max(map(len, parts))) if len({each[-n:] for each in parts}) == len(parts)), 1)
    return ["/".join(each[-depth:]) for each in parts]


def _recipe(run: RunFolder) -> str:
    try:
        return shareable_yaml(load_recipe(run.path / RECIPE_FILE, check_files=False))
    except InputError:
        return "# Its recipe is missing, or needs a plugin that is not installed."


def _summary(run: RunFolder, name: str) -> dict[str, Any]:
    lines = run.metrics()
    steps = [line for line in lines if line.get("kind") == "train"]
    warm = [line for line in lines if line.get("kind") == "warm_start" and "update" in line]
    keys = dict.fromkeys(key for line in steps for key, value in line.items() if isinstance(value, int | float))
    results = [{key: value for key, value in line.items() if key != "by_task"} for line in lines]
    return {
        "name": name,
        "recipe": _recipe(run),
        "curves": {key: [line.get(key) for line in steps] for key in keys},
        "warm_start": {key: [line.get(key) for line in warm] for key in ("update", "loss")} if warm else None,
        "evaluations": [line for line in results if line.get("kind") == "eval"],
        "validations": list({line["step"]: line for line in results if line.get("kind") == "validation"}.values()),
        "findings": run.findings(),
    }


def _oldest_first(run: RunFolder) -> list[tuple[str, int, Path]]:
    """The page opens on the last of these, which is the held-out evaluation of the model that the run stands for."""
    within_a_step = ["teacher", "step", "validation", "eval", "warm_validation", "warm"]
    kept = run.choice_in(run.final)
    is_warm_start = kept is not None and not kept.step and not kept.is_untrained
    last = ("warm" if is_warm_start else "eval", kept.step) if kept else None
    files = [each for each in run.episode_files() if each[0] in _KINDS]
    return sorted(files, key=lambda each: (each[:2] == last, each[1], within_a_step.index(each[0])))


@dataclass
class ReportData:
    """All that the page shows."""

    runs: list[dict[str, Any]]
    index: dict[str, list[int]] = field(default_factory=lambda: {column: [] for column in _INDEXED})
    """For each episode, a number for each thing that it can be filtered by."""
    envs: dict[str, int] = field(default_factory=dict)
    chunks: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, paths: list[Path]) -> "ReportData":
        runs = [RunFolder(path) for path in paths]
        for run in runs:
            if not run.exists:
                raise InputError(f"{run.path} is not a run folder: it has no run.json.")
            run.check_version()
        data = cls([_summary(run, name) for run, name in zip(runs, _names(paths), strict=True)])
        pending: list[str] = []
        for line in (line for number, run in enumerate(runs) for line in data._episodes(number, run)):
            pending.append(line)
            if len(pending) == CHUNK:
                data.chunks.append(packed(f"[{','.join(pending)}]"))
                pending = []
        data.chunks += [packed(f"[{','.join(pending)}]")] if pending else []
        return data

    def _episodes(self, number: int, run: RunFolder) -> Iterator[str]:
        fates, kinds = list(FATES), list(_KINDS)
        for kind, step, path in _oldest_first(run):
            for row, line in enumerate(path.read_bytes().splitlines(), 1):
                try:
                    episode = _strict(line)
                    env = self.envs.setdefault(str(episode.get("env", "")), len(self.envs))
                    ended, guided = fates.index(fate(episode)), bool(episode.get("guided"))
                    entry = number, kinds.index(kind), step, env, ended, guided
                except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
                    self.problems.append(f"{path}, line {row} is left out: {describe(error)}")
                    continue
                for column, value in zip(_INDEXED, entry, strict=True):
                    self.index[column].append(int(value))
                yield json.dumps(episode, separators=(",", ":"))

    def head(self) -> str:
        """Everything but the episodes."""
        record = {
            "runs": self.runs,
            "index": self.index,
            "chunk": CHUNK,
            "kinds": list(_KINDS.values()),
            "envs": list(self.envs),
            "fates": [name.replace("_", " ") for name in FATES],
            "metrics": {name: [metric.label.strip(), metric.is_share] for name, metric in METRICS.items()},
        }
        return packed(json.dumps(_strict(json.dumps(record)), separators=(",", ":")))


_ASSETS = Path(__file__).parent / "assets"
_SCRIPTS = ("uplot/uPlot.iife.min.js", "dom.js", "curves.js", "episodes.js", "main.js")
_STYLES = ("uplot/uPlot.min.css", "report.css")
_MARK = '<meta name="generator" content="toolrl">'
_PROBLEMS_SHOWN = 3


def _joined(*names: str) -> str:
    return "\n".join((_ASSETS / name).read_text(encoding="utf-8") for name in names)


def render(data: ReportData) -> str:
    script = f"/* uPlot: {_joined('uplot/LICENSE')} */\n{_joined(*_SCRIPTS)}"
    allowed = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'sha256-{allowed}'"
    blocks = "\n".join(
        f'<script type="text/plain" class="data">{each}</script>' for each in (data.head(), *data.chunks)
    )
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
{_MARK}
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>toolrl report</title>
<style>{_joined(*_STYLES)}</style>
<main><noscript>This report needs JavaScript.</noscript></main>
{blocks}
<script>{script}</script>
</html>
"""


def _is_a_report(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(200)
    return not start or _MARK.encode() in start


def write_report(runs: list[Path], out: Path, observer: Observer) -> int:
    """Returns how many episodes it holds."""
    if out.is_dir() or (out.exists() and not _is_a_report(out)):
        raise InputError(f"{out} exists and is not a report. Name another file with --out.")
    data = ReportData.read(runs)
    for problem in data.problems[:_PROBLEMS_SHOWN]:
        observer.warn(problem)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(out, render(data))
    except (PermissionError, NotADirectoryError, FileExistsError) as error:
        raise InputError(f"Can't write {out}: {error.strerror}.") from error
    return len(data.index["run"])
