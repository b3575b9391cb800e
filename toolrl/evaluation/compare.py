"""Two results on the same tasks, task by task."""

from dataclasses import asdict, dataclass
from typing import Any

from toolrl.errors import InputError
from toolrl.evaluation.evaluate import Evaluation
from toolrl.evaluation.intervals import Estimate, difference_interval

_MUST_MATCH = ("tasks", "check")
_SHOULD_MATCH = ("tools", "template", "sampling")


@dataclass(frozen=True)
class Flip:
    task: str
    """`environment/row`."""
    prompt: str | None
    accuracy: float
    against: float


@dataclass(frozen=True)
class Comparison:
    result: Evaluation
    against: Evaluation
    difference: Estimate
    """In accuracy, paired by task."""
    gained: list[Flip]
    lost: list[Flip]
    unlike: list[str]
    """What differs between the two, apart from the model."""

    def to_json(self) -> dict[str, Any]:
        return self.result.to_json() | {
            "against": self.against.to_json(),
            "difference": asdict(self.difference),
            "flipped": {"gained": [asdict(each) for each in self.gained], "lost": [asdict(each) for each in self.lost]},
            "unlike": self.unlike,
        }


def compare_results(result: Evaluation, against: Evaluation) -> Comparison:
    ours, theirs = result.provenance, against.provenance
    if not (ours and theirs):
        raise InputError("One of the results doesn't record what it was measured on. Evaluate that model again.")
    if differing := [key for key in _MUST_MATCH if ours.get(key) != theirs.get(key)]:
        raise InputError(
            f"The results differ in their {' and '.join(differing)}, so a difference would say nothing of the models. "
            "Name the two models instead, and they are both evaluated on one recipe."
        )
    prompts = {each.key: each.task.prompt for each in (*against.episodes, *result.episodes)}
    both = [
        Flip(task, prompts.get(task), value, against.by_task[task])
        for task, value in result.by_task.items()
        if task in against.by_task
    ]
    if not both:
        raise InputError("No task was scored for both models.")
    return Comparison(
        result,
        against,
        difference_interval([each.accuracy - each.against for each in both]),
        [each for each in both if each.accuracy > each.against],
        [each for each in both if each.accuracy < each.against],
        [key for key in _SHOULD_MATCH if ours.get(key) != theirs.get(key)]
        + ["number of tasks"] * (result.tasks != against.tasks),
    )
