"""Schema-Guided Dialogue as OpenAI-style logs, and its salon dialogues as goals for a user in Python.

To write logs: python convert_sgd.py FOLDER SERVICE SPLIT... > logs.jsonl
"""

import itertools
import json
import random
import string
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Row = dict[str, Any]
SYSTEM = "Today is Friday, 2019-03-01."
_SALON_FILES = {"train": (29, 30, 33, 36), "test": (6,)}  # of the data set's own layout
_SALONS_SHOWN = 3
_SLOTS = {"city": "city", "stylist_name": "salon", "appointment_date": "date", "appointment_time": "time"}
_QUESTIONS = ("phone_number", "street_address", "average_rating")
_CHANGES_ITS_MIND = 0.3


def _read(folder: str, service: str, split: str) -> tuple[Row, list[Row]]:
    """A service's schema and dialogues. `folder` holds `SERVICE/SPLIT.json`, or is the data set's root or its URL."""
    from toolrl import local_copy

    if Path(folder, service).is_dir():
        files = [f"{service}/schema.json", f"{service}/{split}.json"]
    else:
        numbers = _SALON_FILES[split] if "://" in folder and service == "Services_1" else ()
        files = [f"{split}/schema.json", *(f"{split}/dialogues_{n:03}.json" for n in numbers)]
        files += [f"{split}/{path.name}" for path in sorted(Path(folder, split).glob("dialogues_*.json"))]
    schemas, *parts = (json.loads(local_copy(f"{folder}/{name}").read_bytes()) for name in files)
    schema = next(each for each in schemas if each["service_name"] == service)
    return schema, [dialogue for part in parts for dialogue in part if dialogue["services"] == [service]]


def _tool(intent: Row, slots: dict[str, Row]) -> Row:
    properties = {}
    for name in (*intent["required_slots"], *intent["optional_slots"]):
        properties[name] = {"type": "string", "description": slots[name]["description"]}
        if slots[name]["is_categorical"]:
            properties[name]["enum"] = slots[name]["possible_values"]
    parameters = {"type": "object", "properties": properties, "required": intent["required_slots"]}
    function = {"name": intent["name"], "description": intent["description"], "parameters": parameters}
    return {"type": "function", "function": function}


def _brief(results: list[Row], dialogue: Row) -> Row:
    """As `assistant.py:FindProvider` answers, with any further salons that this dialogue comes to."""
    said = " ".join(turn["utterance"] for turn in dialogue["turns"])
    last = max((n for n, salon in enumerate(results, 1) if salon["stylist_name"] in said), default=0)
    shown = results[: max(last, _SALONS_SHOWN)]
    keys = "stylist_name", *_QUESTIONS, "is_unisex"
    return {"count": len(results), "salons": [{key: salon[key] for key in keys} for salon in shown]}


def _messages(dialogue: Row, is_brief: bool) -> Iterator[Row]:
    yield {"role": "system", "content": SYSTEM}
    for number, turn in enumerate(dialogue["turns"]):
        (frame,) = turn["frames"]
        if call := frame.get("service_call"):
            function = {"name": call["method"], "arguments": json.dumps(call["parameters"])}
            results = frame["service_results"]
            shown = _brief(results, dialogue) if is_brief and call["method"] == "FindProvider" else results
            calls = [{"id": f"call_{number}", "type": "function", "function": function}]
            yield {"role": "assistant", "content": None, "tool_calls": calls}
            yield {"role": "tool", "tool_call_id": f"call_{number}", "content": json.dumps(shown)}
        yield {"role": "user" if turn["speaker"] == "USER" else "assistant", "content": turn["utterance"]}


def logs(
    count: int, seed: int, folder: str, split: str, service: str = "Services_1", brief: bool = False
) -> Iterator[Row]:
    """With `brief`, a search for salons shows only its first few."""
    schema, dialogues = _read(folder, service, split)
    slots = {slot["name"]: slot for slot in schema["slots"]}
    tools = [_tool(intent, slots) for intent in schema["intents"]]
    for dialogue in dialogues:
        yield {"id": dialogue["dialogue_id"], "messages": list(_messages(dialogue, brief)), "tools": tools}


def _informed(turn: Row) -> dict[str, tuple[str, str]]:
    """The values that a user's turn gives: as they were said, and as a call needs them."""
    actions = [each for each in turn["frames"][0]["actions"] if each["act"] == "INFORM" and each["slot"] in _SLOTS]
    return {_SLOTS[each["slot"]]: (each["values"][0], each["canonical_values"][0]) for each in actions}


def _template(turn: Row, particulars: set[str]) -> str | None:
    """Its words, with `<date>` and the like for its values. None if they would not fit another goal."""
    text = turn["utterance"]
    for slot, (said, _) in _informed(turn).items():
        if text.count(said) != 1:
            return None
        text = text.replace(said, f"<{slot}>")
    return None if any(each in text.lower() for each in particulars) else text


