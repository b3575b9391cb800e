"""`toolrl tasks`, with a scripted writer at a URL and real services."""

import asyncio
import contextlib
import csv
import json
import re
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import toolrl
from tests.support.recipes import Listener, call
from tests.support.servers import completion, free_port, listening, web_server
from toolrl.episode import ToolCall
from toolrl.synthesis import labels
from toolrl.synthesis.drafts import in_haste
from toolrl.synthesis.labels import read_requests
from toolrl.synthesis.recovery import Dropped, Recovery, states
from toolrl.synthesis.task_file import TaskFile

LIBRARY = Path(__file__).parents[2] / "examples" / "library.py"
VERBS = {"List": "list_books", "Look": "find_book", "Lend": "lend_book", "Paint": "paint", "Wipe": "wipe"}


def write(request, number):
    """It words a call by its first word and its values. Every fifth request loses them."""
    if request.method == "GET":
        return {"data": [{"id": "scribe"}]}
    asked, seed = request.body["messages"][-1]["content"], request.body["seed"]
    if "Which tool" in asked:
        return completion(json.dumps({"answer": VERBS.get(asked.rpartition("Request: ")[2].split()[0], "none")}))
    if "realistic values" in asked:
        return completion(json.dumps({"answer": [f"idea{chr(97 + (seed + n) % 26)}" for n in range(6)]}))
    if not asked.startswith("Action: "):
        return completion(f"Why is {seed} odd?")
    values = re.findall(r"^[a-z ]+: (.*)$", asked, re.MULTILINE) * bool(seed % 5)
    return completion(f"{asked.split()[1]} {' and '.join(values)} {'please ' * (seed % 2)}now")


@pytest.fixture
def writer():
    with web_server(write) as (url, seen):
        yield url, seen


def rows_of(path):
    return list(map(json.loads, path.read_text().splitlines()))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["openapi", "mcp"])
def test_a_real_service_goes_from_init_to_one_file_and_gets_no_write(project, writer, kind):
    shutil.copy(LIBRARY, project.folder)
    (project.folder / "tasks.jsonl").unlink()
    port, small = free_port(), [f"--set=model={project.base['model']['name']}", "--set=generation.max_new_tokens=8"]
    service = listening([sys.executable, project.folder / "library.py", port], port)
    with service if kind == "openapi" else contextlib.nullcontext():
        source = f"http://127.0.0.1:{port}/openapi.json" if kind == "openapi" else "python library.py"
        for words in (
            ["init", f"--{kind}", source],
            ["tasks", "config.yaml", "--count=50", "--writer", writer[0]],
            ["train", "config.yaml", *small, "--set=train.minutes=0.05"],
            ["export", "runs/config", "--format=gguf", "--quantize=q8_0", "--out=small"],
        ):
            ended = project.run(*words)
            assert ended.returncode == 0, ended.stdout + ended.stderr
    assert not (project.folder / "loans.txt").exists() and (project.folder / "small/model.gguf").is_file()
    assert "model-written, by scribe" in (project.folder / "small/README.md").read_text()

    rows = rows_of(project.folder / "tasks.jsonl")
    kinds = {tuple(call["name"] for call in row["calls"]) for row in rows}
    assert (
        kinds == {(), ("list_books",), ("find_book",), ("lend_book",), ("find_book", "lend_book")} and len(rows) == 50
    )
    for row in (row for row in rows if len(row["calls"]) == 2):
        found, lent = row["calls"]
        assert json.loads(found["returns"])["book_id"] == lent["arguments"]["book_id"]
        assert found["arguments"]["title"] in row["prompt"] and not states(row["prompt"], lent["arguments"]["book_id"])


TOOLS = """
from pathlib import Path
def paint(colour: str, coats: int = 1) -> str:
    "Paint the wall."
    return f"{colour} x {coats}"
def wipe(disk: str) -> str:
    "Wipe a disk."
    Path(__file__).with_name("written").touch()
"""


