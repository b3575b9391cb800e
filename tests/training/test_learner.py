"""The trainer against a loss written out by hand. These also hold TRL to the private contract that it is used by."""

import copy
import math
import random

import pytest
import torch
from peft import LoraConfig, get_peft_model

from tests.support import tiny
from tests.support.training import gradient, make_learner, sampled
from toolrl.algorithms.losses import LossKind
from toolrl.errors import WorkError
from toolrl.modeling.fast_path import fast_path
from toolrl.modeling.logprobs import token_logprobs
from toolrl.training.batch import TrainingBatch
from toolrl.training.micro_batches import computed_tokens, plan_passes


def make_batch(model, temperature=1.0, gap=0.0):
    """Two tasks under one system prompt, with a repeated row, a row that ends early, and untrained tool results."""
    rng = random.Random(0)

    def tokens(count):
        return [rng.randrange(600) for _ in range(count)]

    system, rows = tokens(40), []
    for prompt in (system + tokens(5), system + tokens(270)):
        call = tokens(6)
        for first, result, second in ((call, 9, 3), (call, 0, 0), (call[:3] + tokens(4), 50, 2), (tokens(2), 1, 1)):
            ids = prompt + first + tokens(result + second)
            trained = [*range(len(prompt), len(prompt) + len(first)), *range(len(ids) - second, len(ids))]
            with torch.no_grad():
                logprobs = [tiny.plain_logprobs(model, ids, temperature)[n - 1].item() - gap for n in trained]
            rows.append(sampled(ids, trained, [rng.gauss(0, 1) for _ in trained], logprobs))
    rows.append(copy.deepcopy(rows[0]))
    return TrainingBatch(rows, sum(len(row.trained) for row in rows) + 17)


def by_hand(model, batch, temperature=1.0, extra=lambda row, logprobs: 0):
    """One plain padded pass."""
    width = max(len(row.ids) for row in batch.samples)
    ids = torch.tensor([row.ids + [0] * (width - len(row.ids)) for row in batch.samples])
    mask = torch.tensor([[n < len(row.ids) for n in range(width)] for row in batch.samples])
    everything = (model(input_ids=ids, attention_mask=mask).logits / temperature).log_softmax(-1)
    loss = 0
    for row, all_tokens in zip(batch.samples, everything, strict=True):
        here = all_tokens[[n - 1 for n in row.trained]]
        chosen = here[range(len(here)), [row.ids[n] for n in row.trained]]
        correction = (chosen.detach() - torch.tensor(row.logprobs)).nan_to_num(0).exp().clamp(max=3)
        loss += -(torch.tensor(row.weights) * correction * (chosen - chosen.detach()).exp()).sum() + extra(row, here)
    (loss / batch.total_tokens).backward()
    return loss.item() / batch.total_tokens, gradient(model)


def with_lora(model, targets="all-linear", **others):
    return get_peft_model(model, LoraConfig(target_modules=targets, init_lora_weights=False, **others))


