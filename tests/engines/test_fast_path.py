"""The comparison that admits a model to the fast path, and the self-test that is built on the same idea."""

import json

import pytest
import torch

from tests.support import tiny
from tests.support.recipes import Listener
from toolrl.modeling import fused, kernel_attention, tiles
from toolrl.modeling.fast_path import fast_path
from toolrl.self_test import paths
from toolrl.training import learner


def see_every_branch(monkeypatch):
    real = tiles.Bucket.bias
    monkeypatch.setattr(tiles.Bucket, "bias", lambda *given: real(*given).clamp(min=-2))


@pytest.mark.parametrize("kind", tiny.FAST)
def test_a_fault_in_the_tree_pass_keeps_a_model_off_it(kind, monkeypatch):
    see_every_branch(monkeypatch)
    model = tiny.model(kind, **tiny.FAST[kind])
    attention = model.config._attn_implementation
    assert "differ from transformers' own" in fast_path(model).note
    assert model.config._attn_implementation == attention


def test_a_fault_in_the_fused_layers_leaves_transformers_own_on_the_tree(monkeypatch):
    assert fast_path(tiny.model()).fused
    monkeypatch.setattr(fused, "gate", lambda both: both.chunk(2, -1)[0])
    assert (found := fast_path(tiny.model())) and not found.fused


def test_a_family_that_no_code_names_is_admitted_by_the_comparison():
    assert fast_path(tiny.model("cohere", logit_scale=0.3)) and fast_path(tiny.model("starcoder2"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_weights_are_compared_in_float32_and_left_as_they_were(dtype, monkeypatch):
    model = tiny.model("qwen3", num_hidden_layers=12, initializer_range=0.5, tie_word_embeddings=True).to(dtype)
    before = list(model.named_parameters())
    assert fast_path(model).fused
    assert all(a == b and x is y for (a, x), (b, y) in zip(before, model.named_parameters(), strict=True))
    assert model.dtype == dtype and type(model.lm_head) is torch.nn.Linear

    real = kernel_attention._attend
    monkeypatch.setattr(kernel_attention, "_attend", lambda *given: real(*given) * 1.02)
    assert not fast_path(tiny.model("qwen3").to(dtype))


def test_what_a_small_input_would_not_show_is_read_from_the_configuration():
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [2.0] * 8}
    changes = {"rope_parameters": rope, "original_max_position_embeddings": 256, "head_dim": 16}
    assert "changes past 256 tokens" in fast_path(tiny.model("phi3", **changes), 512).note
    assert fast_path(tiny.model("phi3", **changes), 256)


def test_a_run_on_the_plain_path_says_why(project):
    model = tiny.model("granitemoehybrid", **tiny.PLAIN["granitemoehybrid"])
    project.base["model"]["name"] = tiny.save(project.folder / "mamba", model, tiny.tokenizer())
    project.train(
        observer=(listener := Listener()), train={"steps": 1, "group_size": 2}, generation={"max_new_tokens": 3}
    )
    assert any("plain path" in warning and "recurrent layer" in warning for warning in listener.warnings)
    assert project.metrics()[0]["fast_path"] == 0


@pytest.mark.vllm  # where it has the most paths to try
def test_the_self_test_passes_offline(project, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    ended = project.run("doctor", "--self-test", "--json")
    assert ended.returncode == 0, ended.stderr[-3000:]
    results = json.loads(ended.stdout)["self_test"]
    assert len(results) >= 8 and all(each["passed"] and 0 < each["gap"] <= 0.1 for each in results)


def lose_the_prefixs_gradient(monkeypatch):
    monkeypatch.setattr(learner.Prefix, "backward", lambda prefix: None)


@pytest.mark.parametrize(
    ("plant", "problem"), [(see_every_branch, "disagrees"), (lose_the_prefixs_gradient, "gradient")]
)
def test_the_self_test_fails_for_a_planted_fault(monkeypatch, plant, problem):
    plant(monkeypatch)
    first = next(results := paths.self_test())
    results.close()
    assert not first["passed"] and problem in first["problem"]
