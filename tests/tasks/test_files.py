import gzip
import json

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.servers import web_server
from toolrl.errors import InputError
from toolrl.tasks.generators.arithmetic import WORDINGS
from toolrl.tasks.load import load_tasks
from toolrl.tasks.spec import TasksSpec
from toolrl.tasks.split import split_tasks

PAIRS = [("Café, or tea?", "007"), ('Say "no"\nplease', "no")]
ROWS = [{"prompt": prompt, "answer": answer} for prompt, answer in PAIRS]
BODY = '"Café, or tea?"|007\n"Say ""no""\nplease"|no\n'
CLEAN = "prompt,answer\n" + BODY.replace("|", ",")
SAVED = {
    "clean.csv": CLEAN.encode(),
    "semicolons.csv": ("prompt;answer\n" + BODY.replace("|", ";")).encode(),
    "tabs.tsv": ("prompt\tanswer\n" + BODY.replace("|", "\t")).encode(),
    "stated.csv": ("sep=;\nprompt;answer\n" + BODY.replace("|", ";")).encode(),
    "mark.csv": CLEAN.encode("utf-8-sig"),
    "wide.csv": CLEAN.encode("utf-16"),
    "wide-without-mark.csv": CLEAN.encode("utf-16-le"),
    "windows.csv": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "title.csv": f"My questions, 2026\n\n{CLEAN}".encode(),
    "gaps.csv": (CLEAN.replace("007\n", "007\n,\n\n") + " , \n").encode(),
    "headers.CSV": CLEAN.replace("prompt,answer", " Prompt , ANSWER").encode(),
    "lines.jsonl": "\n\n".join(map(json.dumps, ROWS)).encode(),
    "lines.jsonl.gz": gzip.compress("\r\n".join(map(json.dumps, ROWS)).encode()),
    "list.json": json.dumps(ROWS, indent=2, ensure_ascii=False).encode("utf-8-sig"),
    "wrapped.json": json.dumps({"data": ROWS}).encode(),
}


def pairs(path, **settings):
    return [(task.prompt, task.answer) for task in load_tasks(TasksSpec(path=str(path), **settings), needs_answer=True)]


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_clean_ones_tasks(tmp_path, name):
    (tmp_path / name).write_bytes(SAVED[name])
    assert pairs(tmp_path / name) == PAIRS


def test_parquet_and_excel(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "tasks.parquet")
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet("Tasks")
    for row in (["A title"], [], ["Prompt", "Answer"], [PAIRS[0][0], 7], [], PAIRS[1]):
        sheet.append(row)
    sheet["B4"].number_format = "000"
    book.save(tmp_path / "tasks.xlsx")
    assert pairs(tmp_path / "tasks.parquet") == pairs(tmp_path / "tasks.xlsx") == PAIRS


