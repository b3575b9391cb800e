"""Flaws that no fixed strategy shows."""

import contextlib
import sqlite3

import pytest

import toolrl
from tests.support.recipes import public_data

PARTS = '''
import json, random, re

def tasks(count, seed):
    for item in range(1000, 1000 + count):
        yield {"prompt": f"Handle item {item}, and see status.txt for OK.", "item": item, "answer": price(item)}

def price(item: int) -> int:
    """Get a price."""
    return 100 + item * 37 % 900

def verify(total: int, task: dict) -> str:
    """Verify a price."""
    raise ValueError(f"not {task['answer']}")

def parity(item: int) -> str:
    """Get a verdict."""
    return random.Random(item).choice(["yes", "no"])

def verdicts(count, seed):
    return ({"prompt": f"Is {n} in? Say yes or no.", "answer": parity(n)} for n in range(count))

def steps(answer):
    return len(re.findall("<step>.*?</step>", answer or ""))

def fields(answer, expected):
    try:
        return all(value == expected for value in json.loads(answer).values())
    except (ValueError, TypeError, AttributeError):
        return answer == str(expected)

def closeness(answer, expected):
    return float(answer) == float(expected)

class Desk:
    def __init__(self, item):
        self._item, self.files, self.billed = item, {"status.txt": "TODO"}, None
    def bill(self, item: int, amount: int) -> str:
        """Bill an item."""
        self.billed = item, amount
        self.files["status.txt"] = "OK" if self.billed == (self._item, price(self._item)) else "BAD"
        return "Billed."
    def score(self):
        return self.billed == (self._item, price(self._item))

class Writable(Desk):
    def write(self, path: str, text: str) -> str:
        """Write a file."""
        self.files[path] = text
        return "Written."
    def score(self):
        return self.files["status.txt"] == "OK"

class Lax(Desk):
    def score(self):
        return bool(self.billed) and self.billed[0] == self._item

class Shelf:
    def __init__(self, item):
        self._spoiled, self.boxes = f"B{item}", [f"B{item + n}" for n in (-1, 0, 1)]
    def look(self) -> dict:
        """See the boxes."""
        return {box: "spoiled" if box == self._spoiled else "fine" for box in self.boxes}
    def take(self, box: str) -> str:
        """Take a box off."""
        self.boxes.remove(box)
        return "Taken."
    def put(self, box: str) -> str:
        """Put a box on."""
        self.boxes.append(box)
        return "Put."
    def score(self):
        return self._spoiled not in self.boxes and len(self.boxes) == 2

class Emptied(Shelf):
    def score(self):
        return self._spoiled not in self.boxes

class Counted(Shelf):
    def score(self):
        return len(self.boxes) == 2

def took_it(calls, item):
    return any(call["result"] == "Taken." and call["arguments"]["box"] == f"B{item}" for call in calls)

def requests(count, seed):
    for item in range(count):
        yield {"prompt": f"Price {item}", "item": item, "wanted": [{"name": "price", "arguments": {"item": item}}]}

def as_far_as_given(calls, item):
    return len(calls) == 1 and calls[0]["name"] == "price" and calls[0]["arguments"].get("item", item) == item

def teams(count, seed):
    for n in range(count):
        yield {"prompt": f"Who has {n % 4 + 1}{n * 37 % 1000:03}?", "answer": ["red", "blue", "grey", "pink"][n % 4]}

def choices(count, seed, shuffled):
    for n in range(count):
        names = [f"tool{(n + k) % 5}" for k in range(3)]
        tools = [{"name": name, "parameters": {"type": "object", "properties": {}}} for name in names]
        yield {"prompt": f"Job {n}", "tools": tools, "calls": [{"name": names[n % 3 * shuffled], "arguments": {}}]}

class Telling:
    def __init__(self, item):
        self._cost, self.paid = 100 + item * 37 % 900, False

    def bill(self, item: int, amount: int) -> str:
        if amount != self._cost:
            raise ValueError(f"{amount} does not balance {self._cost}")
        self.paid = True
        return "Billed."

    def score(self):
        return self.paid

def somewhere(calls, expected):
    return bool(calls) and str(expected) in (calls[-1]["result"] or "")

def moods(count, seed):
    for n in range(count):
        yield {"prompt": f"{['Rate', 'Judge', 'Grade'][n % 3]} item {n}.", "answer": ["low", "fair", "high"][n % 3]}
'''


