"""Search, with no model: what it finds, and what it may run."""

import itertools

import pytest
from hypothesis import given, strategies

import toolrl
from tests.support.servers import free_port
from toolrl.episode import Episode, Task, ToolCall, Turn
from toolrl.guidance.evidence import Evidence
from toolrl.guidance.explore import evidence_of_examples
from toolrl.guidance.schemas import Schema
from toolrl.guidance.search.edits import Editor
from toolrl.guidance.search.ranked import product
from toolrl.guidance.search.search import Search, play_of
from toolrl.guidance.spans import Context, Form
from toolrl.guidance.tagger import Tag, Tagger
from toolrl.rollout.context import open_context


def search(project, task, failed, tries=1000, **env):
    """The calls that search finds from one failed episode, for the first that it finds; and how many it tried."""
    env = {"tasks": project.tasks([task, task | {"prompt": "Another"}])} | env
    with open_context(toolrl.load_recipe(project.recipe(env=env))) as context:
        (opened,) = context.envs
        episode = Episode(opened.tasks[0], turns=[Turn("", calls=[ToolCall(*each)]) for each in failed])
        own = Search(opened, episode.task, evidence_of_examples(opened), tries)
        found = opened.event_loop.wait_for(own.improve([episode]))
    return [(c.name, c.arguments) for best in found[:1] for calls in play_of(best) for c in calls], own.tries


@given(strategies.lists(strategies.lists(strategies.integers(0, 9), max_size=4), max_size=4))
def test_a_product_has_every_combination_once_and_the_cheapest_first(costs):
    lists = [[(cost, (n,)) for n, cost in enumerate(sorted(own))] for own in costs]
    expected = [(sum(c for c, _ in each), sum((v for _, v in each), ())) for each in itertools.product(*lists)]
    found = list(product(lists))
    assert sorted(found) == sorted(expected) and [cost for cost, _ in found] == sorted(cost for cost, _ in found)


@pytest.mark.parametrize(
    ("value", "form"),
    [("New York", Form()), ("new york", Form("lower")), (">1,200", Form(prefix=">")), ("東京", Form()), ("Rome", None)],
)
def test_a_copy_is_recognised_in_any_case_and_with_affixes(value, form):
    found = Context([{"role": "user", "content": "Flights from New York over 1,200 miles, 到東京去"}]).sources(value)
    assert (found and found[0]) == form


def test_no_span_parts_a_pair_of_brackets_but_a_lone_one_is_a_mark_like_any():
    spans = {span.text for span in Context([{"role": "user", "content": "height (cm [x]) 1) a"}]).spans}
    assert {"height (cm [x])", "(cm [x])", "cm [x]", "cm", "1) a"} <= spans
    assert not {"height (cm", "(cm [x]", "cm [x", "[x])", "("} & spans


BOOK = '''
def book(city: str, guests: int, room: str = "", tags: list[str] = []):
    """Book."""

def cancel(code: str):
    """Cancel."""
'''
RIGHT = {"city": "San Juan", "guests": 3, "tags": ["quiet"]}


@pytest.mark.parametrize(
    "failed",
    [
        ("book", RIGHT | {"city": "Juan"}),
        ("book", RIGHT | {"guests": "many"}),
        ("book", RIGHT | {"room": "suite"}),
        ("book", {"city": "San Juan", "guests": 3}),
        ("book", {"town": "San Juan", "guests": 3, "tags": ["quiet"]}),
        ("book", RIGHT | {"city": "Juan", "guests": 2}),
    ],
)
def test_it_mends_a_value_a_name_or_two_things_from_a_reward_of_0_or_1(project, failed):
    project.write("tools.py", BOOK)
    task = {"prompt": "A quiet place in San Juan for 3", "calls": [{"name": "book", "arguments": RIGHT}]}
    tasks = project.tasks([task, task | {"prompt": "B"}], "calls.jsonl") | {"calls": "calls"}
    found, _ = search(project, task, [failed], tools=["tools.py"], tasks=tasks)
    assert found == [("book", RIGHT)]


