"""A verifiers environment as an agent. This runs under that environment's own Python, so it imports little else.

It never goes through verifiers' command line, which is what uploads results.
"""

import functools
import itertools
import json
import os
from collections import Counter
from collections.abc import Iterator
from typing import Any

from verifiers.v1.clients import EvalClientConfig, ModelContext
from verifiers.v1.configs.agent import agent_config_fields
from verifiers.v1.utils.loaders import load_environment, load_harness, resolve_env_config


@functools.cache
def _environment() -> Any:
    """verifiers' defaults are a cloud sandbox and a shell. Here they are this machine and no shell."""
    stated = json.loads(os.environ["TOOLRL_VERIFIERS"])
    config: dict[str, Any] = {"taskset": {"id": stated}} if isinstance(stated, str) else stated
    resolved = resolve_env_config(json.loads(json.dumps(config)))
    for role, harness in resolved.agent_harnesses().items():
        own = config.setdefault(role, {})
        if agent_config_fields(resolved)[role].harness is None and harness.id == "bash":
            own["harness"] = {"id": "null"}
        elif "runtime" not in own and load_harness(harness).EXECUTES_CODE:
            raise ValueError(f"the harness `{harness.id}` runs the model's code. Choose where, with `{role}.runtime`")
        own.setdefault("runtime", {"type": "subprocess"})
    return load_environment(resolve_env_config(config))


_loaded: list[Any] = []


@functools.cache
def _unread() -> Iterator[Any]:
    return iter(_environment().taskset)


def _first(count: int) -> list[Any]:
    """A taskset may have no end."""
    _loaded.extend(itertools.islice(_unread(), max(0, count - len(_loaded))))
    return _loaded[:count]


def tasks(count: int) -> list[dict[str, Any]]:
    """The prompt is only a label, which tells tasks apart in the split and the report. verifiers sends the real one."""
    data = [task.data for task in _first(count)]
    texts = [each.prompt.strip() if isinstance(each.prompt, str) else "" for each in data]
    counts = Counter(texts)
    return [
        {"prompt": text if text and counts[text] == 1 else each.name or f"Task {row}", "row": row}
        for row, (each, text) in enumerate(zip(data, texts, strict=True))
    ]


async def run(row: int) -> dict[str, Any]:
    env = _environment()
    client = EvalClientConfig(base_url=os.environ["OPENAI_BASE_URL"], api_key_var="OPENAI_API_KEY")
    async with env.serving():
        episode = await env.run_episode(_first(row + 1)[row], ModelContext("toolrl", client))
    if not episode.ok:
        errors = [*episode.errors, *(error for trace in episode.traces for error in trace.errors)]
        raise RuntimeError("; ".join(f"{error.type}: {error.message}" for error in errors) or "the episode failed")
    traces = [trace for trace in episode.traces if trace.agent.trainable] or episode.traces
    rewards = {name: reward.value for trace in traces for name, reward in trace.rewards.items() if reward is not None}
    score = sum(trace.reward for trace in traces) / len(traces)
    return {"answer": traces[-1].last_reply, "score": score, "state": rewards}
