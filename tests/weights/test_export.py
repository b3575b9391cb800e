import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM

import toolrl
from tests.support import tiny
from tests.support.recipes import call
from toolrl.modeling.source import ModelSource
from toolrl.recipe.schema import ModelSpec
from toolrl.weights.export.sentencepiece import add_sentencepiece

WITHOUT_TOOLRL = """
import json, sys
sys.modules["toolrl"] = None
from transformers import AutoModelForCausalLM, AutoTokenizer
tokenizer, model = AutoTokenizer.from_pretrained("."), AutoModelForCausalLM.from_pretrained(".")
asked = tokenizer.apply_chat_template(
    [{"role": "user", "content": sys.argv[1]}], json.load(open("tools.json")), add_generation_prompt=True,
    return_tensors="pt",
)
print(tokenizer.decode(model.generate(**asked, max_new_tokens=60)[0, asked["input_ids"].shape[1] : -1]))
"""


def test_it_stands_alone_and_writes_what_was_evaluated(sums):
    sums.train(model={"lora": True})
    first = sums.episodes("eval-2")[0]
    (sums.folder / "tasks.jsonl").unlink()
    made = toolrl.export(sums.folder / "run", sums.folder / "My Model")
    shutil.rmtree(sums.folder / "run")
    command = [sys.executable, "-c", WITHOUT_TOOLRL, first["prompt"]]
    ended = subprocess.run(command, cwd=made.path, capture_output=True, text=True)
    assert ended.stdout.strip() == first["turns"][0]["text"], ended.stderr
    assert "--tool-call-parser hermes" in made.commands["vllm"] and "-name my-model" in made.commands["vllm"]
    card = (made.path / "README.md").read_text()
    assert "| Correct |" in card and "result_has_answer" in card and str(sums.folder) not in card
    assert not list(made.path.glob("adapter*"))


def test_a_merged_adapter_computes_what_the_adapter_does(sums):
    run, ids = sums.train(model={"lora": True}).run, list(range(20))
    whole = AutoModelForCausalLM.from_pretrained(toolrl.export(run, sums.folder / "whole").path)
    alone = toolrl.export(run, sums.folder / "alone", adapter_only=True)
    assert "--lora-modules" in alone.commands["vllm"]
    expected = tiny.plain_logprobs(AutoPeftModelForCausalLM.from_pretrained(alone.path), ids)
    torch.testing.assert_close(tiny.plain_logprobs(whole, ids), expected, atol=1e-4, rtol=0)
    base = AutoModelForCausalLM.from_pretrained(sums.base["model"]["name"])
    assert (tiny.plain_logprobs(base, ids) - expected).abs().max() > 1e-3


def test_a_model_whose_template_lacks_tools_gets_the_training_one(project):
    (episode,) = project.play([call("calculator", expression="3+4"), "7"])
    made = toolrl.export(project.base["model"]["name"], project.folder / "out", project.recipe(), dtype="bfloat16")
    tokenizer, tools = tiny.downloaded_tokenizer(made.path), json.loads((made.path / "tools.json").read_text())
    ids = tokenizer.apply_chat_template(episode.opening, tools, add_generation_prompt=True)["input_ids"]
    assert ids == episode.turns[0].prompt_ids
    assert AutoModelForCausalLM.from_pretrained(made.path).dtype == torch.bfloat16


def test_what_cannot_be_exported_leaves_nothing_behind(project):
    xml = tiny.save(project.folder / "xml", tiny.model(), tiny.tokenizer(tiny.bundled_template("qwen3_6")))
    for options, reason in [({"format": "ollama"}, "JSON in tags"), ({"adapter_only": True}, "no adapter")]:
        with pytest.raises(toolrl.InputError, match=reason):
            toolrl.export(xml, project.folder / "out", **options)
    assert not list(project.folder.glob("*out"))
    assert "qwen3_coder" in toolrl.export(xml, project.folder / "out").commands["vllm"]
    with pytest.raises(toolrl.InputError, match="not an empty folder"):
        toolrl.export(xml, project.folder / "out")


def test_ollama_gets_a_sentencepiece_models_own_tokenizer(project):
    tokenizer = tiny.tokenizer()
    tokenizer.backend_tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    tokenizer.backend_tokenizer.decoder = tokenizers.decoders.Metaspace()
    base = Path(tiny.save(project.folder / "base", tiny.model(), tokenizer))
    trained = tiny.save(project.folder / "trained", tiny.model(), tokenizer)
    source, spec = ModelSource.find(trained), ModelSpec.model_construct(name=str(base), revision=None)
    with pytest.raises(toolrl.InputError, match="split this model's text wrongly"):
        add_sentencepiece(source, spec, project.folder)
    (base / "tokenizer.model").write_bytes(b"pieces")
    add_sentencepiece(source, spec, project.folder)
    assert (project.folder / "tokenizer.model").read_bytes() == b"pieces"


def test_the_modelfile_has_what_ollama_needs_to_prefer_it_to_the_jinja(project):
    made = toolrl.export(project.base["model"]["name"], project.folder / "out", project.recipe(), format="ollama")
    template = (made.path / "Modelfile").read_text()
    assert all(
        needed in template for needed in ('eq .Role "tool"', ".Tools", ".ToolCalls", "<think>{{ .Thinking }}</think>")
    )
