"""Data as it comes from spreadsheets, exports and other trainers."""

import datetime
import json

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

import toolrl
from tests.support import logs
from tests.support.recipes import call
from toolrl.episode import ExpectedCall
from toolrl.errors import InputError
from toolrl.rollout.context import open_context
from toolrl.tasks.load import load_tasks
from toolrl.tasks.records import LeftOut
from toolrl.tasks.spec import TasksSpec

TOOLS = [{"type": "function", "function": logs.WEATHER}]
OSLO = [ExpectedCall("weather", {"city": ["Oslo"]})]
ASK = {"role": "user", "content": "Oslo?"}


def read(path, text=None, **settings):
    if text is not None:
        path.write_text(text, encoding="utf-8")
    return load_tasks(TasksSpec(path=str(path), **settings), needs_answer=not settings.keys() & {"calls"})


def logged(tmp_path, row, column="messages"):
    (tmp_path / "log.jsonl").write_text(json.dumps(row))
    return load_tasks(TasksSpec(path=str(tmp_path / "log.jsonl"), conversations=column), left_out=LeftOut())


def workbook(path, value, shown_as="General"):
    book = openpyxl.Workbook()
    book.active.append(["prompt", "answer"])
    book.active.append(["Q", value])
    book.active["B2"].number_format = shown_as
    book.save(path / "tasks.xlsx")
    return path / "tasks.xlsx"


@pytest.mark.parametrize(
    ("value", "shown_as", "accepted"),
    [
        (0.12, "0%", ["12%", "0.12"]),
        (0.125, "0.0%", ["12.5%", "0.125"]),
        (1234.5, '"$"#,##0.00', ["$1,234.50", "1234.5"]),
        (-1234.5, "[$€-407]#,##0.00;[Red]\\-[$€-407]#,##0.00", ["-€1,234.50", "-1234.5"]),
        (2.675, "0.00", ["2.68", "2.675"]),
        (2134, "00000", ["02134"]),
        (0.1 + 0.2, "General", ["0.3"]),
        (datetime.datetime(2024, 3, 4), "dd/mm/yyyy", ["04/03/2024", "2024-03-04"]),
        (datetime.time(21, 5), "h:mm AM/PM", ["9:05 PM", "21:05:00"]),
        (datetime.timedelta(hours=26), "[h]:mm", ["26:00", "1 day, 2:00:00"]),
    ],
)
def test_a_cell_is_right_as_it_is_shown_and_as_it_is_stored(tmp_path, value, shown_as, accepted):
    (task,) = read(workbook(tmp_path, value, shown_as), prompt="Is it {answer}?")
    assert task.accepted_answers == accepted and task.columns["answer"] == accepted[-1]
    assert task.prompt == f"Is it {accepted[0]}?"


@pytest.mark.parametrize(("value", "cause"), [("#N/A", "B2 holds the error #N/A"), ("=1+2", "B2 has a formula")])
def test_a_cell_with_no_value_is_named(tmp_path, value, cause):
    with pytest.raises(InputError, match=cause):
        read(workbook(tmp_path, value))


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("t.csv", "prompt;answer\nA?;1.500\n", "row 2: the dot in the answer `1.500`"),
        ("t.csv", 'prompt,answer\nA?,"12,5"\n', "row 2: the comma in the answer `12,5`"),
        ("t.csv", "prompt,answer,note\nWhat is 1,000 plus 5?,1005\nB?,5,ok\n", "row 2: the comma in .* splits a cell"),
        (
            "t.tsv",
            'prompt\tanswer\n"Who?\tAnna\nB?\t5\nHow long is 5"\t12\n',
            "row 2: a cell starts with a double quote",
        ),
        ("t.csv", 'prompt,answer\n"Who?,Anna\nB?,5\nHow long is 5",12\n', "row 2: a cell starts with a double quote"),
    ],
)
def test_a_table_that_would_be_misread_is_refused_with_its_cause(tmp_path, name, text, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path / name, text)


def test_tables_that_only_look_like_those_are_read(tmp_path):
    text = (
        'prompt,answer,note\nPrice item 12,184 dollars,\n"Well, now\nthen, so\nwhat?","1,500",\n"Is 1,000 big?",yes,\n'
    )
    assert [task.answer for task in read(tmp_path / "t.csv", text)] == ["184 dollars", "1,500", "yes"]
    assert read(tmp_path / "t.csv", "prompt;answer\nA?;1.500\n", decimal=",")[0].answer == "1500"


