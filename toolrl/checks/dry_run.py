"""Checks a whole recipe without loading weights."""

import functools
from dataclasses import dataclass, field, replace
from typing import Any

from toolrl.algorithms.advantages import assign_advantages, load_estimator
from toolrl.checks.audit.run import audit
from toolrl.checks.duration import Duration, estimate_duration
from toolrl.checks.imitation import check_expected_calls, check_references, check_warm_start
from toolrl.checks.memory import check_memory
from toolrl.envs.agents.session import HAS_A_CACHE, NEVER_CALLED
from toolrl.envs.environment import Environment
from toolrl.episode import Episode
from toolrl.errors import InputError
from toolrl.evaluation.evaluate import NONE_HELD_OUT
from toolrl.findings import Finding, Level
from toolrl.guidance.explore import evidence_of_examples
from toolrl.guidance.search.search import why_search_is_off
from toolrl.recipe.load import texts_in
from toolrl.recipe.schema import Recipe, Train
from toolrl.rollout.agent_probe import probe_agent
from toolrl.rollout.context import RolloutContext
from toolrl.rollout.examples import example_problem
from toolrl.tasks.readers.text import detected
from toolrl.training.batch import TrainingSample, episode_samples
from toolrl.training.micro_batches import computed_tokens
from toolrl.training.teacher_sources import check_teacher

_FEW_HELD_OUT = 30
_WILD_RATE, _USUAL = 0.01, "The usual range is 1e-6 to 1e-3."
_UNSET_SAMPLING = {"temperature": None, "top_p": 1.0}
_STAND_IN = "(its thinking)"


@dataclass(frozen=True)
class Preview:
    """One environment as the model will meet it."""

    env: str
    train_tasks: int
    eval_tasks: int
    tools: dict[str, str]
    """Each tool's mode."""
    prompt: str
    """The first training task's, exactly."""
    prompt_tokens: int
    examples: list[Episode]
    rows: list[list[tuple[str, bool]]]
    """The training rows of the example that has most, as runs of text that do or don't carry loss."""

    def to_json(self) -> dict[str, Any]:
        rows = [[{"text": text, "loss": loss} for text, loss in row] for row in self.rows]
        return vars(self) | {"examples": [episode.to_json() for episode in self.examples], "rows": rows}


@dataclass(frozen=True)
class DryRun:
    """What a dry run found."""

    findings: list[Finding]
    envs: list[Preview] = field(default_factory=list)
    memory: dict[str, float] = field(default_factory=dict)
    """Estimated bytes at the peak, by use."""
    seconds: float | None = None
    """The estimated time of the whole run, on this machine."""

    def has(self, level: str) -> bool:
        return any(finding.level == level for finding in self.findings)

    def to_json(self) -> dict[str, Any]:
        findings = [finding.to_json() for finding in self.findings]
        envs = [env.to_json() for env in self.envs]
        return {"findings": findings, "envs": envs, "memory": self.memory, "seconds": self.seconds}


def tool_modes(env: Environment) -> dict[str, str]:
    modes: dict[str, str] = {name: executor.mode for name, executor in env.executors.items()}
    if env.world and env.spec.world:
        modes |= {tool["name"]: env.spec.world.mode_of(tool["name"]) or "live" for tool in env.world.tools}
    if env.agent and env.agent.sample:
        modes |= {tool["function"]["name"]: "live" for tool in env.agent.sample[1].tools}
    return modes


def check_environments(context: RolloutContext) -> list[Finding]:
    """The checks and the audit, which `train` makes too."""
    load_estimator(context.recipe.train.advantage)
    findings = [Finding("tool_left_out", "warning", note) for note in context.envs[0].resources.notes]
    findings += _rate_findings(context.recipe) + _encoding_findings(context.recipe)
    for env in context.envs:
        checked = _agent_findings(context, env) if env.agent else _tool_findings(env)
        checked += _task_findings(env) + _example_findings(context, env)
        found = [Finding(*each) for each in checked + _cost_findings(context.recipe.train, env)]
        found += check_expected_calls(env) + (check_teacher(context, env.spec.teacher) if env.spec.teacher else [])
        found += audit(context, env, functools.partial(assign_advantages, settings=context.recipe.train))
        findings += [replace(f, message=f"{env.name}: {f.message}") if len(context.envs) > 1 else f for f in found]
    return findings