def test_it_changes_a_mark_inside_a_text_and_stays_within_its_tries(project):
    examples = [
        {"prompt": "9 less 2", "calls": [{"name": "calculator", "arguments": {"expression": "9-2"}}], "answer": "7"}
    ]
    failed = [("calculator", {"expression": "12+50"})]
    found, _ = search(project, {"prompt": "Take 12 from 50", "answer": 38}, failed, examples=examples)
    assert found == [("calculator", {"expression": "50-12"})]
    assert search(project, {"prompt": "Take 12 from 50", "answer": 999}, failed, 10, examples=examples) == ([], 10)


LOCK = """
from typing import Literal

class Lock:
    def __init__(self, code):
        self._code, self.done = code, False

    def turn(self, way: Literal["left", "right", "up"], loudly: bool = False) -> str:
        is_right = way == self._code.pop(0)
        self.done = not (is_right and self._code)
        self._open = is_right and not self._code
        return "click" if is_right else "clunk"

    def score(self):
        return self._open

def clicked(calls):
    return calls[0]["result"] == "click" if calls else 0
"""


def test_it_goes_on_turn_by_turn_from_the_rewards_and_drops_an_idle_argument(project):
    project.write("lock.py", LOCK)
    code = ["up", "left", "right", "right"]
    env = {"tools": [], "world": "lock.py:Lock", "rewards": {"turn": ["lock.py:clicked"]}}
    failed = [("turn", {"way": "up", "loudly": True}), ("turn", {"way": "up"})]
    found, tries = search(project, {"prompt": "Open it", "code": code}, failed, **env)
    assert found == [("turn", {"way": way}) for way in code] and tries < 100


def test_a_success_gains_the_further_conditions_of_its_question(project):
    source = """
    def find(where: dict[str, str]):
        "Find."
        return "Ann" if where and where.items() <= {"town": "Oslo", "pet": "cat"}.items() else "nobody"
    """
    project.write("tools.py", source)
    both = {"name": "find", "arguments": {"where": {"town": "Oslo", "pet": "cat"}}}
    env = {"tools": [{"type": "function", "ref": "tools.py:find", "side_effects": False}]}
    env["examples"] = [{"prompt": "In Oslo with a cat", "calls": [both], "answer": "Ann"}]
    task = {"prompt": "Who has a cat in Oslo?", "answer": "Ann"}
    assert search(project, task, [("find", {"where": {"town": "cat"}})], **env)[0] == [tuple(both.values())]


def test_a_thought_is_left_as_it_is(project):
    failed = [("think", {"thought": "Hmm, a sum."}), ("calculator", {"expression": "7+7"})]
    found, _ = search(project, {"prompt": "7 and 30", "answer": 37}, failed, tools=["think", "calculator"])
    assert found[0] == failed[0] and sorted(found[1][1]["expression"].split("+")) == ["30", "7"]


@pytest.mark.parametrize(
    ("schema", "failed", "right"),
    [
        ({"type": "integer"}, 1, 1234567890123456789),
        ({"type": "array", "prefixItems": [{"type": "integer"}] * 2}, [30, 3], [30, 40]),
        ({}, {"size": 3}, {"size": 30}),
        ({"properties": {"id": {"type": "integer"}}, "oneOf": [{"required": ["id"]}]}, {"id": 1}, {"id": 40}),
    ],
)
def test_edits_follow_less_usual_schemas(schema, failed, right):
    tool = {"function": {"name": "f", "parameters": {"type": "object", "properties": {"x": schema}}}}
    context = Context([{"role": "user", "content": "From 30 to 40 for 1234567890123456789"}])
    edits = Editor([tool], Evidence(), context, []).turns([ToolCall("f", {"x": failed})])
    assert {"x": right} in [call.arguments for _, (call,) in itertools.islice(edits, 300)]


