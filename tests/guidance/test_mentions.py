"""What ranks search's first guesses: listed names, their mentions in a request, and the words before a value."""

import itertools

import pytest

from toolrl.episode import Episode, Task, ToolCall, Turn
from toolrl.guidance.evidence import Evidence
from toolrl.guidance.search.edits import Editor
from toolrl.guidance.spans import Context

PROPERTIES = {"show": {"type": "string"}, "where": {"type": "object", "additionalProperties": {"type": "string"}}}
TOOLS = [{"function": {"name": "find", "parameters": {"properties": PROPERTIES, "required": ["show", "where"]}}}]


def said(text):
    return [{"role": "user", "content": text}]


@pytest.mark.parametrize("mark", ["|", ",", ";"])
def test_the_items_of_a_list_are_known_however_long(mark):
    items = ["name", "price with tax (eur)", "in stock"]
    spans = Context(said("Fields: " + f" {mark} ".join(items))).spans
    assert [span.text for span in spans if span.is_item] == ["Fields: name", *items]


@pytest.mark.parametrize(
    ("key", "value", "gap"),
    [("lap", "40", -1), ("grid place", "6", 2), ("grid place", "40", -4), ("team", "6", None), ("lap", "7", None)],
)
def test_the_gap_between_a_name_and_a_value_is_counted_in_words(key, value, gap):
    assert Context(said("team | lap | grid place\nOver 40 laps, and a grid of 6?")).gap(key, value) == gap


def test_the_first_guess_pairs_a_long_name_with_its_value_and_the_sign_that_its_words_ask_for():
    evidence = Evidence()
    shown = [
        ("Fields: name; age; town\nWhich name has an age over 30?", "name", {"age": ">30"}),
        ("Fields: year; size; ship\nWhich ship has a size under 8?", "ship", {"size": "<8"}),
        ("Fields: rank; team; wins\nWhich team has a rank of 2?", "team", {"rank": "2"}),
    ]
    for text, show, where in shown * 3:
        turn = Turn("", calls=[ToolCall("find", {"show": show, "where": where})])
        evidence.learn(Episode(Task(0, said(text)), "", said(text), [turn]), TOOLS)
    fields = "Fields: code; net weight per box (kg); maker of the part; cost"
    for word, value in [("under", "<12"), ("over", ">12"), ("of", "12")]:
        context = Context(said(f"{fields}\nWhich maker of the part has a net weight per box {word} 12?"))
        ((_, (call,)),) = itertools.islice(Editor(TOOLS, evidence, context, []).turns([]), 1)
        assert call.arguments == {"show": "maker of the part", "where": {"net weight per box (kg)": value}}
