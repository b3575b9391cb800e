"""`learning_rate: auto`, and the alarm for a number that is too high."""

import math
import random

import pytest
import torch

import toolrl
from tests.support import tiny
from tests.support.recipes import Listener
from tests.support.training import make_learner, sampled
from tests.training.test_run import weights
from toolrl.algorithms.step_size import MAX_KL, TARGET_KL, TrustRegion, region_width
from toolrl.recipe.schema import Recipe
from toolrl.training.batch import TrainingBatch
from toolrl.training.update import Update, token_kl


def flat_weights(model):
    return torch.cat([each.detach().flatten() for each in model.parameters()])


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
@pytest.mark.parametrize("share", [0.3, 0.0])
def test_a_resized_update_is_the_one_that_a_lower_rate_would_have_made(kind, share):
    def after(scale, resize):
        model = tiny.model()
        optimizer = kind(model.parameters(), lr=0.01, weight_decay=0.1)
        for ids, its_scale in (([1, 2, 3], 1.0), ([4, 5, 6, 7], scale)):
            model.zero_grad()
            tiny.plain_logprobs(model, ids).sum().backward()
            update = Update(optimizer, its_scale, resizable=True)
        for each in resize:
            update.resize(each)
        assert optimizer.param_groups[0]["lr"] == 0.01
        return flat_weights(model)

    assert (after(1.0, []) - after(share, [])).abs().max() > 1e-3
    torch.testing.assert_close(after(1.0, [0.5, share]), after(share, []), atol=1e-6, rtol=1e-5)


def test_the_kl_of_a_token_is_exact_for_two_choices_and_never_above_the_whole():
    old, new = torch.tensor([0.9, 0.1]), torch.tensor([0.5, 0.5])
    assert token_kl(old.log(), new.log()).tolist() == pytest.approx([float(old @ (old / new).log())] * 2)
    old, new = torch.randn(2, 50, generator=torch.Generator().manual_seed(0)).mul(3).log_softmax(-1)
    assert 0 < token_kl(old, new).max() <= old.exp() @ (old - new)
    assert token_kl(torch.zeros(1), torch.zeros(1)) == 0


def test_the_region_shrinks_until_the_update_fits_and_gives_up_on_a_nan():
    region = TrustRegion()
    share, kl = region.enforce(3.0, lambda share: 3 * share**2, region_width(competence=1))
    assert kl <= MAX_KL and kl == 3 * share**2 and region.scale < 0.15
    assert TrustRegion().enforce(math.nan, lambda share: math.nan if share else 0.0, 1) == (0.0, 0.0)
    assert TrustRegion().enforce(5 * MAX_KL, pytest.fail, region_width(competence=0)) == (1.0, 5 * MAX_KL)
    for _ in range(50):
        region.enforce(3 * region.scale**2, pytest.fail, 1)
    assert 3 * region.scale**2 == pytest.approx(TARGET_KL, rel=0.01)


def test_a_policy_that_is_sure_of_most_tokens_gets_a_narrower_region():
    assert region_width(1, entropy=2.0) == 1 > region_width(1, entropy=0.05) > region_width(1, entropy=0.0) > 0
    share, kl = TrustRegion().enforce(TARGET_KL, lambda share: TARGET_KL * share**2, region_width(1, entropy=0.05))
    assert share < 0.5 and kl < 0.1 * 0.05


def test_a_planted_step_of_ten_times_the_size_is_taken_back(tmp_path):
    model = tiny.model(initializer_range=0.5)
    learner = make_learner(model, tiny.tokenizer(), tmp_path, learning_rate=1e-3)
    learner.trust_region = TrustRegion(0.01)

    rng = random.Random(0)

    def step():
        """As in a call, the model is fairly sure of the tokens that it is trained on."""
        prompts = torch.tensor([rng.choices(range(600), k=5) for _ in range(4)])
        with torch.no_grad():
            rows = torch.cat([prompts, model(prompts).logits[:, -1:].argmax(-1)], 1).tolist()
        return learner.step(TrainingBatch([sampled(ids, [5], [-1.0], [math.nan]) for ids in rows], 4))

    with learner.training(0, None, False):
        settled = [step() for _ in range(20)][-1]
        before, learner.trust_region.scale = flat_weights(model), 10 * learner.trust_region.scale
        rate = 1e-3 * learner.trust_region.scale
        planted = step()
    assert settled["taken_back"] == 0 < settled["update_kl"]
    assert planted["taken_back"] > 0.5 and planted["update_kl"] <= MAX_KL
    assert (flat_weights(model) - before).abs().mean() < planted["learning_rate"] < rate / 2


def test_auto_keeps_a_model_that_the_same_rate_as_a_number_destroys(sums, monkeypatch):
    monkeypatch.setattr(Recipe, "learning_rate", 0.03)
    train, listener = {"steps": 4, "save_every": 2, "tasks_per_step": 3}, Listener()
    sums.train("number", observer=listener, train=train | {"learning_rate": 0.03, "max_logprob_gap": 99})
    assert sums.metrics("number")[0]["update_kl"] > 1 and sums.metrics("number")[-1]["call_rate"] == 0
    assert any("`train.learning_rate` (0.03) is too high" in warning for warning in listener.warnings)

    auto = train | {"learning_rate": "auto"}
    sums.train(train=auto)
    lines = sums.metrics()
    assert lines[0]["taken_back"] > 0.5 and min(line["call_rate"] for line in lines) > 0.7
    assert all(line["update_kl"] <= 2 * MAX_KL and line["fast_path"] == 1 for line in lines)

    sums.train("broken", train=auto | {"steps": 2})
    sums.train("broken", resume=True, train=auto)
    assert [line["learning_rate"] for line in sums.metrics("broken")] == [line["learning_rate"] for line in lines]
    torch.testing.assert_close(
        weights(sums.folder / "broken/final"), weights(sums.folder / "run/final"), atol=0, rtol=0
    )


def test_auto_is_the_default_and_null_is_refused(project):
    assert toolrl.load_recipe(project.recipe()).train.learning_rate == "auto"
    with pytest.raises(toolrl.InputError, match="expected `auto` or a number above 0, got None"):
        toolrl.load_recipe(project.recipe(train={"learning_rate": None}))
    with pytest.raises(toolrl.InputError, match="expected `auto` or a number above 0, got 'fast'"):
        toolrl.load_recipe(project.recipe(train={"learning_rate": "fast"}))
