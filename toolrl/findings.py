"""Something that a check, the audit, a diagnosis or an alarm has to say."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

Level = Literal["info", "warning", "error"]


@dataclass(frozen=True)
class Finding:
    """One problem or note, with its evidence."""

    code: str
    level: Level
    message: str
    """Complete in itself: it ends with the remedy, if there is one."""
    strategy: str | None = None
    rewards: list[str] = field(default_factory=list)
    """The rewards at fault."""
    episodes: list[dict[str, Any]] = field(default_factory=list)
    """The evidence, as `rollout --json` prints episodes."""

    def to_json(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value}


@dataclass(frozen=True)
class Diagnosis:
    """Where sampled episodes fell out on their way to a right answer."""

    fates: dict[str, dict[str, int]]
    """For `unguided` episodes and for any `guided` ones: how many fell out at each stage."""
    flat_share: float
    findings: list[Finding]
