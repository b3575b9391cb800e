"""Tells a tool whose backend is down from a model that calls it badly, and waits for the backend to come back."""

import asyncio
import logging
import re
from collections import defaultdict

from toolrl.envs.environment import Environment
from toolrl.envs.session import Session
from toolrl.episode import Episode, Task, ToolCall, Turn
from toolrl.errors import OutageError
from toolrl.rollout.policies import ScriptedPolicy
from toolrl.rollout.runner import run_episode

_LEAST_CALLS = 2
_FIRST_WAIT, _LONGEST_WAIT = 1.0, 30.0


class OutageWatch:
    """Remembers a call that worked for each tool. When all of a tool's calls fail, it makes that one again."""

    def __init__(self, envs: list[Environment], patience: float) -> None:
        self._envs, self._patience = {env.name: env for env in envs}, patience
        self._worked: dict[tuple[str, str], tuple[Task, list[ToolCall]]] = {}
        for env in envs:
            self._remember(env.examples)

    def _remember(self, episodes: list[Episode]) -> None:
        for episode in (each for each in episodes if each.task.expected_calls is None):
            calls = [call for call in episode.tool_calls if call.succeeded]
            for number, call in enumerate(calls):  # a world's call may need those before it
                earlier = [] if call.name in self._envs[episode.env].executors else calls[:number]
                self._worked[episode.env, call.name] = episode.task, [*earlier, call]

    async def _is_down(self, env: Environment, tool: str, failed: list[ToolCall]) -> bool:
        task, calls = self._worked[env.name, tool]
        if not all(env.may_repeat(call.name) for call in calls):
            # It can't be tried, so go by the error: the same one whatever the arguments, and for several of them.
            errors = {re.sub(r"\d+", "", call.error or "") for call in failed}
            return len(errors) == 1 and len({repr(call.arguments) for call in failed}) > _LEAST_CALLS
        turns = [Turn("", calls=[ToolCall(call.name, call.arguments)]) for call in calls]
        session = Session(env.uncached(), task, with_user=False, with_limits=False, scored=False)
        again = await run_episode(ScriptedPolicy(turns), session)
        return not (len(again.tool_calls) == len(calls) and again.tool_calls[-1].succeeded)

    async def blame(self, episodes: list[Episode]) -> None:
        """Marks as unscored the episodes whose calls failed through no fault of the model's."""
        ran: dict[tuple[str, str], list[tuple[Episode, ToolCall]]] = defaultdict(list)
        for episode in episodes:
            for call in (each for each in episode.tool_calls if each.ran):
                ran[episode.env, call.name].append((episode, call))
        for (env, tool), own in ran.items():
            calls = [call for _, call in own]
            is_suspect = len(calls) >= _LEAST_CALLS and not any(call.succeeded for call in calls)
            if is_suspect and (env, tool) in self._worked and await self._is_down(self._envs[env], tool, calls):
                for episode, call in own:
                    episode.leave_unscored(
                        f"the tool `{tool}` fails even for a call that worked before: {call.error}", True
                    )
        self._remember(episodes)

    async def wait_out(self, episodes: list[Episode], waited: float) -> float | None:
        """Sleeps, and returns the time waited so far, if these episodes should be sampled again."""
        lost = [episode for episode in episodes if episode.outage]
        # Those that are left made no call, and training on them alone would teach nothing about the tool.
        usable = [each for each in episodes if not each.outage and (each.tool_calls or each.correct)]
        if len(lost) <= len(usable):
            return None
        if waited >= self._patience:
            raise OutageError(
                f"After {waited:.0f} s (`train.patience`), {lost[0].unscored}\nNothing was learned from that. "
                "When it is back, go on with --resume."
            )
        pause = min(max(waited, _FIRST_WAIT), _LONGEST_WAIT, self._patience - waited)
        logging.getLogger(__name__).warning("Waiting %.0f s, as %s", pause, lost[0].unscored)
        await asyncio.sleep(pause)
        return waited + pause
