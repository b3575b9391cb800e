"""Brings what an earlier toolrl stored up to today's form. No other module knows of an older one."""

from typing import Any

from toolrl.recipe.trl_settings import OPTIMIZER_KEYS, RL_KEYS, without_effect

HEADER = "# Stored by toolrl, in recipe form 2.\n"
"""The first line of every recipe that toolrl stores. The first form had none."""
READERS = 2
"""The version of the readers of tasks and tools, which `inputs.json` records."""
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
    has_lora = any(model.get("lora") is not None for model in _mappings([recipe.get("model")]))
    for train in _mappings([recipe.get("train")]):
        _migrate_optimizer(train, RL_KEYS, 3e-4 if has_lora else 3e-5)
    for warm_start in _mappings([recipe.get("warm_start")]):
        _migrate_optimizer(warm_start, OPTIMIZER_KEYS, 5e-4 if has_lora else 1e-4)
    for settings in _mappings([recipe.get("eval")]):
        settings.setdefault("set_aside", False)  # it must train on the tasks that it had
    return [note for train in _mappings([recipe.get("train")]) for note in _migrate_exploration(train, envs)]


def migrate_teacher_rows(rows: list[dict[str, Any]], envs: list[str]) -> list[dict[str, Any]]:
    """They once lacked their weights and environment. The teacher played each in turn, for about as many tasks."""
    return [
        {"env": envs[n * len(envs) // len(rows)], "weights": [1.0] * len(row["trained"])} | row
        for n, row in enumerate(rows)
    ]


def _migrate_optimizer(section: dict[str, Any], keys: tuple[str, ...], fixed_rate: float) -> None:
    """A rate of null stood for a fixed one, and TRL's keys were accepted even where they did nothing."""
    if section.get("learning_rate", "auto") is None:
        section["learning_rate"] = fixed_rate
    for settings in _mappings([section.get("trl")]):
        for key in without_effect(settings, keys, bool(section.get("max_staleness"))):
            del settings[key]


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


def migrate_validations(lines: list[dict[str, Any]], has_warm_start: bool) -> list[dict[str, Any]]:
    """Step 0 was once validated only after any warm start, and seldom said which model that was."""
    phase = "warm_start" if has_warm_start else "before"
    return [line if line["step"] else {"phase": phase} | line for line in lines]


def unmarked_best_step(validations: list[dict[str, Any]]) -> int | None:
    """The step in a `best/` that doesn't state it: the highest trained model, and of equals the latest."""
    trained = [line for line in validations if line["step"] or line.get("phase") == "warm_start"]
    return max((line["metrics"]["accuracy"]["mean"], line["step"]) for line in trained)[1] if trained else None


def last_step_of(after: dict[str, Any]) -> int:
    """How far the run had got at this closing evaluation, which once was always of that step."""
    return after.get("last_step", after["step"])


def is_read_as_today(inputs: dict[str, Any]) -> bool:
    """Earlier versions read some logs, schemas and labels otherwise, so the same data may now give other tasks."""
    return inputs.get("readers") == READERS
