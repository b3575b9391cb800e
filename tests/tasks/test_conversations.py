import json

import pytest

import toolrl
from tests.support import logs
from tests.support.recipes import call
from toolrl.tasks.load import load_tasks
from toolrl.tasks.records import LeftOut
from toolrl.tasks.spec import TasksSpec
from toolrl.tasks.split import split_tasks


def tasks_of(project, rows, left_out=None):
    path = project.write("logs.jsonl", "\n".join(row if isinstance(row, str) else json.dumps(row) for row in rows))
    return load_tasks(TasksSpec(path=str(path), conversations="messages"), left_out=left_out)


@pytest.mark.parametrize("style", [logs.openai, logs.anthropic, logs.sharegpt])
def test_each_style_gives_a_task_for_each_user_turn(project, style):
    first, second = tasks_of(project, [style()])
    assert first.messages == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Tromsø or Oslo?"},
    ]
    assert first.tools == [{"type": "function", "function": logs.WEATHER}]
    assert [(each.arguments["city"], each.result) for each in first.logged[0].calls] == [
        ("Tromsø", "snow"),
        ("Oslo", "sun"),
    ]
    assert (len(first.expected_calls), first.answer, second.expected_calls) == (2, "Oslo.", [])
    assert [each["role"] for each in second.messages[2:]] == ["assistant", "tool", "tool", "assistant", "user"]


def test_unusable_rows_are_counted_and_explained(project):
    broken, unanswered, image, left_out = logs.openai(), logs.openai(), logs.openai(), LeftOut()
    broken["messages"][2]["tool_calls"][0]["function"]["arguments"] = '{"city": '
    del unanswered["messages"][3]
    image["messages"][1]["content"].append({"type": "image_url", "image_url": {"url": "x"}})
    rows = [logs.openai(), broken, broken, unanswered, image, '{"messages": [{"ro', {"other": 1}]
    assert len(tasks_of(project, rows, left_out)) == 2 and len(left_out) == 6
    assert "2: a call's arguments are not valid JSON (first: logs.jsonl, line 2)" in str(left_out)
    assert all(words in str(left_out) for words in ("has no result", "an image", "line 6", "no column `messages`"))


def test_a_conversation_stays_on_one_side_at_whatever_length_it_was_logged(project):
    whole = [logs.openai(f"Town {n}") for n in range(60)]
    sides = split_tasks(tasks_of(project, [*whole, *(row | {"messages": row["messages"][:3]} for row in whole)]), 0.3)
    train, held_out = ({task.messages[1]["content"] for task in side} for side in sides)
    assert held_out and not train & held_out and len(sides[1]) == 2 * len(held_out)


def test_results_are_replayed_nothing_runs_and_matching_calls_are_correct(project):
    project.write("tools.py", "import os\ndef weather(city: str) -> str:\n    'Weather.'\n    os.mkdir('ran')")
    tasks = project.tasks([logs.openai(), logs.openai("Bergen")], "logs.jsonl") | {"conversations": "messages"}
    oslo, tromso, rome = (call("weather", city=each) for each in ("Oslo", "Tromsø", "Rome"))
    scripts = [oslo + tromso, "Any"], [oslo, tromso, "Any"], [oslo, "Oslo."], [oslo + rome, "Oslo."], ["Oslo."]
    episodes = project.play(*scripts, env={"tasks": tasks, "tools": ["tools.py:weather"]})
    assert [episode.correct for episode in episodes] == [True, True, False, False, False]
    assert [each.result for each in episodes[0].tool_calls] == ["sun", "snow"]
    assert episodes[3].stop_reason == "wrong_call"


def test_a_dry_run_tells_of_left_out_rows_and_finds_no_fault_with_logs(project):
    rows = [*(logs.openai(f"Town {n}") for n in range(30)), {"messages": 3}]
    tasks = project.tasks(rows, "logs.jsonl") | {"conversations": "messages"}
    findings = toolrl.dry_run(project.recipe(env={"tasks": tasks, "tools": []})).findings
    assert any("1 row is unusable" in each.message for each in findings)
    assert [each.message for each in findings if each.level != "info" and "unusable" not in each.message] == []


def test_a_log_of_every_request_gives_each_exchange_once_even_after_a_common_opening(project):
    whole = [logs.openai() for _ in range(40)]
    for n, row in enumerate(whole):
        row["messages"][6]["content"] = f"And town {n}?"
    tasks = tasks_of(project, [row | {"messages": row["messages"][:end]} for row in whole for end in (3, 6, 8)])
    assert len(tasks) == 41 and tasks[0].answer == "Oslo."


@pytest.mark.parametrize(
    ("system", "kept"),
    [
        ("No refunds. <tools>Use them.</tools>", "No refunds. <tools>Use them.</tools>"),
        ("No refunds.\n# Tools\nIn <tools></tools>:\n<tools>\nSCHEMA\nSCHEMA\n</tools>", "No refunds."),
    ],
)
def test_a_system_prompt_loses_only_its_call_format(project, system, kept):
    row = logs.openai()
    row["messages"][0]["content"] = system.replace("SCHEMA", json.dumps(logs.WEATHER))
    assert tasks_of(project, [row])[0].messages[0]["content"] == kept


def test_reasoning_is_dropped_a_response_as_text_is_read_and_a_foreign_call_is_no_answer(project):
    said = ["Hm.</think>Paris", [{"type": "reasoning", "text": "Hm."}, "Paris"], '<functioncall> {"name": "f"}']
    rows = [
        {
            "messages": [{"role": "user", "content": f"Q{n}"}],
            "response": json.dumps({"role": "assistant", "content": each}),
        }
        for n, each in enumerate(said)
    ]
    assert [task.answer for task in tasks_of(project, rows, LeftOut())] == ["Paris", "Paris"]