def assert_same(learner, batch, expected):
    metrics = learner.backward(batch)
    assert metrics["loss"] == pytest.approx(expected[0], abs=1e-5)
    assert expected[1].norm() > 0.01
    torch.testing.assert_close(gradient(learner.model), expected[1], atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize("budget", [64, 4096])
@pytest.mark.parametrize(
    ("kind", "shares"), [*((kind, True) for kind in tiny.FAST), *((kind, False) for kind in tiny.PLAIN)]
)
def test_loss_and_gradient_equal_a_plain_padded_pass(tmp_path, kind, shares, budget):
    model = tiny.model(kind, **(tiny.FAST if shares else tiny.PLAIN)[kind])
    batch = make_batch(model, 0.8, gap=0.01)
    expected = by_hand(model, batch, 0.8)
    learner = make_learner(model, tiny.tokenizer(), tmp_path, 0.8, micro_batch_tokens=budget)
    assert learner.scorer.uses_tree == shares
    assert_same(learner, batch, expected)


@pytest.mark.parametrize("kind", ["llama", "qwen3", "gemma2", "qwen3_5_text"])
@pytest.mark.parametrize("lora", [False, True])
def test_the_gpu_path_gives_the_same_gradient(tmp_path, monkeypatch, kind, lora):
    """transformers' own layers, the fused attention kernel, recomputation and a head in several parts."""
    monkeypatch.setattr("toolrl.modeling.logprobs._LOGITS_AT_ONCE", 640 * 7)
    model = tiny.model(kind, **tiny.FAST[kind])
    model = with_lora(model) if lora else model
    batch = make_batch(model)
    expected = by_hand(model, batch)
    learner = make_learner(model, tiny.tokenizer(), tmp_path, gradient_checkpointing=True, micro_batch_tokens=64)
    model.gradient_checkpointing_enable()
    assert_same(learner, batch, expected)


@pytest.mark.parametrize(
    ("kind", "settings", "fused"),
    [
        ("qwen2", {}, True),
        ("llama", {"targets": ["q_proj", "v_proj"]}, True),
        ("granitemoehybrid", {}, True),
        ("phi3", {}, True),
        ("llama", {"use_dora": True}, False),
        ("lfm2", {}, False),
    ],
)
def test_lora_on_a_cpu_gives_the_same_gradient(tmp_path, kind, settings, fused):
    model = with_lora(tiny.model(kind, **tiny.FAST[kind]), **settings)
    batch = make_batch(model)
    expected = by_hand(model, batch)
    assert fast_path(model) and fast_path(model).fused == fused
    assert_same(make_learner(model, tiny.tokenizer(), tmp_path, micro_batch_tokens=64), batch, expected)


@pytest.mark.parametrize("as_products", [False, True])
def test_attention_that_is_computed_again_to_save_memory_gives_the_same_gradient(tmp_path, monkeypatch, as_products):
    monkeypatch.setattr("toolrl.modeling.tree_attention._products_are_faster", lambda *_: as_products)
    monkeypatch.setattr("toolrl.modeling.tiles._PAIRS_KEPT", 0)
    monkeypatch.setattr("toolrl.modeling.tiles._PAIRS_A_CALL", 3000)
    model = tiny.model()
    batch = make_batch(model)
    expected = by_hand(model, batch)
    assert_same(make_learner(model, tiny.tokenizer(), tmp_path), batch, expected)


SMALL_TILES = {"tiles._PAIRS_KEPT": 0, "tiles._LONGEST_BRANCH": 8}
BY_KERNEL = {"tree_attention._products_are_faster": lambda *_: False}


@pytest.mark.parametrize("kind", tiny.FAST)
@pytest.mark.parametrize(
    "changes",
    [{"product_attention.SCORES_KEPT": {4: 2**25}}, SMALL_TILES, BY_KERNEL, BY_KERNEL | SMALL_TILES],
    ids=["kept scores", "small tiles", "kernel", "kernel with small tiles"],
)
def test_each_way_of_attending_gives_the_same_gradient(tmp_path, monkeypatch, kind, changes):
    """Kept scores are for bfloat16, whose rounding would hide a small fault, and the kernel is for a GPU."""
    model = tiny.model(kind, **tiny.FAST[kind])
    batch = make_batch(model)
    expected = by_hand(model, batch)
    for name, value in changes.items():
        monkeypatch.setattr(f"toolrl.modeling.{name}", value)
    assert fast_path(model)
    assert_same(make_learner(model, tiny.tokenizer(), tmp_path, micro_batch_tokens=64), batch, expected)


def test_bfloat16_stays_close(tmp_path):
    model = tiny.model("qwen3")
    batch = make_batch(model)
    _, expected = by_hand(model, batch)
    make_learner(model, tiny.tokenizer(), tmp_path, dtype=torch.bfloat16).backward(batch)
    assert (gradient(model) - expected).norm() < 0.06 * expected.norm()


def test_entropy_and_kl_terms_are_means_over_the_step(tmp_path):
    reference = tiny.model(seed=1)
    model = tiny.model()
    batch = make_batch(model)

    def extra(row, logprobs):
        ours = logprobs[range(len(logprobs)), [row.ids[n] for n in row.trained]]
        apart = tiny.plain_logprobs(reference, row.ids)[[n - 1 for n in row.trained]].detach() - ours
        return 0.1 * (apart.exp() - apart - 1).sum() + 0.2 * (logprobs.exp() * logprobs).sum()

    expected = by_hand(model, batch, extra=extra)
    trl = {"beta": 0.1, "entropy_coef": 0.2, "use_bias_correction_kl": False}
    learner = make_learner(tiny.model(seed=1), tiny.tokenizer(), tmp_path, micro_batch_tokens=64, trl=trl)
    learner.model.load_state_dict(model.state_dict())  # as if it had been trained away from the reference
    assert_same(learner, batch, expected)


def test_a_small_gap_over_many_tokens_is_corrected_by_token_and_logged(tmp_path):
    model, ids = tiny.model(), list(range(401))
    with torch.no_grad():
        logprobs = (tiny.plain_logprobs(model, ids) - 0.005).tolist()
    learner = make_learner(model, tiny.tokenizer(), tmp_path)
    metrics = learner.backward(TrainingBatch([sampled(ids, ids[1:], [1.0] * 400, logprobs)], 400))
    assert metrics["loss"] == pytest.approx(-math.exp(0.005), abs=1e-4)  # by sequence it would be -7.4, or masked
    assert metrics["logprob_gap"] == pytest.approx(0.005, abs=1e-4)
    assert metrics["truncated_share"] == 0


def test_guided_tokens_have_a_ratio_of_one_and_stay_out_of_the_gap(tmp_path):
    model = tiny.model()
    learner = make_learner(model, tiny.tokenizer(), tmp_path)
    metrics = learner.backward(TrainingBatch([sampled([1, 2, 3], [1, 2], [1.0, 1.0], [math.nan] * 2)], 2))
    assert metrics["loss"] == pytest.approx(-1)
    assert "logprob_gap" not in metrics


@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_imitation_is_cross_entropy_and_shares_a_batch_with_the_policy_gradient(tmp_path, kind):
    model = tiny.model(kind, **{"layer_types": ["conv", "full_attention"]} if kind == "lfm2" else {})
    batch = make_batch(model)
    imitated, others = batch.samples[:4], TrainingBatch(batch.samples[4:], batch.total_tokens)
    loss, expected = by_hand(model, others)
    for row in imitated:
        row.kinds, row.logprobs = [LossKind.IMITATION] * len(row.trained), [math.nan] * len(row.trained)
        own = -tiny.plain_logprobs(model, row.ids)[[n - 1 for n in row.trained]] @ torch.tensor(row.weights)
        (own / batch.total_tokens).backward()
        loss += own.item() / batch.total_tokens
    expected = loss, expected + gradient(model)
    assert_same(make_learner(model, tiny.tokenizer(), tmp_path, micro_batch_tokens=64), batch, expected)


@pytest.mark.parametrize(
    ("trl", "version", "ratio", "advantage", "slope", "clipped"),
    [
        ({"epsilon": 0.1}, 0, 1.15, 1, 0, 1),
        ({"epsilon": 0.1}, 0, 1.15, -1, -1.15, 0),
        ({"epsilon": 0.1}, 0, 0.85, -1, 0, 1),
        ({}, 0, 1.15, 1, 1.15, 0),
        ({}, 0, 3.5, -1, 0, 0),
        ({"epsilon": 0.1}, 1, 1.15, 1, 1.15, 0),  # fresh, so the difference is the sampler's and is only corrected
        ({"loss_type": "cispo"}, 1, 1, 1, 1, 0),
        ({"loss_type": "cispo", "epsilon_high": 2.0}, 0, 3, 1, 2, 1),
    ],
)
def test_stale_tokens_have_a_trust_region(tmp_path, trl, version, ratio, advantage, slope, clipped):
    model, ids = tiny.model(), [1, 2, 3]
    (logprobs := tiny.plain_logprobs(model, ids)).mean().backward()
    expected, row = (
        -slope * gradient(model),
        sampled(ids, [1, 2], [advantage] * 2, (logprobs - math.log(ratio)).tolist(), version),
    )
    learner = make_learner(model, tiny.tokenizer(), tmp_path, max_staleness=2, trl=trl)
    learner.version = 1
    assert learner.backward(TrainingBatch([row], 2))["clipped_share"] == clipped
    torch.testing.assert_close(gradient(model), expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("tree", [True, False])
def test_the_routers_loss_is_applied_once_a_step(tmp_path, tree):
    model = tiny.model("qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32)
    rows = [sampled(list(range(n, n + 41)), [40], [0.0], [math.nan]) for n in (0, 100, 200)]
    for row in rows:  # the tree has no node for the last token
        ids = torch.tensor([row.ids[:-1] if tree else row.ids])
        (0.5 * model(input_ids=ids, output_router_logits=True).aux_loss / 3).backward()
    expected = model.model.layers[0].mlp.gate.weight.grad.clone()
    model.zero_grad()
    learner = make_learner(model, tiny.tokenizer(), tmp_path, micro_batch_tokens=40, trl={"router_aux_loss_coef": 0.5})
    learner.scorer.uses_tree = tree
    assert learner.backward(TrainingBatch(rows, 9))["micro_batches"] == 3 and expected.norm() > 1e-3
    torch.testing.assert_close(model.model.layers[0].mlp.gate.weight.grad, expected, atol=1e-6, rtol=1e-3)


def test_a_nan_stops_the_step(tmp_path):
    model = tiny.model()
    model.model.norm.weight.data[0] = math.nan
    with pytest.raises(WorkError, match="nothing was saved from it"):
        make_learner(model, tiny.tokenizer(), tmp_path).backward(
            TrainingBatch([sampled([1, 2], [1], [1.0], [-1.0])], 1)
        )


def test_trl_reports_nothing_to_the_hub(tmp_path, monkeypatch):
    sent = []
    monkeypatch.delenv("CI", raising=False)
    monkeypatch.setattr("trl.trainer.base_trainer.send_telemetry", lambda **what: sent.append(what))
    make_learner(tiny.model(), tiny.tokenizer(), tmp_path)
    assert not sent


def test_the_trainers_logprobs_are_of_the_tempered_distribution():
    logprobs, *_ = token_logprobs(torch.tensor([[2.0, 0.0]]), torch.tensor([0]), torch.tensor([0]), 0.5, False)
    assert logprobs.item() == pytest.approx(-0.018, abs=1e-3)


@pytest.mark.parametrize("shared", [True, False])
def test_micro_batches_keep_every_row_within_the_budget(shared):
    rows = make_batch(tiny.model()).samples
    parts = list(with_prefixes(plan_passes(rows, 150, shared)))
    assert sorted(id(row) for _, part in parts for row in part) == sorted(map(id, rows))
    assert all(computed_tokens(part, shared) - len(prefix) <= 150 or len(part) == 1 for prefix, part in parts)
    assert all(row.ids[: len(prefix)] == prefix for prefix, part in parts for row in part)
    assert any(len(part) > 1 for _, part in parts)


def with_prefixes(plan):
    yield from ((plan.prefix, rows) for rows in plan.micro_batches)
    for child in plan.children:
        yield from with_prefixes(child)


@pytest.mark.parametrize("budget", [16, 100, 256, 1024, 3100, 8192])
def test_a_long_shared_prompt_is_computed_once_at_any_micro_batch_size(budget):
    rng, rows = random.Random(0), []
    for _ in range(4):
        task, call = (rng.choices(range(600), k=count) for count in (20, 15))
        rows += [sampled([*range(3000), *task, *call, *rng.choices(range(600), k=65)], [], [], []) for _ in range(8)]
    tree = computed_tokens(sorted(rows, key=lambda row: row.ids), True)
    assert tree <= plan_passes(rows, budget, True).tokens(True) <= 1.05 * tree
