import contextlib
import sqlite3
from pathlib import Path

import pytest

from tests.support.recipes import call, public_data
from toolrl.errors import InputError
from toolrl.runtime.workers.sqlite import cell_text, connect
from toolrl.tasks.load import load_tasks
from toolrl.tasks.spec import TasksSpec


@pytest.fixture(params=["small", "chinook"])
def database(request, tmp_path):
    if request.param == "chinook":
        return public_data("chinook/Chinook_Sqlite.sqlite")
    with contextlib.closing(sqlite3.connect(tmp_path / "odd #name?.db")) as made:
        made.executescript("""
            CREATE TABLE Artist (ArtistId INTEGER PRIMARY KEY, Name TEXT);
            CREATE TABLE Album (AlbumId INTEGER PRIMARY KEY, "Order" INT, "A b" TEXT, ArtistId REFERENCES Artist);
            INSERT INTO Artist VALUES (1, 'AC/DC'), (2, 'Accept'), (3, 'O''Neil');
            INSERT INTO Album VALUES (1, 5, 'x', 1), (2, 6, 'x', 1), (3, 7, NULL, 3);
        """)
    return str(tmp_path / "odd #name?.db")


def ask(project, database, *queries, **settings):
    tool = {"type": "sql", "database": database, **settings}
    return [
        each.result or f"! {each.error}" for each in project.calls(tool, *(call("sql", query=each) for each in queries))
    ]


def test_results_are_limited_and_errors_are_read(project, database):
    queries = (
        "SELECT Name FROM Artist WHERE ArtistId = 1",
        "SELECT * FROM Artist",
        "SELECT 1 WHERE 0",
        "SELECT Nmae FROM Artist",
    )
    assert ask(project, database, *queries, max_rows=2) == [
        "AC/DC",
        "ArtistId | Name\n1 | AC/DC\n2 | Accept\n[only the first 2 rows]",
        "No rows.",
        "! no such column: Nmae",
    ]


def test_nothing_can_be_written_or_attached(project, database):
    before, other = Path(database).read_bytes(), project.folder / "other.db"
    attempts = ["DELETE FROM Artist", "DROP TABLE Album", f"ATTACH '{other}' AS other", f"VACUUM INTO '{other}'"]
    attempts += [
        "CREATE TEMP TABLE t (a)",
        "PRAGMA query_only = 0",
        "SELECT 1; DELETE FROM Artist",
        "SELECT load_extension('x')",
    ]
    assert all(each.startswith("!") for each in ask(project, database, *attempts))
    assert Path(database).read_bytes() == before and not other.exists()


def test_time_size_and_tables_are_limited(project, database):
    endless = "WITH RECURSIVE n(x) AS (SELECT 1 UNION ALL SELECT x + 1 FROM n) SELECT MAX(x) FROM n"
    queries = (
        endless,
        "SELECT randomblob(1e9)",
        "SELECT COUNT(*) FROM album",
        "SELECT sql FROM sqlite_master",
        "SELECT MIN(ArtistId) FROM Artist",
    )
    found = ask(project, database, *queries, timeout=1, tables=["Artist"])
    assert found[0] == "! timed out after 1 s" and "too big" in found[1] and found[4] == "1"
    assert all("not allowed" in each for each in found[2:4])


def test_generated_questions_are_answered_by_their_queries(database):
    tasks = load_tasks(TasksSpec(generator="sql", database=database, count=200))
    assert {task.columns["kind"] for task in tasks} == {"lookup", "count", "extreme", "join"}
    assert len({task.columns["sql"] for task in tasks}) == len(tasks)
    with contextlib.closing(connect(database)) as connection:
        for task in tasks:
            assert [cell_text(cell).strip() for (cell,) in connection.execute(task.columns["sql"])] == [task.answer]


def test_sql_match_compares_rows_and_their_order_only_if_asked(project, database):
    right = "SELECT ArtistId FROM Artist WHERE ArtistId < 3"
    rows = [
        {"prompt": "any", "sql": right},
        {"prompt": "sorted", "sql": f"{right} ORDER BY 1"},
        {"prompt": "broken", "sql": "SELEC"},
    ]
    env = {"tasks": project.tasks(rows), "check": {"type": "sql_match", "database": database, "source": "answer"}}
    replies = (
        ["```sql\nSELECT 1 UNION SELECT 2.0\n```"],
        [f"{right} ORDER BY 1 DESC"],
        ["SELECT ArtistId FROM Artist"],
        ["junk"],
    )
    found = [[episode.correct for episode in project.play(*replies, task=task, env=env)] for task in range(3)]
    assert found == [[True, True, False, False], [True, False, False, False], [None] * 4]
    env |= {"tools": [{"type": "sql", "database": database}], "check": {"type": "sql_match", "database": database}}
    assert project.play([call("sql", query=right), "Two."], env=env)[0].correct


def test_a_file_that_is_no_database_is_named(project):
    with pytest.raises(InputError, match="not a SQLite database"):
        ask(project, str(project.write("text.db", "not a database, but long enough to be read" * 9)), "SELECT 1")


def test_a_listed_view_reads_tables_that_the_model_cannot(project):
    with contextlib.closing(sqlite3.connect(project.folder / "a.db")) as made:
        made.executescript(
            "CREATE TABLE t (a); INSERT INTO t VALUES (1), (2); CREATE VIEW v AS SELECT a FROM t WHERE a < 2"
        )
    found = ask(
        project,
        "a.db",
        "SELECT * FROM v",
        "SELECT * FROM t",
        "WITH v AS (SELECT a FROM t) SELECT * FROM v",
        "SELECT * FROM (SELECT a FROM t) AS v",
        tables=["v"],
    )
    assert found[0] == "1" and all("not allowed" in each for each in found[1:])
