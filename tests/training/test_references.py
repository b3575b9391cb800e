import json

import pytest

import toolrl
from tests.support import tiny
from tests.support.recipes import Listener
from toolrl.algorithms.losses import LossKind
from toolrl.rollout.context import open_context
from toolrl.rollout.references import play_references
from toolrl.tasks.records import LeftOut
from toolrl.training.batch import episode_samples

TEMPLATE = [{"name": "calculator", "arguments": {"expression": "{sum}"}}]


def step(expression, **more):
    return {"name": "calculator", "arguments": {"expression": expression}, **more}


def played(project, rows, reference, **env):
    tasks = project.tasks(rows) if isinstance(rows, list) else {"path": project.write("t.csv", rows).name}
    recipe = project.recipe(env={"tasks": tasks | {"reference": reference}, **env})
    with open_context(toolrl.load_recipe(recipe)) as context:
        (found,), left_out = context.envs, LeftOut()
        return play_references(found, [task for task in found.tasks if task.reference], left_out), left_out.origins


def test_a_reference_is_played_and_kept_only_if_it_reaches_the_answer(project):
    solutions = [
        [step("2*3", text="Twice three."), step("6+1")],
        json.dumps(['calculator(expression="3+4")', {"text": "It is 7."}]),
        'calculator(expression="14/2")',
        None,
        [step("3+5")],
        [step("3+")],
        [step("7")] * 4,
        [step("3+4"), {"text": "It is 8."}],
    ]
    rows = [{"prompt": f"Task {n}", "answer": 7, "solution": each} for n, each in enumerate(solutions)]
    kept, left_out = played(project, rows, "solution")
    assert list(kept) == [0, 1, 2] and kept[1].answer == "It is 7."
    assert [(turn.content, [call.result for call in turn.calls]) for turn in kept[0].turns] == [
        ("Twice three.", ["6"]),
        ("", ["7"]),
        ("7", []),
    ]
    assert list(left_out) == [
        "none of its results holds the answer",
        "its call to `calculator` fails",
        "it takes more turns than `env.max_turns`",
        "the check finds it wrong",
    ]


def test_templates_take_a_cell_as_the_type_that_the_tool_wants(project):
    project.write(
        "tools.py", 'def price(item: int, code: str) -> str:\n    """Price."""\n    return f"{item * 2} {code}"'
    )
    reference = [{"name": "price", "arguments": {"item": "{item}", "code": "{code}"}}]
    rows = "prompt,answer,item,code\nA,6,3,007\nB,8,,\n"
    kept, left_out = played(project, rows, reference, tools=["tools.py:price"])
    assert not left_out and [each.tool_calls[0].arguments for each in kept.values()] == [{"item": 3, "code": "007"}]


def test_cells_inside_a_list_are_typed_too(project):
    project.write("tools.py", 'def total(numbers: list[int]) -> int:\n    """Sum."""\n    return sum(numbers)')
    reference = [{"name": "total", "arguments": {"numbers": ["{a}", "{b}"]}}]
    kept, _ = played(project, "prompt,answer,a,b\nA,3,1,2\nB,7,3,4\n", reference, tools=["tools.py:total"])
    assert [each.answer for each in kept.values()] == ["3", "7"]


def test_a_world_judges_its_own_references(project):
    source = "class W:\n    n = 0\n    def add(self, k: int):\n        self.n += k\n"
    project.write("w.py", source + "    def score(self, goal):\n        return self.n == goal")
    rows = [{"prompt": f"Reach {n}", "goal": n, "k": 2} for n in (2, 3)]
    kept, left_out = played(project, rows, [{"name": "add", "arguments": {"k": "{k}"}}], tools=[], world="w.py:W")
    assert list(kept) == [0] and list(left_out) == ["the check finds it wrong"]


@pytest.mark.parametrize("reference", ["soluton", [{"name": "calculator", "arguments": {"expression": "{soluton}"}}]])
def test_a_misspelt_column_is_named(project, reference):
    with pytest.raises(toolrl.InputError, match=r"no column `soluton`.*solution"):
        played(project, [{"prompt": "A", "answer": 1, "solution": "1"}], reference)


def test_a_row_can_be_converted_or_left_out(project):
    project.write(
        "c.py", "def fix(row):\n    return {'prompt': row['q'], 'answer': 2, 'sum': '1+1'} if row['q'] else None"
    )
    tasks = project.tasks([{"q": "A"}, {"q": ""}, {"q": "B"}]) | {"convert": "c.py:fix", "reference": TEMPLATE}
    (env,) = toolrl.dry_run(project.recipe(env={"tasks": tasks})).envs
    assert env.train_tasks + env.eval_tasks == 2


def with_references(project, answer=77, bad=0):
    rows = [{"prompt": tiny.question(n), "answer": answer, "sum": f"{answer}+{int(n < bad)}"} for n in range(40)]
    project.base["env"]["tasks"] = project.tasks(rows) | {"reference": TEMPLATE}
    return project


def test_the_dry_run_reports_bad_references_and_spares_side_effects(sums):
    findings = {each.code: each for each in toolrl.dry_run(with_references(sums, bad=20).recipe()).findings}
    assert findings["bad_reference"].level == "warning" and "holds the answer" in findings["bad_reference"].message
    report = toolrl.dry_run(sums.recipe(env={"tools": [{"type": "calculator", "side_effects": True}]}))
    assert "were not played" in str(report.findings) and "bad_reference" not in str(report.findings)


def test_no_steps_stops_after_imitating_the_training_references_and_can_go_on(sums):
    heard, warm = Listener(), {"epochs": 1, "learning_rate": 1e-3}
    result = with_references(sums, bad=20).train(observer=heard, warm_start=warm, train={"steps": 0})
    held_out = {episode["task"] for name in ("eval-0", "validation-0") for episode in sums.episodes(name)}
    assert heard.notes["Warm start"].startswith(f"{len(set(range(20, 40)) - held_out)} rows")
    assert any("holds the answer" in each for each in heard.warnings) and not sums.metrics()
    assert result.after == result.warm_start == toolrl.evaluate(result.run)
    sums.train(resume=True, warm_start=warm, train={"steps": 1})
    assert len(sums.metrics()) == 1


@pytest.mark.parametrize("staleness", [0, 1])
def test_a_failed_task_imitates_its_reference_and_a_solved_one_gets_no_help(sums, staleness):
    heard = Listener()
    with_references(sums).train(observer=heard, train={"steps": 2, "max_staleness": staleness})
    helped = [each for each in heard.episodes[0] if each.guided]
    assert [(each.help, each.correct) for each in helped] == [("reference", True)] * 2
    assert {kind for each in helped for row in episode_samples(each) for kind in row.kinds} == {LossKind.IMITATION}
    line = sums.metrics()[0]
    assert line["accuracy"] == 0 and line["solved_by/reference"] == 2 and line["grad_norm"] > 0
    with_references(sums, answer=4).train("solved", train={"steps": 1, "group_size": 12})
    assert sums.metrics("solved")[0]["guided_share"] == 0
