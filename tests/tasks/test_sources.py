"""Logs and schemas as their makers write them. All of these samples are model-written."""

import json

import datasets
import openpyxl
import pytest

import toolrl
from tests.support.recipes import call
from tests.tasks.test_conversations import tasks_of
from toolrl.rollout.context import open_context
from toolrl.rollout.references import play_references
from toolrl.synthesis.labels import read_requests
from toolrl.tasks.function_calls import read_tools
from toolrl.tasks.load import load_tasks
from toolrl.tasks.records import LeftOut, Record
from toolrl.tasks.spec import TasksSpec

SCHEMA = {"type": "object", "properties": {"dock": {"type": "string"}}, "required": ["dock"]}
TIDE = {"name": "tide", "description": "The tide.", "parameters": SCHEMA}
ARGS = {"dock": "St Mary's"}
CALL = {"name": "tide", "arguments": ARGS}
STATED = [{"id": "a", "type": "function", "function": {"name": "tide", "arguments": json.dumps(ARGS)}}]
ASKED = {"role": "user", "content": "Tide?"}
RESULT = {"role": "tool", "content": "high"}
REPLY = {"role": "assistant", "content": "High."}


def written(text, result=RESULT):
    return [ASKED, {"role": "assistant", "content": text}, result, REPLY]


def parts(key, roles, *contents):
    return [{"role": role, key: [content]} for role, content in zip(roles.split(), contents, strict=True)]


MESSAGES = {
    "gemini": parts(
        "parts",
        "user model user model",
        {"text": "Tide?"},
        {"functionCall": {"name": "tide", "args": ARGS}},
        {"functionResponse": {"name": "tide", "response": "high"}},
        {"text": "High."},
    ),
    "bedrock": parts(
        "content",
        "user assistant user assistant",
        {"text": "Tide?"},
        {"toolUse": {"toolUseId": "a", "name": "tide", "input": ARGS}},
        {"toolResult": {"toolUseId": "a", "content": [{"text": "high"}]}},
        {"text": "High."},
    ),
    "opentelemetry": parts(
        "parts",
        "user assistant tool assistant",
        {"type": "text", "content": "Tide?"},
        {"type": "tool_call", "id": ["run", "a"], **CALL},
        {"type": "tool_call_response", "id": ["run", "a"], "response": "high"},
        {"type": "text", "content": "High."},
    ),
    "vercel": parts(
        "content",
        "user assistant tool assistant",
        {"type": "text", "text": "Tide?"},
        {"type": "tool-call", "toolCallId": "a", "toolName": "tide", "input": ARGS},
        {"type": "tool-result", "toolCallId": "a", "output": {"type": "text", "value": "high"}},
        {"type": "text", "text": "High."},
    ),
    "pydantic-ai": [
        {"kind": "request", "parts": [{"part_kind": "user-prompt", "content": "Tide?"}]},
        {"kind": "response", "parts": [{"part_kind": "tool-call", "tool_name": "tide", "args": json.dumps(ARGS)}]},
        {"kind": "request", "parts": [{"part_kind": "tool-return", "tool_name": "tide", "content": "high"}]},
        {"kind": "response", "parts": [{"part_kind": "text", "content": "High."}]},
    ],
    "langchain": [
        {"type": "human", "data": {"content": "Tide?"}},
        {
            "type": "ai",
            "content": [{"type": "tool_use", "id": "a", "name": "tide", "input": ARGS}],
            "tool_calls": [{"name": "tide", "args": ARGS, "id": "a", "type": "tool_call"}],
        },
        {"lc": 1, "id": ["langchain", "ToolMessage"], "kwargs": {"content": "high", "tool_call_id": "a"}},
        {"type": "AIMessageChunk", "content": "High.", "tool_calls": [], "additional_kwargs": {}},
    ],
    "additional_kwargs": [ASKED, {"role": "assistant", "additional_kwargs": {"tool_calls": STATED}}, RESULT, REPLY],
    "hermes in python": written(
        """<tool_call>\\n{'arguments': {'dock': "St Mary's"}, 'name': 'tide'}\\n</tool_call>"""
    ),
    "when2call": written(f"<TOOLCALL>[{json.dumps(json.dumps(CALL))}]</TOOLCALL>"),
    "bare json": written(json.dumps({"name": "tide", "parameters": ARGS})),
    "fenced json": written(f"```json\n{json.dumps([CALL])}\n```"),
    "python": written("""tide(dock="St Mary's")"""),
    "react": written("Action: tide\nAction Input: St Mary's", {"role": "user", "content": "Observation: high"}),
    "result as the user's": written(
        call("tide", **ARGS), {"role": "user", "content": "<tool_response>high</tool_response>"}
    ),
}
SO_FAR = [ASKED, {"role": "assistant", "tool_calls": STATED}, RESULT]
ROWS = {name: {"messages": messages, "tools": [TIDE]} for name, messages in MESSAGES.items()}
ROWS |= {
    "reply under output": {"messages": SO_FAR, "tools": [TIDE], "output": REPLY},
    "reply as text": {"messages": SO_FAR, "tools": [TIDE], "output": "High."},
    "reply in both places": {"messages": [*SO_FAR, REPLY], "tools": [TIDE], "response": REPLY},
    "gemini's request": {
        "messages": {"contents": MESSAGES["gemini"][:3], "config": {"tools": [{"function_declarations": [TIDE]}]}},
        "output": {"candidates": [{"content": MESSAGES["gemini"][3], "finishReason": "STOP"}]},
    },
    "langfuse trace": {
        "trace": {"id": "t"},
        "observations": [
            {"type": "SPAN", "input": "Tide?"},
            *(
                {"type": "GENERATION", "startTime": f"2025-01-0{n}", "input": json.dumps(said), "output": output}
                | {"metadata": {"attributes": {"llm.tools.0.tool.json_schema": {"type": "function", "function": TIDE}}}}
                for n, said, output in ((2, SO_FAR, REPLY), (1, SO_FAR[:1], SO_FAR[1]))
            ),
        ],
    },
    "tools as messages": {
        "messages": [*SO_FAR, {"role": "tool", "content": {"type": "function", "function": TIDE}}],
        "output": {"type": "AIMessageChunk", "content": "High."},
    },
}