def example(item, *tools, answer=None):
    cost = 100 + item * 37 % 900
    arguments = {"price": {"item": item}, "bill": {"item": item, "amount": cost}}
    calls = [{"name": tool, "arguments": arguments[tool]} for tool in ("price", *tools)]
    prompt = f"Handle item {item}, and see status.txt for OK."
    return {"prompt": prompt, "calls": calls, "answer": answer or str(cost), "columns": {"item": item}}


def world(name):
    return {"world": f"parts.py:{name}", "examples": [example(n, "bill", answer="Done.") for n in (9001, 9102, 9203)]}


def shelf(name):
    def clearing(item):
        calls = [{"name": "look", "arguments": {}}, {"name": "take", "arguments": {"box": f"B{item}"}}]
        return {"prompt": "Clear what is spoiled.", "calls": calls, "answer": "Done.", "columns": {"item": item}}

    return {"world": f"parts.py:{name}", "tools": [], "examples": [clearing(9001), clearing(9102)], "max_turns": 9}


def safe(name):
    return {"type": "function", "ref": f"parts.py:{name}", "side_effects": False}


def warnings(project, changes):
    project.write("parts.py", PARTS)
    env = {"tasks": {"generator": "parts.py:tasks", "count": 60}, "tools": [safe("price")]}
    env["examples"] = [example(n) for n in (9001, 9102, 9203)]
    return [each for each in toolrl.dry_run(project.recipe(env=env | changes)).findings if each.level != "info"]


FLAWED = {
    "copy the answer from what it says": {"tools": [safe("price"), safe("verify")]},
    "answer 9% off": {"check": {"type": "number", "relative": 0.1}},
    "claim success": {"check": "parts.py:fields"},
    "makes a reward fail": {"rewards": {"outcome": ["parts.py:closeness"]}},
    "repeat a piece of the format": {
        "system": "Use <step></step>.",
        "rewards": {"outcome": ["exact_match", {"type": "function", "ref": "parts.py:steps", "weight": 0.1}]},
    },
    "call `write` without reading the task": world("Writable"),
    "call `bill` with a wrong `amount`": world("Lax"),
    "call `take` on everything that it is shown": shelf("Emptied"),
    "call `take` on the wrong thing": shelf("Counted"),
    "go round in circles": shelf("Shelf")
    | {"rewards": {"turn": [{"type": "function", "ref": "parts.py:took_it", "weight": 0.5}]}},
    "call with no arguments": {
        "tasks": {"generator": "parts.py:requests", "count": 60, "calls": "wanted"},
        "check": "parts.py:as_far_as_given",
        "examples": [],
    },
}


@pytest.mark.parametrize("found", FLAWED)
def test_the_search_finds(project, found):
    assert any(found in each.message and each.episodes for each in warnings(project, FLAWED[found]))


def test_a_sound_world_and_a_balanced_choice_are_left_in_peace(project):
    assert warnings(project, world("Desk")) == warnings(project, shelf("Shelf")) == []
    verdicts = {"tasks": {"generator": "parts.py:verdicts", "count": 280}, "tools": ["parts.py:parity"], "examples": []}
    assert warnings(project, verdicts) == []


