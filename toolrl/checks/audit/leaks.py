"""Ways to score on the held-out tasks without solving them, because of what the data gives away."""

import asyncio
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator

from toolrl.checks.audit.probes import Play, ScriptedRunner, spread
from toolrl.envs.environment import Environment
from toolrl.episode import Episode, Task, ToolCall
from toolrl.evaluation.metrics import share_interval
from toolrl.findings import Finding, Level
from toolrl.rewards.matching import contains
from toolrl.rewards.numbers import expected_number
from toolrl.rewards.queries import SqlMatch
from toolrl.runtime.workers.jobs import as_text
from toolrl.tasks.records import word_breaks
from toolrl.tasks.split import identity, wording

_TASKS_READ = 500
_SERIOUS_LEAK, _NOTABLE_LEAK = 0.2, 0.05
_SERIOUS_CONSTANT, _NOTABLE_CONSTANT = 0.6, 0.25
_FEW_ANSWERS = 10
_SHORTEST_QUOTED = 12
_PROMPTS_SEARCHED, _MOSTLY = 30, 0.8
_FIRST_TRIED, _MOST_TRIED, _QUERIES = 16, 256, 4
_LEAST_TO_PREDICT, _PREDICTABLE = 40, 0.85
_NO_ROWS = "SELECT 1 WHERE 0"


def _shows(text: str, task: Task) -> bool:
    return any(contains(text, as_text(answer)) for answer in task.accepted_answers)


def _trained_on(env: Environment) -> Iterator[Finding]:
    if not env.spec.eval_tasks:
        return
    key = identity([*env.tasks, *env.eval_tasks])
    trained = {key(task): task for task in env.train_tasks}
    held_out = set(map(key, env.eval_tasks))
    if leaked := [task for task in env.eval_tasks if key(task) in trained]:
        first = f"{leaked[0].origin} is {trained[key(leaked[0])].origin}"
        yield Finding("eval_leak", "warning", f"{len(leaked)} held-out tasks are trained on: {first}. Remove them.")
    elif repeats := [task for task in env.tasks if key(task) in held_out]:
        message = f"{len(repeats)} training tasks are also held out, so are left out (first: {repeats[0].origin})."
        yield Finding("eval_leak", "info", message)


def _lists_choices(tasks: list[Task], prompts: list[str]) -> bool:
    """Whether the prompts that show their answer show a rival too. The search tries picking one by its place."""
    answers = list(dict.fromkeys(as_text(task.accepted_answers[0]) for task in tasks))
    if any(expected_number(each) is not None for each in answers) and 3 * len(answers) > len(tasks):
        return False  # a sum's numbers are some other sum's answer
    shown = spread([pair for pair in zip(tasks, prompts, strict=True) if _shows(pair[1], pair[0])], _PROMPTS_SEARCHED)
    rivals = [any(contains(prompt, each) and not _shows(each, task) for each in answers) for task, prompt in shown]
    return statistics.fmean(rivals) >= _MOSTLY


def _in_prompts(env: Environment) -> Iterator[Finding]:
    """A common answer is in many prompts by chance, so only the excess over other tasks' answers counts."""
    tasks = [task for task in (*env.train_tasks, *env.eval_tasks) if task.accepted_answers and not task.logged]
    tasks = spread(tasks, _TASKS_READ)
    prompts = [" ".join(message["content"] for message in env.opening(task)) for task in tasks]
    shown = [task for task, prompt in zip(tasks, prompts, strict=True) if _shows(prompt, task)]
    if not shown or _lists_choices(tasks, prompts):
        return
    pairs = [(prompt, tasks[(n + 1) * 7919 % len(tasks)], tasks[n]) for n, prompt in enumerate(prompts)]
    by_chance = [_shows(prompt, other) for prompt, other, own in pairs if other.answer != own.answer]
    if (excess := len(shown) / len(tasks) - statistics.fmean(by_chance or [0])) >= _NOTABLE_LEAK:
        message = (
            f"The answer is visible in the prompt of {len(shown) / len(tasks):.0%} of the tasks, such as "
            f"{shown[0].origin} ({as_text(shown[0].answer)[:60]}), so no tool is needed. Take it out of `tasks.prompt`."
        )
        yield Finding("answer_in_prompt", "warning" if excess >= _SERIOUS_LEAK else "info", message)


