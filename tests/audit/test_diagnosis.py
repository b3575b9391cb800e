import json

from tests.support.recipes import call
from toolrl.evaluation.diagnosis import fate

RIGHT, OTHER = call("calculator", expression="3+4"), call("calculator", expression="3*4")
FATES = {
    "correct": [call("calculator"), RIGHT, "7"],
    "no_call": ['```json\n{"name": "calculator"}\n```'],
    "malformed": [RIGHT[:-14], "1"],
    "bad_arguments": [call("calculator", formula="3+4"), "1"],
    "tool_error": [call("calculator", expression="1/0"), "1"],
    "no_answer": [RIGHT] * 4,
    "result_ignored": [RIGHT, "8"],
    "wrong_answer": [OTHER, "12"],
}


def test_each_episode_is_placed_where_it_fell_out(project):
    assert [fate(episode.to_json()) for episode in project.play(*FATES.values())] == list(FATES)


def test_rollout_names_near_misses_flat_groups_and_a_change(project):
    project.recipe()
    replies = [FATES["no_call"], ["calculator(3+4)"], ['{"name": "calculator"}'], ["I like my calculator."]]
    project.write("s.jsonl", "\n".join(json.dumps({"task": 0, "replies": each}) for each in replies))
    shown = " ".join(project.run("rollout", "--script", "s.jsonl").stdout.split())
    assert "no call 4" in shown and "Flat groups: 100%" in shown and "env.examples" in shown
    assert shown.count("Near miss, in 1") == 3 and "code fence" in shown