def test_lists_that_were_saved_as_text_are_lists(tmp_path):
    text = 'prompt,answer\nA?,"[""NYC"", ""New York""]"\nB?,"[\'NYC\']"\n'
    text += '"[{""role"": ""user"", ""content"": ""hi""}]","[1, 2]"\n'
    tasks = read(tmp_path / "t.csv", text)
    assert [task.answer for task in tasks] == [["NYC", "New York"], ["NYC"], "[1, 2]"] and tasks[2].prompt == "hi"


def test_the_dry_run_names_an_encoding_that_is_not_utf_8(project):
    rows = "".join(f"Какая столица России номер {n}?,Москва\n" for n in range(9))
    (project.folder / "t.csv").write_bytes(f"prompt,answer\n{rows}".encode("cp1251"))
    report = toolrl.dry_run(project.recipe(env={"tasks": "t.csv"}))
    assert "Какая" in report.envs[0].prompt and "1251" in next(
        f.message for f in report.findings if f.code == "encoding"
    )


@pytest.mark.parametrize(
    "calls",
    [
        {"name": "weather", "parameters": {"city": "Oslo"}},
        [{"name": "weather", "args": {"city": "Oslo", "album": None}}],
        "[{'name': 'weather', 'arguments': {'city': 'Oslo'}}]",
        "[weather(city='Oslo')]",
    ],
)
def test_expected_calls_in_other_shapes(tmp_path, calls):
    row = json.dumps({"prompt": "Oslo?", "tools": TOOLS, "calls": calls})
    assert read(tmp_path / "t.jsonl", row, tools="tools", calls="calls")[0].expected_calls == OSLO


@pytest.mark.parametrize(
    "content",
    [
        '[weather(city="Oslo")]',
        "<tool_call>\n{'name': 'weather', 'arguments': {'city': 'Oslo'}}\n</tool_call>",
        [
            {"type": "reasoning", "value": "Hm."},
            {"type": "tool_call", "value": json.dumps({"name": "weather", "arguments": {"city": "Oslo"}})},
        ],
    ],
)
@pytest.mark.parametrize("system", [f"Pick one.\n{json.dumps([logs.WEATHER])}", f"<tools>\n{TOOLS!r}\n</tools>"])
def test_logged_calls_in_other_shapes(tmp_path, content, system):
    (task,) = logged(tmp_path, {"system": system, "messages": [ASK, {"role": "assistant", "content": content}]})
    assert (task.expected_calls, task.tools, task.messages) == (OSLO, TOOLS, [ASK])


def test_parquets_padding_is_no_argument_and_no_property(tmp_path):
    other = {
        "name": "play",
        "description": "Play.",
        "parameters": {"type": "object", "properties": {"album": {"type": "string"}}},
    }
    rows = [
        {
            "tools": [tool],
            "messages": [ASK, {"role": "assistant", "tool_calls": [{"name": tool["name"], "arguments": given}]}],
        }
        for tool, given in ((logs.WEATHER, {"city": "Oslo"}), (other, {"album": "Blue"}))
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "log.parquet")
    task, _ = load_tasks(TasksSpec(path=str(tmp_path / "log.parquet"), conversations="messages"))
    assert (task.expected_calls, task.tools) == (OSLO, TOOLS)


def test_a_log_of_the_responses_api_with_a_built_in_tool(tmp_path):
    items = [
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Oslo?"}]},
        {"type": "reasoning", "summary": []},
        {"type": "function_call", "id": "fc1", "call_id": "c1", "name": "weather", "arguments": '{"city": "Oslo"}'},
        {"type": "function_call_output", "call_id": "c1", "output": "sun"},
    ]
    said = [{"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Sunny."}]}]
    tools = [{"type": "web_search"}, {"type": "function", **logs.WEATHER}]
    row = {"instructions": "Be brief.", "input": items, "tools": tools, "response": {"output": said}}
    (task,) = logged(tmp_path, row, "input")
    assert (task.expected_calls, task.tools, task.answer) == (OSLO, TOOLS, "Sunny.")
    assert task.messages[0]["content"] == "Be brief." and task.logged[0].calls[0].result == "sun"
    assert logged(tmp_path, {"input": "Hello", "output": said}, "input")[0].prompt == "Hello"


