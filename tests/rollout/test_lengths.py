import pytest

from tests.support import tiny
from toolrl.recipe.load import load_recipe
from toolrl.rollout.context import RolloutContext, open_context


def chat(number, exchanges):
    said = [text for n in range(exchanges) for text in (f"What is {number} plus {n}?", str(number + n))]
    return {"messages": [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(said)]}


def logged(project, rows, **sections):
    env = {"tasks": project.tasks(rows) | {"conversations": "messages"}, "tools": [], "holdout": 0.2}
    return load_recipe(project.recipe(env=env, **sections))


def tasks_of(context):
    (env,) = context.envs
    return [*env.train_tasks, *env.validation_tasks, *env.eval_tasks]


@pytest.mark.parametrize("limit", [300, 1001])
def test_a_long_log_keeps_just_the_tasks_that_fit_and_few_are_rendered(project, monkeypatch, limit):
    rows = [chat(1000 * n, 100) for n in range(5)]
    with open_context(logged(project, rows)) as whole:
        fitting = {task.origin for task in tasks_of(whole) if len(whole.prompt_ids(whole.envs[0], task)) < limit}
    rendered, render = [], RolloutContext.prompt_ids
    monkeypatch.setattr(RolloutContext, "prompt_ids", lambda *given: rendered.append(1) or render(*given))
    with open_context(logged(project, rows, generation={"max_context": limit})) as context:
        assert {task.origin for task in tasks_of(context)} == fitting and 5 < len(fitting) < 400
        assert "longer than the context" in str(context.envs[0].left_out)
    assert len(rendered) <= 10 * len(rows)


def test_every_log_that_the_template_refuses_is_left_out(project, tmp_path):
    refusal = "{% for each in messages[1:] if each.role == 'user' == messages[messages.index(each) - 1].role %}"
    refusal += "{{ raise_exception('Roles must alternate') }}{% endfor %}"
    model = tiny.save(tmp_path / "strict", tiny.model(), tiny.tokenizer(refusal + tiny.bundled_template("qwen2_5")))
    rows = [chat(1000 * n, 2) for n in range(10)]
    for row in rows[5:]:
        row["messages"].insert(3, {"role": "user", "content": "Please."})
    with open_context(logged(project, rows, model={"name": model})) as context:
        assert all(context.prompt_ids(context.envs[0], task) for task in tasks_of(context))
        assert len(tasks_of(context)) == 15 and "the template refuses it" in str(context.envs[0].left_out)