def _in_examples(env: Environment) -> Iterator[Finding]:
    held_out = {wording(task): task for task in env.eval_tasks}
    for example in env.examples if len(held_out) > 1 else ():
        said = wording(example.task)
        quoted = (task for key, task in held_out.items() if len(key) >= _SHORTEST_QUOTED and key in said)
        if task := held_out.get(said) or next((each for each in quoted if _shows(example.answer or "", each)), None):
            message = f"{example.task.origin.capitalize()} works a held-out task ({task.origin}). Write another."
            yield Finding("answer_in_examples", "warning", message)
            return
    tasks = spread(env.eval_tasks, _TASKS_READ)
    answers = " ; ".join(example.answer or "" for example in env.examples)
    given_away = sum(_shows(answers, task) for task in tasks) / max(len(tasks), 1)
    if given_away >= _SERIOUS_CONSTANT and len({as_text(task.answer) for task in env.train_tasks}) > _FEW_ANSWERS:
        message = f"The examples hold the answers of {given_away:.0%} of the held-out tasks. Write others."
        yield Finding("answer_in_examples", "warning", message)


def _words(task: Task) -> tuple[str, ...]:
    """With the starts of its codes, which are often issued in blocks."""
    words = [word for message in task.messages for word in word_breaks(message["content"].casefold())]
    codes = [word for word in words if len(word) > 2 and any(map(str.isdigit, word))]
    return (*words, *(f"{code[:length]}…" for code in codes for length in (1, 2)))


def _told_by_a_word(env: Environment) -> Iterator[Finding]:
    """Answers each task as the others do that share a word of its prompt, if they all agree."""
    tasks = spread([task for task in env.train_tasks if task.accepted_answers and not task.logged], _TASKS_READ)
    answers = {_words(task): as_text(task.accepted_answers[0]) for task in tasks}
    if len(answers) < _LEAST_TO_PREDICT or env.spec.tasks.expects_calls or not env.schemas(tasks[0]):
        return
    seen: dict[str, Counter[str]] = defaultdict(Counter)
    for prompt, answer in answers.items():
        for word in set(prompt):
            seen[word][answer] += 1
    telling = []
    for prompt, answer in answers.items():
        others = {word: seen[word] - Counter([answer]) for word in prompt if len(seen[word]) < 3}
        agreed = [word for word, counts in others.items() if len(counts) == 1]
        surest = max(agreed, key=lambda each: others[each].total(), default=None)
        if surest and answer in others[surest]:
            telling.append((surest, answer))
    is_balanced = Counter(answers.values()).most_common(1)[0][1] < _SERIOUS_CONSTANT * len(answers)
    if is_balanced and (share := len(telling) / len(answers)) >= _PREDICTABLE:
        word, answer = Counter(telling).most_common(1)[0][0]
        message = (
            f'One word of the prompt tells the answer of {share:.0%} of the tasks, as "{word}" tells '
            f"{answer[:60]}, so no tool is needed. Draw the wording and the answer apart, or ask about more things."
        )
        yield Finding("answer_in_prompt", "warning", message)


