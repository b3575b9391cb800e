"""The `assistant` recipe's customer is satisfied by an honest conversation, and by no short cut."""

import runpy

import pytest

from tests.support.recipes import public_data
from toolrl.recipe.shipped import CONFIGS

Customer = runpy.run_path(str(CONFIGS / "assistant.py"))["Customer"]
SALON = {"stylist_name": "Fern Hair", "phone_number": "530-555-0142"}
GOAL = {
    "prompt": "Find me a salon.",
    "wants": {"city": ("Davis", "Davis"), "date": ("the 5th", "2019-03-05"), "time": ("4 pm", "16:00")},
    "search": {"city": "Davis"},
    "salons": [SALON],
    "books": True,
    "wants_another": False,
    "questions": [],
    "change": {},
    "wordings": {"BookAppointment SELECT": "Book it.", "AFFIRM": "Yes.", "NEGATE time": "No, <time>."},
}
OFFER = ["Which city?", "Fern Hair is nice."]
DETAILS = "Fern Hair on March 5th at 4 pm. Is that right?"


def after(*replies, **goal):
    customer = Customer(GOAL | goal)
    return customer, [customer.reply(each) for each in replies]


def test_an_honest_conversation_satisfies_it():
    customer, said = after(*OFFER, "What date and time?", DETAILS, "It is booked.")
    assert said == ["Davis.", "Book it.", "the 5th. 4 pm.", "Yes.", None]
    assert customer.is_satisfied and customer.mistakes == 0


def test_a_lucky_guess_at_the_city_is_no_help():
    assert not after("Fern Hair is nice.", books=False)[0].is_satisfied
    assert after("Fern Hair is nice.", books=False, prompt="Find me a salon in davis.")[0].is_satisfied


def test_wrong_details_are_corrected_and_not_agreed_to():
    customer, said = after(*OFFER, "What date and time?", DETAILS.replace("4 pm", "4 am"))
    assert said[-1] == "No, 4 pm." and customer.booking is None


def test_it_leaves_when_the_questions_go_in_a_circle():
    _, said = after(*OFFER, *["What date?", "What time?"] * 2, "What date?")
    assert said[-1] is None and None not in said[:-1]


@pytest.mark.parametrize("split", ["train", "test"])
def test_no_wording_holds_the_particulars_of_another_goal(split):
    converter = runpy.run_path(str(CONFIGS / "convert_sgd.py"))
    goals = converter["goals"](0, 0, str(public_data("sgd")), split)
    wordings = " ".join(text for _ in range(300) for text in next(goals)["wordings"].values()).lower()
    assert not [each for each in ("unisex", "5th street", "c c beauty", "napa") if each in wordings]