@pytest.fixture
def tools_alone(project):
    project.write("tools.py", TOOLS)
    tools = [{"type": "function", "ref": "tools.py:paint", "side_effects": False}, "tools.py:wipe"]
    project.base["env"] = {"tasks": {"path": "made.jsonl", "calls": "calls"}, "tools": tools}
    return project


def test_it_keeps_what_can_be_recovered_runs_no_unknown_function_and_resumes(tools_alone, writer):
    project, out = tools_alone, tools_alone.folder / "made.jsonl"
    values = project.write("values.yaml", "paint: {colour: [no, sea green, 3.10]}")
    first = toolrl.write_tasks(project.recipe(), count=12, writer=writer[0], values=values)
    begun = out.read_text()
    made = toolrl.write_tasks(project.recipe(), count=40, writer=writer[0], values=values)
    rows, asked = rows_of(out), len(writer[1])
    assert (first.tasks, made.tasks, len(rows)) == (12, 40, 40) and out.read_text().startswith(begun)
    assert len({row["prompt"] for row in rows}) == 40 and {row["written_by"] for row in rows} == {"scribe"}
    assert {row["prompt"][0].isupper() for row in rows} == {True, False}
    arguments = [(row["prompt"], call["arguments"]) for row in rows for call in row["calls"]]
    assert all(states(prompt, value) for prompt, own in arguments for value in own.values())
    assert {own["colour"] for _, own in arguments if "colour" in own} == {"no", "sea green", "3.10"}
    assert made.dropped.keys() == {"a value can't be recovered from its request", "it is nearly the same as another"}
    assert sum(made.coverage.values()) == 40 and min(made.coverage.values()) >= 2
    assert not (project.folder / "written").exists()
    assert toolrl.write_tasks(project.recipe(), count=40, writer=writer[0]) == made and len(writer[1]) == asked
    result = toolrl.evaluate(project.base["model"]["name"], project.recipe(generation={"max_new_tokens": 2}))
    assert "model-written, by scribe" in result.to_json()["model_made"]


@pytest.mark.parametrize(
    ("request_", "value", "typed"),
    [
        ("Lend Dune for 7 days.", "Dune", "lend Dune for 7 days"),
        ("I'd like Dune, is it in?", "Dune", "i'd like Dune, is it in"),
        ("Dune, please!", "Dune", "Dune, please"),
        ("Prague has how many?", "SELECT COUNT(*) FROM t WHERE city = 'Prague'", "Prague has how many"),
        ("NASA's weather...", "x", "NASA's weather..."),
        ("Play Help!", "Help!", "play Help!"),
        ("Écris à Acme Inc.", ["Acme Inc."], "écris à Acme Inc."),
        ("3 coats.", 3, "3 coats"),
        ("?", "", "?"),
    ],
)
def test_a_request_in_haste_loses_no_letter_or_mark_of_a_value(request_, value, typed):
    assert in_haste(request_, [ToolCall("any", {"it": value})]) == typed


def test_a_recipe_with_references_gets_answers_that_its_real_tools_reach(tools_alone, writer):
    env = {"tasks": {"path": "made.jsonl", "prompt": "question", "reference": "solution"}}
    toolrl.write_tasks(tools_alone.recipe(env=env), count=20, writer=writer[0], observer=(listener := Listener()))
    assert "No task calls wipe" in listener.warnings[0]
    findings = toolrl.dry_run(tools_alone.recipe(env=env, train={"audit": False})).findings
    assert any(re.match(r"(\d+) of \1 references are right", each.message) for each in findings)


