import math
import random

import pytest
import torch

from tests.support import tiny
from tests.support.engines import generate
from tests.support.tiny import FAST, PLAIN
from toolrl.engines.base import GenerationRequest
from toolrl.engines.batching import draw
from toolrl.engines.factory import choose_engine
from toolrl.engines.hf_generate import HFGenerateEngine
from toolrl.engines.local import engine as local
from toolrl.engines.local import kv_cache
from toolrl.engines.local.engine import LocalEngine
from toolrl.engines.local.ngram import NgramProposer, as_text
from toolrl.errors import InputError
from toolrl.modeling import tiles
from toolrl.modeling.fast_path import fast_path
from toolrl.modeling.hardware import Hardware


def prompts(shared=30):
    rng = random.Random(0)
    start = [rng.randrange(600) for _ in range(shared)]
    tails = [[rng.randrange(600) for _ in range(length)] for length in (0, 1, 7, 40)]
    return [start + tail for tail in tails for _ in range(2)] + [[5]]


def assert_plain_pass_agrees(model, asked, samples, temperature=1.0):
    for prompt, sample in zip(asked, samples, strict=True):
        expected = tiny.plain_logprobs(model, prompt + sample.ids, temperature)[len(prompt) - 1 :]
        assert sample.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("kind", FAST)
def test_logprobs_equal_a_plain_pass_across_turns(kind):
    model = tiny.model(kind, **FAST[kind])
    engine = LocalEngine(model, torch.float32)
    first = generate(engine, prompts(), temperature=0.7)
    later = [prompt + sample.ids + [1, 2, 3] for prompt, sample in zip(prompts(), first, strict=True)]
    second = generate(engine, later, temperature=0.7)
    engine.sleep()
    assert_plain_pass_agrees(model, prompts() + later, first + second, 0.7)


@pytest.mark.parametrize(
    "kind", ["llama", "lfm2", *(pytest.param(each, marks=pytest.mark.slow) for each in ("gemma2", "qwen3_5_text"))]
)
def test_long_prompts_and_a_cache_that_is_swept_and_grown(monkeypatch, kind):
    monkeypatch.setattr(kv_cache, "_FIRST_SLOTS", 64)
    monkeypatch.setattr(kv_cache, "_KEPT_SLOTS", 0)
    monkeypatch.setitem(local._TOKENS_A_PASS, "cpu", 290)
    model = tiny.model(kind, **FAST[kind])
    engine = LocalEngine(model, torch.float32)
    for shared in (700, 20, 300, 700):
        asked = prompts(shared)
        assert_plain_pass_agrees(model, asked, generate(engine, asked))


@pytest.mark.parametrize("kind", ["llama", "gemma2", "lfm2"])
@pytest.mark.parametrize("temperature", [1.0, 0.05])  # when it is cold, drafts are right and sequences share nodes
def test_a_gpus_plan_is_kept_from_token_to_token(monkeypatch, kind, temperature):
    monkeypatch.setitem(local._KEEPS_PLANS, "cpu", True)
    monkeypatch.setitem(local._PASS_COST, "cpu", 1000)
    monkeypatch.setattr(kv_cache, "_FIRST_SLOTS", 64)
    monkeypatch.setattr(kv_cache, "_KEPT_SLOTS", 0)
    monkeypatch.setattr(tiles, "_LONGEST_TAIL", 32)
    used, buckets = [], tiles.GrowingPlan.buckets
    monkeypatch.setattr(tiles.GrowingPlan, "buckets", lambda plan, new: used.append(plan) or buckets(plan, new))
    model = tiny.model(kind, **FAST[kind])
    engine = LocalEngine(model, torch.float32)
    samples = generate(engine, prompts(), temperature=temperature, max_tokens=60)
    assert 1 < len(set(used)) < len(used) / (8 if temperature == 1 else 1)
    engine.sleep()
    for prompt, sample in zip(prompts(), samples, strict=True):
        expected = tiny.plain_logprobs(model, prompt + sample.ids, temperature)[len(prompt) - 1 :]
        assert sample.logprobs == pytest.approx(expected.tolist(), abs=1e-4 / temperature)