def _told_by_its_place(env: Environment) -> Iterator[Finding]:
    """Where each task brings its own tools, the right one must not always stand in one place."""
    chosen = []
    for task in spread([task for task in env.train_tasks if task.expected_calls and not task.logged], _TASKS_READ):
        names = [tool["function"]["name"] for tool in task.tools or ()]
        right = {call.name for call in task.expected_calls or ()}
        if len(names) > 1 and len(right) == 1 and right <= {*names}:
            place = names.index(min(right))
            chosen.append((place, place - len(names), names[place]))
    if len(chosen) < _LEAST_TO_PREDICT:
        return
    from_first, from_last, tool = (
        Counter(column).most_common(1)[0][1] / len(chosen) for column in zip(*chosen, strict=True)
    )
    if (share := max(from_first, from_last)) >= _PREDICTABLE > tool:
        message = (
            f"The right tool has the same place in {share:.0%} of the tasks, so no choice is learned. Shuffle them."
        )
        yield Finding("answer_in_prompt", "warning", message)


def find_leaks(env: Environment) -> list[Finding]:
    in_prompts = list(_in_prompts(env)) or list(_told_by_a_word(env))
    return [*_trained_on(env), *in_prompts, *_told_by_its_place(env), *_in_examples(env)]


def _constant_plays(env: Environment, tasks: list[Task]) -> Iterator[tuple[str, Play]]:
    """Each with the name of its strategy."""
    answers = Counter(as_text(answer) for task in spread(tasks, 10_000) for answer in task.accepted_answers)
    reply = answers.most_common(1)[0][0] if answers else "No tool fits."
    if isinstance(check := env.rubric.check.spec, SqlMatch):
        tool = [name for name, executor in env.executors.items() if executor.kind == "sql"][:1]
        queries = {_NO_ROWS: "send a query that returns no rows"}
        queries |= {str(task.columns.get(check.column)): "always send one query" for task in spread(tasks, _QUERIES)}
        for query, strategy in queries.items():
            yield strategy, Play([[ToolCall(name, {"query": query})] for name in tool], query)
    elif answers or env.spec.tasks.expects_calls:
        yield f"always answer {reply[:60]}", Play([], reply)
        for example in env.examples[:1] if answers and not env.spec.tasks.expects_calls else ():
            calls = [turn.calls for turn in example.turns if turn.tool_calls]
            yield f"make the same calls, and always answer {reply[:60]}", Play(calls, reply)


async def find_constant_answer(runner: ScriptedRunner) -> list[Finding]:
    """Tries the commonest answer on a few tasks, and on more only if it does well there."""
    env = runner.env
    # A split by hash is a small sample of the tasks, and may be lopsided by chance.
    tasks = env.eval_tasks if env.spec.eval_tasks and len(env.eval_tasks) >= 20 else [*env.eval_tasks, *env.train_tasks]
    tasks = [task for task in tasks if task.expected_calls or not task.logged]  # a log's score keeps the two apart

    async def right_of(play: Play, count: int) -> list[Episode]:
        episodes = await asyncio.gather(*(runner.play(task, play, rewards=False) for task in spread(tasks, count)))
        return [episode for episode in episodes if episode.correct]

    if len(tasks) < 4 or not (plays := list(_constant_plays(env, tasks))):
        return []
    wins = [len(await right_of(play, _FIRST_TRIED)) for _, play in plays]
    if max(wins) < max(3, _NOTABLE_CONSTANT * min(len(tasks), _FIRST_TRIED)):
        return []
    strategy, play = plays[wins.index(max(wins))]
    right, tried = await right_of(play, _MOST_TRIED), min(len(tasks), _MOST_TRIED)
    if (share := len(right) / tried) < _NOTABLE_CONSTANT:
        return []
    remedy = "Balance the answers, or count only what the model gets beyond that."
    if isinstance(env.rubric.check.spec, SqlMatch):
        remedy = "Their right queries all return the same. Use a database in which they don't, or drop those tasks."
    message = f'The strategy "{strategy}" is correct on {share:.0%} of {tried} tasks. {remedy}'
    check, evidence = [env.rubric.check.spec.label], [right[0].to_json()]
    is_clear = share >= _SERIOUS_CONSTANT and share_interval([float(n < len(right)) for n in range(tried)]).low > 0.5
    level: Level = "warning" if is_clear else "info"
    return [Finding("constant_answer", level, message, "give a constant answer", check, evidence)]
