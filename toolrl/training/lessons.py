"""The episodes that a warm start learns from, as training rows."""

import random
from dataclasses import replace

from toolrl.envs.replay import logged_episode
from toolrl.episode import Episode
from toolrl.errors import InputError, WorkError
from toolrl.recipe.warm_start import Teacher, WarmStart
from toolrl.rollout.lanes import Job, seed_of
from toolrl.rollout.script import replay_example
from toolrl.rollout.served import ServedPlayer
from toolrl.rollout.setup import Setup
from toolrl.runs.events import Observer
from toolrl.tasks.load import load_tasks
from toolrl.tasks.rows import LeftOut
from toolrl.tasks.split import plain_words
from toolrl.training.rows import Row, episode_rows


def logged_episodes(setup: Setup, settings: WarmStart, left_out: LeftOut) -> list[Episode]:
    if settings.logs is None:
        own = [env for env in setup.envs if env.spec.tasks.expects_calls and settings.teacher is None]
        return [logged_episode(env, task) for env in own for task in env.train_tasks]
    unseen = {plain_words(task.prompt) for env in setup.envs for task in (*env.eval_tasks, *env.validation_tasks)}
    tasks = load_tasks(settings.logs, left_out=left_out)
    leaking = {task.conversation or task.origin for task in tasks if plain_words(task.prompt) in unseen}
    episodes = []
    for task in tasks:
        if (task.conversation or task.origin) in leaking:
            left_out.add("its conversation asks a held-out or validation task", task.origin)
            continue
        called = {call.name for call in task.expected_calls or ()}
        env = max(setup.envs, key=lambda env: len(called & env.executors.keys()))
        if env.spec.system:  # RL and serving will see that one alone
            task = replace(task, messages=[each for each in task.messages if each["role"] != "system"])
        episodes.append(logged_episode(env, task))
    return episodes


def taught_episodes(setup: Setup, teacher: Teacher, observer: Observer) -> list[Episode]:
    """Those that are right, keep the rules, and hold no mistake to imitate."""
    rng = random.Random(setup.recipe.train.seed)
    jobs = [
        Job(env, task, seed_of("teacher", task.index, sample), teacher.temperature, rewards=False)
        for env in setup.envs
        for task in rng.sample(env.train_tasks, min(teacher.tasks, len(env.train_tasks)))
        for sample in range(teacher.samples)
    ]
    player = ServedPlayer(setup.recipe, setup.envs, teacher, teacher.max_tokens)
    observer.begin(f"Asking {player.model}", len(jobs))
    played = player.play(jobs, lambda episode: observer.advance())
    clean = [e for e in played if not e.broken_rules and not any(turn.malformed or turn.cut_off for turn in e.turns)]
    kept = [replace(e, turns=[replace(turn, reasoning="") for turn in e.turns]) for e in clean if e.correct]
    observer.note("Teacher", f"{len(kept)} of its {len(played)} episodes are correct, and are kept")
    if not kept:
        cause = next((f" One failed: {each.unscored}" for each in played if each.unscored), "")
        raise WorkError(
            f"The teacher got no episode right. Try it with `toolrl eval {teacher.url} --recipe ...`.{cause}"
        )
    return kept


def lesson_rows(setup: Setup, episodes: list[Episode], left_out: LeftOut) -> list[Row]:
    """Rendered as RL renders them, so that only what the model itself would write carries loss."""
    envs, rows = {env.name: env for env in setup.envs}, []
    for episode in episodes:
        try:
            own = episode_rows(replay_example(setup, envs[episode.env], episode))
        except InputError as error:
            left_out.add(str(error)[:200], episode.task.origin)
            continue
        if any(len(row.ids) > setup.context for row in own):
            left_out.add("it is longer than the context", episode.task.origin)
        else:
            rows += own
    return rows
