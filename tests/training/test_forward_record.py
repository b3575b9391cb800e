"""The trainer takes the sampler's products where it has them, and learns what it would have without."""

import random

import pytest
import torch
from peft import LoraConfig, get_peft_model

from tests.support import tiny
from tests.support.engines import generate
from tests.support.training import gradient, make_learner, sampled
from toolrl.engines.local import engine as local
from toolrl.modeling.forward_record import ForwardRecord
from toolrl.modeling.fused_training import TrainedLinear
from toolrl.training.batch import TrainingBatch


@pytest.fixture
def multiplied(monkeypatch):
    """How many nodes each of the trainer's products has run on, the head's aside."""
    counts, real = [], TrainedLinear._multiply

    def counting(layer, inputs):
        counts.extend([len(inputs)] * layer.gated)
        return real(layer, inputs)

    monkeypatch.setattr(TrainedLinear, "_multiply", counting)
    return counts


def two_turns(model, record, cache_bytes=None, dtype=torch.float32):
    rng = random.Random(0)
    system = [rng.randrange(600) for _ in range(40)]
    rows = [system + [rng.randrange(600) for _ in range(length)] for length in (3, 30, 90)] * 2
    engine = local.LocalEngine(model, dtype, cache_bytes)
    engine.record_into(record)
    for result in ([1, 2, 3], []):
        turns = generate(engine, rows, hints=((4, 5, 6, 7),))
        rows = [ids + turn.ids + result for ids, turn in zip(rows, turns, strict=True)]
    engine.sleep()
    samples = [
        sampled(ids, list(range(len(ids) - len(turn.ids), len(ids))), [n - 2.5] * len(turn.ids), turn.logprobs)
        for n, (ids, turn) in enumerate(zip(rows, turns, strict=True))
    ]
    return TrainingBatch(samples, 100)


def assert_same_gradient(learner, batch):
    """The first backward pass uses the record up, so the second computes everything."""
    learner.backward(batch)
    found = gradient(learner.model)
    learner.backward(batch)
    assert found.norm() > 0.01
    torch.testing.assert_close(found, gradient(learner.model), atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize("budget", [64, 4096])
@pytest.mark.parametrize(("kind", "lora"), [("llama", False), ("qwen3", True), ("granitemoehybrid", False)])
def test_sampled_rows_need_no_product_and_give_the_same_gradient(tmp_path, multiplied, kind, lora, budget):
    model = tiny.model(kind, **tiny.FAST[kind])
    model = get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False)) if lora else model
    learner = make_learner(model, tiny.tokenizer(), tmp_path, micro_batch_tokens=budget)
    batch = two_turns(model, learner.forward_record)
    multiplied.clear()
    learner._logprobs(batch.samples)
    assert not multiplied
    assert_same_gradient(learner, batch)
    assert multiplied


@pytest.mark.parametrize("kind", ["llama", "granitemoehybrid"])
def test_in_bfloat16_the_gradient_is_as_near_to_float32s_as_without_it(tmp_path, kind):
    model, same = (tiny.model(kind, **tiny.FAST[kind]) for _ in range(2))
    learner = make_learner(model, tiny.tokenizer(), tmp_path, dtype=torch.bfloat16)
    batch = two_turns(model, learner.forward_record, dtype=torch.bfloat16)
    same.load_state_dict(model.state_dict())
    make_learner(same, tiny.tokenizer(), tmp_path).backward(batch)
    exact = gradient(same)
    reused, errors = [], []
    for _ in range(2):
        reused.append(learner.backward(batch)["tokens_reused"])
        errors.append(float((gradient(model) - exact).norm() / exact.norm()))
    assert reused[0] > 0 == reused[1]
    assert errors[0] < 1.5 * errors[1] < 0.1


@pytest.mark.parametrize("capacity", [1, 100, 10_000])
def test_what_the_record_lacks_is_computed(tmp_path, monkeypatch, capacity):
    """It is full, a row was never sampled, prompts take several passes, and the cache uses its slots again."""
    monkeypatch.setitem(local._TOKENS_A_PASS, "cpu", 17)
    monkeypatch.setattr("toolrl.engines.local.kv_cache._FIRST_SLOTS", 16)
    model = tiny.model()
    learner = make_learner(model, tiny.tokenizer(), tmp_path)
    learner.forward_record = ForwardRecord(capacity)
    batch = two_turns(model, learner.forward_record, cache_bytes=100 * local.Shape.of(model.config).cached_bytes(4))
    batch.samples.append(sampled([*batch.samples[0].ids[:45], 9, 8, 7], [46, 47], [1.0] * 2, [float("nan")] * 2))
    assert_same_gradient(learner, batch)


def test_a_run_uses_it_and_learns_the_same(project, monkeypatch):
    """The KL of an update would be 0 if the record outlived the weights."""
    project.write("own.py", "def length(answer):\n    return len(answer or '') % 7 / 7\n")
    env = {"rewards": {"outcome": ["own.py:length"]}}
    train = {"steps": 2, "learning_rate": 1e-3, "guidance": False, "audit": False}

    def run(out):
        project.train(out=out, env=env, train=train)
        lines = project.metrics(out)
        return [line[key] for line in lines for key in ("grad_norm", "update_kl")], lines[-1]

    with_record, last = run("with")
    monkeypatch.setattr("toolrl.modeling.hardware.Hardware.forward_record_bytes", 0)
    without, last_without = run("without")
    assert min(without) > 0 and with_record == pytest.approx(without, rel=0.01)
    assert last["tokens_reused"] == last["tokens_computed"] and last_without["tokens_reused"] == 0
