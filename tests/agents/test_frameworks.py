"""The example agents and tool objects of real frameworks."""

import re
import shutil
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

import toolrl
from tests.support import tiny
from tests.support.recipes import Listener, call
from toolrl.training.batch import episode_samples
from toolrl.training.learner import Learner

pytestmark = pytest.mark.slow
EXAMPLES = Path(__file__).parents[2] / "examples" / "agents"
FRAMEWORKS = ("openai_agents", "pydantic_ai", "langgraph", "smolagents")
AGENTS = {name: f"{{ref: with_{name}.py:run, workers: 1}}" for name in FRAMEWORKS}
AGENTS["javascript"] = '{command: [node, with_openai.mjs, "{prompt}", "{customer}", "{order}", "{action}"]}'


def test_no_example_imports_toolrl():
    sources = [path.read_text() for path in (*EXAMPLES.glob("*.py"), *EXAMPLES.glob("*.mjs"))]
    assert len(sources) == len(AGENTS) + 1 and not any(re.search("toolrl", text) for text in sources)


@pytest.mark.parametrize("name", AGENTS)
def test_it_trains_each_token_in_the_context_that_it_was_sampled_in(name, tmp_path, monkeypatch):
    if name == "javascript" and not (shutil.which("node") and (EXAMPLES / "node_modules").exists()):
        pytest.skip("it needs Node.js, and `npm install` in examples/agents")
    model = tiny.model("llama", initializer_range=0.02, max_position_embeddings=8192)
    tokenizer = tiny.tokenizer()  # with a call in two tokens, which so small a model learns at once
    tokenizer.add_tokens(['{"name": "find_order", "arguments": ', '{"customer": "nibo7"}}'])
    model = tiny.save(tmp_path / "model", model, tokenizer)
    (tmp_path / "rewards.py").write_text("import random\ndef noise():\n    return random.random()")
    settings = [f"model={{name: {model}, dtype: float32}}", f"env.agent={AGENTS[name]}", "env.tasks.count=40"]
    settings += ["generation={max_new_tokens: 80, max_context: 8192, temperature: 0.5}", "eval.tasks=1"]
    settings += [f"env.rewards.outcome=[{tmp_path}/rewards.py:noise]"]
    settings += ["train={steps: 1, tasks_per_step: 2, group_size: 3, guidance: false, learning_rate: 1e-9}"]
    recipe = toolrl.load_recipe(EXAMPLES / "shop.yaml", settings)

    (preview,) = toolrl.dry_run(recipe).envs
    assert all(each.correct and each.paid["found_order"] == 0.5 for each in preview.examples)
    assert len(preview.rows) == (3 if name == "smolagents" else 1)

    start = tiny.taught(tmp_path / "taught", model, preview.examples[:1], steps=12 if name == "smolagents" else 50)
    batches, step, listener = [], Learner.step, Listener()
    monkeypatch.setattr(Learner, "step", lambda self, batch: (batches.append(batch), step(self, batch))[1])
    recipe = toolrl.load_recipe(
        EXAMPLES / "shop.yaml", [*settings, f"model.name={start}", "train.scale_advantages=false"]
    )
    toolrl.train(recipe, tmp_path / "run", observer=listener)
    (episodes,), (batch,), sampler = listener.episodes, batches, AutoModelForCausalLM.from_pretrained(start)
    assert not any(each.unscored for each in episodes) and batch.samples
    assert name == "smolagents" or any(len(each.turns) > len(episode_samples(each)) for each in episodes)
    turns = [turn for episode in episodes for turn in episode.turns]
    sampled = {(*t.prompt_ids, *t.output_ids[: n + 1]) for t in turns for n in range(len(t.output_ids))}
    for row in batch.samples:
        assert all(tuple(row.ids[: position + 1]) in sampled for position in row.trained)
        plain = tiny.plain_logprobs(sampler, row.ids, 0.5)[[position - 1 for position in row.trained]]
        assert row.logprobs == pytest.approx(plain.tolist(), abs=2e-3)


_BODY = '''(a: int, b: int = 2) -> float:
    """Divide.

    Args:
        a: The dividend.
        b: The divisor.
    """
    return a / b

def helper(untyped): ...
'''
TOOLS = {
    "openai_agents": f"from agents import function_tool\n@function_tool(strict_mode=False)\nasync def divide{_BODY}",
    "pydantic_ai": f"from pydantic_ai import Tool\ndef divide{_BODY}divide = Tool(divide)",
    "toolset": f"from pydantic_ai import FunctionToolset\ndef divide{_BODY}divide = FunctionToolset([divide])",
    "langchain": f"from langchain_core.tools import tool\n@tool(parse_docstring=True)\ndef divide{_BODY}",
    "smolagents": f"from smolagents import tool\n@tool\ndef divide{_BODY}",
}


@pytest.mark.parametrize("name", TOOLS)
@pytest.mark.parametrize("ref", ["tools.py", "tools.py:ALL"])
def test_a_frameworks_tool_is_taken_as_it_is(project, name, ref):
    project.write("tools.py", TOOLS[name] + "\nALL = [divide]")
    texts = call("divide", a=9), call("divide", a=1, b=0), call("divide", a="x")
    worked, raised, refused = project.calls({"type": "function", "ref": ref, "workers": 1, "mode": "live"}, *texts)
    assert worked.result == "4.5" and raised.error and raised.ran and refused.error.startswith("bad arguments")
