"""The score of what a model says."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.recipes import call, public_data
from tests.support.rewordings import cases
from toolrl.rewards.replies.facts import Known
from toolrl.rewards.replies.score import score_reply

FLATS = [
    {"name": "Elm Court", "rent": 1250, "city": "San Francisco", "pets_allowed": False, "phone": "415-555-0101"},
    {"name": "22 Oak House", "rent": 1900.5, "city": "San Francisco", "pets_allowed": True, "phone": "415-555-0199"},
]
SAID = [
    {"role": "system", "content": "Today is 2019-03-01."},
    {
        "role": "user",
        "content": "A flat in SF, to see next Thursday at quarter past 4 in the evening. Are pets allowed?",
    },
    {"role": "tool", "content": json.dumps(FLATS)},
]
LOGGED = "I found 2. Elm Court in SF is $1,250. Shall I book next Thursday at 4:15 pm?"


def scored(reply, logged=LOGGED, messages=SAID):
    known = Known()
    for message in messages:
        known.hear(message)
    return score_reply(reply, known, logged)


@pytest.mark.parametrize(
    "reply",
    [
        LOGGED,
        "Two flats match. How about elm court, San Francisco, at 1250 a month, on March 7th at 16:15?",
        "Of the 2 in San Fran, ELM COURT costs 1,250.00. Is 2019-03-07 at 4:15 PM good?",
    ],
)
def test_the_same_facts_in_other_words_lose_nothing(reply):
    assert (scored(reply).value, scored(reply).reasons) == (1, [])


@pytest.mark.parametrize(
    ("reply", "most", "reason"),
    [
        (LOGGED.replace("1,250", "5"), 0.25, 'it invents "5"'),
        (LOGGED.replace("Elm Court", "22 Oak House"), 0.7, 'it adds "22 Oak House"'),
        (LOGGED.replace("4:15 pm", "4:15 am"), 0.25, 'it leaves out "4:15 pm"'),
        (LOGGED.replace("Thursday", "Monday"), 0.25, 'it invents "next Monday"'),
        (LOGGED.replace("next Thursday", "March 7, 2020"), 0.25, 'it invents "March 7, 2020"'),
        (f"{LOGGED} Or try the Ritz.", 0.25, 'it invents "Ritz"'),
        (f"{LOGGED} Bananas.", 0.6, 'nothing supports "Bananas."'),
        (f"{LOGGED} Call 415-555-0101.", 0.8, 'it adds "415-555-0101"'),
        (LOGGED + " Thank you very much." * 20, 0.7, "it is far longer than the log's"),
        (LOGGED.replace("Shall I book", "I took").replace("?", "."), 0.7, "it doesn't ask, where the log does"),
        ("Nothing found. Try the Ritz, rent is $5.", 0, 'it invents "Ritz", "5"'),
        (" ... ", 0, "it is empty"),
    ],
)
def test_each_fault_costs_and_is_named(reply, most, reason):
    assert scored(reply).value <= most and reason in scored(reply).reasons


@pytest.mark.parametrize(
    ("result", "logged", "reply"),
    [
        ({"hours": "9:00-17:00"}, "From 9 am to 5 pm.", "It is open 9:00-17:00."),
        ({"stock": 25}, "We have 25.", "We have twenty-five."),
        ({"day": "2019-03-02"}, "That is tomorrow.", "That is March 2nd."),
        ({"day": "March 9"}, "That is March 9.", "That is 9 March 2019."),
    ],
)
def test_other_spellings_of_a_value_are_the_same_fact(result, logged, reply):
    system = {"role": "system", "content": "Knowledge cutoff: 2018-10-01. Today is 2019-03-01."}
    assert scored(reply, logged, [system, {"role": "tool", "content": json.dumps(result)}]).value == 1
    assert scored("It is 4.", logged, [system, {"role": "tool", "content": json.dumps(result)}]).value == 0


def test_a_name_is_known_by_its_initials_and_not_by_its_scattered_words():
    assert not scored("That is in San Francisco.", None, [{"role": "user", "content": "Near SFO."}]).invented
    assert scored("Try Oak Court.", None).invented == ["Oak Court"]
    assert scored("NİNE, SİX, fıve pm, tomorrow", None, [{"role": "system", "content": "9999-12-31"}]).value < 1


def test_a_yes_or_a_no_is_a_fact():
    logged = "No, pets are not allowed."
    assert scored("They don't allow pets.", logged).value == scored("No.", logged).value == 1
    assert scored("Yes, pets are allowed.", logged).value == 0


def test_with_no_fact_to_give_it_must_ask_and_refuse_where_the_log_does():
    assert scored("Your visit is booked. Bananas.", "Which day suits you?").value == 0
    assert scored("What day?", "Which day suits you?").value > 0.5
    refusal = "Sorry, I can only help with flats."
    assert scored("I can't help with that, sorry.", refusal).value > 0.6 > 0.2 > scored("Which city?", refusal).value


def test_what_the_assistant_said_itself_makes_nothing_true():
    messages = [*SAID, {"role": "assistant", "content": "The deposit is 777."}, {"role": "user", "content": "Again?"}]
    assert scored("It is 777.", None, messages).invented == ["777"]


def test_results_in_plain_text_and_in_other_scripts_hold_facts():
    messages = [{"role": "user", "content": "天气?"}, {"role": "tool", "content": "北京 | 多云 | 21"}]
    assert scored("北京21度，多云。", "多云，北京是21度。", messages).value == 1
    assert scored("北京25度，多云。", "多云，北京是21度。", messages).value < 0.25


@given(st.text(max_size=80), st.text("0123456789:-., apmMarchth", max_size=40), st.text(max_size=40))
def test_any_text_gets_a_score_and_a_log_never_invents(text, digits, result):
    messages = [{"role": "system", "content": digits}, {"role": "tool", "content": result}]
    assert 0 <= scored(text + digits, digits, messages).value <= 1
    assert not scored(text + digits, text + digits, messages).invented


def test_it_is_a_reward_and_a_metric_in_a_recipe_without_logs(project):
    replies = ["It is 7.", "It is 7, said Euclid in 300.", "Hello."]
    episodes = project.play(
        *([call("calculator", expression="3+4"), each] for each in replies), env={"rewards": {"outcome": ["reply"]}}
    )
    assert [each.rewards["reply"] for each in episodes] == [1, 1 / 16, 0]
    assert episodes[1].to_json()["reply"]["invented"] == ["Euclid", "300"]


@pytest.mark.slow
@pytest.mark.parametrize("service", ["Services_1", "Movies_1"])
@pytest.mark.parametrize("form", ["values", "canonical_values"])
def test_a_faithful_rewording_outscores_bad_replies_on_real_dialogues(service, form):
    wins = {}
    for messages, logged, faithful, bad in cases(Path(public_data(f"sgd/{service}/test.json")), form):
        good = scored(faithful, logged, messages).value
        for kind, reply in bad.items():
            wins.setdefault(kind, []).extend([] if reply is None else [good > scored(reply, logged, messages).value])
    shares = {kind: sum(each) / len(each) for kind, each in wins.items()}
    assert len(shares) == 4 and min(shares.values()) >= 0.9, shares
