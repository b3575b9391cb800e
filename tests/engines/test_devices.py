"""Choices that depend on a GPU, made against a description of one."""

import copy
import sys
from types import SimpleNamespace

import pytest
import torch

import toolrl
from tests.support import tiny
from tests.support.recipes import Listener
from toolrl import cli
from toolrl.engines.local.engine import LocalEngine
from toolrl.engines.vllm.flags import server_placement, vllm_share
from toolrl.engines.vllm.weights import served_name
from toolrl.modeling.hardware import Hardware, why_no_cuda
from toolrl.training import run


def test_apples_gpu_is_used_only_when_it_is_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert [Hardware.detect(device=each).device.type for each in ("auto", "mps")] == ["cpu", "mps"]
    with pytest.raises(toolrl.InputError, match="several processes"):
        Hardware.detect(device="mps", several=True)
    with pytest.raises(toolrl.InputError, match="is cuda, but"):
        Hardware.detect(device="cuda")


def test_an_old_card_samples_in_float16_and_no_card_plans_attention_with_cudnn(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: False)
    torch.backends.cuda.enable_cudnn_sdp(True)
    hardware = Hardware.detect()
    assert (hardware.dtype_name, hardware.vllm_dtype(True), hardware.vllm_dtype(False)) == ("float32", *["float16"] * 2)
    assert not torch.backends.cuda.cudnn_sdp_enabled() and Hardware.detect(device="cpu").device.type == "cpu"


@pytest.mark.parametrize(
    ("flags", "dtype"),
    [
        ("avx512_bf16 amx_bf16", "bfloat16"),
        ("avx512_bf16 sse4a", "bfloat16"),
        ("avx512_bf16", "float32"),
        ("sse4a", "float32"),
        ("neon bf16", "float32"),
    ],
)
def test_a_cpu_computes_in_bfloat16_only_where_that_is_faster(monkeypatch, flags, dtype):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(flags.split(), True))
    assert Hardware.detect(device="cpu").dtype_name == dtype


def test_a_driver_that_is_too_old_is_named(monkeypatch):
    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 11040). Please update it.")

    monkeypatch.setattr("shutil.which", lambda name: name)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.version, "cuda", None)
    assert "built without CUDA" in why_no_cuda()
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "init", init)
    assert "too old (found version 11040)" in why_no_cuda()


def test_vllm_takes_what_is_free():
    assert vllm_share(9.5e9, 16e9, keeps_it=False) == 0.5 == 2 * vllm_share(9.5e9, 16e9, keeps_it=True)
    assert vllm_share(80e9, 80e9, keeps_it=False) == 0.9


def test_a_server_leaves_the_first_gpu_to_the_trainer(project):
    recipe = toolrl.load_recipe(project.recipe(generation={"vllm": {"tensor_parallel_size": 2}}))
    assert server_placement(recipe, 4, {}) == ({"CUDA_VISIBLE_DEVICES": "2,3"}, {})
    assert server_placement(recipe, 4, {"CUDA_VISIBLE_DEVICES": "0,1"}) == server_placement(recipe, 0, {}) == ({}, {})
    assert server_placement(toolrl.load_recipe(project.recipe()), 1, {}) == ({}, {"gpu_memory_utilization": 0.3})


@pytest.mark.parametrize(
    ("name", "served"),
    [
        ("model.layers.0.mlp.up_proj.weight", "model.language_model.layers.0.mlp.up_proj.weight"),
        ("base_model.model.model.layers.0.x.lora_A", "base_model.model.model.language_model.layers.0.x.lora_A"),
        ("model.language_model.norm.weight", "model.language_model.norm.weight"),
        ("lm_head.weight", "lm_head.weight"),
    ],
)
def test_a_language_model_that_was_loaded_alone_gets_the_whole_models_names(name, served):
    assert served_name(name, tiny.model(), SimpleNamespace(is_multimodal=True)) == served
    assert served_name(name, tiny.model(), SimpleNamespace(is_multimodal=False)) == name


def test_an_engine_that_ignores_its_new_weights_stops_the_run_at_the_first_clear_update(sums, monkeypatch):
    class Deaf(LocalEngine):
        def load_weights(self, model, version):
            super().load_weights(self._model, version)

    monkeypatch.setattr(run, "choose_engine", lambda *given, **options: ("vllm", ""))
    monkeypatch.setattr(run, "open_engine", lambda *given: Deaf(copy.deepcopy(given[-1]), torch.float32))
    with pytest.raises(toolrl.WorkError, match="samples exactly as before"):
        sums.train(train={"steps": 5})
    assert [line["update_kl"] > 1e-3 for line in sums.metrics()].index(True) == len(sums.metrics()) - 1


def test_train_warns_of_a_run_that_will_not_fit(sums, monkeypatch):
    monkeypatch.setattr(Hardware, "memory", 10**8)
    sums.train(observer=(listener := Listener()), train={"steps": 1})
    assert any("It won't fit here" in warning for warning in listener.warnings)


def test_windows_is_told_to_use_wsl(monkeypatch, capsys):
    monkeypatch.setattr(cli, "sys", SimpleNamespace(platform="win32", exit=sys.exit))
    with pytest.raises(SystemExit, match="2"):
        cli.main()
    assert "WSL" in capsys.readouterr().err
