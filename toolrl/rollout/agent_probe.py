"""A look at an agent's first request, from which the checks and estimates learn its prompt and its tools."""

from toolrl.envs.agents.session import AgentSession
from toolrl.envs.environment import Environment
from toolrl.episode import StopReason, Task

_TASKS_TRIED = 3


async def _look(env: Environment, task: Task) -> str | None:
    assert env.agent is not None
    session = AgentSession(env, task, scored=False)
    try:
        await session.start()
        env.agent.sample = (task, request) if (request := session.episode.pending) else None
        await session.finish(StopReason.SCRIPT_ENDED)
    finally:
        await session.close()
    return None if env.agent.sample else session.episode.unscored


def probe_agent(env: Environment) -> str | None:
    """The agent gets no reply, so none of its tools run. Returns what is wrong, if it fails on each task tried."""
    problem = None
    for task in env.train_tasks[:_TASKS_TRIED]:
        if env.agent is None or env.agent.sample is not None:
            return None
        problem = env.event_loop.wait_for(_look(env, task))
    return problem
