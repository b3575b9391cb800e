"""The dry run's checks on what a model is to imitate: references, expected calls and logs."""

from toolrl.checks.audit.probes import spread
from toolrl.envs.environment import Environment
from toolrl.envs.replay import logged_episode, names_its_calls
from toolrl.episode import Episode
from toolrl.errors import InputError
from toolrl.findings import Finding, Level
from toolrl.recipe.schema import WarmStart
from toolrl.rollout.context import RolloutContext
from toolrl.rollout.references import play_references
from toolrl.tasks.records import LeftOut
from toolrl.tools.executor import argument_problems, unknown_tool
from toolrl.training.sft_data import ASKS_AN_UNSEEN_TASK, logged_episodes

_MOST_SECONDS, _MEASURED, _CALLS_CHECKED = 8.0, 200, 2000
_NOTABLE_SHARE = 0.02


def _cut_off(context: RolloutContext, env: Environment, episodes: list[Episode]) -> list[Finding]:
    try:
        lengths = [max(map(len, context.turn_ids(env, each))) for each in spread(episodes, _MEASURED)]
    except InputError:  # the warm start counts those that the template refuses
        return []
    cap = context.recipe.generation.max_new_tokens
    if (over := sum(length > cap for length in lengths)) <= _NOTABLE_SHARE * len(lengths):
        return []
    message = f"{over / len(lengths):.0%} of the solutions have a turn of over {cap} tokens, up to {max(lengths)}."
    return [Finding("reference_cut_off", "warning", f"{message} Raise `generation.max_new_tokens`.")]


def check_references(context: RolloutContext, env: Environment) -> list[Finding]:
    """Plays as many as a few seconds allow, and leaves the right ones in `env` for the audit."""
    if env.spec.tasks.calls:
        tasks = filter(names_its_calls, spread(env.train_tasks, _MEASURED))
        return _cut_off(context, env, [logged_episode(env, task) for task in tasks])
    if not (tasks_with := [task for task in env.train_tasks if task.reference]):
        return []
    called = {call.name for task in tasks_with for turn in task.reference or () for call in turn.calls}
    if spared := sorted(filter(env.has_side_effects, called)):
        message = f"The references were not played, as these may have side effects: {', '.join(spared)}."
        return [Finding("references", "info", f"{message} `train` will run their calls.")]
    left_out, first = LeftOut(), spread(tasks_with, _MEASURED)
    tasks_in_turn = list({task.index: task for task in (*first, *tasks_with)}.values())
    env.references = play_references(env, tasks_in_turn, left_out, most_seconds=_MOST_SECONDS)
    tried = len(env.references) + len(left_out)
    of_all = f", of {len(tasks_with):,} in all" * (tried < len(tasks_with))
    found = [Finding("references", "info", f"{len(env.references):,} of {tried:,} references are right{of_all}.")]
    level: Level = "warning" if env.references else "error"
    found += [Finding("bad_reference", level, f"References: {left_out}")] if left_out else []
    return found + _cut_off(context, env, list(env.references.values()))


def check_expected_calls(env: Environment) -> list[Finding]:
    """Where the schemas come from `tools`, the data may not have kept up with them."""
    unfit = LeftOut()
    for task in spread(env.tasks, _CALLS_CHECKED) if env.spec.tasks.calls and env.executors else ():
        own = [tool["function"]["name"] for tool in task.tools or ()]
        for call in (each.as_call() for each in task.expected_calls or () if each.name not in own):
            if call.name not in env.executors:
                unfit.add(unknown_tool(call.name, list(env.executors)), task.origin)
            elif problem := argument_problems(env.executors[call.name].tool.parameters, call.arguments):
                unfit.add(f"`{call.name}` has {problem}"[:200], task.origin)
    if not unfit:
        return []
    problem, places = max(unfit.origins.items(), key=lambda pair: len(pair[1]))
    message = f"{len(unfit):,} expected calls don't fit the tools, and would be learned all the same."
    return [Finding("bad_expected_call", "warning", f"{message} {places[0]}: {problem}")]


def check_warm_start(context: RolloutContext, settings: WarmStart) -> list[Finding]:
    left_out, is_logged = LeftOut(), settings.logs or any(env.spec.tasks.conversations for env in context.envs)
    counts = {
        "references (less any that are wrong)": sum(
            bool(task.reference) for env in context.envs for task in env.train_tasks
        ),
        "logged exchanges" if is_logged else "expected calls": len(logged_episodes(context, settings, left_out)),
        "examples": sum(len(env.examples) for env in context.envs) * context.recipe.imitates_examples,
    }
    sources = [f"{count:,} {what}" for what, count in counts.items() if count]
    sources += [f"the teacher at {settings.teacher.url}, which was not asked"] if settings.teacher else []
    level: Level = "info" if [*left_out.origins] == [ASKS_AN_UNSEEN_TASK] else "warning"  # that is as it should be
    found = [Finding("unusable_rows", level, f"Warm start: {left_out}")] if left_out else []
    return [*found, Finding("warm_start", "info", f"The warm start learns from {' and '.join(sources) or 'nothing'}.")]
