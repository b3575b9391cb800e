"""Further tasks for search alone, and the updates that imitate them."""

import pytest
import torch

from tests.guidance.test_training import unreachable  # noqa: F401
from tests.support import tiny
from tests.support.recipes import Listener
from tests.training.test_run import weights
from toolrl.episode import Group
from toolrl.guidance.further import further_count, in_batches
from toolrl.runs.resume import read_progress


@pytest.fixture
def searchable(unreachable):  # noqa: F811
    call = {"name": "calculator", "arguments": {"expression": "7+2"}}
    unreachable.base["env"]["examples"] = [{"prompt": tiny.question(7), "calls": [call], "answer": "9"}]
    unreachable.base["model"] |= {"template_options": {"enable_thinking": False}}
    return unreachable


def test_further_tasks_are_imitated_and_left_out_of_the_metrics(searchable, monkeypatch):
    searchable.train(observer=(heard := Listener()), train={"steps": 1})
    alone = [each for each in heard.episodes[0] if each.help == "search_alone"]
    (line,) = searchable.metrics()
    assert len(alone) == line["searched_tasks"] == 8 and len({each.key for each in alone}) == 8
    assert all(each.guided and each.correct and all(turn.advantage for turn in each.turns) for each in alone)
    assert (line["groups"], line["accuracy"], line["solved_with_help_share"]) == (2, 0, 1)

    monkeypatch.setattr("toolrl.training.learner.Learner.imitate_further", lambda *_: {})
    searchable.train("without", train={"steps": 1})
    moved, unmoved = (weights(searchable.folder / name / "last") for name in ("run", "without"))
    assert not all(torch.equal(moved[name], unmoved[name]) for name in moved)


def test_a_resumed_run_goes_on_with_the_same_further_tasks(searchable):
    train = {"steps": 2, "learning_rate": "auto"}
    searchable.train("whole", train=train)
    searchable.train(train=train | {"steps": 1})
    searchable.train(resume=True, train=train)
    whole, resumed = (weights(searchable.folder / name / "last") for name in ("whole", "run"))
    assert all(torch.equal(whole[name], resumed[name]) for name in whole)
    state = read_progress(searchable.folder / "run/checkpoints/step-2")["guidance"]["env"]
    assert state["further"] == {"env": 16}


def test_an_asynchronous_run_gets_none(searchable):
    searchable.train(train={"steps": 1, "max_staleness": 1})
    (line,) = searchable.metrics()
    assert line["solved_by/search"] == 2 and line["searched_tasks"] == 0


def test_a_model_that_reasons_gets_none(unreachable):  # noqa: F811
    unreachable.train(train={"steps": 1})
    (line,) = unreachable.metrics()
    assert line["solved_by/search"] == 2 and line["searched_tasks"] == 0


def test_they_fade_with_the_need_for_search_and_stop_where_it_finds_only_the_easy_ones():
    assert [further_count(solved, 0.9) for solved in (8, 2, 1, 0)] == [32, 8, 0, 0]
    assert further_count(8, 0.2) == further_count(8, 0.2, call_rate=0) == 1


def test_a_model_that_hardly_calls_gets_more_of_them():
    assert [further_count(8, 0.9, call_rate) for call_rate in (0, 0.05, 0.3)] == [80, 80, 32]


@pytest.mark.parametrize(("count", "sizes"), [(1, []), (5, [5]), (19, [10, 9]), (24, [8, 8, 8])])
def test_batches_are_about_a_step_in_size(count, sizes):
    assert [len(each) for each in in_batches([Group([]) for _ in range(count)], 8)] == sizes
