"""Help for a task that has a reference: its turns are forced."""

from toolrl.errors import InputError
from toolrl.guidance.failure import Failure
from toolrl.rollout.policies import Start


async def starts(failure: Failure) -> list[Start]:
    if (reference := failure.env.references.get(failure.task.index)) is None:
        return []
    try:
        return [Start(forced=tuple(failure.context.turn_ids(failure.env, reference)))]
    except InputError:  # the chat template refuses it
        return []
