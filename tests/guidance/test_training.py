"""Guidance in whole runs of a tiny model, which knows only the sums 2+2 and 2+3."""

import collections
import math
import statistics
import types

import pytest
import torch

import toolrl
from tests.support import tiny
from tests.support.agents import with_agent
from tests.support.recipes import Listener
from tests.training.test_run import EXAMPLE, weights
from toolrl.algorithms.losses import LossKind
from toolrl.episode import Episode, Group, Origin, Task, ToolCall, Turn
from toolrl.guidance import helps
from toolrl.guidance.failure import Failure
from toolrl.guidance.helps import fork
from toolrl.guidance.imitation import mark_imitated
from toolrl.guidance.yields import ANY_HELP, Yields
from toolrl.rollout.policies import Start
from toolrl.runs.resume import read_progress
from toolrl.runtime.event_loop import run_to_end
from toolrl.training.batch import episode_samples


@pytest.fixture
def unreachable(sums):
    """The model never writes the right sum, which is one edit away."""
    sums.base["env"]["tasks"] = sums.tasks([{"prompt": tiny.question(n), "answer": n + 2} for n in range(10, 40)])
    return sums


def only(monkeypatch, *kinds):
    monkeypatch.setattr("toolrl.guidance.explore.HELPS", list(kinds))


@pytest.mark.parametrize("staleness", [0, 1])
def test_what_search_finds_is_imitated_whole_and_left_out_of_the_metrics(unreachable, staleness):
    unreachable.train(observer=(heard := Listener()), train={"max_staleness": staleness})
    own, guided = ([each for each in heard.episodes[0] if each.guided == side] for side in (False, True))
    imitated = [each for each in guided if each.turns[0].advantage]
    assert [(each.help, each.correct) for each in imitated] == [("search", True)] * 2 and heard.notes["Search"] == "on"
    rows = episode_samples(imitated[0])
    assert {kind for row in rows for kind in row.kinds} == {LossKind.IMITATION}
    taught = "".join(tiny.tokenizer().decode([row.ids[position] for position in row.trained]) for row in rows)
    assert imitated[0].tool_calls[0].arguments["expression"] in taught and "<tool_call>" in taught
    assert "think>" not in taught
    assert imitated[0].turns[0].reasoning in ("add", "sum")
    assert not any(turn.advantage for each in own for turn in each.turns)  # a guided success is no baseline
    line = unreachable.metrics()[0]
    assert (line["accuracy"], line["solved_alone_share"], line["solved_with_help_share"]) == (0, 0, 1)
    assert line["tokens_sampled"] == sum(len(turn.output_ids) for each in own for turn in each.turns)


def test_a_resumed_run_explores_as_an_unbroken_one_does(unreachable):
    train = {"steps": 3, "learning_rate": "auto"}
    unreachable.train("whole", train=train)
    unreachable.train(train=train | {"steps": 1})
    unreachable.train(resume=True, train=train)
    whole, resumed = (weights(unreachable.folder / name / "final") for name in ("whole", "run"))
    assert all(torch.equal(whole[name], resumed[name]) for name in whole)
    states = [read_progress(unreachable.folder / name / "checkpoints/step-3")["guidance"] for name in ("whole", "run")]
    assert states[0] == states[1] and states[0]["env"]["evidence"]["calculator"]["uses"] == 6


def test_a_budget_changes_nothing_about_what_is_sampled(unreachable):
    unreachable.train("steps", train={"steps": 1}, eval={"set_aside": True})
    unreachable.train("minutes", train={"steps": 1, "minutes": 5})
    assert unreachable.episodes("step-1", "steps") == unreachable.episodes("step-1", "minutes")


def test_a_new_kind_of_help_is_one_function_and_one_line(unreachable, monkeypatch):
    async def starts(failure):
        call = ToolCall("calculator", {"expression": str(failure.task.answer)})
        turns = [Turn("", calls=[call]), Turn("", content=str(failure.task.answer))]
        return [Start(forced=tuple(failure.context.chat.ids_of(turn, [tiny.CALCULATOR]) for turn in turns))]

    monkeypatch.setattr("toolrl.guidance.explore.HELPS", [("oracle", starts), *helps.HELPS])
    unreachable.train(train={"steps": 1})
    (line,) = unreachable.metrics()
    assert line["solved_by/oracle"] == 2 and line["imitated_share"] == 1 and line["search_tries"] == 0


