"""Real vLLM. Each case runs in a process of its own, because vLLM keeps process-wide state."""

import json
import subprocess
import sys

import pytest

from tests.support import tiny

pytestmark = pytest.mark.vllm


def follows_the_trainer(folder, lora):
    import torch
    from peft import LoraConfig, get_peft_model

    from tests.engines.test_local import assert_plain_pass_agrees, prompts
    from tests.support.engines import generate
    from toolrl.engines.vllm.colocated import VllmEngine
    from toolrl.modeling.hardware import Hardware
    from toolrl.modeling.source import ModelSource

    dtype = torch.bfloat16 if lora else torch.float32  # vLLM's LoRA needs 16 bits
    model = tiny.model(tie_word_embeddings=True)
    source = ModelSource.find(tiny.save(folder, model, tiny.tokenizer()))
    if lora:
        model = get_peft_model(model, LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"))
    engine, asked = VllmEngine(source, {}, 512, Hardware(torch.device("cpu"), dtype), model), prompts(300)

    def gap(samples):
        expected = [
            tiny.plain_logprobs(model, p + s.ids, 0.7)[len(p) - 1 :] for p, s in zip(asked, samples, strict=True)
        ]
        return (torch.cat(expected) - torch.tensor([value for s in samples for value in s.logprobs])).abs().mean()

    def base_weights():
        return engine._llm.apply_model(lambda served: torch.cat([each.flatten() for each in served.parameters()]))[0]

    base = base_weights()
    for version in range(3):
        for weight in (each for each in model.parameters() if each.requires_grad):
            weight.data += 0.05 * torch.randn_like(weight)
        assert gap(generate(engine, asked, temperature=0.7)) > 0.2  # not yet synced
        engine.load_weights(model, version)
        samples = generate(engine, asked, temperature=0.7)
        assert gap(samples) < 0.05 and samples[0].policy_version == version
        if not lora:
            assert_plain_pass_agrees(model, asked, samples, 0.7)
    assert {*generate(engine, asked[:1], allowed=[11, 12])[0].ids} <= {11, 12}
    assert generate(engine, asked[:1], top_p=1e-6)[0].ids == generate(engine, asked[:1], temperature=0.0)[0].ids
    (stopped,) = generate(engine, asked[:1], temperature=0.7, stops=(samples[0].ids[2],))
    assert (stopped.finished, stopped.ids) == (True, samples[0].ids[:3])
    (other,) = generate(engine, asked[:1], max_tokens=1, temperature=0.7, banned=samples[0].ids[0])
    assert other.ids != samples[0].ids[:1]
    for version in range(3, 203) if lora else ():
        engine.load_weights(model, version)
        generate(engine, [[1]], max_tokens=1)
    assert torch.equal(base, base_weights()) == lora
    engine.close()
    second = VllmEngine(source, {}, 512, Hardware(torch.device("cpu"), dtype))  # as `eval --against` opens one
    assert len(generate(second, [[1]], max_tokens=2, stops=())[0].ids) == 2
    second.close()


@pytest.mark.parametrize("lora", [False, True])
def test_logprobs_follow_the_trainers_after_a_sync(tmp_path, lora):
    code = f"from tests.engines.test_vllm import follows_the_trainer as run; run({str(tmp_path)!r}, {lora})"
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=600)
    assert ended.returncode == 0, ended.stderr[-3000:]


@pytest.mark.parametrize("lora", [False, True])
def test_a_model_learns_through_vllm(sums, lora):
    model, train = (
        {"lora": lora, "dtype": "bfloat16" if lora else "float32"},
        {"steps": 12, "learning_rate": 1e-3 if lora else 4e-4},
    )
    recipe = sums.recipe(
        model=model, generation={"engine": "vllm"}, train=train, eval={"samples": 12, "temperature": 1.0}
    )
    ended = sums.run("train", recipe, "--out", "run", "--json")
    assert ended.returncode == 0, ended.stderr[-3000:]
    result = json.loads(ended.stdout)
    assert result["before"]["metrics"]["accuracy"]["mean"] < 0.65 < 0.8 < result["after"]["metrics"]["accuracy"]["mean"]
    assert max(line.get("logprob_gap", 0) for line in sums.metrics()) < (0.02 if lora else 1e-4)
    assert json.loads(sums.run("eval", "run", "--json").stdout)["metrics"]["accuracy"]["mean"] > 0.8


def test_guided_episodes_run_through_vllm(sums):
    """Forced and banned tokens, and a grammar. Search is off, so that the model has to write each success."""
    sums.base["env"]["tasks"] = sums.tasks([{"prompt": tiny.question(n), "answer": 4 + n % 3} for n in range(40)])
    train = {"steps": 2, "tasks_per_step": 8, "group_size": 2, "learning_rate": 1e-9}
    generation = {"engine": "vllm", "temperature": 0.3}
    recipe = sums.recipe(generation=generation, train=train | {"guidance": {"search": 0, "max_share": 0.75}})
    ended = sums.run("train", recipe, "--out", "run")
    assert ended.returncode == 0, ended.stderr[-3000:]
    guided = [each for step in (1, 2) for each in sums.episodes(f"step-{step}") if each["guided"]]
    assert {each["help"] for each in guided} == {"grammar", "fork"}
    assert any(each["correct"] and each["turns"][0]["advantage"] > 0 for each in guided)
