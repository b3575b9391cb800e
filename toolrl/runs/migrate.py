"""Brings what an earlier toolrl stored up to today's form. No other module knows of an older one."""

from typing import Any

HEADER = "# Stored by toolrl, in recipe form 2.\n"
"""The first line of every recipe that toolrl stores. The first form had none."""
_DELETED = {"branch": 0, "probes": 1, "forks": 0, "from_reference": False}  # of `train`, with the value for "off"


def migrate_recipe(text: str, recipe: dict[str, Any]) -> list[str]:
    """Changes a stored `recipe`, as parsed from `text`, in place. Returns what the user should hear on resuming."""
    is_stored = "env" in recipe and "envs" in recipe  # only toolrl writes both, one of them as null
    if not is_stored or text.startswith(HEADER.strip()):
        return []
    envs = _mappings([recipe["env"]]) + _mappings(recipe["envs"])
    for env in envs:
        for tool in _mappings(env.get("tools")):
            _keep_live(tool)
    return [note for train in _mappings([recipe.get("train")]) for note in _migrate_exploration(train, envs)]


def migrate_teacher_rows(rows: list[dict[str, Any]], envs: list[str]) -> list[dict[str, Any]]:
    """They once lacked their environment. The teacher played each in turn, for about as many tasks."""
    return [{"env": envs[n * len(envs) // len(rows)]} | row for n, row in enumerate(rows)]


def _migrate_exploration(train: dict[str, Any], envs: list[dict[str, Any]]) -> list[str]:
    """Guidance once needed examples or logs. A run that explored in no way gets none now either."""
    sources = _mappings([env.get("tasks") for env in envs])
    has_references = any(each.get("reference") for each in sources) and train.get("from_reference") is not False
    used = [key for key, unused in _DELETED.items() if train.pop(key, None) not in (None, unused)]
    notes = [f"This run used `train.{key}`, which is gone. It goes on without it." for key in used]
    has_examples = any(env.get("examples") for env in envs) or any(each.get("conversations") for each in sources)
    if not (has_examples or has_references or {"forks", "from_reference"} & set(used)):
        train["guidance"] = None
    elif train.get("guidance") is not None:
        notes.append("This run goes on with today's guidance, which helps only with failed tasks, and in more ways.")
    return notes


def _mappings(values: Any) -> list[dict[str, Any]]:
    return [value for value in values if isinstance(value, dict)] if isinstance(values, list) else []


def _keep_live(tool: dict[str, Any]) -> None:
    """These ran without a mode, which now has to be stated."""
    is_whole_file = tool.get("type") == "function" and str(tool.get("ref")).endswith(".py")
    is_write = tool.get("type") == "http" and tool.get("method") not in (None, "GET", "HEAD", "OPTIONS")
    if tool.get("mode") is None and (is_whole_file or is_write or tool.get("type") == "mcp"):
        tool["mode"] = "live"