def _rate_findings(recipe: Recipe) -> list[Finding]:
    """Adam moves each weight by about the learning rate, and weights are about 0.1."""
    warm = recipe.warm_start
    rates = {"train": (recipe.learning_rate, recipe.train.trl)}
    rates |= {"warm_start": (warm.learning_rate, warm.trl)} if warm and isinstance(warm.learning_rate, float) else {}
    return [
        Finding(
            "learning_rate", "warning", f"`{place}.learning_rate` is {rate:g}, which would wreck the model. {_USUAL}"
        )
        for place, (rate, trl) in rates.items()
        if rate >= (1.0 if trl.get("optim") == "sgd" else _WILD_RATE)
    ]


def _encoding_findings(recipe: Recipe) -> list[Finding]:
    named = set(texts_in(recipe.model_dump(mode="json")))
    return [
        Finding("encoding", "info", f"{path.name} is read as {encoding}. If its text looks wrong, set `encoding`.")
        for path, encoding in detected.items()
        if str(path) in named and not encoding.lower().startswith(("utf-8", "ascii"))
    ]


_Found = list[tuple[str, Level, str]]


def _tool_findings(env: Environment) -> _Found:
    live = ", ".join(name for name, mode in tool_modes(env).items() if mode == "live")
    if not any(env.schemas(task) for task in env.tasks):
        return [("no_tools", "warning", "There are no tools. Add some under `env.tools`.")]
    if env.spec.tasks.expects_calls:  # nothing runs
        return []
    return [("live_tools", "info", f"These run live, with whatever the model sends: {live}.")] if live else []


def _agent_findings(context: RolloutContext, env: Environment) -> _Found:
    if problem := probe_agent(env):
        return [("agent_failed", "error", f"On each of the first tasks, {problem}")]
    assert env.agent is not None and env.agent.sample is not None
    task, request = env.agent.sample
    names = ", ".join(tool_modes(env)) or "it offers the model none"
    message = f"toolrl can't intercept an agent's own tools, so they run live, with whatever the model sends: {names}."
    found: _Found = [("live_tools", "info", message)]
    if any(NEVER_CALLED in (example.unscored or "") for example in env.examples):
        found.append(("agent_failed", "error", HAS_A_CACHE))
    if (length := len(context.prompt_ids(env, task))) >= context.max_context:
        message = f"The agent's first request is {length:,} tokens, and the context holds {context.max_context:,}."
        found.append(("agent_failed", "error", f"{message} Shorten it, or raise `generation.max_context`."))
    if own := [name for name, unset in _UNSET_SAMPLING.items() if request.sampling.get(name, unset) != unset]:
        message = f"The agent sets {' and '.join(own)}. Training and evaluation ignore that, and use the recipe's."
        found.append(("agent_sampling", "info", message))
    if unserved := ", ".join(sorted(request.sampling.keys() - {"temperature", "top_p", "seed"})):
        message = f"The agent sets {unserved}. Training ignores that, and `toolrl serve --model` refuses it."
        found.append(("agent_sampling", "info", message))
    return found


def _search_finding(context: RolloutContext, env: Environment, most_tries: int) -> Finding:
    why = env.event_loop.wait_for(why_search_is_off(env, evidence_of_examples(env), most_tries))
    message = f"Search is off, as {why}." if why else f"Search is on: up to {most_tries:,} tries for a failed task."
    return Finding("search", "info", f"{env.name}: {message}" if len(context.envs) > 1 else message)


def _cost_findings(train: Train, env: Environment) -> _Found:
    costs = [each.label for each in env.spec.rewards.turn if each.is_penalty and each.role == "score" and each.weight]
    if not (costs and train.advantage == "mt_grpo" and train.scale_advantages):
        return []
    message = (
        f"`mt_grpo` scales each turn's rewards apart, so {' and '.join(costs)} can count as much as the outcome at any "
        "weight. To keep a cost small, set `train.advantage: turn_return` or `train.scale_advantages: false`."
    )
    return [("scaled_costs", "info", message)]


