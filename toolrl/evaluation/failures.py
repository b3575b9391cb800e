"""Why episodes are wrong: each by its first mistake, grouped by tool and argument, with what to do about it."""

import json
import re
from collections import defaultdict
from typing import Any, NamedTuple

from toolrl.episode import ANY_TOOL, Episode, ExpectedCall, ToolCall
from toolrl.evaluation.conversations import first_slip, has_dialogue, has_invented, was_told_earlier
from toolrl.evaluation.diagnosis import fate
from toolrl.rewards.calls import compared_calls, is_too_early, match_calls
from toolrl.rewards.replies.wording import asks

_LONGER = "Train for longer"
ADVICE = {
    "no_call": "Give the tasks a `reference` and set `warm_start: true`, or add `env.examples` like these tasks.",
    "needless_call": "Add training tasks like these, in which no call, or no further call, is right.",
    "missing_call": "Add training tasks that need several calls, and check `generation.max_new_tokens`.",
    "call_too_early": "It called before it had all the values. Add tasks in which it must first ask, or look one up.",
    "asked_again": "It asked for what it had been told. Add conversations in which the user says that unasked.",
    "lost_value": "It was told `{argument}`, and passed something else. Add conversations that carry or reword it.",
    "invented_fact": "It stated what no result or message holds. Train for longer, with `reply` among the rewards.",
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


def _unless_lost(kind: str, expected: ExpectedCall, argument: str, episode: Episode) -> str:
    values = expected.accepted[argument]
    return "lost_value" if episode.task.logged and values and was_told_earlier(episode, values[0]) else kind


def _argument_cause(call: ToolCall, expected: ExpectedCall, episode: Episode) -> Cause | None:
    extra = [name for name in call.arguments if name not in expected.accepted]
    missing = [name for name in expected.accepted if name not in call.arguments and name not in expected.optional]
    if extra or missing:
        kind = "wrong_argument_name" if extra else _unless_lost("missing_argument", expected, missing[0], episode)
        return Cause(kind, call.name, (missing or extra)[0])
    for name, value in call.arguments.items():
        alone = ExpectedCall(call.name, {name: expected.accepted[name]}, loose=expected.loose)
        if match_calls([ToolCall(call.name, {name: value})], [alone], episode.task.tools or ()) < 1:
            return Cause(_unless_lost("wrong_value", expected, name, episode), call.name, name)
    return None


def _against_expected(episode: Episode) -> Cause | None:
    calls, expected = compared_calls(episode)
    tools = episode.task.tools or ()
    if episode.task.logged and is_too_early(episode):
        return Cause("call_too_early", calls[0].name)
    if episode.task.logged and calls and not expected and asks(episode.task.logged[-1].content):
        return Cause("call_too_early", calls[0].name)
    if episode.task.logged and expected and not calls and asks(episode.answer or ""):
        return Cause("asked_again", expected[0].name)
    if not expected:
        return Cause("needless_call", calls[0].name) if calls else None
    if not calls:
        return Cause("no_call", None if expected[0].name == ANY_TOOL else expected[0].name)
    expected = list(expected)
    causes = []
    while calls and expected:  # the closest pair first, as order doesn't matter
        pairs = [(n, m) for n in range(len(calls)) for m in range(len(expected))]
        n, m = max(pairs, key=lambda pair: match_calls([calls[pair[0]]], [expected[pair[1]]], tools))
        call = calls.pop(n)
        wanted = expected.pop(m)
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
    expected = episode.task.expected_calls
    calls = episode.tool_calls
    if episode.correct:
        return Cause("invented_fact")
    if any(turn.cut_off for turn in episode.turns) and not calls:
        return Cause("cut_off")
    if any(turn.malformed for turn in episode.turns) and (expected is not None or not calls):
        return Cause("malformed")
    if expected is not None:
        return _against_expected(episode) or Cause("wrong_answer" if episode.answer else "no_answer")
    if has_dialogue(episode) and (slip := first_slip(episode)):
        return Cause(*slip)
    if has_invented(episode):
        return Cause("invented_fact")
    if (ended := fate(episode.to_json())) in ("bad_arguments", "tool_error"):
        return _from_the_error(calls[0])
    return Cause(ended, calls[-1].name if calls and ended in ("wrong_answer", "result_ignored") else None)


def _conversation(episode: Episode) -> str:
    """A line for each message."""
    lines = []
    for message in (each for each in episode.messages if each["role"] != "system"):
        calls = [call["function"] for call in message.get("tool_calls", ())]
        written = [
            f"{call['name']}({json.dumps(call['arguments'], ensure_ascii=False, default=str)})" for call in calls
        ]
        text = " ".join(" ".join([message["content"], *written]).split())
        lines.append(f"{message['role']}: {text[:_LONGEST_SHOWN]}")
    return "\n".join(lines)


def _example(episode: Episode) -> dict[str, str]:
    def written(calls: list[ToolCall]) -> str:
        return " ".join(f"{call.name}({json.dumps(call.arguments, ensure_ascii=False, default=str)})" for call in calls)

    task = episode.task
    said = episode.turns[-1].text if episode.turns and not episode.turns[-1].calls else ""
    if task.expected_calls is None:
        wanted = "" if task.answer is None else str(task.answer)
        got = f"{written(episode.tool_calls)} {said}".strip()
    else:
        wanted = written([each.as_call() for each in task.expected_calls]) or "no call"
        got = written(episode.tool_calls) or said
    if episode.correct:
        wanted = str(task.answer or "")
        got = episode.answer or ""
    example = {"prompt": task.prompt, "expected": wanted, "got": got}
    example |= {"reply": "; ".join(episode.reply.reasons)} if episode.reply and has_invented(episode) else {}
    example = {name: text[:_LONGEST_SHOWN] for name, text in example.items()}
    return example | ({"conversation": _conversation(episode)} if episode.history or has_dialogue(episode) else {})


def group_failures(episodes: list[Episode]) -> list[dict[str, Any]]:
    """The largest first. `tasks` are rows of a group's environment.

    Each wrong episode is in one group. So is a conversation that passes the check and yet invents a fact.
    """
    alike: dict[tuple[str, Cause], list[Episode]] = defaultdict(list)
    for episode in (each for each in episodes if each.correct is False or (each.correct and has_invented(each))):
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
