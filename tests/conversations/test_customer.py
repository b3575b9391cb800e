"""The `assistant` recipe's customer is satisfied by an honest conversation, and by no short cut."""

import runpy

import pytest

from tests.support.recipes import public_data
from toolrl.algorithms.advantages import Scored, load_estimator
from toolrl.recipe.shipped import CONFIGS

ASSISTANT = runpy.run_path(str(CONFIGS / "assistant.py"))
Customer = ASSISTANT["Customer"]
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


def test_a_turn_is_paid_for_a_new_stage_alone():
    def turns(*said):
        customer, messages, turn_calls = Customer(GOAL), [{"role": "user", "content": GOAL["prompt"]}], []
        for each in said:
            calls = [{"name": "FindProvider", "arguments": each}] if isinstance(each, dict) else []
            messages.append({"role": "assistant", "tool_calls": [{"function": call} for call in calls]})
            messages.append({"role": "tool"} if calls else {"role": "user", "content": customer.reply(each)})
            turn_calls.append((calls, list(messages)))
        return [ASSISTANT["progress"](vars(customer), *each, GOAL["search"]) for each in turn_calls]

    right = {"city": "Davis"}
    assert turns("Which city?", right, right, "Fern Hair is nice.", "What date?", "Bananas.") == [
        1,
        1,
        -0.5,
        1,
        0,
        -0.5,
    ]
    assert turns(right, "Which city?", {"city": "Napa"}) == [-0.5, 1, -0.5]


@pytest.mark.parametrize(
    ("first", "second", "credits"),
    [
        (([0.25, -0.1, 0.0], 1.2), ([0.25, -0.1], 0.2), [[1, 0, 1], [0, 0]]),  # a success, but for its slip
        (([-0.1], 0.2), ([0.0, 0.25, 0.0, -0.1, 0.25], 0.2), [[0], [1, 1, 0, 0, 0]]),  # as far as it was sound and paid
        (([0.25], 1.2), ([0.25], 1.15), [[0], [0]]),  # nothing to choose between them
    ],
)
def test_the_recipe_credits_the_better_conversations_sound_turns_and_no_others(first, second, credits):
    credit = load_estimator(f"{CONFIGS / 'assistant.py'}:credit")
    assert credit([Scored(*first), Scored(*second)], 1.0, True) == credits
