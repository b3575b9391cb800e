"""Which kinds of help are worth their episodes, by how each has done lately."""

from dataclasses import dataclass, field

ANY_HELP = ""
_KEPT_A_STEP = 0.98
_GOOD_YIELD = 0.25


@dataclass
class Yields:
    """One environment's counts by kind of help: the tasks that got it, and those where it gained something."""

    given: dict[str, float] = field(default_factory=dict)
    gained: dict[str, float] = field(default_factory=dict)

    def of(self, name: str, at_first: float = _GOOD_YIELD) -> float:
        """A kind that has not been tried is taken to be good."""
        return (self.gained.get(name, 0.0) + at_first) / (self.given.get(name, 0.0) + 1)

    def chance(self, name: str) -> float:
        """That a failed task gets this help. Where no kind works, none is held back."""
        return min(1.0, self.of(name) / min(_GOOD_YIELD, self.of(ANY_HELP)))

    def count(self, name: str, has_gained: bool) -> None:
        self.given[name] = self.given.get(name, 0.0) + 1
        self.gained[name] = self.gained.get(name, 0.0) + has_gained

    def fade(self) -> None:
        """What didn't work may do so once the model has changed."""
        for counts in (self.given, self.gained):
            counts |= {name: count * _KEPT_A_STEP for name, count in counts.items()}