def test_a_refusal_is_kept_and_a_reply_that_was_cut_off_is_not_imitated(tmp_path):
    refusal = {"role": "assistant", "content": None, "refusal": "I can't."}
    cut = {"choices": [{"finish_reason": "length", "message": {"role": "assistant", "content": "Well, the"}}]}
    (task,) = logged(tmp_path, {"messages": [ASK, refusal, {"role": "user", "content": "Why?"}], "response": cut})
    assert task.answer == "I can't."


def test_a_turn_of_weight_0_is_context(tmp_path):
    def turn(city, weight):
        return {"role": "assistant", "weight": weight, "tool_calls": [{"name": "weather", "arguments": {"city": city}}]}

    (task,) = logged(
        tmp_path, {"messages": [ASK, turn("Olso", 0), {"role": "tool", "content": "No."}, turn("Oslo", 1)]}
    )
    assert task.expected_calls == OSLO and [message["role"] for message in task.messages] == [
        "user",
        "assistant",
        "tool",
    ]


def test_validation_takes_whole_conversations(project):
    tasks = project.tasks([logs.openai(f"Town {n}") for n in range(50)]) | {"conversations": "messages"}
    recipe = project.recipe(env={"tasks": tasks, "tools": []}, eval={"every": 5})
    with open_context(toolrl.load_recipe(recipe)) as context:
        (env,) = context.envs
    assert len(env.train_tasks) + len(env.validation_tasks) + len(env.eval_tasks) == 100
    assert 2 * sum(bool(task.expected_calls) for task in env.validation_tasks) == len(env.validation_tasks) > 0


def test_an_evaluation_samples_the_whole_file_and_says_so(project):
    rows = [{"prompt": f"{'First' if n < 60 else 'Second'} {n}", "answer": 1} for n in range(100)]
    sections = {"eval": {"tasks": 30}, "generation": {"max_new_tokens": 1}}
    found = []
    for order in (rows, rows[::-1]):
        recipe = project.recipe(env={"eval_tasks": project.tasks(order, "held.jsonl")}, **sections)
        found.append(toolrl.evaluate(project.base["model"]["name"], recipe))
    first, second = ({episode.task.prompt for episode in each.episodes} for each in found)
    assert first == second and 5 < sum(prompt.startswith("Second") for prompt in first) < 20
    assert found[0].to_json()["sampled_from"] == 100


def test_seeds_of_different_counts_are_disjoint():
    train, held_out = (
        load_tasks(TasksSpec(generator="seeds", count=n, seed=seed)) for n, seed in ((1000, 0), (200, 1))
    )
    assert not {task.columns["seed"] for task in train} & {task.columns["seed"] for task in held_out}


def test_bfcl_is_checked_as_its_own_checker_does(project):
    properties = {"n": {"type": "integer"}, "x": {"type": "float"}, "k": {"type": "integer"}, "s": {"type": "string"}}
    function = [{"name": "f", "description": "F.", "parameters": {"type": "dict", "properties": properties}}]
    rows = [
        {"id": f"q_{n}", "question": [[{"role": "user", "content": f"Q{n}"}]], "function": function} for n in range(3)
    ]
    truth = [{"f": {"n": [5], "x": [2.0], "k": ["", 1], "s": ["", "a"]}}]
    (project.folder / "possible_answer").mkdir()
    project.tasks([{"id": row["id"], "ground_truth": truth} for row in rows], "possible_answer/simple.json")
    calls = [{"n": 5, "x": 2}, {"n": 5, "x": 2, "s": ""}, {"n": 5.0, "x": 2}, {"n": 5, "x": 2, "k": ""}]
    env = {"tools": [], "tasks": {"bfcl": project.tasks(rows, "simple.json")["path"]}}
    assert [e.correct for e in project.play(*([call("f", **each)] for each in calls), env=env)] == [
        True,
        True,
        False,
        False,
    ]
    env["tasks"] = {"bfcl": project.tasks(rows, "live_relevance.json")["path"]}
    assert [episode.correct for episode in project.play([call("f", n=9)], ["No."], env=env)] == [True, False]


def test_a_recipe_in_which_no_episode_can_be_right_is_warned_of(project):
    rows = [
        {"prompt": f"Q{n}", "answer": n, "calls": [{"name": "calculator", "arguments": {"expression": f"{n}"}}]}
        for n in range(9)
    ]
    env = {"tasks": project.tasks(rows) | {"calls": "calls"}, "check": "exact_match"}
    (found,) = [each for each in toolrl.dry_run(project.recipe(env=env)).findings if each.code == "unwinnable"]
    assert found.level == "warning" and "ends at its calls" in found.message