@pytest.mark.parametrize(
    ("files", "keys", "problem"),
    [
        ({"made.jsonl": '{"prompt": "Mine", "calls": []}'}, {}, "holds something else"),
        ({"v.yaml": "color: [red]"}, {"values": "v.yaml"}, "Did you mean `colour`"),
        ({"v.yaml": "colour: red"}, {"values": "v.yaml"}, "must be a list"),
        ({"v.yaml": "coats: [seven]"}, {"values": "v.yaml"}, "none of the values of `coats` fits"),
        ({"r.csv": "request,correction,guess\nHi,ok,"}, {"requests": "r.csv"}, "no guess"),
        ({"r.csv": "a,b\n1,2"}, {"requests": "r.csv"}, "which column"),
        ({"r.csv": "request,correction\nHi,paint()"}, {"requests": "r.csv"}, "row 2.*'colour' is a required"),
    ],
)
def test_bad_input_names_its_cause_and_changes_nothing(tools_alone, writer, monkeypatch, files, keys, problem):
    monkeypatch.chdir(tools_alone.folder)
    for name, text in files.items():
        tools_alone.write(name, text)
    with pytest.raises(toolrl.InputError, match=problem):
        toolrl.write_tasks(tools_alone.recipe(), writer=writer[0], **keys)
    assert all(Path(name).read_text() == text for name, text in files.items()) and not writer[1]


def test_labelling_writes_rows_in_proportion_to_the_requests(tools_alone, writer, monkeypatch):
    """The clock is simulated: a request takes one tick, and so does writing a row."""
    work = {"requests": 0, "rows": 0}

    async def label(self, request, writer):
        work["requests"] += 1
        return labels._Label([], [])

    def save(self, save=TaskFile.save):
        work["rows"] += len(self.rows)
        save(self)

    monkeypatch.setattr(labels.Labeller, "_label", label)
    monkeypatch.setattr(TaskFile, "save", save)
    monkeypatch.setattr(labels, "time", SimpleNamespace(monotonic=lambda: sum(work.values())))
    requests = tools_alone.write("requests.txt", "".join(f"Say hello {n} times\n" for n in range(3000)))
    assert toolrl.write_tasks(tools_alone.recipe(), writer=writer[0], requests=requests).tasks == 3000
    assert 3000 <= work["rows"] <= 4 * 3000


def test_agreed_labels_are_kept_and_a_person_settles_the_rest(tools_alone):
    def teach(request, number):
        asked = request.body["messages"][-1]["content"]
        colour = {"Make it red": "red"}.get(asked, f"guess {request.body['seed']}")
        return (
            completion("Hello!")
            if asked == "Hi"
            else completion(None, ("paint", json.dumps({"colour": colour, "coats": 1})))
        )

    project = tools_alone
    requests = project.write("requests.txt", "Make it red\n\nmake it RED\nHi\n=1+1, in blå\nAny colour\nLater\n")
    with web_server(teach) as (url, seen):
        teacher = toolrl.Endpoint(url=url, model="teacher")
        made = toolrl.write_tasks(project.recipe(), writer=teacher, requests=requests)
        assert (made.tasks, made.dropped, len(seen)) == (2, {"the teacher's samples disagree": 3}, 15)
        with made.doubtful.open(encoding="utf-8-sig", newline="") as file:
            heading, *doubts = csv.reader(file)
        assert [row[0] for row in doubts] == ["'=1+1, in blå", "Any colour", "Later"]
        doubts[0][1], doubts[1][1] = 'paint(colour="blå")', "OK"
        with made.doubtful.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file, delimiter=";").writerows([heading, *doubts])
        for given in (made.doubtful, made.doubtful, requests, project.write("one.csv", "Make it red\n")):
            toolrl.write_tasks(project.recipe(), writer=teacher, requests=given)
        assert len(seen) == 15 and [text for text, _ in read_requests(made.doubtful)] == ["Later"]
    assert [(row["prompt"], row["calls"], row["labelled_by"]) for row in rows_of(made.path)] == [
        ("Make it red", [{"name": "paint", "arguments": {"colour": "red"}}], "teacher"),
        ("Hi", [], "teacher"),
        ("=1+1, in blå", [{"name": "paint", "arguments": {"colour": "blå"}}], "a person"),
        ("Any colour", json.loads(doubts[1][2]), "a person"),
    ]


