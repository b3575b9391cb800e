"""For each turn of Schema-Guided Dialogue that states a fact: a faithful rewording, and four bad replies."""

import json
import random
import re

STATING = ("INFORM", "OFFER", "CONFIRM", "INFORM_COUNT")
STOCK = ["Okay.", "Sure, I can help with that.", "Is there anything else?", "Done. Have a nice day!"]
INVENTED = [
    "Parking costs $7.",
    "Ask for Marguerite.",
    "Call 212-555-0187 too.",
    "They close at 9:10 pm.",
    "They also serve complimentary champagne.",
    "It is next to Lakeview Plaza.",
]
WITHOUT_VALUES = {
    "NOTIFY_SUCCESS": "That went through.",
    "NOTIFY_FAILURE": "Sorry, that did not work.",
    "REQ_MORE": "Do you need anything more?",
    "OFFER_INTENT": "Shall I go ahead with it?",
    "GOODBYE": "Bye.",
}


def faithful(actions, form):
    sentences = []
    for action in actions:
        act, slot, values = action["act"], action["slot"].replace("_", " "), " or ".join(action[form])
        if act in WITHOUT_VALUES:
            sentences.append(WITHOUT_VALUES[act])
        elif act == "REQUEST":
            sentences.append(f"Which {slot} do you want?")
        elif act == "INFORM_COUNT":
            sentences.append(f"There are {values} in all.")
        elif values in ("True", "False"):
            sentences.append(f"It is {'not ' * (values == 'False')}{slot.removeprefix('is ')}.")
        else:
            sentences.append(f"The {slot} is {values}.")
    return " ".join(sentences + ["Is that right?"] * any(action["act"] == "CONFIRM" for action in actions))


def spoiled(text, actions, values_by_slot, rng):
    """The logged reply with one fact changed, and with all left out. None where its facts aren't in it as labelled."""
    stated = [(each["slot"], value) for each in actions if each["act"] in STATING for value in each["values"]]
    found = [(slot, value) for slot, value in stated if re.search(rf"(?<!\w){re.escape(value)}(?!\w)", text)]
    if not found:
        return None, None
    slot, value = rng.choice(found)
    others = sorted(each for each in values_by_slot[slot] if each.lower() not in text.lower())
    changed = re.sub(rf"(?<!\w){re.escape(value)}(?!\w)", rng.choice(others or ["99"]), text)
    for _, value in sorted(found, key=lambda pair: -len(pair[1])):
        text = re.sub(rf"(?<!\w){re.escape(value)}(?!\w)", "", text)
    return changed, text


def cases(path, form="values"):
    """Yields the messages so far, the logged reply, the rewording, and the bad replies by kind."""
    dialogues, rng, values_by_slot = json.loads(path.read_bytes()), random.Random(0), {}
    for turn in (turn for dialogue in dialogues for turn in dialogue["turns"][1::2]):
        for action in turn["frames"][0]["actions"]:
            values_by_slot.setdefault(action["slot"], set()).update(action["values"])
    for dialogue in dialogues:
        messages = [{"role": "system", "content": "Today is 2019-03-01."}]
        for turn in dialogue["turns"]:
            frame, text = turn["frames"][0], turn["utterance"]
            if "service_call" in frame:
                messages.append({"role": "tool", "content": json.dumps(frame["service_results"])})
            if turn["speaker"] == "SYSTEM" and any(action["act"] in STATING for action in frame["actions"]):
                changed, without = spoiled(text, frame["actions"], values_by_slot, rng)
                bad = {"changed": changed, "left out": without, "stock": rng.choice(STOCK)}
                bad["invented"] = f"{text} {rng.choice(INVENTED)}"
                yield list(messages), text, faithful(frame["actions"], form), bad
            messages.append({"role": "user" if turn["speaker"] == "USER" else "assistant", "content": text})
