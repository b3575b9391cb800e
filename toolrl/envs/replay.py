"""A logged conversation as an environment: its results answer the model's calls, and it is an episode to imitate."""

from dataclasses import replace

from toolrl.envs.environment import Environment
from toolrl.episode import ANY_TOOL, Episode, StopReason, Task, ToolCall, ToolSchema, Turn
from toolrl.rewards.matching import same_call


class Replay:
    """Answers a model's calls from a log. Nothing is run."""

    def __init__(self, task: Task, tools: list[ToolSchema]) -> None:
        self._tools = tools
        self._logged = [call for turn in task.logged or () for call in turn.calls]
        self._unused = list(self._logged)

    def holds(self, call: ToolCall) -> bool:
        return any(same_call(logged, call, self._tools) for logged in self._logged)

    def answer(self, call: ToolCall) -> None:
        """For a call that it holds. One that the log makes twice gets its results in turn, and then the last again."""
        unused = [n for n, logged in enumerate(self._unused) if same_call(logged, call, self._tools)]
        last = [logged for logged in self._logged if same_call(logged, call, self._tools)][-1]
        found = self._unused.pop(unused[0]) if unused else last
        call.result = "Done." if found.result is None else found.result

    @property
    def has_ended(self) -> bool:
        """The log stops at a call, and the model has got that far."""
        open_calls = sum(call.result is None for call in self._logged)
        reached = open_calls > sum(call.result is None for call in self._unused)
        return open_calls > 0 and (open_calls == len(self._logged) or (reached and not self._unused))


def names_its_calls(task: Task) -> bool:
    return task.expected_calls is not None and all(call.name != ANY_TOOL for call in task.expected_calls)


def logged_episode(env: Environment, task: Task) -> Episode:
    """A task's log or expected calls, as an episode that got it right."""
    calls = [expected.as_call() for expected in task.expected_calls or ()]
    turns = task.logged or [Turn("", calls=calls) if calls else Turn("", content=str(task.answer or "No tool fits."))]
    answer = None if turns[-1].calls else turns[-1].content
    reason = StopReason.CALLED if answer is None else StopReason.ANSWERED
    copies = [replace(turn, text=turn.content) for turn in turns]
    return Episode(task, env.name, env.opening(task), copies, reason, answer, correct=True)
