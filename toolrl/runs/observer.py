"""What a command reports as it works. The display is one listener; a caller of the Python API can bring another."""

from typing import Any

from toolrl.episode import Episode
from toolrl.findings import Diagnosis, Finding


class Observer:
    """Ignores everything. Override what you want to hear."""

    def note(self, topic: str, text: str) -> None:
        """A choice that toolrl made, such as the engine."""

    def warn(self, text: str) -> None:
        pass

    def found(self, finding: Finding) -> None:
        """The audit or an alarm has something to say. By default it is passed on as a warning or a note."""
        self.note("Note", finding.message) if finding.level == "info" else self.warn(finding.message)

    def diagnosed(self, diagnosis: Diagnosis) -> None:
        """`sample` or `play` has looked at where its episodes fell out."""

    def begin(self, phase: str, total: int, done: int = 0) -> None:
        """Training, with its steps, or an evaluation, with its episodes. A `total` of 0 is as many as fit the time."""

    def advance(self) -> None:
        """One more episode of an evaluation is finished."""

    def step(self, metrics: dict[str, Any], episodes: list[Episode]) -> None:
        """A training step is finished. `metrics` is its line of `metrics.jsonl`."""

    def warm_start_step(self, metrics: dict[str, Any]) -> None:
        """Likewise for an update of the warm start. By default it is passed on to `advance`."""
        self.advance()

    def evaluated(self, phase: str, result: dict[str, Any]) -> None:
        """An evaluation is finished. `result` is as `toolrl eval --json` prints it."""
