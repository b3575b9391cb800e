import pytest

import toolrl
from tests.support import tiny
from tests.support.recipes import public_data
from toolrl.checks.memory import vllm_problem
from toolrl.modeling.shape import Shape
from toolrl.recipe.shipped import shipped_recipes
from toolrl.recipe.starter import Ingredients, from_ingredients, from_template, write_files
from toolrl.rollout.context import open_context
from toolrl.tasks.split import wording

NQ, CHINOOK = "nq-open-oracle/nq-open-oracle.jsonl.gz", "chinook/Chinook_Sqlite.sqlite"
BFCL = [f"bfcl/BFCL_v4_{name}.json" for name in ("simple_python", "multiple", "parallel", "irrelevance")]
LOCAL_COPIES = {
    "assistant": {f"{key}.options.folder": "sgd" for key in ("env.tasks", "env.eval_tasks", "warm_start.logs")},
    "search": {"env.tasks.path": NQ, "env.tools.0.corpus.path": NQ},
    "gsm8k": {"env.tasks.path": "gsm8k/train.jsonl", "env.eval_tasks.path": "gsm8k/test.jsonl"},
    "svamp": {"env.tasks.path": "svamp/train.csv", "env.eval_tasks.path": "svamp/SVAMP.json"},
    "snips": {"env.tasks.options.folder": "snips", "env.eval_tasks.options.folder": "snips"},
    "wikisql": {"env.tasks.options.source": "wikisql", "env.eval_tasks.options.source": "wikisql"},
    "alchemy": {"env.tasks.options.folder": "scone", "env.eval_tasks.options.folder": "scone"},
    "sql": {"env.tasks.database": CHINOOK, "env.tools.0.database": CHINOOK},
    "function-calling": {f"env.tasks.bfcl.{n}": name for n, name in enumerate(BFCL)},
}


def warnings(recipe, *overrides):
    report = toolrl.dry_run(toolrl.load_recipe(recipe, overrides))
    assert "could not compare" not in str(report.findings)
    return [finding for finding in report.findings if finding.level != "info" and finding.code != "memory"]


@pytest.mark.slow
@pytest.mark.parametrize("name", shipped_recipes())
def test_every_template_passes_its_dry_run(project, name):
    tiny.downloaded_tokenizer(tiny.SMOL)
    copies = [
        f"{key}={public_data(path)}"
        for key, path in LOCAL_COPIES.get(name.removesuffix("-gpu").removesuffix("-rl"), {}).items()
    ]
    copies += ["env.tasks.limit=1000"] * (name in ("gsm8k", "snips", "snips-rl", "wikisql"))
    copies += ["env.tasks.count=3", "env.eval_tasks.count=1"] * (name == "textworld")
    write_files(from_template(name, project.folder / "new/config.yaml"))
    assert warnings(project.folder / "new/config.yaml", f"model={tiny.SMOL}", *copies) == []


def test_a_template_comes_with_its_python(project):
    assert project.run("init", "new/config.yaml", "--template", "snips").returncode == 0
    assert {path.name for path in project.folder.glob("new/*")} == {"config.yaml", "convert_snips.py", "snips_tools.py"}


def test_a_csv_of_requests_and_calls_trains_with_no_edit(project, plain_model):
    rows = "".join(f'Is it wet in town {n}?,"weather(town=""T{n}"", days={n})"\n' for n in range(30))
    project.write("requests.csv", f"What they said,Call\n{rows}Hello!,\n")
    project.write("tools.py", 'def weather(town: str, days: int = 1) -> str:\n    """Get it."""\n    raise SystemExit')
    assert project.run("init", "--tasks", "requests.csv", "--calls", "Call", "--tool", "tools.py").returncode == 0
    recipe = toolrl.load_recipe(path := project.folder / "config.yaml")
    assert (recipe.train.steps, recipe.train.minutes, recipe.env.tool_prompt) == (None, 10, "full")
    assert warnings(path, f"model={plain_model}") == []
    small = toolrl.load_recipe(path, [f"model={plain_model}", "train.minutes=0.05", "warm_start.learning_rate=3e-3"])
    toolrl.train(small, project.folder / "run")
    losses = [line["loss"] for line in project.metrics(kind="warm_start")]
    assert losses[-1] < losses[0]


@pytest.mark.parametrize(("tools", "rows", "expected"), [(4, 20, "compact"), (12, 20, "compact"), (12, 600, "names")])
def test_the_tool_prompt_suits_the_tools_and_the_data(project, tools, rows, expected):
    function = 'def tool_{}(first_thing: str, second_thing: int = 1) -> str:\n    """Does one more thing for you."""\n'
    file = project.write("tools.py", "".join(map(function.format, range(tools))))
    project.tasks([{"prompt": f"Do {n}", "calls": [{"name": "tool_0"}]} for n in range(rows)])
    wanted = Ingredients(project.folder / "tasks.jsonl", None, None, [str(file)], [], None, calls="calls")
    assert f"tool_prompt: {expected} " in from_ingredients(wanted, project.folder)


