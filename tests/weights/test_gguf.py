"""`export --format gguf`, in the real `llama-server`."""

import json
import shutil

import gguf
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import Qwen2Tokenizer

import toolrl
from tests.support import tiny
from tests.support.recipes import Listener
from toolrl.rollout.context import open_context
from toolrl.weights.export.llama_cpp import llama_server

needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-server"), reason="llama.cpp is not installed")


@needs_llama_cpp
@pytest.mark.parametrize(
    ("kind", "tool_prompt", "quantize", "within"),
    [
        ("llama", "full", None, 0.02),
        ("llama", "compact", "Q8_0", 0.1),
        ("llama", "names", "Q4_0", 1.0),
        ("qwen2", "compact", "bf16", 0.1),
        ("granitemoehybrid", "full", "Q5_K_M", 0.5),
    ],
)
def test_llama_cpp_gets_the_training_prompt_and_computes_the_same(project, kind, tool_prompt, quantize, within):
    project.base["env"]["tool_prompt"], tokenizer = tool_prompt, tiny.tokenizer()
    if kind != "llama":
        tokenizer = tiny.tokenizer(tiny.bundled_template("qwen2_5"))
        tokenizer.backend_tokenizer.pre_tokenizer = Qwen2Tokenizer().backend_tokenizer.pre_tokenizer
    model = tiny.model(kind, head_dim=16, **tiny.FAST[kind])
    project.base["model"]["name"] = folder = tiny.save(project.folder / "model", model, tokenizer)
    made = toolrl.export(
        folder, project.folder / "out", project.recipe(), format="gguf", quantize=quantize, evaluate=False
    )
    assert {each.name for each in made.path.iterdir()} == {"model.gguf", "Modelfile", "tools.json", "README.md"}

    messages, tools = (
        [{"role": "user", "content": 'Add <b> & "ø".'}],
        json.loads((made.path / "tools.json").read_text()),
    )
    with open_context(toolrl.load_recipe(project.recipe())) as context, llama_server(made.file, 1024) as server:
        ids = context.chat.encode(context.chat.render(messages, tools))
        prompt = server.post("/apply-template", json={"messages": messages, "tools": tools}).json()["prompt"]
        body = {"prompt": prompt, "n_predict": 1, "n_probs": 3, "grammar": 'root ::= "a"'}  # a whole character
        reply = server.post("/completion", json=body, timeout=120).json()
    expected = model(torch.tensor([ids])).logits[0, -1].log_softmax(0)
    top = reply["completion_probabilities"][0]["top_logprobs"]
    assert reply["tokens_evaluated"] == len(ids)
    assert [each["logprob"] for each in top] == pytest.approx([expected[e["id"]].item() for e in top], abs=within)


@needs_llama_cpp
def test_the_server_parses_calls_whose_tags_were_special_and_the_file_is_measured(sums):
    run = sums.train(train={"steps": 6, "learning_rate": 4e-4}).run
    described = json.loads((path := run / "final/tokenizer.json").read_text())
    described["added_tokens"] = [each | {"special": True} for each in described["added_tokens"]]
    path.write_text(json.dumps(described))
    listener = Listener()
    parity = toolrl.export(run / "final", sums.folder / "out", format="gguf", quantize="Q8_0", observer=listener).parity
    assert not listener.warnings
    assert parity.file.accuracy.mean == parity.checkpoint.accuracy.mean == 1
    assert parity.file.bytes < parity.checkpoint.bytes / 3 and parity.file.seconds > 0


@needs_llama_cpp
def test_a_template_that_llama_cpp_renders_otherwise_is_refused(project):
    tokenizer = tiny.tokenizer("{{ 10 / 3 }}" + tiny.CHATML)
    folder = tiny.save(project.folder / "model", tiny.model(head_dim=16), tokenizer)
    with pytest.raises(toolrl.InputError, match="training prompt"):
        toolrl.export(folder, project.folder / "out", format="gguf")
    assert not (project.folder / "out").exists()


def test_a_light_adapter_is_merged_before_anything_is_rounded(project, monkeypatch):
    monkeypatch.setenv("PATH", "")
    base = tiny.save(project.folder / "base", tiny.model().bfloat16(), tiny.tokenizer())
    model = get_peft_model(
        type(tiny.model()).from_pretrained(base, dtype=torch.float32), LoraConfig(init_lora_weights=False)
    )
    layer = model.base_model.model.model.layers[0].self_attn.v_proj
    layer.lora_B["default"].weight.data *= 1e-4
    model.save_pretrained(project.folder / "adapter")
    listener = Listener()
    made = toolrl.export(
        project.folder / "adapter", project.folder / "out", format="gguf", quantize="F32", observer=listener
    )
    (stored,) = (each.data for each in gguf.GGUFReader(made.file).tensors if each.name == "blk.0.attn_v.weight")
    torch.testing.assert_close(
        torch.tensor(stored) - layer.weight, layer.get_delta_weight("default"), atol=1e-7, rtol=0
    )
    assert "what rounding costs is unknown" in listener.warnings[0]


@pytest.mark.parametrize(
    ("kind", "template", "keys", "problem"),
    [
        ("phi", None, {}, "this one is phi"),
        ("llama", "llama3_1", {}, "JSON in tags"),
        ("llama", None, {"quantize": "Q8"}, "Q8_0"),
        ("llama", None, {"quantize": "Q8_0", "format": "ollama"}, "goes with --format gguf"),
    ],
)
def test_what_cannot_be_served_rightly_is_refused(project, kind, template, keys, problem):
    tokenizer = tiny.tokenizer(tiny.bundled_template(template), eos="<|eot_id|>") if template else tiny.tokenizer()
    folder = tiny.save(project.folder / "model", tiny.model(kind), tokenizer)
    with pytest.raises(toolrl.InputError, match=problem):
        toolrl.export(folder, project.folder / "out", **{"format": "gguf"} | keys)
    assert not (project.folder / "out").exists()
