"""What works for any environment works for an agent."""

import json

import pytest
from safetensors.torch import load_file

import toolrl
from tests.support import tiny
from tests.support.agents import with_agent
from tests.support.recipes import Listener, call
from toolrl.serving.server import serve_model

CALLS = [{"name": "calculator", "arguments": {"expression": "2+2"}}]
EXAMPLES = {"examples": [{"prompt": "Question 77", "calls": CALLS, "answer": "4"}]}


def test_it_trains_the_same_weights_as_the_native_environment(sums):
    sections = {"env": EXAMPLES, "train": {"steps": 1, "learning_rate": 1e-2, "trl": {"optim": "sgd"}}}
    sums.base["generation"]["temperature"] = 0.7
    # Small groups, so that some fail. Only the native environment could search.
    sections["train"] |= {"tasks_per_step": 6, "group_size": 2, "guidance": {"search": 0}}
    sums.train("native", **sections)
    with_agent(sums, workers=12).train("agent", observer=(listener := Listener()), **sections)
    assert any(each.guided for each in listener.episodes[0])
    native, agent = (load_file(sums.folder / out / "final/model.safetensors") for out in ("native", "agent"))
    start = load_file(f"{sums.base['model']['name']}/model.safetensors")
    moved = max((native[name] - start[name]).abs().max() for name in start)
    assert max((native[name] - agent[name]).abs().max() for name in native) < moved / 100


@pytest.mark.slow
def test_a_run_resumes_evaluates_chats_and_is_served(sums):
    with_agent(sums, workers=4).train(train={"steps": 1})
    result = sums.train(resume=True, train={"steps": 2})
    assert [line["step"] for line in sums.metrics()] == [1, 2] and sums.run("report", "run").returncode == 0
    assert toolrl.evaluate(sums.folder / "run").by_task == result.after.by_task
    with serve_model(sums.folder / "run") as url:
        assert toolrl.evaluate(url, sums.recipe()).by_task == result.after.by_task
    assert "calculator" in sums.run("chat", "run", input=tiny.question(1) + "\n").stdout


def test_references_are_played_through_the_agent_and_imitated(sums):
    rows = [{"prompt": tiny.question(n), "answer": 4, "sum": "2+2" if n % 2 else "2+3"} for n in range(40)]
    tasks = sums.tasks(rows) | {"reference": [{"name": "calculator", "arguments": {"expression": "{sum}"}}]}
    listener = Listener()
    result = with_agent(sums, workers=2).train(
        observer=listener,
        env={"tasks": tasks},
        train={"steps": 0},
        warm_start={"learning_rate": 2e-3, "epochs": 3, "batch_size": 4},
    )
    assert any("none of its results holds the answer" in each for each in listener.warnings)
    assert result.after.metrics["accuracy"].mean == 1


def test_the_dry_run_plays_the_examples_and_audits_only_without_side_effects(project):
    project.write("rewards.py", "def long(answer):\n    return len(answer or '')")
    source = "def run(prompt):\n    open('runs', 'a').write('x')\n    return solve(prompt)"
    env = EXAMPLES | {"rewards": {"outcome": ["exact_match", "rewards.py:long"]}}
    report = toolrl.dry_run(with_agent(project, source).recipe(env=env))
    (preview,) = report.envs
    assert preview.examples[0].correct and preview.tools == {"calculator": "live"} and "plus 4" in preview.prompt
    assert [[text.partition("<|im_end|>")[0] for text, loss in row if loss] for row in preview.rows] == [
        [call("calculator", expression="2+2"), "4"]
    ]
    assert "can't intercept" in next(f.message for f in report.findings if f.code == "live_tools")
    assert (project.folder / "runs").read_text() == "xx" and not report.has("warning")
    audited = toolrl.dry_run(with_agent(project, side_effects=False, workers=2).recipe(env=env))
    assert any(f.code == "reward_exploit" and f.rewards == ["long"] for f in audited.findings), audited.findings


@pytest.mark.parametrize(
    ("signature", "expected"),
    [
        ("question", {"question": "Hi"}),
        ("task", {"task": "Hi"}),
        ("text, /, city, days=3", {"text": "Hi", "city": "Oslo", "days": 3}),
        ("city", {"city": "Oslo"}),
        ("task: dict", {"task": {"prompt": "Hi", "city": "Oslo"}}),
    ],
)
def test_a_function_gets_the_prompt_or_the_columns_that_it_names(project, signature, expected):
    source = f"def run({signature}):\n    return {{'state': dict(locals()), 'score': bool(ask([user('hi')]))}}"
    tasks = project.tasks([{"prompt": "Hi", "city": "Oslo"}, {"prompt": "Ho", "city": "Rome"}])
    (episode,) = with_agent(project, source).play(["7"], env={"tasks": tasks})
    assert episode.state == expected and episode.rewards == {"env_score": 1.0}


def test_reliance_takes_the_agents_tools_away(sums):
    rows = [{"prompt": tiny.question(n), "answer": [4, 5]} for n in range(12)]
    recipe = with_agent(sums, workers=2).recipe(env={"tasks": sums.tasks(rows)})
    metrics = toolrl.evaluate(sums.base["model"]["name"], recipe, reliance=True).metrics
    assert metrics["accuracy"].mean == 1 and metrics["accuracy_without_tools"].mean == 0


@pytest.mark.parametrize("agent", ["agent.py:run", "python agent.py"])
def test_init_writes_a_recipe_that_plays(project, agent):
    with_agent(project, "run = solve\nif __name__ == '__main__':\n    print(run(sys.argv[1]))")
    assert project.run("init", "new/config.yaml", "--tasks", "tasks.jsonl", "--agent", agent).returncode == 0
    recipe = toolrl.load_recipe(project.folder / "new/config.yaml", [f"model={project.base['model']['name']}"])
    script = project.write("s.jsonl", json.dumps({"task": 0, "replies": [call("calculator", expression="3+4"), "7"]}))
    assert toolrl.play(recipe, script)[0].total_reward == 1.5


def test_anothers_run_must_be_trusted_before_its_agent_runs(project):
    from toolrl.runs.trust import require_trust

    for agent in ({"ref": "agent.py:run"}, {"command": "sh x"}, {"verifiers": "some-taskset"}):
        tasks = {"tasks": {"generator": "verifiers" if "verifiers" in agent else "seeds"}}
        with pytest.raises(toolrl.InputError, match="--trust"):
            require_trust(with_agent(project).recipe(env={"agent": agent} | tasks), granted=False)
