"""What a GPU takes, as far as a CPU can show it."""

import asyncio
import gc
import random
import weakref
from collections import Counter

import pytest
import torch
from torch.nn.attention import flex_attention

import toolrl
from benchmarks.launches import count_launches
from tests.support import tiny
from toolrl.checks.memory import memory_finding
from toolrl.engines.base import Completion, GenerationRequest
from toolrl.engines.factory import open_engine
from toolrl.engines.local.engine import LocalEngine
from toolrl.engines.vllm import colocated
from toolrl.engines.vllm.allowed import generate_allowed
from toolrl.engines.vllm.flags import place_vllm
from toolrl.errors import WorkError
from toolrl.modeling import fast_path as fast_path_module
from toolrl.modeling import flex_tree
from toolrl.modeling.fast_path import fast_path, flex_agrees
from toolrl.modeling.hardware import Hardware
from toolrl.modeling.loading import load_model
from toolrl.modeling.logprobs import TokenScorer
from toolrl.modeling.source import ModelSource
from toolrl.training import run
from toolrl.training.batch import TrainingSample

CPU = torch.device("cpu")


@pytest.fixture
def flex_on_the_cpu(monkeypatch):
    """PyTorch refuses the backward pass here, though its uncompiled one works."""
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *tensors: None)
    monkeypatch.setattr(fast_path_module, "_FLEX_DEVICES", ("cpu",))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(
    ("family", "changes"), [("llama", {}), ("gemma2", {"sliding_window": 7, "attn_logit_softcapping": 2.0})]
)
def test_flex_attention_gives_the_plain_passes_gradient(flex_on_the_cpu, family, changes):
    model, rng = tiny.model(family, **changes), random.Random(0)
    model.set_attn_implementation("eager")
    start, fork = rng.choices(range(200), k=9), rng.choices(range(200), k=6)
    rows = sorted(start + middle + rng.choices(range(200), k=5) for middle in (fork, fork, fork[:2], []))
    sum(tiny.plain_logprobs(model, ids)[10:].sum() for ids in rows).backward()
    expected = [weight.grad.clone() for weight in model.parameters()]
    model.zero_grad()
    assert flex_agrees(model, torch.float32)
    scorer = TokenScorer(1.0, True, False, False, uses_flex=True)
    scorer.attach(model)
    prefix = scorer.share(model, start[:5], None, None)
    scorer(
        model, [TrainingSample(ids, list(range(11, len(ids)))) for ids in rows], None, prefix
    ).logprobs.sum().backward()
    prefix.backward()
    torch.testing.assert_close([weight.grad for weight in model.parameters()], expected, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("kernel", [lambda query, *_, **__: query, lambda *_, **__: 1 / 0])
def test_a_kernel_that_is_wrong_or_fails_leaves_the_tiles(flex_on_the_cpu, monkeypatch, kernel):
    monkeypatch.setattr(flex_tree, "kernel", lambda device: kernel)
    model = tiny.model("llama")
    assert fast_path(model) and not flex_agrees(model, torch.float32)


@pytest.mark.slow
def test_a_pass_launches_no_more_than_the_plain_one():
    found = count_launches()
    assert 7000 < found["tokens"] < 9000 and found["ratio"] <= 1


def test_no_kernel_is_fetched_from_the_hub(plain_model, monkeypatch):
    from transformers import PreTrainedModel

    asked = []
    monkeypatch.setattr(PreTrainedModel, "set_use_kernels", lambda model, wanted, *_, **__: asked.append(wanted))
    load_model(ModelSource.find(plain_model), CPU, torch.float32)
    assert not any(asked)


def test_the_weights_before_a_warm_start_are_freed_though_vllm_froze_them(project, monkeypatch):
    loaded, alive, load = [], [], run._load_policy

    def load_and_freeze(*arguments):
        alive.append([each() is not None for each in loaded])
        loaded.append(weakref.ref(model := load(*arguments)))
        model.itself = [model]  # as the fast path and the trainer leave it, only a collection frees it
        gc.freeze()
        return model

    monkeypatch.setattr(run, "_load_policy", load_and_freeze)
    monkeypatch.setattr(LocalEngine, "load_weights", lambda *_: None)
    monkeypatch.setattr(run.Run, "_open_engine", lambda *_: LocalEngine(tiny.model("llama"), torch.float32))
    example = {"prompt": "1+1", "calls": [{"name": "calculator", "arguments": {"expression": "1+1"}}], "answer": 2}
    sections = {"warm_start": {"epochs": 1, "batch_size": 64}, "train": {"steps": 0, "audit": False}}
    try:
        project.train(env={"examples": [example]}, generation={"max_new_tokens": 2}, **sections)
    finally:
        gc.unfreeze()
    assert alive[1] == [False]


def test_one_of_many_allowed_tokens_is_drawn_exactly_and_no_long_list_is_sent():
    weights = {0: 50, 1: 40, 2000: 3, 2001: 1}

    async def generate(request):
        assert request.allowed is None
        free = {token: weight for token, weight in weights.items() if token not in (request.logit_bias or {})}
        return Completion(random.Random(request.seed).choices([*free], [*free.values()]), [0.0], False)

    async def draws():
        requests = [GenerationRequest(0, [1], 1, frozenset(), 1.0, n, allowed=list(range(2, 3000))) for n in range(800)]
        return Counter([(await generate_allowed(generate, each)).ids[0] for each in requests])

    counts = asyncio.run(draws())
    assert counts.keys() == {2000, 2001} and counts[2000] / 800 == pytest.approx(0.75, abs=0.05)


def test_vllm_takes_the_cache_that_a_step_needs_and_sleeps_only_where_both_do_not_fit():
    assert place_vllm(free=78e9, total=80e9, needed=4e9, backward=5e9, may_sleep=True) == (0.05, False)
    assert place_vllm(free=20e9, total=80e9, needed=16e9, backward=9e9, may_sleep=True) == (0.2, True)
    assert place_vllm(free=9.5e9, total=16e9, needed=40e9, backward=3e9, may_sleep=True) == (0.5, True)
    assert place_vllm(free=9.5e9, total=16e9, needed=40e9, backward=3e9, may_sleep=False) == (0.25, False)


def test_auto_falls_back_where_vllm_refuses_a_model(project, monkeypatch):
    def refuse(*_):
        raise WorkError("vLLM did not start: float16 is not supported")

    monkeypatch.setattr(colocated, "VllmEngine", refuse)
    parts = ModelSource.find(project.base["model"]["name"]), 512, Hardware(CPU, torch.float32)
    engine = open_engine("vllm", toolrl.load_recipe(project.recipe()), *parts)
    assert isinstance(engine, LocalEngine) and "float16 is not supported" in engine.warning
    with pytest.raises(WorkError):
        open_engine("vllm", toolrl.load_recipe(project.recipe(generation={"engine": "vllm"})), *parts)


def test_the_memory_advice_leaves_out_what_is_on(project):
    recipe = toolrl.load_recipe(project.recipe(model={"lora": True}))
    message = memory_finding(recipe, True, {"weights": 2e9}, 10**9).message
    assert "micro_batch_tokens" in message and "lora" not in message and "checkpointing" not in message