def _task_findings(env: Environment) -> _Found:
    found: _Found = []
    if not env.eval_tasks:
        found.append(("no_eval_tasks", "error", NONE_HELD_OUT))
    elif len(env.eval_tasks) < _FEW_HELD_OUT:
        found.append(("few_eval_tasks", "info", f"Only {len(env.eval_tasks)} tasks are held out: intervals are wide."))
    check = env.rubric.check.spec
    nested = (task for task in env.tasks if any(isinstance(each, dict) for each in task.accepted_answers))
    if check.needs_answer and check.type != "json_equal" and (task := next(nested, None)):
        inner = next(key for each in task.accepted_answers if isinstance(each, dict) for key in (*each, "KEY"))
        remedy = f"Name a part, as in `answer: {env.spec.tasks.answer}.{inner}`, or use `json_equal` or `tasks.calls`."
        found.append(("nested_answer", "warning", f"{task.origin}: the answer is a mapping, and not text. {remedy}"))
    if env.left_out:
        found.append(("unusable_rows", "warning", str(env.left_out)))
    if (most := max(len(task.logged or ()) for task in env.tasks)) > env.spec.max_turns:
        found.append(("too_few_turns", "warning", f"A logged exchange takes {most} turns. Raise `env.max_turns`."))
    share = len(env.eval_tasks) / len(env.tasks)
    if not env.spec.eval_tasks and len(env.tasks) >= 100 and not 1 / 3 < share / env.spec.holdout < 3:
        message = f"{share:.0%} of the tasks are held out, because many share a prompt. Give `eval_tasks` instead."
        found.append(("lopsided_split", "warning", message))
    user = env.spec.user
    if user and user.script and (most := max(len(user.lines(task)) for task in env.tasks)) >= env.spec.max_turns:
        found.append(("too_few_turns", "warning", f"A user speaks {most} more times. Raise `env.max_turns` past that."))
    return found


def _example_findings(context: RolloutContext, env: Environment) -> _Found:
    found: _Found = [
        ("bad_example", "warning", f"Example {number} would teach the wrong thing: {problem}.")
        for number, example in enumerate(env.examples, 1)
        if (problem := example_problem(example))
    ]
    if (most := max((len(example.turns) for example in env.examples), default=0)) > env.spec.max_turns:
        found.append(("too_few_turns", "warning", f"An example takes {most} turns. Raise `env.max_turns` to that."))
    if context.recipe.train.guidance is None:
        return found
    if not env.examples and (context.recipe.warm_start or env.spec.tasks.reference):
        return found
    if not env.examples:
        return [("no_examples", "info", "There are no `examples`, so a model that calls no tool may never start to.")]
    task = env.train_tasks[0]
    length = len(context.guided_transcript(env, Episode(task, opening=env.opening(task))).ids)
    if length + context.recipe.generation.max_new_tokens > context.max_context:
        remedy = "Use fewer examples, or raise `generation.max_context`."
        found.append(("examples_too_long", "warning", f"A guided prompt is {length:,} tokens, too many. {remedy}"))
    return found


def _coverage(duration: Duration) -> Finding:
    once = f"One pass over all of it takes about {duration.epoch_seconds / 60:.1f} minutes here."
    if duration.epochs >= 1:
        message = f"The budget covers 100% of the warm start's data, about {duration.epochs:.1f} times. {once}"
    else:
        share = min(duration.epochs, 0.99)  # which would otherwise round to all of it
        message = f"The budget covers about {share:.0%} of the warm start's data. {once} Raise `train.minutes`."
    return Finding("budget_coverage", "info", message)


def _runs_of_text(context: RolloutContext, row: TrainingSample) -> list[tuple[str, bool]]:
    trained = set(row.trained)
    starts = [n for n in range(len(row.ids)) if n == 0 or (n in trained) != (n - 1 in trained)]
    spans = zip(starts, [*starts[1:], len(row.ids)], strict=True)
    return [(context.chat.decode(row.ids[start:end]), start in trained) for start, end in spans]


