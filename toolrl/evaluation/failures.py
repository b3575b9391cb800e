"""Why episodes are wrong: each by its first mistake, grouped by tool and argument, with what to do about it."""

import json
import re
from collections import defaultdict
from typing import Any, NamedTuple

from toolrl.episode import ANY_TOOL, Episode, ExpectedCall, ToolCall
from toolrl.evaluation.diagnosis import fate
from toolrl.rewards.calls import compared_calls, is_too_early, match_calls

_LONGER = "Train for longer"
ADVICE = {
    "no_call": "Give the tasks a `reference` and set `warm_start: true`, or add `env.examples` like these tasks.",
    "needless_call": "Add training tasks like these, in which no call, or no further call, is right.",
    "missing_call": "Add training tasks that need several calls, and check `generation.max_new_tokens`.",
    "call_too_early": "It passed a value that only a result could tell it. Add training tasks with dependent calls.",
    "wrong_tool": "Add training tasks for `{tool}`, or make its name and description tell it from the others.",
    "wrong_argument_name": f"{_LONGER}, or show the names with `tool_prompt: compact`. Rename any that are alike.",
    "missing_argument": "Add training tasks that use `{argument}`, and check that the data always has it there.",
    "wrong_value": f"{_LONGER}, and check that the data writes `{{argument}}` in one way. An `enum` lists the choices.",
    "malformed": f"{_LONGER}, with a warm start if you can, or add `bad_call`.",
    "cut_off": "Raise `generation.max_new_tokens`.",
    "tool_error": "The model reads the errors of `{tool}`, so make them say what to send.",
    "no_answer": "Add `no_answer`, or raise `env.max_turns`.",
    "result_ignored": "A result held the answer. Check that `env.check` takes the form in which the model gives it.",
    "wrong_answer": "The calls work, but are the wrong ones. Imitate more `reference`s, or use a larger model.",
}
_LONGEST_SHOWN = 300
_UNEXPECTED = re.compile(r"Additional properties are not allowed \('([^']*)'")
_REQUIRED = re.compile(r"'([^']*)' is a required property")
_OF_AN_ARGUMENT = re.compile(r"bad arguments: ([^\s.:]+)\S*: ")


class Cause(NamedTuple):
    """One kind of mistake, and where it was made. For `wrong_tool` and the like, that is what was expected."""

    kind: str
    tool: str | None = None
    argument: str | None = None


def _argument_cause(call: ToolCall, expected: ExpectedCall, episode: Episode) -> Cause | None:
    extra = [name for name in call.arguments if name not in expected.accepted]
    missing = [name for name in expected.accepted if name not in call.arguments and name not in expected.optional]
    if extra or missing:
        return Cause("wrong_argument_name" if extra else "missing_argument", call.name, (missing or extra)[0])
    for name, value in call.arguments.items():
        alone = ExpectedCall(call.name, {name: expected.accepted[name]}, loose=expected.loose)
        if match_calls([ToolCall(call.name, {name: value})], [alone], episode.task.tools or ()) < 1:
            return Cause("wrong_value", call.name, name)
    return None


def _against_expected(episode: Episode) -> Cause | None:
    calls, expected = compared_calls(episode)
    tools = episode.task.tools or ()
    if episode.task.logged and is_too_early(episode):
        return Cause("call_too_early", calls[0].name)
    if not expected:
        return Cause("needless_call", calls[0].name) if calls else None
    if not calls:
        return Cause("no_call", None if expected[0].name == ANY_TOOL else expected[0].name)
    expected, causes = list(expected), []
    while calls and expected:  # the closest pair first, as order doesn't matter
        pairs = [(n, m) for n in range(len(calls)) for m in range(len(expected))]
        n, m = max(pairs, key=lambda pair: match_calls([calls[pair[0]]], [expected[pair[1]]], tools))
        call, wanted = calls.pop(n), expected.pop(m)
        is_its_tool = call.name == wanted.name
        causes.append(_argument_cause(call, wanted, episode) if is_its_tool else Cause("wrong_tool", wanted.name))
    causes += [Cause("missing_call", each.name) for each in expected]
    return next(filter(None, [*causes, *(Cause("needless_call", each.name) for each in calls)]), None)


def _from_the_error(call: ToolCall) -> Cause:
    error = call.error or ""
    if error.startswith("there is no tool"):
        return Cause("wrong_tool", call.name[:80])
    kinds = {"wrong_argument_name": _UNEXPECTED, "missing_argument": _REQUIRED, "wrong_value": _OF_AN_ARGUMENT}
    for kind, pattern in kinds.items() if error.startswith("bad arguments") else ():
        if found := pattern.search(error):
            return Cause(kind, call.name, found[1][:80])
    return Cause("tool_error", call.name)


def cause_of(episode: Episode) -> Cause:
    expected, calls = episode.task.expected_calls, episode.tool_calls
    if any(turn.cut_off for turn in episode.turns) and not calls:
        return Cause("cut_off")
    if any(turn.malformed for turn in episode.turns) and (expected is not None or not calls):
        return Cause("malformed")
    if expected is not None:
        return _against_expected(episode) or Cause("wrong_answer" if episode.answer else "no_answer")
    if (ended := fate(episode.to_json())) in ("bad_arguments", "tool_error"):
        return _from_the_error(calls[0])
    return Cause(ended, calls[-1].name if calls and ended in ("wrong_answer", "result_ignored") else None)


def _example(episode: Episode) -> dict[str, str]:
    def written(calls: list[ToolCall]) -> str:
        return " ".join(f"{call.name}({json.dumps(call.arguments, ensure_ascii=False, default=str)})" for call in calls)

    task, said = episode.task, episode.turns[-1].text if episode.turns and not episode.turns[-1].calls else ""
    if task.expected_calls is None:
        wanted, got = "" if task.answer is None else str(task.answer), f"{written(episode.tool_calls)} {said}".strip()
    else:
        wanted = written([each.as_call() for each in task.expected_calls]) or "no call"
        got = written(episode.tool_calls) or said
    return {"prompt": task.prompt[:_LONGEST_SHOWN], "expected": wanted[:_LONGEST_SHOWN], "got": got[:_LONGEST_SHOWN]}


def group_failures(episodes: list[Episode]) -> list[dict[str, Any]]:
    """The largest first. Each wrong episode is in one group, and `tasks` are rows of its environment."""
    alike: dict[tuple[str, Cause], list[Episode]] = defaultdict(list)
    for episode in (each for each in episodes if each.correct is False):
        alike[episode.env, cause_of(episode)].append(episode)
    return [
        {
            **cause._asdict(),
            "count": len(own),
            "env": env,
            "tasks": sorted({episode.task.index for episode in own}),
            "example": _example(own[0]),
            "advice": ADVICE[cause.kind].format(tool=cause.tool, argument=cause.argument),
        }
        for (env, cause), own in sorted(alike.items(), key=lambda pair: -len(pair[1]))
    ]