def test_a_url_is_fetched_once(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with web_server(lambda request, n: CLEAN if request.path == "/tasks.csv" else (404, {}, "")) as (url, seen):
        assert pairs(f"{url}/tasks.csv") == pairs(f"{url}/tasks.csv") == PAIRS
        assert len(seen) == 1
        with pytest.raises(InputError, match="status 404"):
            pairs(f"{url}/gone.csv")


def test_a_hub_data_set(tmp_path, monkeypatch):
    """The library reads a folder as it does a repository."""
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    (tmp_path / "set").mkdir()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "set/test.parquet")
    assert [
        (task.prompt, task.answer) for task in load_tasks(TasksSpec(hub=str(tmp_path / "set"), split="test"))
    ] == PAIRS


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "prompt,answer\nx,1\ny, or z,2\n", "row 3: 3 cells under a header of 2"),
        ("a.csv", 'prompt,answer\nx,1\n"y,2\nz,3\n', "row 3: a double quote"),
        ("a.csv", "prompt,answer\nx,\n", "row 2: the answer .* is empty"),
        ("a.csv", "prompt,answer,Answer\nx,1,2\n", "row 1: two columns"),
        ("a.csv", "promt,answer\nx,1\n", "Did you mean `promt`"),
        ("a.csv", "prompt;answer\nx;1,500\n", "row 2: the comma .* may be a decimal mark"),
        ("a.csv", "Id;Ask\n1;a\n2;b, c, d, e\n", "Choose from: Id, Ask"),
        ("a.csv", "", "holds no tasks"),
        ("a.jsonl", '{"prompt": "x", "answer": 1}\n{"prompt": }\n', "line 2: not valid JSON"),
        ("a.jsonl", '{"prompt": "x", "answer": 1}\n7\n', "line 2: expected an object"),
        ("a.jsonl", '{"prompt": "x", "answer": NaN}', "line 1: the answer .* is empty"),
        ("a.xlsx", "text", "not a readable Excel"),
        ("a.parquet", "text", "not a readable Parquet"),
        ("a.doc", "text", "can't tell the format"),
    ],
)
def test_a_broken_file_gets_its_row_and_the_cause(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        pairs(tmp_path / name)


@given(
    st.sampled_from([name for name in SAVED if "gz" not in name]),
    st.integers(0, 80),
    st.integers(0, 5),
    st.binary(max_size=4),
)
def test_damage_gives_tasks_or_an_input_error(tmp_path_factory, name, position, removed, junk):
    path = tmp_path_factory.getbasetemp() / name
    path.write_bytes(SAVED[name][:position] + junk + SAVED[name][position + removed :])
    try:
        assert all(isinstance(prompt, str) and prompt for prompt, _ in pairs(path))
    except InputError as error:
        assert name in str(error)


def test_a_prompt_is_a_column_a_template_or_messages(tmp_path):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    (tmp_path / "a.jsonl").write_text(json.dumps({"word": "{x}", "chat": chat, "answer": "so #### 1,200"}))

    def first(**settings):
        return load_tasks(TasksSpec.model_validate({"path": str(tmp_path / "a.jsonl"), **settings}))[0]

    assert first(prompt="Say {word} {{twice}}").prompt == "Say {x} {twice}"
    assert first(prompt="chat").messages == chat
    assert first(prompt=[{"role": "user", "content": "{chat.1.content}!"}]).prompt == "Hi!"
    assert first(prompt="word", answer_pattern="#### (.+)").answer == "1,200"


def test_the_held_out_split_survives_added_and_reordered_rows():
    tasks = load_tasks(TasksSpec(generator="arithmetic", count=600))
    train, held_out = ({task.prompt for task in part} for part in split_tasks(tasks, 0.1))
    assert 40 < len(held_out) < 80 and not train & held_out
    assert {task.prompt for task in split_tasks(tasks[299::-1], 0.1)[1]} == held_out & {
        task.prompt for task in tasks[:300]
    }


def test_the_quickstart_has_many_wordings_and_others_that_it_never_sees():
    training, unseen = (
        {text for texts in WORDINGS[name].values() for text in texts} for name in ("training", "unseen")
    )
    assert len(training) >= 20 and len(unseen) >= 10 and not training & unseen


@pytest.mark.parametrize(
    ("encoding", "question"),
    [
        ("cp1251", "Какой город является столицей России и где находится Красная площадь?"),
        ("cp1250", "Które miasto jest stolicą Polski i gdzie płynie Wisła, największa rzeka?"),
        ("shift_jis", "日本の首都はどこですか。そして一番高い山の名前は何ですか。"),
        ("utf-8", "Is it naïve?"),
    ],
)
def test_the_encoding_is_found_even_far_into_a_file(tmp_path, encoding, question):
    rows = "x,1\n" * (100_000 if encoding == "utf-8" else 0) + f'"{question}",1\n'
    (tmp_path / "a.csv").write_bytes(f"prompt,answer\n{rows}".encode(encoding))
    assert load_tasks(TasksSpec(path=str(tmp_path / "a.csv")))[-1].prompt == question
