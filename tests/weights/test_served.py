"""Exports in real vLLM and real Ollama, through the official client."""

import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import openai
import pytest
import torch
from transformers import AutoModelForCausalLM, Qwen2Tokenizer

import toolrl
from tests.support import tiny
from tests.support.servers import free_port, listening
from toolrl.episode import ToolCall, Turn, tool_message
from toolrl.rollout.context import open_context
from toolrl.rollout.served import for_the_wire


@pytest.mark.vllm
def test_vllm_builds_the_training_prompt_returns_calls_and_loses_nothing(sums):
    run, port = sums.train(train={"steps": 6, "learning_rate": 4e-4}), free_port()
    made, url = toolrl.export(run.run, sums.folder / "export"), f"http://127.0.0.1:{port}"
    program, *words = shlex.split(made.commands["vllm"])
    # Or this model, as a judge, may write spaces until its cap.
    words += ["--structured-outputs-config", '{"backend": "xgrammar", "disable_any_whitespace": true}']
    with listening([Path(sys.executable).with_name(program), *words, "--port", port, "--enforce-eager"], port):
        episode, client = run.after.episodes[0], openai.OpenAI(base_url=f"{url}/v1", api_key="none")
        messages, tools = list(episode.opening), json.loads((made.path / "tools.json").read_text())
        for turn in episode.turns:
            options = {"temperature": 0, "extra_body": {"return_token_ids": True}}
            reply = client.chat.completions.create(model="export", messages=messages, tools=tools, **options)
            assert reply.prompt_token_ids == turn.prompt_ids
            messages.append(said := reply.choices[0].message)
            assert [json.loads(c.function.arguments) for c in said.tool_calls or ()] == [
                c.arguments for c in turn.calls
            ]
            messages += [
                {"role": "tool", "tool_call_id": c.id, "content": turn.calls[0].result} for c in said.tool_calls or ()
            ]
        assert said.content.strip() == episode.answer == "4"

        parity = toolrl.compare(f"{url}/v1", run.run)
        assert parity.difference.mean == 0 and parity.result.metrics["call_rate"].mean == 1

        # This model is no judge, but vLLM holds it to the schema.
        judge = {"type": "judge", "url": f"{url}/v1", "rubric": "Be right."}
        (scored,) = sums.play(["4"], env={"rewards": {"outcome": [judge]}})
        assert scored.unscored is None and 0 <= scored.rewards["judge"] <= 1


def like_qwen(tokenizer):
    """Ollama knows this way of splitting text."""
    tokenizer.backend_tokenizer.pre_tokenizer = Qwen2Tokenizer().backend_tokenizer.pre_tokenizer
    return tokenizer


@pytest.mark.skipif(not shutil.which("ollama"), reason="Ollama is not installed")
@pytest.mark.parametrize(
    ("family", "tool_prompt"),
    [
        *((family, "full") for family in ("smol", "qwen", "qwen3", "granitemoehybrid", "smollm3")),
        *[("smol", "compact"), ("smol", "names"), ("qwen", "compact")],
    ],
)
def test_ollama_renders_splits_and_computes_what_training_does(project, monkeypatch, family, tool_prompt):
    project.base["env"]["tool_prompt"] = tool_prompt
    port, rope = free_port(), {"rope_type": "default", "rope_theta": 50.0}
    for name, value in {"HOME": project.folder, "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": 1}.items():
        monkeypatch.setenv(name, str(value))
    kind = {"smol": "llama", "qwen": "qwen2"}.get(family, family)
    changes = tiny.FAST[kind] if kind == "granitemoehybrid" else {"num_hidden_layers": 4} if kind == "smollm3" else {}
    model = tiny.model(kind, head_dim=16, rope_parameters=rope, **changes)
    tokenizer = tiny.tokenizer() if family == "smol" else like_qwen(tiny.tokenizer(tiny.bundled_template("qwen2_5")))
    project.base["model"]["name"] = folder = tiny.save(project.folder / "model", model, tokenizer)
    made = toolrl.export(folder, project.folder / "out", project.recipe(), format="ollama")
    assert (made.path / "model.gguf").exists() == (family != "qwen")
    assert len({each.stat().st_mode for each in made.path.iterdir()}) == 1

    calls = [ToolCall("calculator", {"expression": each}) for each in ('1<2 & "ø"', "3+4")]
    asked = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Add <b>."}]
    used = [*asked, Turn("", calls=calls).to_message(), *(tool_message(n, "calculator", "7") for n in (0, 1))]
    spoke = [*asked, Turn("", content="Well.", calls=calls[:1]).to_message(), used[-2]]
    with listening(["ollama", "serve"], port), open_context(toolrl.load_recipe(project.recipe())) as context:
        subprocess.run(shlex.split(made.commands["ollama"]), check=True, capture_output=True)
        tools = context.envs[0].interface()["tools"]

        def ask(messages, **options):
            body = {"model": "out", "messages": for_the_wire(messages), "tools": tools, **options}
            reply = httpx.post(f"http://127.0.0.1:{port}/v1/chat/completions", json=body, timeout=120)
            assert reply.is_success, reply.text
            return reply.json()

        for messages in (asked, asked[1:], used, spoke, [*used, {"role": "assistant", "content": "7"}, asked[1]]):
            rendered = ask(messages, _debug_render_only=True)["_debug_info"]["rendered_template"]
            assert rendered == context.chat.render(messages, tools)
        ids = context.chat.encode(context.chat.render(asked, tools))
        assert ask(asked, max_tokens=1)["usage"]["prompt_tokens"] == len(ids)
        body = {"model": "out", "prompt": context.chat.decode(ids), "raw": True, "stream": False, "logprobs": True}
        body |= {"top_logprobs": 5, "options": {"num_predict": 8}}
        first = httpx.post(f"http://127.0.0.1:{port}/api/generate", json=body, timeout=120).json()["logprobs"][0]
    expected = AutoModelForCausalLM.from_pretrained(made.path)(torch.tensor([ids])).logits[0, -1].log_softmax(0).topk(5)
    assert [each["logprob"] for each in first["top_logprobs"]] == pytest.approx(expected.values.tolist(), abs=0.02)
