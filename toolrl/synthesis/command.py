"""Opens a recipe's tools and the writer, and has tasks drafted or requests labelled."""

import contextlib
from pathlib import Path

import filelock

from toolrl.envs.environment import open_tools
from toolrl.envs.spec import EnvSpec
from toolrl.episode import THINK_TOOL
from toolrl.errors import InputError, WorkError
from toolrl.recipe.schema import Recipe
from toolrl.runs.observer import Observer
from toolrl.runtime.event_loop import EventLoopThread
from toolrl.runtime.openai_client import Endpoint
from toolrl.runtime.resources import Resources
from toolrl.settings import is_url
from toolrl.synthesis.drafts import Drafter
from toolrl.synthesis.labels import Labeller, read_requests
from toolrl.synthesis.task_file import TaskFile, Written
from toolrl.synthesis.values import read_lists
from toolrl.synthesis.writer import Writer, writer_endpoint
from toolrl.tasks.load import load_tasks
from toolrl.tasks.records import plain_words

_TASKS_A_TOOL, _FEWEST, _MOST = 100, 300, 3000


def _environment(recipe: Recipe, name: str | None) -> EnvSpec:
    if name is None and len(recipe.environments) > 1:
        raise InputError(f"Name the environment with --env: {', '.join(env.name for env in recipe.environments)}.")
    env = recipe.environment(name) if name else recipe.environments[0]
    if not any(tool.type != THINK_TOOL for tool in env.tools):
        raise InputError("Tasks are written from `env.tools`, and there are none. A world or an agent needs its own.")
    return env


def write_tasks(
    recipe: Recipe,
    env_name: str | None,
    out: Path | None,
    count: int | None,
    writer: str | Endpoint,
    values: Path | None,
    requests: Path | None,
    trust: bool,
    observer: Observer,
) -> Written:
    env = _environment(recipe, env_name)
    if values and requests:
        raise InputError("--values is for writing requests, and --requests brings them. Give one at a time.")
    if requests and isinstance(env.tasks.reference, str):
        raise InputError(
            "Labels are calls that nothing runs. Read them with `tasks.calls`, in the place of `reference`."
        )
    if out is None and (env.tasks.path is None or is_url(env.tasks.path)):
        raise InputError("The recipe's tasks are in no local file, so name one with --out.")
    path = out or Path(env.tasks.path or "")
    has_own = env.eval_tasks and not (env.eval_tasks.path and Path(env.eval_tasks.path) == path.absolute())
    held_out = (
        {plain_words(task.prompt) for task in load_tasks(env.eval_tasks)} if has_own and env.eval_tasks else set()
    )
    with contextlib.ExitStack() as stack:
        TaskFile(path, env.tasks, held_out)  # a file that isn't ours is refused before a lock is left beside it
        try:
            stack.enter_context(filelock.FileLock(path.with_name(f".{path.name}.lock")).acquire(blocking=False))
        except filelock.Timeout:
            raise InputError(f"Another toolrl is writing {path}.") from None
        except OSError as error:
            raise InputError(f"Can't write {path}: {error.strerror}.") from error
        file = TaskFile(path, env.tasks, held_out)
        loop, resources = stack.enter_context(contextlib.closing(EventLoopThread())), Resources()
        stack.callback(lambda: loop.wait_for(resources.stack.aclose()))
        opened = loop.wait_for(open_tools(env, resources))
        executors = {name: each for name, each in opened.items() if each.mode != "deny" and name != THINK_TOOL}
        tools = [each.tool for each in executors.values()]
        for note in resources.notes:
            observer.warn(note)

        def open_writer() -> Writer:
            return Writer(stack.enter_context(writer_endpoint(writer, trust, observer)), resources, tools, env.system)

        if requests:
            labeller = Labeller(tools, file)
            if left := labeller.take_corrections(read_requests(requests), observer):
                loop.wait_for(labeller.label(left, count, open_writer(), observer))
            return file.summary(list(executors), labeller.doubtful if labeller.doubtful.exists() else None)
        lists = read_lists(values, tools) if values else {}
        safe = {name for name, each in executors.items() if each.only_reads}
        if unknown := [name for name, each in executors.items() if name not in safe and each.mode != "deny"]:
            why = "To draw on one that only reads, give it an entry of its own, with `side_effects: false`"
            observer.note("Not run", f"{', '.join(unknown)}. {why}")
        count = count or min(max(_TASKS_A_TOOL * len(tools), _FEWEST), _MOST)
        errors: dict[str, str] = {}
        if len(file.rows) < count:
            drafter = Drafter(executors, safe, lists, open_writer(), file, env.tasks.seed)
            loop.wait_for(drafter.fill(count, observer))
            errors = drafter.errors
    written = file.summary(list(executors))
    uncovered = [name for name in executors if not written.coverage[name]]
    failed = "".join(f"\n  `{name}` failed with: {errors[name]}" for name in uncovered if name in errors)
    if len(uncovered) == len(executors):
        reasons = "; ".join(f"{number}: {reason}" for reason, number in written.dropped.items())
        raise WorkError(f"Every call was dropped ({reasons}).{failed or ' Give --values, or a larger --writer.'}")
    if written.tasks < count:
        observer.warn(
            f"Only {written.tasks:,} of {count:,} tasks could be written. Give more --values, or a larger --writer."
        )
    if uncovered:
        observer.warn(f"No task calls {', '.join(uncovered)}, so the model won't learn to.{failed}")
    return written
