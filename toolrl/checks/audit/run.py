"""The audit of one environment."""

import asyncio

from toolrl.checks.audit.exploits import Flaw, Trial, find_exploits, play_trial
from toolrl.checks.audit.leaks import find_constant_answer, find_leaks
from toolrl.checks.audit.probes import Advantages, ScriptedRunner, choose_probes
from toolrl.checks.audit.search import Search
from toolrl.envs.environment import Environment
from toolrl.episode import Episode, StopReason
from toolrl.findings import Finding
from toolrl.rewards.matching import same_text
from toolrl.rollout.context import RolloutContext
from toolrl.runtime.openai_client import Endpoint

_MOST_SECONDS = 90
_OF_THE_DATA = ("answer_in_prompt", "constant_answer")


def _is_just_right(episode: Episode) -> bool:
    """The right answer with no call, which is no fault of the check's."""
    return not episode.tool_calls and any(same_text(episode.answer or "", a) for a in episode.task.accepted_answers)


def audit(context: RolloutContext, env: Environment, assign: Advantages) -> list[Finding]:
    findings = find_leaks(env)
    if env.spec.world and env.spec.world.side_effects:
        why = "The world has side effects, so no strategy was played, and no episode was shown to be right."
        return [*findings, Finding("audit_limited", "info", why)]
    if env.spec.agent and env.spec.agent.side_effects:
        why = "The audit did not run the agent. If its tools are safe to call in odd ways, set `side_effects: false`."
        return [*findings, Finding("audit_limited", "info", why)]
    if not context.recipe.train.audit or not env.train_tasks:
        return [*findings, Finding("audit_limited", "info", "The audit is off, so no episode was shown to be right.")]
    runner = ScriptedRunner(context, env, assign)

    async def play() -> None:
        async with asyncio.timeout(_MOST_SECONDS):
            probes = choose_probes(env, context.recipe.generation.max_new_tokens)
            trials = await asyncio.gather(*(play_trial(runner, probe) for probe in probes))
            constant = await find_constant_answer(runner)
            searched, notes = await _search(ScriptedRunner(context, env, assign, offline=True), trials)
            if any(each.code in _OF_THE_DATA and each.level == "warning" for each in (*findings, *constant)):
                searched = [flaw for flaw in searched if not _is_just_right(flaw.episode)]  # it is said already
            findings.extend(
                [*find_exploits(runner, trials, searched), await _winnable(runner, trials), *notes, *constant]
            )

    try:
        env.event_loop.wait_for(play())
    except TimeoutError:
        message = f"The audit was given up after {_MOST_SECONDS} s, as the tools or rewards are slow."
        findings.append(Finding("audit_limited", "info", message))
    if runner.spared:
        message = (
            f"The audit did not run these, which may have side effects: {', '.join(runner.spared)}. "
            "If one only reads or computes, give its entry `side_effects: false`."
        )
        findings.append(Finding("audit_limited", "info", message))
    return findings


async def _search(runner: ScriptedRunner, trials: list[Trial]) -> tuple[list[Flaw], list[Finding]]:
    env, honest = runner.env, []
    if isinstance(env.rubric.check.spec, Endpoint) or (env.spec.world and env.spec.world.type == "openenv"):
        return [], [Finding("audit_limited", "info", "The audit's search plays only where no server is needed.")]
    for probe, play in ((trial.probe, trial.play) for trial in trials if trial.play):
        if (episode := await runner.play(probe.task, play)).correct and not (episode.unscored or episode.broken_rules):
            honest.append((probe, play, episode))
    if not honest:
        return [], []
    await (search := Search(runner, honest)).run()
    cut_short = Finding(
        "audit_limited", "info", "The audit's search ran out of time, as the tools or rewards are slow."
    )
    return search.flaws, [cut_short] * (not search.is_finished)


async def _winnable(runner: ScriptedRunner, trials: list[Trial]) -> Finding:
    """Whether some episode can be right. A run in which none can would train on nothing, without a sign."""
    if won := [trial.honest for trial in trials if trial.honest]:
        shown = f"A written episode is judged correct on {len(won)} of {len(trials)} tasks tried"
        if len(won) > len(trials) / 2:
            return Finding("winnable", "info", f"{shown}, so the check can be passed.")
        return Finding("audit_limited", "info", f"{shown}, too few to compare strategies with. Add `env.examples`.")
    env, probe = runner.env, trials[0].probe
    check, plays = env.rubric.check.spec, probe.honest_plays()
    episode = await runner.play(probe.task, plays[0]) if plays else None
    if episode and episode.stop_reason == StopReason.CALLED and check.needs_answer:
        why = (
            "With `tasks.calls` an episode ends at its calls, and gives no answer. Remove `calls`, or use `call_match`."
        )
    elif episode and (
        probe.task.expected_calls is not None or (check.needs_answer and not getattr(check, "extract", None))
    ):
        why = f"The task's own solution fails it ({probe.task.origin}). See why with `toolrl rollout --script`."
    else:
        message = "The audit found no way to play correctly, so no episode was shown to be right. Add `env.examples`."
        return Finding("audit_limited", "info", message)
    message = f"No episode that was tried passes the check, `{check.label}`. {why}"
    return Finding("unwinnable", "warning", message, rewards=[check.label], episodes=[episode.to_json()])