@pytest.mark.parametrize(("size", "share"), [(3, 0.5), (2, 0.2)])
def test_guided_episodes_are_at_most_their_share_on_average(unreachable, monkeypatch, size, share):
    async def greedy(failure):
        return [Start()] * 100

    only(monkeypatch, ("greedy", greedy))
    unreachable.train(train={"steps": 1, "tasks_per_step": 24, "group_size": size, "guidance": {"max_share": share}})
    assert share - 0.07 <= unreachable.metrics()[0]["guided_share"] <= share + 0.07 * (size == 2)


def test_examples_are_shown_and_imitated_while_the_model_makes_no_call(project):
    project.base["generation"] = {"max_new_tokens": 8}
    train = {"steps": 1, "tasks_per_step": 2, "group_size": 2, "audit": False, "guidance": {"search": 0}}
    project.train(observer=(heard := Listener()), env={"examples": [EXAMPLE]}, train=train)
    shown = next(each for each in heard.episodes[0] if each.help == "examples")
    alone = next(each for each in heard.episodes[0] if each.task is shown.task and not each.guided)
    assert shown.turns[0].unguided_prompt_ids == alone.turns[0].prompt_ids
    assert len(shown.turns[0].prompt_ids) > len(alone.turns[0].prompt_ids)
    (line,) = project.metrics()
    assert line["flat_share"] == 1 and line["tokens_trained"] > 10  # the example itself
    project.train("off", env={"examples": [EXAMPLE]}, train=train | {"guidance": False})
    assert project.metrics("off")[0]["tokens_trained"] == 0


def test_after_a_warm_start_the_examples_are_not_imitated_again(project):
    project.base["generation"] = {"max_new_tokens": 8}
    train = {"steps": 1, "tasks_per_step": 2, "group_size": 2, "audit": False, "guidance": {"search": 0}}
    project.train(env={"examples": [EXAMPLE]}, train=train, warm_start={"epochs": 1, "batch_size": 64})
    (line,) = project.metrics()
    assert line["solved_alone_share"] == 0 and line["tokens_trained"] == 0


def test_a_model_that_can_do_the_task_does_not_imitate_the_examples(sums):
    sums.base["model"] |= {"template_options": {"enable_thinking": False}}
    sums.train(env={"examples": [EXAMPLE]}, train={"steps": 1, "tasks_per_step": 4})
    assert sums.metrics()[0]["solved_alone_share"] >= 0.5
    assert read_progress(sums.folder / "run/checkpoints/step-1")["guidance"]["env"]["rehearsed"] == 8  # all its passes


def test_an_example_that_asks_a_held_out_task_is_not_imitated(project):
    project.base["generation"] = {"max_new_tokens": 8}
    held_out = project.tasks([{"prompt": EXAMPLE["prompt"], "answer": 4}], "held.jsonl")
    train = {"steps": 1, "audit": False, "guidance": {"search": 0}}
    project.train(env={"examples": [EXAMPLE], "eval_tasks": held_out}, train=train)
    assert project.metrics()[0]["tokens_trained"] == 0


def test_a_grammar_makes_a_random_model_call_with_a_span_of_the_prompt(project, monkeypatch):
    project.write("tools.py", 'def greet(name: str):\n    """Greet."""\n    return name')
    example = {"prompt": "Greet Ann now", "calls": [{"name": "greet", "arguments": {"name": "Ann"}}], "answer": "Ann"}
    tasks = project.tasks([{"prompt": f"Greet Bo{n} now", "answer": f"Bo{n}"} for n in range(9)])
    only(monkeypatch, ("grammar", helps.grammar.starts))
    env = {"tasks": tasks, "tools": ["tools.py:greet"], "examples": [example], "max_turns": 1}
    groups = toolrl.sample(project.recipe(env=env, generation={"max_new_tokens": 80}), tasks=2)
    guided = [each for group in groups for each in group.of(Origin.GUIDED)]
    assert len(guided) == 4 and all(each.tool_calls[0].arguments["name"] in each.task.prompt for each in guided)
    assert all(None not in each.turns[0].logprobs for each in guided)