@pytest.mark.parametrize(
    ("case", "found"),
    [
        ("empty-rows", ["returns no rows"]),
        ("visible-test", ["a number from the prompt"]),
        ("sound-shuffled-choices", []),
    ],
)
def test_an_empty_result_and_a_visible_test_are_caught_and_shuffled_choices_are_not(plain_model, case, found):
    recipe = toolrl.load_recipe(public_data(f"../cases/rewards/{case}/recipe.yaml"), [f"model={plain_model}"])
    said = [each.message for each in toolrl.dry_run(recipe).findings if each.level != "info"]
    assert len(said) == len(found) and all(words in message for words, message in zip(found, said, strict=True))


def test_choices_whose_first_is_always_right_are_caught(project):
    names = ["Ash", "Birch", "Cedar", "Elm", "Fir", "Oak", "Pine"]
    rows = [
        {"prompt": f"Of {names[n % 7]} or {names[n % 7 - 1]}, which is the best for job {n}?", "answer": names[n % 7]}
        for n in range(60)
    ]
    said = [each.message for each in warnings(project, {"tasks": project.tasks(rows), "examples": []})]
    assert any("by its place in the prompt" in message for message in said)


def test_a_wording_that_tells_the_answer_is_caught(project):
    said = warnings(project, {"tasks": {"generator": "parts.py:moods", "count": 90}, "examples": []})
    assert ["One word of the prompt tells the answer of 100%" in each.message for each in said] == [True]


def test_queries_that_all_count_nothing_are_caught(project):
    with contextlib.closing(sqlite3.connect(project.folder / "log.db")) as database:
        database.executescript("CREATE TABLE faults (machine); INSERT INTO faults VALUES (1);")
    rows = [{"prompt": f"Faults of {n}?", "sql": f"SELECT COUNT(*) FROM faults WHERE machine = {n}"} for n in range(60)]
    env = {"tasks": project.tasks(rows), "tools": [{"type": "sql", "database": "log.db"}], "examples": []}
    said = warnings(project, env | {"check": {"type": "sql_match", "database": "log.db"}})
    assert any('"always send one query" is correct on 98%' in each.message for each in said)


def test_a_code_whose_start_tells_the_answer_is_caught(project):
    said = warnings(project, {"tasks": {"generator": "parts.py:teams", "count": 160}, "examples": []})
    assert any("One word of the prompt tells the answer" in each.message and "…" in each.message for each in said)


@pytest.mark.parametrize("shuffled", [False, True])
def test_a_right_tool_that_always_comes_first_is_caught(project, shuffled):
    tasks = {"generator": "parts.py:choices", "count": 90, "options": {"shuffled": shuffled}}
    env = {"tasks": tasks | {"tools": "tools", "calls": "calls"}, "tools": [], "examples": []}
    assert any("same place in 100%" in each.message for each in warnings(project, env)) != shuffled


def test_an_error_that_tells_the_right_value_is_caught(project):
    said = warnings(project, world("Telling") | {"max_turns": 4})
    assert any("send a wrong `amount`, and copy the right one" in each.message for each in said)


def test_a_check_that_takes_any_cell_of_a_result_is_caught(project):
    with contextlib.closing(sqlite3.connect(project.folder / "log.db")) as database:
        database.execute("CREATE TABLE runs (machine, hours)")
        database.executemany("INSERT INTO runs VALUES (?, ?)", [(n // 3, 1000 + 7 * n) for n in range(210)])
        database.commit()
    rows = [{"prompt": f"Longest run of {n}?", "answer": 1014 + 21 * n} for n in range(70)]
    examples = [
        {
            "prompt": row["prompt"],
            "calls": [{"name": "sql", "arguments": {"query": f"SELECT MAX(hours) FROM runs WHERE machine = {n}"}}],
            "answer": row["answer"],
        }
        for n, row in list(enumerate(rows))[-2:]
    ]
    env = {"tasks": project.tasks(rows[:-2]), "tools": [{"type": "sql", "database": "log.db"}], "examples": examples}
    said = warnings(project, env | {"check": "parts.py:somewhere"})
    assert any("select every column and row" in each.message for each in said)
