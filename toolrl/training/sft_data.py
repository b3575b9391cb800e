"""SFT data: the references, logs, examples and teacher's episodes that the warm start imitates."""

import json
import math
import random
from collections import defaultdict
from dataclasses import replace
from typing import Any

from toolrl.chat.quotes import emphasis, quote_apart
from toolrl.envs.replay import logged_episode, names_its_calls
from toolrl.episode import Episode, Origin, Task, Turn
from toolrl.errors import InputError, WorkError
from toolrl.recipe.schema import Teacher, WarmStart
from toolrl.rollout.context import RolloutContext
from toolrl.rollout.examples import example_problem
from toolrl.rollout.policies import RolloutRequest
from toolrl.rollout.runner import RolloutRunner
from toolrl.rollout.served import ServedSampler
from toolrl.runs.folder import RunFolder
from toolrl.runs.migrate import migrate_teacher_rows
from toolrl.runs.observer import Observer
from toolrl.runtime.seeds import seed_of
from toolrl.tasks.load import load_tasks
from toolrl.tasks.records import LeftOut, plain_words
from toolrl.tasks.split import identity
from toolrl.training.batch import TrainingSample, episode_samples

ASKS_AN_UNSEEN_TASK = "its conversation asks a held-out or validation task"
_TEACHER_ROWS = "teacher_rows.json"
_COLUMNS = ("weights", "logprobs", "kinds", "versions")  # of a row, with an entry for each trained token
EXAMPLES_AN_EPOCH = 64  # they are repeated to that, as one update on a handful teaches nothing


def logged_episodes(context: RolloutContext, settings: WarmStart, left_out: LeftOut) -> list[Episode]:
    """`warm_start.logs` take the place of an only environment's own calls, and add to those of several."""
    has_own = settings.teacher is None and (settings.logs is None or len(context.envs) > 1)
    own = [env for env in context.envs if has_own and env.spec.tasks.expects_calls]
    episodes = [logged_episode(env, task) for env in own for task in env.train_tasks if names_its_calls(task)]
    if settings.logs is None:
        return episodes
    held_out = [task for env in context.envs for task in env.unseen_tasks]
    # A log goes by its conversation, as a later "Yes." is in most of them.
    unseen = {task.conversation or plain_words(task.prompt) for task in held_out}
    tasks = load_tasks(settings.logs, left_out=left_out)
    leaking = {
        task.conversation or task.origin for task in tasks if {plain_words(task.prompt), task.conversation} & unseen
    }
    for task in tasks:
        if (task.conversation or task.origin) in leaking:
            left_out.add(ASKS_AN_UNSEEN_TASK, task.origin)
            continue
        called = {call.name for call in task.expected_calls or ()}
        env = max(context.envs, key=lambda env: len(called & env.executors.keys()))
        if env.spec.system:  # RL and serving will see that one alone
            task = replace(task, messages=[each for each in task.messages if each["role"] != "system"])
        episodes.append(logged_episode(env, task))
    return episodes


def _unseen_elsewhere(
    context: RolloutContext, episodes: list[Episode], left_out: LeftOut, in_own_too: bool = False
) -> list[Episode]:
    """One environment may train on a task that another holds out."""
    unseen = {env.name: env.unseen_tasks for env in context.envs}
    keys = {env.name: identity([*env.train_tasks, *unseen[env.name]]) for env in context.envs}
    held = {name: set(map(keys[name], tasks)) for name, tasks in unseen.items()}
    kept = []
    for episode in episodes:
        if any(keys[name](episode.task) in held[name] for name in held if in_own_too or name != episode.env):
            left_out.add("it asks a held-out or validation task", episode.task.origin)
        else:
            kept.append(episode)
    return kept


def taught_episodes(context: RolloutContext, teacher: Teacher, observer: Observer) -> list[Episode]:
    """Those that are right, keep the rules, and hold no mistake to imitate."""
    rng = random.Random(context.recipe.train.seed)
    requests = [
        RolloutRequest(env, task, seed_of("teacher", task.index, sample), teacher.temperature, rewards=False)
        for env in context.envs
        for task in rng.sample(env.train_tasks, min(teacher.tasks, len(env.train_tasks)))
        for sample in range(teacher.samples)
    ]
    served = ServedSampler(context.recipe, context.envs[0], teacher, teacher.max_tokens)
    served.may_reason = True
    observer.begin(f"Asking {served.model}", len(requests))
    played = RolloutRunner(served, context.envs).run(requests, lambda episode: observer.advance())
    clean = [e for e in played if not e.broken_rules and not any(turn.malformed or turn.cut_off for turn in e.turns)]
    kept = [replace(e, turns=[replace(turn, reasoning="") for turn in e.turns]) for e in clean if e.correct]
    observer.note("Teacher", f"{len(kept)} of its {len(played)} episodes are correct, and are kept")
    if not kept:
        cause = next((f" One failed: {each.unscored}" for each in played if each.unscored), "")
        raise WorkError(f"The teacher got no episode right. Try `toolrl eval {teacher.url} --recipe ...`.{cause}")
    return kept