def test_from_references(project, plain_model):
    steps = [{"name": "calculator", "arguments": {"expression": "2+2"}}] * 2
    project.tasks([{"prompt": f"Sum {n * 'a'}", "answer": 4, "solution": steps} for n in range(30)])
    assert (
        project.run("init", "--tasks", "tasks.jsonl", "--reference", "solution", "--tool", "calculator").returncode == 0
    )
    recipe = toolrl.load_recipe(project.folder / "config.yaml", [f"model={plain_model}", "train.audit=false"])
    assert recipe.env.max_turns == 3 and recipe.warm_start
    report = toolrl.dry_run(recipe)
    assert not report.has("warning") and 600 < report.seconds < 700


def test_from_a_csv_and_a_function_to_training_in_few_lines(project, plain_model):
    project.write(
        "my data.csv",
        "A title\nCustomer Question;Expected\n" + "".join(f"Price of item {n}?;{n * 3}\n" for n in range(30)),
    )
    project.write(
        "tools.py", 'def price(item: int) -> int:\n    """Get a price."""\n    return item * 3\ndef _helper(): ...'
    )
    assert project.run("init", "--tasks", "my data.csv", "--tool", "tools.py").returncode == 0
    path = project.folder / "config.yaml"
    assert len([line for line in path.read_text().splitlines() if line.strip()]) < 25
    small = [f"model={plain_model}", "train.steps=1", "generation.max_new_tokens=4"]
    assert toolrl.train(toolrl.load_recipe(path, small), project.folder / "run").after.tasks > 0


def test_from_a_database(project, plain_model):
    assert project.run("init", "--database", public_data(CHINOOK)).returncode == 0
    assert len(toolrl.load_recipe(project.folder / "config.yaml").env.examples) == 4
    assert warnings(project.folder / "config.yaml") == []


def test_columns_that_cannot_be_guessed_are_asked_for(project):
    project.write("a.csv", "x,y\n1,2\n")
    ended = project.run("init", "--tasks", "a.csv", "--tool", "calculator")
    assert ended.returncode == 2 and "--prompt: x, y" in ended.stderr
    assert not (project.folder / "config.yaml").exists()


def test_the_dry_run_tells_of_a_leak_and_of_too_little_memory(project, monkeypatch):
    monkeypatch.setattr("toolrl.modeling.hardware._container_limit", lambda: 10**8)
    held_out = project.tasks([{"prompt": "what is 3 PLUS 4", "answer": 7}], "test.jsonl")
    report = toolrl.dry_run(project.recipe(env={"eval_tasks": held_out}))
    assert [finding.code for finding in report.findings if finding.level == "warning"] == ["memory"]
    assert any("1 training tasks are also held out" in finding.message for finding in report.findings)


def test_a_training_task_that_is_also_held_out_is_not_trained_on(project):
    held_out = project.tasks([{"prompt": "what is 3 PLUS 4", "answer": 7}], "test.jsonl")

    def is_seen(**sections):
        recipe = toolrl.load_recipe(project.recipe(env={"eval_tasks": held_out}, **sections))
        with open_context(recipe) as context:
            (env,) = context.envs
            return wording(env.eval_tasks[0]) in map(wording, [*env.train_tasks, *env.validation_tasks])

    assert not is_seen()
    assert is_seen(eval={"set_aside": False})


def test_the_dry_run_warns_of_episodes_that_cannot_end_and_of_a_lopsided_split(project):
    tasks = project.tasks([{"prompt": "ab"[n % 2], "answer": n} for n in range(200)])
    example = {"calls": [{"name": "calculator", "arguments": {"expression": "1"}}] * 2, "answer": "1"}
    recipe = project.recipe(env={"tasks": tasks, "examples": [example], "max_turns": 2})
    assert [finding.code for finding in warnings(recipe)] == ["lopsided_split", "too_few_turns"]


def test_an_example_that_contradicts_its_tool_is_a_warning(project):
    example = {"calls": [{"name": "calculator", "arguments": {"expression": "1+1"}}], "answer": "3"}
    (finding,) = warnings(project.recipe(env={"examples": [example], "rewards": {"turn": ["result_has_answer"]}}))
    assert "3, is in none of its results" in finding.message


def test_vllm_needs_room_for_the_weights_and_must_leave_room_for_the_trainer():
    eight_billion, resting = (
        Shape(36, 32, 4096, 12288, 4096, 1024, 151936, 1, False),
        {"weights": 17e9, "sampling": 99e9},
    )
    assert vllm_problem(eight_billion, resting, 0.3, 80e9, 8192) is None
    assert "vLLM needs about 18.3 GB" in vllm_problem(eight_billion, resting, 0.3, 40e9, 8192)
    assert "doesn't fit beside" in vllm_problem(eight_billion, resting, 0.9, 80e9, 8192)