@pytest.mark.parametrize("source", ROWS)
def test_every_source_gives_the_same_task(project, source):
    (task,) = tasks_of(project, [ROWS[source]], left_out := LeftOut())
    (made,) = task.logged[0].calls
    assert (task.prompt, made.name, made.arguments, made.result, task.answer) == (
        "Tide?",
        "tide",
        ARGS,
        "high",
        "High.",
    )
    assert task.tools == [{"type": "function", "function": TIDE}] and not task.logged[0].content and not left_out


@pytest.mark.parametrize(
    "reply",
    [
        {"content": "On it.", "toolInvocations": [{"toolName": "tide"}]},
        {"content": "On it.", "invalid_tool_calls": [{"name": "tide", "args": "{"}]},
        {"content": [{"text": "On it."}, {"invoke": {"name": "tide"}}]},
        {"content": 'Sure: {"tool": "tide", "with": {"dock": "A"}}'},
        {"content": '<invoke name="tide">'},
        {"content": "Action: tide\nAction Input: A\nObservation: high\nFinal Answer: High."},
    ],
)
def test_a_call_that_cannot_be_read_never_becomes_no_call(project, reply):
    rows = [ROWS["gemini"], {"tools": [TIDE], "messages": [ASKED | {"content": "?"}, {"role": "assistant"} | reply]}]
    assert len(tasks_of(project, rows, left_out := LeftOut())) == len(left_out) == 1


def test_an_answer_in_json_stays_an_answer_and_a_turn_without_loss_is_context(project):
    answer = {"tools": [TIDE], "messages": [ASKED, {"role": "assistant", "content": '{"name": "Ada", "input": 1}'}]}
    assert tasks_of(project, [answer])[0].expected_calls == []
    mistake = [ASKED, {"role": "assistant", "content": call("tide", dock="?"), "loss": False}, RESULT, *SO_FAR[1:]]
    (task,) = tasks_of(project, [{"tools": [TIDE], "messages": mistake}])
    assert [each.as_call().arguments for each in task.expected_calls] == [ARGS]