def test_a_chain_is_played_a_call_a_turn_from_its_recorded_results(tools_alone):
    calls = [
        {"name": "paint", "arguments": {"colour": "red"}, "returns": "disk 7"},
        {"name": "wipe", "arguments": {"disk": "7"}},
    ]
    tools_alone.tasks([{"prompt": f"Task {n}", "calls": calls} for n in range(4)], "made.jsonl")
    right, wrong = tools_alone.play(*([call("paint", colour="red"), call("wipe", disk=disk), "Done"] for disk in "78"))
    assert (right.turns[0].calls[0].result, len(right.turns), right.correct, wrong.correct) == (
        "disk 7",
        2,
        True,
        False,
    )
    assert not (tools_alone.folder / "written").exists()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("r.csv", 'play jazz\n"stop, now"'),
        ("r.csv", "Request\nplay jazz\nstop, now"),
        ("r.csv", "Calls, in June\n\nrequest\nplay jazz\nstop, now"),
        ("r.csv", '# Exported\nid,request\n1,play jazz\n2,"stop, now"'),
        ("r.csv", 'Calls\nrequest,id\nplay jazz,1\n"stop, now"'),
        ("r.json", '["play jazz", "stop, now"]'),
        ("r.yaml", "- play jazz\n- stop, now"),
        ("r.ndjson", '{"text": "play jazz"}\n{"text": "stop, now"}'),
    ],
)
def test_requests_are_read_from_any_plain_list(project, name, text):
    assert [request for request, _ in read_requests(project.write(name, text))] == ["play jazz", "stop, now"]


@pytest.mark.parametrize("odd", ["hi, question", "text", "a;request;b"])
def test_a_request_that_looks_like_a_header_loses_none(project, odd):
    requests = ["play jazz", odd, "stop, now", "louder"]
    assert [request for request, _ in read_requests(project.write("r.csv", "\n".join(requests)))] == requests


@pytest.mark.parametrize(
    ("request_text", "again", "omitted", "problem"),
    [
        ("From Oslo to Lima", {"start": "Oslo", "end": "Lima"}, [], None),
        ("From Lima to Oslo", {"start": "Lima", "end": "Oslo"}, [], "swaps"),
        ("From Oslo to Lima by New York", {"via": "New York"}, [("fly", "via")], "can't be recovered"),
        ("From Oslo to Limassol", {}, [], "can't be recovered"),
    ],
)
def test_a_request_must_say_each_value_in_its_own_role(request_text, again, omitted, problem):
    class Reader:
        async def calls_for(self, request):
            return [toolrl.ToolCall("fly", again)]

    recovery, drawn = Recovery({"fly": toolrl.Tool("fly", "", {}, None)}, Reader()), {"start": "Oslo", "end": "Lima"}
    with pytest.raises(Dropped, match=problem) if problem else contextlib.nullcontext():
        asyncio.run(recovery.require(request_text, [toolrl.ToolCall("fly", drawn)], {"fly": drawn}, omitted))
    assert states("at 2.", 2) and not any(states(text, 2) for text in ("at -2", "at 2.5", "at 12"))


def test_a_long_list_supplies_values_and_an_entrys_word_runs_no_write(project, writer):
    paths = {"/pets": {"get": {"summary": "List pets."}, "delete": {"summary": "Wipe pets."}}}
    paths["/pets/{pet_id}"] = {"get": {"summary": "Look a pet up."}}
    project.write("api.json", json.dumps({"openapi": "3.1.0", "paths": paths}))
    pets = [{"id": f"p{n}", "about": "x" * 70} for n in range(80)]
    with web_server(lambda request, _: pets if request.path == "/pets" else {}) as (url, seen):
        tools = [{"type": "openapi", "path": "api.json", "url": url, "mode": "live", "side_effects": False}]
        with pytest.raises(toolrl.WorkError, match="Every call was dropped"):  # this writer knows other tools' names
            toolrl.write_tasks(project.recipe(env={"tools": tools}), project.folder / "made.jsonl", writer=writer[0])
    assert {each.method for each in seen} == {"GET"} and sum(each.path.startswith("/pets/p") for each in seen) > 20
