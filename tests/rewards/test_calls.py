"""When two calls, or two queries, count as the same."""

import sqlite3

import pytest

from tests.support.recipes import call

BOOK = 'def book(room: str, nights: int = 1) -> str:\n    """Book."""\n'


def expecting(project, calls, **columns):
    tasks = project.tasks([{"prompt": f"Request {n}", "calls": calls, **columns} for n in "abc"])
    return tasks | {"calls": "calls"} | ({"tools": "tools"} if columns else {})


@pytest.mark.parametrize("expected", [{}, {"nights": 1}])
def test_stating_a_declared_default_and_leaving_it_out_are_one_call(project, expected):
    project.write("tools.py", BOOK)
    tasks = expecting(project, [{"name": "book", "arguments": {"room": "A"} | expected}])
    plays = ([call("book", room="A", **more)] for more in ({}, {"nights": 1}, {"nights": 2}))
    episodes = project.play(*plays, env={"tasks": tasks, "tools": ["tools.py:book"]})
    assert [each.correct for each in episodes] == [True, True, False]


def test_a_call_without_its_tags_is_no_way_to_decline(project):
    project.write("tools.py", BOOK)
    replies = ["I can't book that.", '{"name": "book", "arguments": {}}', 'book(room="A")']
    episodes = project.play(
        *([each] for each in replies), env={"tasks": expecting(project, []), "tools": ["tools.py:book"]}
    )
    assert [each.correct for each in episodes] == [True, False, False]


def test_a_call_cannot_come_before_the_result_that_it_needs(project):
    tools = [{"name": name, "parameters": {"id": {"type": "int"}}} for name in ("find", "open")]
    chain = [{"name": "find", "arguments": {"id": 1}, "returns": "500"}, {"name": "open", "arguments": {"id": 500}}]
    first, second = call("find", id=1), call("open", id=500)
    env = {"tasks": expecting(project, chain, tools=tools), "tools": []}
    episodes = project.play([first, second], [second, first], [first + second], env=env)
    assert [each.correct for each in episodes] == [True, False, False]


@pytest.mark.parametrize(
    ("right", "written", "is_same"),
    [
        ("size DESC", "size DESC, name DESC", True),
        ("size DESC; -- longest first", "size DESC, name DESC", True),
        ("size DESC", "size", False),
        ("size DESC LIMIT 2", "size DESC, name DESC LIMIT 2", True),
        ("size DESC LIMIT 2", "name = 'a' DESC, size LIMIT 2", False),
        ("size DESC LIMIT 1 OFFSET 1", "size DESC, name DESC LIMIT 1, 1", True),
        ("size DESC, name", "size DESC, name DESC", False),
    ],
)
def test_rows_that_tie_may_come_in_either_order(project, right, written, is_same):
    with sqlite3.connect(project.folder / "boats.db") as database:
        database.execute("CREATE TABLE boats (name, size)")
        database.executemany("INSERT INTO boats VALUES (?, ?)", zip("abcd", (9, 5, 5, 1), strict=True))
    query = "SELECT name FROM boats ORDER BY "
    env = {
        "tasks": project.tasks([{"prompt": f"List {n}", "sql": query + right} for n in "abc"]),
        "tools": [{"type": "sql", "database": "boats.db"}],
        "check": {"type": "sql_match", "database": "boats.db"},
    }
    (episode,) = project.play([call("sql", query=query + written), "Done."], env=env)
    assert episode.correct is is_same


def test_an_enum_in_a_result_is_shown_as_its_value(project):
    source = 'import enum\nclass State(enum.Enum):\n    BUSY = "occupied"\n'
    project.write("tools.py", source + 'def look() -> dict:\n    """Look."""\n    return {"is": State.BUSY}')
    assert project.calls("tools.py:look", call("look"))[0].result == '{"is": "occupied"}'