@pytest.mark.parametrize(
    "tool",
    [
        json.dumps(TIDE),
        {"inputSchema": SCHEMA},
        {"args_schema": SCHEMA, "output_schema": {"properties": {}}},
        {
            "parameters": {
                "type": "OBJECT",
                "properties": {"dock": {"type": "STRING"}, "other": None},
                "required": ["dock"],
            }
        },
        {"parameters": {"dock": {"type": "str"}}},
        {"parameters": [{"name": "dock", "type": "String", "required": True}]},
        {"parameters": {"type": "dict", "properties": {"dock": {"type": "str"}}}, "required": ["dock"]},
        {"toolSpec": {"name": "tide", "inputSchema": {"json": SCHEMA}}},
    ],
)
def test_every_dialect_gives_the_same_schema(tool):
    (read,) = read_tools([tool if isinstance(tool, str) else {"name": "tide"} | tool], Record({}, "row"))
    assert read["function"]["parameters"] == SCHEMA


def test_xlams_arguments_may_be_called_type_and_properties():
    flat = {"type": {"type": "List[int], optional"}, "properties": {"type": "str"}}
    (read,) = read_tools([{"name": "f", "parameters": flat}], Record({}, "row"))
    assert read["function"]["parameters"] == {
        "type": "object",
        "properties": {"type": {"type": "array", "items": {"type": "integer"}}, "properties": {"type": "string"}},
        "required": ["properties"],
    }


def passed_by_references(project, tasks):
    project.write("tools.py", 'def pay(amount: float, note: str) -> str:\n    """Pay."""\n    return "ok"')
    tasks |= {"reference": [{"name": "pay", "arguments": {"amount": "{amount}", "note": "{amount}"}}]}
    recipe = project.recipe(
        env={"tasks": tasks, "eval_tasks": tasks, "tools": ["tools.py:pay"]}, eval={"set_aside": False}
    )
    with open_context(toolrl.load_recipe(recipe)) as context:
        played = play_references(context.envs[0], context.envs[0].train_tasks, LeftOut())
    return [tuple(episode.tool_calls[0].arguments.values()) for episode in played.values()]


def test_a_reference_passes_a_cells_stored_number_or_its_shown_text(project):
    project.write("a.csv", "prompt;amount;answer\nA;1.500;ok\nB;12,5;ok\n")
    assert passed_by_references(project, {"path": "a.csv", "decimal": ","}) == [(1500, "1.500"), (12.5, "12,5")]
    assert passed_by_references(project, {"path": "a.csv"}) == []  # either might be meant
    book = openpyxl.Workbook()
    for row in (["prompt", "amount", "answer"], ["A", 1250.5, "ok"]):
        book.active.append(row)
    book.active["B2"].number_format = "#,##0.00"
    book.save(project.folder / "a.xlsx")
    assert passed_by_references(project, {"path": "a.xlsx"}) == [(1250.5, "1,250.50")]


def test_a_class_label_is_read_by_its_name(project):
    features = datasets.Features(
        {"prompt": datasets.Value("string"), "answer": datasets.ClassLabel(names=["no", "yes"])}
    )
    (project.folder / "set").mkdir()
    path = project.folder / "set/train.parquet"
    datasets.Dataset.from_dict({"prompt": ["A", "B"], "answer": [1, 0]}, features).to_parquet(path)
    for spec in (TasksSpec(path=str(path)), TasksSpec(hub=str(path.parent))):
        assert [task.answer for task in load_tasks(spec)] == ["yes", "no"]


def test_none_is_no_call_and_a_fence_is_no_task(project):
    path = project.write("a.csv", 'Here it is:\n```csv\nprompt,calls\nHi,none\nTide?,"tide(dock=""A"")"\n```\nEnjoy!\n')
    tasks = load_tasks(TasksSpec(path=str(path), calls="calls"))
    assert [(task.prompt, len(task.expected_calls), task.origin[-5:]) for task in tasks] == [
        ("Hi", 0, "row 4"),
        ("Tide?", 1, "row 5"),
    ]


@pytest.mark.parametrize("name", ["a.csv", "a.txt"])
@pytest.mark.parametrize("form", ["{}", "Customer message\n{}", "user_request\n{}", "```\n{}```\n"])
def test_a_list_of_requests_may_have_a_heading_or_a_fence(project, name, form):
    path = project.write(name, form.format("play jazz\nstop the music\n"))
    assert [text for text, _ in read_requests(path)] == ["play jazz", "stop the music"]