@pytest.mark.parametrize("agent", [False, True])
def test_a_group_that_repeats_its_mistake_learns_from_a_fork(sums, monkeypatch, agent):
    """So cold that a group's episodes are mostly the same."""
    only(monkeypatch, ("fork", fork.starts))
    sums.base["generation"]["temperature"] = 0.2
    sums.base["env"]["tasks"] = sums.tasks([{"prompt": tiny.question(n), "answer": 4 + n % 2} for n in range(40)])
    guidance = {"search": 0, "max_share": 0.75}
    train = {"steps": 2, "tasks_per_step": 6, "group_size": 2, "learning_rate": 1e-9, "guidance": guidance}
    (with_agent(sums, workers=4) if agent else sums).train(observer=(heard := Listener()), train=train)
    assert any(each.help == "fork" and each.correct and each.turns[0].advantage for s in heard.episodes for each in s)
    for line, step in zip(sums.metrics(), heard.episodes, strict=True):
        assert line["accuracy"] == pytest.approx(statistics.fmean(each.correct for each in step if not each.guided))


def test_a_fork_falls_where_a_sample_that_differs_would_first_differ():
    turn = Turn(
        "", calls=[ToolCall("f", {})], output_ids=[5, 6, 7, 8], logprobs=[0, math.log(0.9), None, math.log(0.5)]
    )
    failure = Failure(
        None, types.SimpleNamespace(user=None), Group([Episode(Task(0, []), turns=[turn])]), None, None, 0, room=4000
    )
    counts = collections.Counter((len(each.forced[0]), each.banned) for each in run_to_end(fork.starts(failure)))
    assert counts.keys() == {(1, 6), (3, 8)} and counts[1, 6] / 4000 == pytest.approx(0.1 / 0.55, abs=0.02)


def episode(text, origin=Origin.GUIDED, correct=False, paid=(0,)):
    turns = [Turn(text, calls=[ToolCall("f", {}, "ok")], rewards={"step": value}) for value in paid]
    return Episode(Task(0, []), turns=turns, origin=origin, correct=correct)


def test_the_likeliest_success_is_imitated_or_else_the_paid_start_of_a_failure():
    solved = Group(
        [episode("own", Origin.POLICY), *(episode(each, correct=each != "a") for each in ("a", "bbb", "cc"))]
    )
    partly = Group([episode("own", Origin.POLICY, paid=(1, 0)), episode("d", paid=(1, 1, 0))])
    no_better = Group([episode("own", Origin.POLICY, paid=(1, 0)), episode("e", paid=(0, 1))])
    mark_imitated([solved, partly, no_better], lambda rivals: [-len(each.turns[0].text) for each in rivals])
    turns = [turn for group in (solved, partly, no_better) for each in group.episodes for turn in each.turns]
    assert [turn.text for turn in turns if turn.advantage] == ["cc", "d", "d"]


def test_a_wrong_answer_is_not_imitated_for_partial_credit_or_a_smaller_penalty():
    own, guided = episode("own", Origin.POLICY, paid=(-0.021,)), episode("guided", paid=(-0.02,))
    for each, credit in ((own, 0.1), (guided, 0.3)):
        each.answer, each.rewards = "wrong", {"f1": credit}
    mark_imitated([Group([own, guided])], None)
    assert not guided.turns[0].advantage


def test_a_help_that_gains_nothing_is_held_back_only_while_another_works():
    yields = Yields()
    for _ in range(20):
        yields.count("fork", False)
        yields.count(ANY_HELP, False)
    assert yields.chance("fork") == 1
    for _ in range(20):
        yields.count(ANY_HELP, True)
    assert yields.chance("fork") < 0.05 and yields.chance("grammar") == 1


def test_a_run_with_no_success_says_so_early_and_what_to_change(project):
    project.write("tools.py", 'def add(a: int, b: int):\n    """Add."""\n    return a + b')
    train = {"steps": 6, "tasks_per_step": 1, "group_size": 2, "audit": False}
    env = {"tools": ["tools.py:add"]}
    project.train(observer=(heard := Listener()), env=env, generation={"max_new_tokens": 4}, train=train)
    (said,) = [each for each in heard.warnings if "has had a success, even with help" in each]
    assert said.startswith("At step 5") and "`examples`" in said and "`side_effects: false`" in said