def _with_thinking(example: Episode) -> Episode:
    """An example holds no reasoning, which is what makes a reasoning model's rows split."""
    return replace(example, turns=[replace(turn, reasoning=_STAND_IN) for turn in example.turns])


def _preview(context: RolloutContext, env: Environment, findings: list[Finding]) -> Preview:
    examples = [context.with_tokens(env, example) for example in env.examples]
    referenced = [
        context.with_tokens(env, each) for each in [*env.references.values()][: bool(env.agent and not examples)]
    ]
    cap = context.recipe.generation.max_new_tokens
    if (longest_turn := max((len(turn.output_ids) for each in examples for turn in each.turns), default=0)) > cap:
        message = f"An example's turn is {longest_turn} tokens, and `generation.max_new_tokens` cuts it off at {cap}."
        findings.append(Finding("example_cut_off", "warning", message))
    thinking = [context.with_tokens(env, _with_thinking(each)) for each in env.examples if context.chat.reasons]
    rows = max(map(episode_samples, [*examples, *thinking, *referenced]), key=len, default=[])
    if len(rows) > 1:
        cause = "The agent rewrites its history, or holds several" if env.agent else "Earlier turns are rewritten"
        cost = computed_tokens(sorted(rows, key=lambda row: row.ids), shared=True)
        message = (
            f"{cause}, so an example trains as {len(rows)} rows. With shared prefixes they cost "
            f"{cost:,} tokens, against {len(rows[-1].ids) - 1:,} for its last row alone."
        )
        findings.append(Finding("split_rows", "info", message))
    prompt, counts = context.prompt_ids(env, env.train_tasks[0]), (len(env.train_tasks), len(env.eval_tasks))
    shown = [_runs_of_text(context, row) for row in rows]
    return Preview(env.name, *counts, tool_modes(env), context.chat.decode(prompt), len(prompt), examples, shown)


def check_recipe(context: RolloutContext) -> DryRun:
    from toolrl.engines.factory import choose_engine
    from toolrl.modeling.fast_path import FastPath, why_not_by_config
    from toolrl.modeling.hardware import Hardware

    recipe = context.recipe
    hardware = Hardware.detect(recipe.model.dtype)
    findings = [Finding("tool_format", "info", f"Tool format: {context.chat.note}.")]
    try:
        hardware = Hardware.detect(recipe.model.dtype, recipe.model.device)
        _, why = choose_engine(recipe.generation.engine, hardware, training=True)
        findings.append(Finding("engine", "info", f"Engine: {why}."))
    except InputError as error:  # the recipe may be meant for another machine
        findings.append(Finding("engine", "warning", str(error)))
    if why_not := why_not_by_config(context.source.config, context.max_context):
        findings.append(Finding("engine", "info", FastPath(why_not).note))
    if recipe.train.trl or (recipe.warm_start and recipe.warm_start.trl):
        from toolrl.training.trl_config import rl_config, warm_start_config

        rl_config(recipe, hardware, None)
        if recipe.warm_start:
            warm_start_config(recipe, recipe.warm_start, hardware, None, updates=1, auto_rate=1.0)
    for env in context.envs:
        if problem := probe_agent(env):
            return DryRun([Finding("agent_failed", "error", f"On each of the first tasks, {problem}")])
        findings += check_references(context, env)
    findings += check_warm_start(context, recipe.warm_start) if recipe.warm_start else []
    findings += check_environments(context)
    if guidance := recipe.train.guidance:
        findings += [_search_finding(context, env, guidance.search) for env in context.envs]
    previews = [_preview(context, env, findings) for env in context.envs]
    memory, fits = check_memory(context, hardware)
    duration = estimate_duration(context, hardware)
    seconds = duration.seconds
    if context.recipe.warm_start and context.recipe.train.minutes:
        findings.append(_coverage(duration))
    parts = ", ".join(f"{phase} {value / 60:.1f}" for phase, value in seconds.items() if phase != "start")
    message = f"Time: about {sum(seconds.values()) / 60:.1f} minutes here ({parts}), and whatever the tools take."
    return DryRun([*findings, *fits, Finding("time", "info", message)], previews, memory, sum(seconds.values()))