def tokenized_rows(context: RolloutContext, episodes: list[Episode], left_out: LeftOut) -> list[TrainingSample]:
    """Rendered as RL renders them, so that only what the model itself would write carries loss."""
    envs = {env.name: env for env in context.envs}
    rows: list[TrainingSample] = []
    by_conversation: dict[str, list[TrainingSample]] = defaultdict(list)
    for episode in episodes:
        try:
            own = episode_samples(context.with_tokens(envs[episode.env], replace(episode, origin=Origin.DEMONSTRATION)))
        except InputError as error:
            left_out.add(str(error)[:200], episode.task.origin)
            continue
        if any(len(row.ids) > context.max_context for row in own):
            left_out.add("it is longer than the context", episode.task.origin)
        elif episode.task.conversation is None:
            is_talk = episode.task.logged or envs[episode.env].user
            rows += [_with_quotes_apart(context, row) for row in own] if is_talk else own
        else:
            by_conversation[episode.task.conversation] += own
    return rows + [_with_quotes_apart(context, row) for own in by_conversation.values() for row in _joined(own)]


def _with_quotes_apart(context: RolloutContext, row: TrainingSample) -> TrainingSample:
    """In the model's turns. It comes after the joining, as a later exchange's history has the usual tokens."""
    places = {position: n for n, position in enumerate(row.trained)}
    new = TrainingSample()
    for position, token in enumerate(row.ids):
        if position not in places:
            new.ids.append(token)
            continue
        for part in quote_apart(context.chat, token):
            new.trained.append(len(new.ids))
            new.ids.append(part)
            for column in _COLUMNS:
                getattr(new, column).append(getattr(row, column)[places[position]])
            new.weights[-1] *= emphasis(context.chat, *new.ids[-2:])
    return new if len(new.ids) <= context.max_context else row


def _joined(rows: list[TrainingSample]) -> list[TrainingSample]:
    """A row that another starts with becomes part of it, so a dialogue's tokens are computed once.

    Where the template rewrites its history, no row starts with another, and they stay apart.
    """
    longest_first: list[TrainingSample] = []
    for row in sorted(rows, key=lambda row: len(row.ids), reverse=True):
        whole = next((each for each in longest_first if _is_start_of(row, each)), None)
        if whole is None:
            longest_first.append(row)
            continue
        for column in ("trained", *_COLUMNS):
            getattr(whole, column)[:0] = getattr(row, column)
    return longest_first


def _is_start_of(row: TrainingSample, whole: TrainingSample) -> bool:
    return len(row.ids) <= whole.trained[0] and whole.ids[: len(row.ids)] == row.ids


def _rows_by_env(context: RolloutContext, episodes: list[Episode], left_out: LeftOut) -> list[dict[str, Any]]:
    return [
        {"env": env.name, "ids": row.ids, "trained": row.trained, "weights": row.weights}
        for env in context.envs
        for row in tokenized_rows(context, [each for each in episodes if each.env == env.name], left_out)
    ]


def _as_episode(env: str, ids: list[int], trained: list[int], weights: list[float]) -> Episode:
    """Each row is an episode of one turn, with its tool results forced in."""
    logprobs: list[float | None] = [None] * (len(ids) - trained[0])
    factors = [1] * len(logprobs)
    for position, weight in zip(trained, weights, strict=True):
        logprobs[position - trained[0]] = 0.0
        factors[position - trained[0]] = round(weight)
    turn = Turn("", prompt_ids=ids[: trained[0]], output_ids=ids[trained[0] :], logprobs=logprobs, emphasis=factors)
    return Episode(Task(0, []), env, turns=[turn], origin=Origin.DEMONSTRATION)


def rows_an_update(settings: WarmStart, exchanges: float, rows: float) -> int:
    """`batch_size` counts exchanges, so that joining a dialogue's into one row doesn't make the updates fewer."""
    return math.ceil(settings.batch_size * min(1.0, rows / exchanges))


def sft_episodes(
    context: RolloutContext, settings: WarmStart, run: RunFolder, observer: Observer
) -> tuple[list[Episode], int]:
    """All that the warm start imitates, and how many of those go into an update.

    A teacher's rows are saved, so a resumed run doesn't pay for them twice.
    """
    left_out = LeftOut()
    saved = run.path / _TEACHER_ROWS
    written = [episode for env in context.envs for episode in env.references.values()]
    written = _unseen_elsewhere(context, written + logged_episodes(context, settings, left_out), left_out)
    if context.recipe.imitates_examples:
        examples = [replace(each, env=env.name) for env in context.envs for each in env.examples]
        examples = _unseen_elsewhere(context, [each for each in examples if not example_problem(each)], left_out, True)
        written += examples * math.ceil(EXAMPLES_AN_EPOCH / max(1, len(examples)))
    dropped_before = len(left_out)
    rows = _rows_by_env(context, written, left_out)
    joined = max(0, len(written) - (len(left_out) - dropped_before) - len(rows))
    if settings.teacher is not None:
        if not saved.exists():
            taught = taught_episodes(context, settings.teacher, observer)
            run.save_episodes("teacher-0", taught)
            taught = _unseen_elsewhere(context, taught, left_out)
            run.write(_TEACHER_ROWS, json.dumps(_rows_by_env(context, taught, left_out)))
        rows += migrate_teacher_rows(json.loads(saved.read_bytes()), [env.name for env in context.envs])
    if left_out:
        observer.warn(f"Warm start: {left_out}")
    if not rows:
        raise InputError("The warm start has nothing left to learn from.")
    observer.note("Warm start", f"{len(rows):,} rows, with loss on {sum(len(row['trained']) for row in rows):,} tokens")
    return [_as_episode(**row) for row in rows], rows_an_update(settings, len(rows) + joined, len(rows))
