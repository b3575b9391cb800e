"""The audit of one environment, which needs no weights."""

import asyncio

from toolrl.audit.exploits import find_exploits
from toolrl.audit.leaks import find_constant_answer, find_leaks
from toolrl.audit.probes import choose_probes
from toolrl.audit.stage import Advantages, Stage
from toolrl.envs.environment import Environment
from toolrl.findings import Finding
from toolrl.rollout.setup import Setup

_MOST_SECONDS = 90


def audit(setup: Setup, env: Environment, assign: Advantages) -> list[Finding]:
    findings = find_leaks(env)
    if env.spec.world and env.spec.world.side_effects:
        return [*findings, Finding("audit_limited", "info", "The world has side effects, so no strategy was played.")]
    if not setup.recipe.train.audit or not env.train_tasks:
        return findings
    stage = Stage(setup, env, assign)

    async def play() -> None:
        async with asyncio.timeout(_MOST_SECONDS):
            findings.extend(await find_exploits(stage, choose_probes(env, setup.recipe.generation.max_new_tokens)))
            findings.extend(await find_constant_answer(stage))

    try:
        env.background.wait_for(play())
    except TimeoutError:
        message = f"The audit was given up after {_MOST_SECONDS} s, as the tools or rewards are slow."
        findings.append(Finding("audit_limited", "info", message))
    if stage.spared:
        message = f"The audit did not run these, which may have side effects: {', '.join(stage.spared)}."
        findings.append(Finding("audit_limited", "info", message))
    return findings
