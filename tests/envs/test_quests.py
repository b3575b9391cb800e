"""The world of the shipped `textworld` recipe, in TextWorld's own interpreter."""

import json

import pytest

import toolrl
from tests.support.recipes import call
from toolrl.envs.environment import open_environments


@pytest.mark.slow
def test_a_quest_pays_each_step_and_ends_at_a_wasted_command(project, plain_model):
    changes = [f"model={plain_model}", "env.tasks.count=1", "env.eval_tasks.count=1"]
    recipe = toolrl.load_recipe("textworld", changes)
    with open_environments(recipe.environments) as (env,):
        steps = [call("play", **each["arguments"]) for each in env.tasks[0].columns["walkthrough"]]
    scripts = steps, [*steps[:2], call("play", command="look"), *steps[2:]]
    script = project.write("script.jsonl", "".join(json.dumps({"task": 0, "replies": s}) + "\n" for s in scripts))

    won, lost = toolrl.play(recipe, script)
    assert "You are carrying" in won.opening[-1]["content"]
    assert won.correct and [turn.reward for turn in won.turns] == [0.2] * 6
    assert lost.correct is False and [turn.reward for turn in lost.turns] == [0.2, 0.2, 0]