def test_a_try_that_hangs_ends_that_search(project):
    source = (
        'import time\ndef wait(word: str):\n    """Wait."""\n    open(__file__ + ".log", "a").write(word + "\\n")\n'
    )
    project.write("tools.py", source + '    time.sleep(0 if word == "a" else 60)')
    tool = {"type": "function", "ref": "tools.py:wait", "side_effects": False, "timeout": 0.5}
    task = {"prompt": " ".join(f"w{n}" for n in range(50)), "answer": "x"}
    assert search(project, task, [("wait", {"word": "a"})], tools=[tool])[0] == []
    assert len((project.folder / "tools.py.log").read_text().split()) == 2


def search_finding(project, **env):
    findings = toolrl.dry_run(project.recipe(env=env, train={"audit": False})).findings
    return next(each.message for each in findings if each.code == "search")


MARKS = 'def look(word: str):\n    """Look."""\n    open(__file__ + ".log", "a").write("x")\n'


def test_it_is_on_for_a_function_only_once_that_is_said_to_be_safe(project):
    project.write("tools.py", MARKS)
    assert "Search is off, as these may have side effects: look." in search_finding(project, tools=["tools.py:look"])
    assert not (project.folder / "tools.py.log").exists()
    safe = {"type": "function", "ref": "tools.py:look", "side_effects": False}
    assert search_finding(project, tools=[safe]).startswith("Search is on")


@pytest.mark.parametrize("place", ["tool", "check"])
def test_code_that_opens_a_connection_is_called_once_and_no_more(project, place):
    connects = f"    import socket\n    socket.socket().connect_ex(('127.0.0.1', {free_port()}))\n    return 0\n"
    project.write("tools.py", MARKS.replace("word: str", "prompt: str") + connects)
    safe = {"type": "function", "ref": "tools.py:look", "side_effects": False}
    env = {"tools": [safe]} if place == "tool" else {"check": "tools.py:look"}
    assert "opens a connection" in search_finding(project, **env)
    assert (project.folder / "tools.py.log").read_text() == "x"


def test_it_is_off_for_a_slow_tool_a_server_a_judge_and_a_world_with_side_effects(project):
    project.write("tools.py", 'import time\ndef look(word: str):\n    """Look."""\n    time.sleep(0.3)')
    project.write("lock.py", LOCK)
    url = f"http://127.0.0.1:{free_port()}"
    world = {"type": "class", "ref": "lock.py:Lock", "side_effects": True}
    for env, why in [
        ({"tools": [{"type": "function", "ref": "tools.py:look", "side_effects": False}]}, "a try takes"),
        ({"tools": [{"type": "http", "name": "get", "description": "Get.", "url": url}]}, "may call a server: get"),
        ({"check": {"type": "judge", "url": url, "model": "m", "rubric": "Right?"}}, "`judge`, may call a server"),
        ({"tools": [], "world": world}, "its world has side effects"),
    ]:
        assert why in search_finding(project, **env)


TRIP = '''
def trip(origin: str = "", goal: str = "", day: str = "", seats: int = 1, name: str = "", line: str = ""):
    """Book a trip."""
'''


@pytest.mark.parametrize("failed", [[], [("trip", {"origin": "new york", "goal": "san juan", "seats": 14})]])
def test_it_finds_four_copied_arguments_that_no_example_has_together(project, failed):
    project.write("tools.py", TRIP)

    def asks(prompt, **arguments):
        return {"prompt": prompt, "calls": [{"name": "trip", "arguments": arguments}]}

    examples = [
        asks("please go from oslo to bergen", origin="oslo", goal="bergen"),
        asks("book 2 seats on friday", seats=2, day="friday"),
        asks("please book for ann lee with rail one", name="ann lee", line="rail one"),
    ]
    right = {"day": "next monday", "seats": 14, "goal": "san juan", "origin": "new york"}
    task = asks("on next monday please book 14 seats to san juan from new york", **right)
    tasks = project.tasks([task, task | {"prompt": "B"}], "calls.jsonl") | {"calls": "calls"}
    rewards = {"outcome": [{"type": "call_match", "partial": False}]}
    found, _ = search(project, task, failed, 3000, tools=["tools.py"], tasks=tasks, examples=examples, rewards=rewards)
    assert found == [("trip", right)]