@pytest.mark.parametrize("kind", PLAIN)
def test_other_architectures_take_the_plain_path_and_say_so(kind):
    model = tiny.model(kind, **PLAIN[kind])
    assert "plain path" in HFGenerateEngine(model, torch.float32).note and not fast_path(model)
    assert_plain_pass_agrees(model, prompts(), generate(HFGenerateEngine(model, torch.float32), prompts()))


def test_a_shared_prompt_is_computed_once_and_kept_for_the_next_turn():
    engine, prompt = LocalEngine(tiny.model(), torch.float32), list(range(200))
    generate(engine, [prompt] * 8, max_tokens=1)
    assert engine.computed_tokens == 200
    generate(engine, [[*prompt, 7, 8]] * 8, max_tokens=1)
    assert engine.computed_tokens == 202


def test_a_seed_fixes_the_sample_whatever_the_batch_or_the_hints():
    model, prompt = tiny.model(), prompts()[4]
    (alone,) = generate(LocalEngine(model, torch.float32), [prompt], seeds=[9])
    assert generate(LocalEngine(model, torch.float32), prompts(), seeds=[9] * 9)[4].ids == alone.ids
    for hint in (alone.ids, [*alone.ids[:5], 1, 2, 3]):
        assert (
            generate(LocalEngine(model, torch.float32), [prompt], seeds=[9], hints=(tuple(hint),))[0].ids == alone.ids
        )
    assert generate(LocalEngine(model, torch.float32), [prompt], seeds=[10])[0].ids != alone.ids


def test_earlier_outputs_save_passes_and_change_no_sample(monkeypatch):
    model, passes = tiny.model(), []
    step = LocalEngine._step
    monkeypatch.setattr(LocalEngine, "_step", lambda engine: passes.append(1) or step(engine))

    def sample(engine):
        passes.clear()
        engine.start_afresh()
        return generate(engine, [[1, 2]], max_tokens=24)[0].ids, len(passes)

    engine = LocalEngine(model, torch.float32)
    ids, at_first = sample(engine)
    engine.expect([ids])
    again, later = sample(engine)
    assert again == ids and later < at_first / 3
    engine.load_weights(model, 1)
    assert sample(engine) == (ids, at_first)


def test_plain_products_decode_as_the_plain_pass_does(monkeypatch):
    monkeypatch.setattr("toolrl.modeling.tree_attention._products_are_faster", lambda *_: True)
    model = tiny.model()
    assert_plain_pass_agrees(model, prompts(300), generate(LocalEngine(model, torch.float32), prompts(300)))


@pytest.mark.parametrize("kind", [LocalEngine, HFGenerateEngine])
def test_any_stop_id_finishes_and_keeps_its_logprob(kind):
    model = tiny.model()
    (free,) = generate(kind(model, torch.float32), [[1, 2]], max_tokens=6)
    (stopped,) = generate(kind(model, torch.float32), [[1, 2]], max_tokens=6, stops=(600, free.ids[2]))
    assert not free.finished
    assert (stopped.finished, stopped.ids) == (True, free.ids[:3])
    assert stopped.logprobs == pytest.approx(free.logprobs[:3])


def test_no_stale_cache_after_a_weight_update():
    model, asked = tiny.model(), prompts(300)
    engine = LocalEngine(model, torch.float32)
    before = generate(engine, asked)
    model.load_state_dict(tiny.model(seed=1).state_dict())
    engine.load_weights(model, 1)
    after = generate(engine, asked)
    assert after[0].policy_version == 1
    assert after[0].ids != before[0].ids
    assert_plain_pass_agrees(model, asked, after)


def rule(temperature, **others):
    return GenerationRequest(0, [], 1, frozenset(), temperature, 0, **others)


