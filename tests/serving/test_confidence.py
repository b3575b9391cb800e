"""The arithmetic of a confidence, on made-up data."""

import numpy as np
import pytest
import torch

import toolrl
from tests.support import tiny
from toolrl.engines.hf_generate import HFGenerateEngine
from toolrl.engines.local.engine import LocalEngine
from toolrl.envs.environment import open_environments
from toolrl.evaluation.confidence import Calibration, fit_weights, sigmoid
from toolrl.evaluation.novelty import Novelty, novelty_when_unseen
from toolrl.serving.server import FallbackSettings, serve_model


def calibrated(outcomes):
    return Calibration("", [""], np.zeros(1), Novelty(np.zeros(1), np.zeros((1, 1))), 0.0, outcomes)


def test_the_threshold_keeps_its_promise_on_new_tasks():
    rng, measured = np.random.default_rng(0), []
    for _ in range(30):
        rows = np.c_[np.ones(4500), rng.normal(size=4500)]
        rights = rng.random(4500) < sigmoid(rows @ [2.0, -2.0])
        confidences = sigmoid(rows @ fit_weights(rows[:500], rights[:500]))
        gate = calibrated(list(zip(confidences[:500], rights[:500], strict=True))).gate(0.95)
        measured.append(rights[500:][confidences[500:] >= gate.threshold].mean())
    assert np.mean(measured) == pytest.approx(0.95, abs=0.01) and min(measured) > 0.92


def test_nothing_is_kept_where_nothing_can_be_promised():
    assert calibrated([(0.99, True)] * 99).gate(0.9).promised is None
    assert calibrated([(0.6, n % 2 == 0) for n in range(200)]).gate(0.9).promised is None
    assert calibrated([(0.99, True)] * 100).gate(0.9).kept == 1


def test_novelty_counts_directions_that_no_request_took_and_is_fair_to_unseen_requests():
    rng = np.random.default_rng(0)
    states = rng.normal(size=(1300, 200)) * np.r_[np.ones(20), np.full(180, 0.1)]
    novelty, limit = Novelty.fit(states[:300]), np.quantile(novelty_when_unseen(states[:300], list(range(300))), 0.97)
    assert 0.94 < (novelty.of(states[300:]) <= limit).mean() < 1
    assert novelty.of(np.eye(200)[0] * 3) < limit < novelty.of(np.eye(200)[-1] * 3)


@pytest.mark.parametrize("kind", [LocalEngine, HFGenerateEngine])
def test_an_engines_states_and_log_probabilities_are_those_of_the_plain_pass(kind):
    model, prompts = tiny.model("llama").eval(), [[5, 6, 7, *range(n, n + 9)] for n in range(40)]
    plain = model.get_decoder()(torch.tensor(prompts)).last_hidden_state[:, -1].detach().numpy()
    logprobs = tiny.plain_logprobs(model, prompts[0])[-3:].tolist()
    engine = kind(model, torch.float32)
    np.testing.assert_allclose(engine.final_states(prompts), plain, atol=1e-4)
    found = engine.token_logprobs(prompts[0][:-3], prompts[0][-3:])
    assert [each.logprob for each in found] == pytest.approx(logprobs, abs=1e-4)


@pytest.mark.parametrize(("count", "spare"), [(500, 0), (2000, 56), (6000, 436)])
def test_plentiful_tasks_give_500_that_are_never_trained_on(project, count, spare):
    recipe = toolrl.load_recipe(project.recipe(env={"tasks": {"generator": "arithmetic", "count": count}}))
    with open_environments(recipe.environments, recipe.validation_tasks) as (env,):
        assert len(env.calibration_tasks) == spare
        assert not {task.prompt for task in env.unseen_tasks} & {task.prompt for task in env.train_tasks}


def test_serving_never_calibrates_with_a_tool_that_may_write(sums):
    sums.write("notes.py", "def note(text: str) -> str:\n    return text")
    run = sums.train(env={"tools": ["calculator", "notes.py:note"]}, train={"steps": 1}).run
    serving = serve_model(run, fallback=FallbackSettings("http://127.0.0.1:9"))
    with pytest.raises(toolrl.InputError, match=r"may have side effects: note.*toolrl eval"), serving:
        pass
