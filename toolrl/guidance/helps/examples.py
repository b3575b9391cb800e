"""Help for a model that doesn't yet call and then finish: it sees the worked examples before the task."""

from toolrl.guidance.failure import Failure
from toolrl.rollout.policies import Start


async def starts(failure: Failure) -> list[Start]:
    needs_no_call = failure.task.expected_calls == []
    if not failure.env.examples or (failure.knows_the_form and not needs_no_call):
        return []
    return [Start(examples=True)] * failure.room_to_sample
