"""Where episodes fall out on their way to a right answer, and what to change. It reads episodes as JSON."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from toolrl.episode import ANSWER_TOOLS, THINK_TOOL, Group
from toolrl.findings import Diagnosis, Finding
from toolrl.guidance.search.tries import why_no_search
from toolrl.rewards.matching import contains
from toolrl.rollout.context import RolloutContext

Record = dict[str, Any]

FATES = {
    "no_call": "Add `env.examples` that look like the tasks, and keep `train.guidance` on.",
    "malformed": "Add examples, lower `generation.temperature` to about 0.6, or add `bad_call`.",
    "bad_arguments": "Give the tool fewer arguments with plainer names, and show each in an example.",
    "wrong_call": "The call is not the log's. Imitate for longer, or add logs like these.",
    "tool_error": "Read the errors above. The model reads them too, so make them say what to send.",
    "cut_off": "Raise `generation.max_new_tokens`.",
    "no_answer": "Add `no_answer`, or raise `env.max_turns`.",
    "result_ignored": "Have the examples answer straight from the result, and check that `env.check` takes that form.",
    "wrong_answer": "Reward the call that leads to the answer, as `result_has_answer` does.",
    "unscored": "Fix the reward or the environment that failed.",
    "correct": "",
}
_BAD_ARGUMENTS = ("bad arguments", "there is no tool")
_NOTABLE_SHARE = 0.2


def _tool_calls(episode: Record) -> list[Record]:
    calls = [call for turn in episode["turns"] for call in turn["calls"]]
    return [call for call in calls if call["name"] not in (THINK_TOOL, *ANSWER_TOOLS)]


def fate(episode: Record) -> str:
    """The first thing that went wrong and was not put right later."""
    if episode["correct"] is not False:
        return "correct" if episode["correct"] else "unscored"
    turns = episode["turns"]
    calls = _tool_calls(episode)
    results = [call["result"] for call in calls if call["error"] is None and call["result"] is not None]
    if not calls and turns and turns[-1]["malformed"] and turns[-1].get("cut_off"):  # in the middle of a call
        return "cut_off"
    if not calls:
        return "malformed" if any(turn["malformed"] for turn in turns) else "no_call"
    if episode["stop_reason"] == "wrong_call":
        return "wrong_call"
    if not results:
        return "bad_arguments" if str(calls[0]["error"]).startswith(_BAD_ARGUMENTS) else "tool_error"
    if episode["stop_reason"] in ("called", "env_done"):
        return "wrong_answer"
    if not episode["answer"]:
        return "cut_off" if turns[-1].get("cut_off") else "no_answer"
    expected = episode.get("expected")
    accepted = expected if isinstance(expected, list) else [] if expected is None else [expected]
    return "result_ignored" if any(contains(text, each) for text in results for each in accepted) else "wrong_answer"


def _near_miss(text: str, tools: list[str]) -> str | None:
    """How a turn with no call tried to make one."""
    name = "(?:" + ("|".join(map(re.escape, tools)) or "(?!)") + ")"
    kinds = {
        "a call inside a code fence": rf"```[^`]*\b{name}\b",
        "a call as bare JSON, without its tags": rf"[\"'](?:name|tool|function)[\"']\s*:\s*[\"']{name}[\"']",
        "a call written as Python": rf"\b{name}\(",
        "a call with a tag of its own making": rf"<{name}\b|<(?:tool|function|call)[_ -]?\w*>",
    }
    return next((kind for kind, pattern in kinds.items() if re.search(pattern, text)), None)


def _near_misses(groups: list[Group], context: RolloutContext) -> Iterator[Finding]:
    envs = {env.name: env for env in context.envs}
    found: dict[str, list[Record]] = {}
    for episode in (episode for group in groups for episode in group.episodes if not episode.tool_calls):
        offered = [tool for turn in episode.turns if turn.request for tool in turn.request.tools]
        tools = [tool["function"]["name"] for tool in offered or envs[episode.env].schemas(episode.task)]
        texts = [turn.text for turn in episode.turns if not turn.malformed and not turn.calls]
        if kind := next(filter(None, (_near_miss(text, tools) for text in texts)), None):
            found.setdefault(kind, []).append(episode.to_json())
    for kind, episodes in found.items():
        message = f"Near miss, in {len(episodes)}: {kind}. The model wants the tool, and an example shows it the form."
        yield Finding("near_miss", "info", message, episodes=episodes[:1])


def diagnose(groups: list[Group], context: RolloutContext) -> Diagnosis:
    records = [episode.to_json() for group in groups for episode in group.episodes]
    sides = {
        side: Counter(fate(record) for record in records if record["guided"] == (side == "guided"))
        for side in ("unguided", "guided")
    }
    # Guided episodes are what a model that fails learns from, so their failures are the ones to mend.
    side = "guided" if sides["guided"] else "unguided"
    total = sides[side].total()
    findings = [
        Finding(name, "info", f"{count} of {total} {side} episodes: {name.replace('_', ' ')}. {FATES[name]}")
        for name, count in sides[side].most_common()
        if FATES[name] and count >= _NOTABLE_SHARE * total
    ]
    findings += _near_misses(groups, context)
    for cause, count in Counter(record["failure"] for record in records if record.get("failure")).most_common(2):
        findings.append(Finding("agent_failed", "info", f"In {count} of {len(records)} episodes, {cause}"))
    if flat := [group for group in groups if group.flat and len(group.episodes) > 1]:
        why = why_flat([episode.to_json() for group in flat for episode in group.episodes], context)
        message = f"{len(flat)} of {len(groups)} groups are flat, and would teach nothing. {why}"
        findings.append(Finding("flat_groups", "warning" if len(flat) == len(groups) else "info", message))
    fates = {side: {name: counts[name] for name in FATES} for side, counts in sides.items() if counts}
    return Diagnosis(fates, sum(group.flat for group in groups) / len(groups), findings)


def _cap_advice(context: RolloutContext) -> str | None:
    """Guided episodes have the same cap, so one that is too low for an example defeats all help."""
    turns = [ids for env in context.envs for example in env.examples for ids in context.turn_ids(env, example)]
    cap = context.recipe.generation.max_new_tokens
    if (longest := max(map(len, turns), default=0)) <= cap:
        return None
    return f"An example's turn is {longest} tokens, and turns are cut off at {cap}. Raise `generation.max_new_tokens`."


def why_no_success(episodes: list[Record], context: RolloutContext) -> str:
    """What to change where no episode is right: in the help that is available, and for the commonest failure."""
    guidance = context.recipe.train.guidance
    if guidance is None:
        return "Turn it on."
    if too_short := _cap_advice(context):
        return too_short
    advice = []
    for env in context.envs:
        name = f" of `{env.name}`" if len(context.envs) > 1 else ""
        if not env.examples:
            advice.append(f"Add a few worked `examples`{name}.")
        if guidance.search and (why := why_no_search(env)):
            advice.append(f"Search{name} is off, as {why}.")
    ((commonest, count),) = Counter(map(fate, episodes)).most_common(1)
    advice.append(f"{count} of the last {len(episodes)} episodes: {commonest.replace('_', ' ')}. {FATES[commonest]}")
    return " ".join([*advice, "To test the check, play a right episode with `toolrl rollout --script`."])


def why_flat(episodes: list[Record], context: RolloutContext) -> str:
    """Why the episodes of each group score alike, so that there is no gradient, and what to change."""
    fates = Counter(map(fate, episodes))
    if failures := [each["unscored"] for each in episodes if each["unscored"]][len(episodes) // 2 :]:
        return f"Most episodes are unscored. Fix this first: {failures[0]}"
    if fates["correct"] > len(episodes) / 2:
        return "The model gets these tasks right, so there is little left to learn. Stop, or bring harder tasks."
    if too_short := _cap_advice(context):
        return too_short
    has_calls = any(_tool_calls(each) for each in episodes)
    if not has_calls and fates["cut_off"] <= len(episodes) / 2:
        if not all(env.examples for env in context.envs):
            return "No episode calls a tool, so no call can be rewarded. Add a few worked `env.examples`."
        if not any(each["guided"] for each in episodes):
            return "No episode calls a tool, so no call can be rewarded. Turn `train.guidance` on."
        return "Not even guided episodes call a tool. Make `env.examples` more like the tasks, or use a larger model."
    if sum(any(turn["cut_off"] for turn in each["turns"]) for each in episodes) > len(episodes) / 2:
        return "Most episodes are cut off. Raise `generation.max_new_tokens`."
    return (
        "Episodes call tools, but all score the same. Reward partial progress, as `result_has_answer` and `f1` do, "
        "raise `train.group_size`, or start with easier tasks."
    )