@pytest.mark.parametrize(("limit", "shares"), [({"top_p": 0.7}, [5, 0, 3, 0]), ({"allowed": [2, 3]}, [0, 0, 3, 2])])
def test_draws_keep_to_the_nucleus_and_to_the_allowed_tokens(limit, shares):
    uniforms = [(n + 0.5) / sum(shares) for n in range(sum(shares))]
    (drawn,) = draw(torch.tensor([[0.5, 0.0, 0.3, 0.2]]).log(), rule(1.0, **limit), [uniforms])
    assert [sum(token == n for token, _ in drawn) for n in range(4)] == shares


def test_logprobs_are_of_the_tempered_distribution():
    assert draw(torch.tensor([[2.0, 0.0]]), rule(0.5), [[0.1]]) == [[(0, pytest.approx(-0.018, abs=1e-3))]]


def test_draws_follow_the_distribution():
    shares = [0.5, 0.0, 0.3, 0.2]
    (drawn,) = draw(torch.tensor([shares]).log(), rule(1.0), [[(n + 0.5) / 1000 for n in range(1000)]])
    assert [sum(token == n for token, _ in drawn) / 1000 for n in range(4)] == shares
    assert drawn[-1][1] == pytest.approx(math.log(0.2))


def test_auto_takes_vllm_only_on_a_gpu_and_says_how_to_get_it(monkeypatch):
    gpu = Hardware(torch.device("cuda"), torch.bfloat16)
    monkeypatch.setattr("importlib.util.find_spec", lambda name: object())
    assert choose_engine("auto", gpu)[0] == "vllm"
    assert choose_engine("auto", Hardware(torch.device("cpu"), torch.float32))[0] == "local"
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    assert "[vllm]" in choose_engine("auto", gpu)[1]
    with pytest.raises(InputError, match=r"\[vllm\]"):
        choose_engine("vllm", gpu)


@pytest.mark.parametrize("kind", [LocalEngine, HFGenerateEngine])
def test_a_banned_token_is_never_drawn(kind):
    model = tiny.model()
    (best,) = generate(kind(model, torch.float32), [[1, 2]], max_tokens=1, temperature=0)
    (other,) = generate(kind(model, torch.float32), [[1, 2]], max_tokens=1, temperature=0, banned=best.ids[0])
    assert best.ids + other.ids == model(torch.tensor([[1, 2]])).logits[0, -1].topk(2).indices.tolist()


def test_the_cache_stays_within_its_bytes_and_samples_the_same(monkeypatch):
    model, rng, sizes = tiny.model(), random.Random(0), []
    asked = [rng.choices(range(600), k=150) for _ in range(30)]
    engine, real = LocalEngine(model, torch.float32, cache_bytes=10**6), LocalEngine._draw
    monkeypatch.setattr(LocalEngine, "_draw", lambda self, some: (sizes.append(self._cache.bytes), real(self, some))[1])
    samples = generate(engine, asked)
    assert max(sizes) <= 1.1e6
    assert [each.ids for each in generate(LocalEngine(model, torch.float32), asked)] == [each.ids for each in samples]
    assert max(sizes) > 4e6


def test_sequences_that_agree_in_one_pass_do_not_make_a_later_guess_look_certain():
    proposer = NgramProposer()
    for _ in range(100):
        proposer.observe("", "", (), 7)
    assert proposer.propose("", "", (), 5, least_chance=0.3) == [7]
    assert proposer.propose("", "", (), 5, least_chance=0.8) == []


def test_copying_a_calls_frame_does_not_make_copying_its_values_look_certain():
    prompt, hints = as_text([1, 2, 3, 4, 5, 6]), ((1, 2, 3, 4, 5, 8), (1, 2, 3, 4, 5, 9))
    proposer = NgramProposer()
    for length in [*range(5)] * 100:
        proposer.propose(prompt, prompt[:length], hints, 0, least_chance=1)
        proposer.observe(prompt, prompt[:length], hints, length + 1)
    assert proposer.propose(prompt, "", hints, 9, least_chance=0.8) == [1, 2, 3, 4, 5]
