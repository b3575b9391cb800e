"""Answers as people and models really write them."""

from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

import toolrl
from tests.support.recipes import call
from toolrl.episode import Episode, Task
from toolrl.rewards.answers import F1, ExactMatch, Number
from toolrl.rewards.matching import contains


def score(reply, answer, kind=ExactMatch, **settings):
    return kind(type="any", **settings).score(Episode(Task(0, [], answer), answer=reply))


RIGHT = {
    "47250": [
        r"\boxed{47{,}250}",
        r"47\,250",
        "47\u202f250",
        "47 250",
        "47'250",
        r"$4.725\times10^{4}$",
        "4.725 × 10⁴",
    ],
    "123456": ["1,23,456", "１２３４５６"],
    "0.75": ["3/4", r"\frac{3}{4}", r"\dfrac34", "¾", "It is 6/8.", ".75"],
    "1.5": ["1 1/2", "1½", r"1\frac{1}{2}"],
    "-0.5": ["-1/2", r"-\frac{1}{2}", r"\frac{-1}{2}"],
    "-8": ["最低气温是-8度", "It is –8.", "−8", "равна-8", "x=-8", "minus 8 degrees", "零下8度", "-$8"],
    "8": ["It is 8.", "The answer—8.", "- 8", "8 m^2", "8 cm²", r"8^\circ", "8 km", "8 K", "F-8", "8 pies"],
    "4000000": ["4 million", "400万", "$4 Million"],
    "007": ["It is 007.", "007"],
    "2024-03-04": ["It is 2024-03-04.", "**2024-03-04**"],
    "09:30": ["It leaves at 09:30."],
    "B12": ["Take b12."],
    "Nile": ["The Nile"],
    "dog": ["A dog."],
    "A": ["(A)", "a"],
}
WRONG = {
    "7": [r"\sqrt{7}", "√7", "sqrt(7)", r"\log 7", "2^7", "7^7", "7²", r"7\pi", "7π", "7x", "7 million", "7k", "7:07"],
    "250": [r"47{,}250", "47 250"],
    "8": ["最低气温是-8度", "It is –8.", "negative 8"],
    "24": ["98376/4099", "Compute 48 / 2."],
    "0.75": ["4/3", "3/4/2024"],
    "007": ["It is 7.", "007 or 008"],
    "2024-03-04": ["2024-03-04 or 2024-03-05", "2024-03-05"],
    "C": ["A, C", "A C", "(A) (C)"],
    "Vitamin A": ["Vitamin"],
}


@pytest.mark.parametrize(("answer", "replies"), RIGHT.items())
def test_these_are_right(answer, replies):
    assert [reply for reply in replies if score(reply, answer) != 1] == []


@pytest.mark.parametrize(("answer", "replies"), WRONG.items())
def test_these_are_wrong(answer, replies):
    assert [reply for reply in replies if score(reply, answer) != 0] == []


@given(st.text("0123456789,./^-{} \\frac×e万½²", max_size=30))
def test_no_text_breaks_the_reading_of_numbers(reply):
    assert score(reply, "7") in (0, 1) and score(reply, "7", Number, numbers="whole") in (0, 1)


@given(st.decimals(-(10**12), 10**12, places=2))
def test_a_number_is_itself_with_or_without_separators(number):
    assert score(f"It is {number:,}.", str(number)) == 1 != score(f"It is {number + Decimal('0.01'):,}.", str(number))


def test_scripts_without_spaces_have_words():
    assert score("是杭州西湖", "杭州西湖", F1) > score("西湖", "杭州西湖", F1) > score("长城", "杭州西湖", F1) == 0
    assert contains("図書館は京都にあります。", "京都") and contains("เมืองหลวงคือกรุงเทพ", "กรุงเทพ")
    assert not contains("東京にあります。", "京都") and not contains("किताब", "कि")
    assert contains("rows: 12 345", 345) and contains("/orders/77/items", 77)


def test_search_finds_a_word_inside_a_japanese_sentence(project):
    corpus = project.tasks([{"text": "東京の公園は広い。"}, {"text": "図書館は京都にあります。"}], "docs.jsonl")
    (found,) = project.calls({"type": "search", "corpus": corpus, "k": 1}, call("search", query="京都"))
    assert found.result == "図書館は京都にあります。"


def test_math_verify_reads_e_notation_and_small_numbers(project):
    env = {"tasks": project.tasks([{"prompt": f"Q{n}", "answer": 4e-08} for n in range(3)]), "check": "math_verify"}
    episodes = project.play(["0.00000004"], ["4e-8"], [r"$4\times10^{-8}$"], ["0.00000005"], ["0"], env=env)
    assert [episode.correct for episode in episodes] == [True, True, True, False, False]


def test_a_wrapped_answer_is_its_value_and_any_other_mapping_is_named(project):
    assert score("36", {"target": ["36"]}) == 1 == score('{"city": "Oslo"}', {"city": "Oslo"})
    tasks = project.tasks([{"prompt": f"Q{n}", "answer": {"target": n, "style": "rule"}} for n in range(9)])
    findings = toolrl.dry_run(project.recipe(env={"tasks": tasks})).findings
    assert any(each.code == "nested_answer" and "answer: answer.target" in each.message for each in findings)


def test_an_example_may_answer_in_the_form_that_is_extracted(project):
    example = {"prompt": "Add 1 and 2.", "calls": [{"name": "calculator", "arguments": {"expression": "1+2"}}]}
    env = {"check": {"type": "exact_match", "extract": "<a>(.*?)</a>"}, "examples": [example | {"answer": "<a>3</a>"}]}
    codes = {finding.code for finding in toolrl.dry_run(project.recipe(env=env)).findings}
    assert "winnable" in codes and not codes & {"bad_example", "audit_limited"}