def test_the_tagger_gives_every_tagging_of_a_short_text_once_and_the_cheapest_first():
    context = Context([{"role": "user", "content": "from oslo\nto rome"}])
    tagger = Tagger({})
    both = Schema.of({"function": {"parameters": {"properties": {"a": {}, "b": {}}}}})
    oslo, rome = (context.sources(each)[1][0] for each in ("oslo", "rome"))
    for _ in range(5):
        tagger.learn("trip", both, [Tag("b", oslo), Tag("a", rome)], context)
    costs, taggings = zip(*tagger.ranked("trip", both, context), strict=True)
    apart = [(a, b) for a in context.spans for b in context.spans if a.end <= b.start or b.end <= a.start]
    assert len(set(taggings)) == len(taggings) == 1 + 2 * len(context.spans) + len(apart)
    assert list(costs) == sorted(costs) and taggings[0] == (Tag("b", oslo), Tag("a", rome))


def test_required_arguments_and_late_numbers_are_proposed_among_hundreds_of_others():
    properties = {f"note{n}": {"type": "string"} for n in range(300)} | {name: {"type": "integer"} for name in "abcde"}
    tool = {"function": {"name": "f", "parameters": {"properties": properties, "required": [*"abcde"]}}}
    said = [{"role": "user", "content": "use 1 2 3 4 5"}]
    call = ToolCall("f", dict(zip("abcde", range(1, 6), strict=True)))
    evidence = Evidence()
    evidence.learn(Episode(Task(0, said), opening=said, turns=[Turn("", calls=[call])]), [tool])
    context = Context([{"role": "user", "content": "well " * 40 + "use 11 12 13 14 15"}])
    made_up = itertools.islice(Editor([tool], evidence, context, []).turns([]), 300)
    assert dict(zip("abcde", range(11, 16), strict=True)) in [call.arguments for _, (call,) in made_up]


PICK = """
from typing import Literal

def pick(team: str, only: Literal["most", "least"] | None = None):
    "Scores."
    scores = {"red": [1, 9], "blue": [5]}[team]
    return ",".join(map(str, [{"most": max, "least": min}[only](scores)] if only else scores))
"""


@pytest.mark.parametrize(
    ("prompt", "answer", "right"),
    [
        ("highest of red", "9", {"team": "red", "only": "most"}),
        ("lowest of red", "1", {"team": "red", "only": "least"}),
        ("highest of blue", "5", {"team": "blue"}),
    ],
)
def test_a_choice_is_kept_only_where_it_makes_a_difference_however_usual_it_is(project, prompt, answer, right):
    project.write("tools.py", PICK)
    call = {"name": "pick", "arguments": {"team": "red", "only": "most"}}
    examples = [{"prompt": "the highest of red", "calls": [call], "answer": "9"}]
    tools = [{"type": "function", "ref": "tools.py:pick", "side_effects": False}]
    found, _ = search(project, {"prompt": prompt, "answer": answer}, [], tools=tools, examples=examples)
    assert found == [("pick", right)]


def test_the_words_of_a_request_rank_the_choices():
    tool = {"function": {"name": "f", "parameters": {"properties": {"only": {"enum": ["most", "least"]}}}}}
    evidence = Evidence()
    for word, choice in [("highest", "most"), ("lowest", "least")] * 3:
        said = [{"role": "user", "content": f"the {word} one"}]
        evidence.learn(Episode(Task(0, said), "", said, [Turn("", calls=[ToolCall("f", {"only": choice})])]), [tool])
    for word, choice in [("highest", "most"), ("lowest", "least")]:
        context = Context([{"role": "user", "content": f"which is {word}?"}])
        assert evidence.values("f.only", Schema.of(tool).members["only"], context)[choice] > 0.7