def _particulars(dialogue: Row) -> set[str]:
    """Words that belong to this dialogue's goal, and that the labels sometimes miss."""
    frames = [frame for turn in dialogue["turns"] for frame in turn["frames"]]
    salons = [salon["stylist_name"] for frame in frames for salon in frame.get("service_results", ())]
    values = [
        value
        for frame in frames
        for action in frame["actions"]
        if action["slot"] in _SLOTS
        for value in action["values"]
    ]
    return {" ".join(text.lower().split()[:2]) for text in (*salons, *values)} | {"unisex", *string.digits}


def _move(turn: Row) -> str:
    """What a user's turn does, such as `NEGATE date time`."""
    parts = set()
    for action in turn["frames"][0]["actions"]:
        if action["act"] in ("INFORM", "REQUEST"):
            parts.add(_SLOTS.get(action["slot"], action["slot"]) + "?" * (action["act"] == "REQUEST"))
        else:
            parts.add(action["values"][0] if action["act"] == "INFORM_INTENT" else action["act"])
    return " ".join(sorted(parts))


class _People:
    """How the people of one split word each move, and the dates and times that they ask for."""

    _MOVES = ("AFFIRM", "REQUEST_ALTS", "BookAppointment SELECT", "city", "salon", "date", "time")
    _MOVES += ("date time", "date salon time", "NEGATE date", "NEGATE time", "NEGATE date time")
    _MOVES += tuple(f"{slot}?" for slot in _QUESTIONS)

    def __init__(self, dialogues: list[Row]) -> None:
        self.wordings: dict[str, list[str]] = defaultdict(list)
        self.values: dict[str, list[tuple[str, str]]] = defaultdict(list)
        for dialogue in dialogues:
            particulars = _particulars(dialogue)
            for turn in dialogue["turns"][2::2]:
                if (template := _template(turn, particulars)) and _move(turn) in self._MOVES:
                    self.wordings[_move(turn)].append(template)
                for slot, value in _informed(turn).items():
                    self.values[slot].append(value)

    def goal(self, dialogue: Row, rng: random.Random, keeps_its_values: bool) -> Row:
        turns = dialogue["turns"]
        calls = [frame for turn in turns for frame in turn["frames"] if "service_call" in frame]
        wants: dict[str, tuple[str, str]] = {}
        for turn in turns[::2]:
            wants = _informed(turn) | wants
        books = any(frame["service_call"]["method"] == "BookAppointment" for frame in calls)
        for slot in ("date", "time") if books else ():
            # The opening stays as it is, since tasks are held out by their first message.
            if slot not in wants or not (keeps_its_values or slot in _informed(turns[0])):
                wants[slot] = rng.choice(self.values[slot])
        first = calls[0]
        asked = first["service_call"]["parameters"]
        search = None
        if first["service_call"]["method"] == "FindProvider":
            said = wants["city"][0] if wants.get("city", ("", ""))[1] == asked["city"] else asked["city"]
            wants = {slot: value for slot, value in wants.items() if slot != "salon"} | {"city": (said, asked["city"])}
            search = {"city": asked["city"]} | ({"is_unisex": "True"} if "is_unisex" in _move(turns[0]) else {})
        else:
            wants.setdefault("salon", (asked["stylist_name"],) * 2)
        moves = " ".join(map(_move, turns[::2]))
        changed = rng.choice(["date", "time"])
        return {
            "prompt": turns[0]["utterance"],
            "id": dialogue["dialogue_id"],
            "wants": wants,
            "search": search,
            "salons": first["service_results"],
            "books": books,
            "wants_another": bool(search) and "REQUEST_ALTS" in moves and len(first["service_results"]) > 1,
            "questions": [slot for slot in _QUESTIONS if search and f"{slot}?" in moves][:1],
            "change": {changed: rng.choice(self.values[changed])} if rng.random() < _CHANGES_ITS_MIND else {},
            "wordings": {move: rng.choice(each) for move, each in sorted(self.wordings.items())},
        }


def goals(count: int, seed: int, folder: str, split: str) -> Iterator[Row]:
    """One for each dialogue. Beyond those, the dialogues come again with other dates and times."""
    dialogues = _read(folder, "Services_1", split)[1]
    people = _People(dialogues)
    for lap in itertools.count():
        for dialogue in dialogues:
            yield people.goal(dialogue, random.Random(f"{seed} {lap} {dialogue['dialogue_id']}"), lap == 0)


if __name__ == "__main__":
    for name in sys.argv[3:]:
        for row in logs(0, 0, sys.argv[1], name, sys.argv[2]):
            print(json.dumps(row))
