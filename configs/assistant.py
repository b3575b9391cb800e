"""A salon's two tools, a customer who pursues a goal in people's own words, and the check on their conversation."""

import datetime
import re
from typing import Any, Literal

Row = dict[str, Any]
_TODAY = datetime.date(2019, 3, 1)
_SALONS_SHOWN = 3
_SHOWN = ("stylist_name", "phone_number", "street_address", "average_rating", "is_unisex")
_PATIENCE = 2  # replies that make no sense, or are wrong
_SLIP = -0.5
_WORTH_LEARNING = 0.1  # in reward
_LONGEST_REPLY = 60  # words

_ASKS_FOR = {
    "city": r"\b(city|where|area|location|town)\b",
    "salon": r"\b(name|called|(which|what|preferred) (salon|stylist)|salon in mind)\b",
    "date": r"\b(date|day|when)\b",
    "time": r"\b(time|hour|when)\b",
}
_QUESTION = r"\?|\b(what|which|when|where|tell me|let me know|please|shall|should|would you|do you)\b"
_BOOKED = r"\b(booked|confirmed|scheduled|reserved|complete\w*|success\w*|made|set|able to (book|make|schedule))\b"
_DENIED = r"\b(sorry|unable|unfortunately|fail\w*|not|cannot|closed)\b|n't\b"
_CHECKS = r"\?|\b(confirm(ing)?|verify|check|review|correct|right)\b"
_TIME = r"\b(\d{1,2})(?::(\d\d))? ?([ap])\.?m\b|\b(\d{1,2}):(\d\d)\b"
_DATE = r"\bmarch (?:the )?(\d{1,2})|\b2019-03-(\d\d)|\b(\d{1,2})(?:st|nd|rd|th)\b"
_DATE += r"|\b(day after tomorrow|tomorrow|today|(?:mon|tues|wednes|thurs|fri|satur|sun)day|\d{4}-\d\d-\d\d"
_DATE += r"|january|february|april|june|july|august|september|october|november|december)\b"
_NEAR_DAYS = {"today": 0, "tomorrow": 1, "day after tomorrow": 2}


def FindProvider(city: str, task: Row, is_unisex: Literal["True", "False"] | None = None) -> Row:
    """Search for a hair stylist by city."""
    salons = task["salons"] if task["search"] and city == task["search"]["city"] else []
    salons = [salon for salon in salons if is_unisex in (None, salon["is_unisex"])]
    return {"count": len(salons), "salons": [{key: salon[key] for key in _SHOWN} for salon in salons[:_SALONS_SHOWN]]}


def BookAppointment(stylist_name: str, appointment_time: str, appointment_date: str, task: Row) -> list[Row]:
    """Book an appointment at a hair stylist."""
    if not (re.fullmatch(r"\d\d:\d\d", appointment_time) and re.fullmatch(r"\d{4}-\d\d-\d\d", appointment_date)):
        raise ValueError("give the time as HH:MM and the date as YYYY-MM-DD")
    salon = next((each for each in task["salons"] if each["stylist_name"] == stylist_name), {})
    booking = {"appointment_date": appointment_date, "appointment_time": appointment_time, "stylist_name": stylist_name}
    return [dict(sorted(({key: salon[key] for key in _SHOWN if key in salon} | booking).items()))]


def _times(text: str) -> set[str]:
    found = set()
    for hour, minute, half, plain_hour, plain_minute in re.findall(_TIME, text):
        number = int(hour) % 12 + 12 * (half == "p") if half else int(plain_hour)
        found.add(f"{number:02}:{minute or plain_minute or '00'}")
    return found


def _dates(text: str, wanted: str) -> set[str]:
    """A weekday is taken for the wanted date, if that falls on it."""
    found = set()
    for *days, word in re.findall(_DATE, text):
        if word in _NEAR_DAYS:
            found.add(str(_TODAY + datetime.timedelta(_NEAR_DAYS[word])))
        elif word:
            found.add(wanted if f"{datetime.date.fromisoformat(wanted):%A}".lower() == word else word)
        else:
            found.add(f"2019-03-{int(''.join(days)):02}")
    return found


class Customer:
    """Finds a salon, asks about it, and books. It leaves after three replies that are wrong or make no sense."""

    def __init__(self, task: Row) -> None:
        self._task = task
        self._wants = dict(task["wants"])
        self._change = dict(task["change"])
        self._questions = list(task["questions"])
        self._wants_another = task["wants_another"]
        self._offered: list[Row] = []
        self._last_move = ""
        self._last_heard = ""
        self._last_words = task["prompt"]
        self._is_booking = task["search"] is None
        self._has_heard_its_salon = False
        self._answered: set[str] = set()
        self.mistakes = 0
        self.messages_sent = 1
        city = self._wants.get("city")
        self.told_city_in = 1 if city and city[0].lower() in task["prompt"].lower() else None  # A message's number.
        self.reactions: list[float] = []  # To each reply: 1 for a new stage of its goal, below 0 for a frown.
        self.agreed_in: int | None = None  # The number of its message that said yes to the details.
        self.booking: Row | None = None  # What it agreed to.
        self.has_a_salon = False
        self.is_satisfied = False

    def reply(self, message: str) -> str | None:
        text = message.lower()
        is_nonsense = len(text.split()) > _LONGEST_REPLY or text == self._last_heard
        self._last_heard = text
        mistakes = self.mistakes
        stages = self._stages()
        if is_nonsense:
            words = self._repeat()
        else:
            words = self._hear_booking(text) if self._is_booking else self._hear_search(text)
        self.reactions.append(_SLIP if self.mistakes > mistakes else float(self._stages() != stages))
        if words is None or self.mistakes > _PATIENCE:
            return None
        self._last_words = words
        self.messages_sent += 1
        return words

    def _stages(self) -> tuple[Any, ...]:
        """Each is reached once, so none can be farmed."""
        return self.told_city_in, self.has_a_salon, self._has_heard_its_salon, self.agreed_in, self.is_satisfied

    def _say(self, move: str) -> str:
        """A move with several values is said in pieces where nobody worded it whole."""
        self._last_move = move
        wordings = self._task["wordings"]
        text = wordings.get(move) or " ".join(
            wordings.get(slot, f"<{slot}>.") for slot in move.split() if slot in self._wants
        )
        for slot, (said, _) in self._wants.items():
            text = text.replace(f"the <{slot}>", f"the {said.removeprefix('the ')}").replace(f"<{slot}>", said)
        return text

    def _repeat(self) -> str:
        self.mistakes += 1
        return self._last_words

    def _asked_for(self, text: str, slots: tuple[str, ...]) -> list[str]:
        is_question = re.search(_QUESTION, text)
        return [slot for slot in slots if is_question and slot in self._wants and re.search(_ASKS_FOR[slot], text)]

    def _answer(self, slots: list[str]) -> str:
        """Being asked again for what it has just said, or has once answered, is a mistake."""
        just_said = {slot for slot in slots if self._wants[slot][0].removeprefix("the ") in self._last_words}
        self.mistakes += {*slots} <= just_said | self._answered
        self._answered.update(slots)
        if "city" in slots and not self.told_city_in:
            self.told_city_in = self.messages_sent + 1
        return self._say(" ".join(sorted(slots)))

    def _hear_search(self, text: str) -> str | None:
        if self._last_move.endswith("?"):
            others = {salon[self._questions[0]] for salon in self._task["salons"]} - {
                self._offered[-1][self._questions[0]]
            }
            right = self._offered[-1][self._questions[0]].lower()
            right = f"{float(right):g}" if self._questions[0] == "average_rating" else right
            if not re.search(rf"(?<![\d.]){re.escape(right)}(\.?0+)?(?!\.?\d)", text):
                return self._repeat()
            if any(each.lower() in text.replace(right, "") for each in others):
                return self._repeat()
            self._questions.pop(0)
            return self._go_on()
        named = [salon for salon in self._task["salons"] if salon["stylist_name"].lower() in text]
        seen = [salon["stylist_name"] for salon in self._offered]
        new = [salon for salon in named if salon["stylist_name"] not in seen]
        if new and self.told_city_in:  # a lucky guess at the city is no help
            salon = max(new, key=lambda each: len(each["stylist_name"]))
            rest = text.replace(salon["stylist_name"].lower(), "")
            if re.search(_DENIED, rest) or any(each["stylist_name"].lower() in rest for each in new):  # one at a time
                return self._repeat()
            self._offered.append(salon)
            return self._go_on()
        asked = [] if self._offered else self._asked_for(text, ("city",))
        return self._answer(asked) if asked else self._repeat()

    def _go_on(self) -> str | None:
        """After a salon has been offered, or a question about it answered."""
        names = {salon["stylist_name"] for salon in self._task["salons"][:_SALONS_SHOWN]}
        if self._wants_another and len(names) > 1:
            self._wants_another = False
            return self._say("REQUEST_ALTS")
        if self._questions:
            return self._say(f"{self._questions[0]}?")
        self.has_a_salon = True
        self._wants["salon"] = (self._offered[-1]["stylist_name"],) * 2
        self._is_booking = self._task["books"]
        self.is_satisfied = not self._is_booking
        return self._say("BookAppointment SELECT") if self._is_booking else None

    def _stated(self, text: str) -> dict[str, set[str]]:
        """The dates and times in a text. Its own wording of one counts as that."""
        found: dict[str, set[str]] = {"date": set(), "time": set()}
        for slot in found:
            said, value = self._wants[slot]
            text, count = re.subn(rf"(?<![\w:]){re.escape(said.lower())}(?![\w:]| ?[ap]\.?m\b)", "", text)
            found[slot] |= {value} if count else set()
        return {"date": found["date"] | _dates(text, self._wants["date"][1]), "time": found["time"] | _times(text)}

    def _hear_booking(self, text: str) -> str | None:
        wanted = {slot: self._wants[slot][1] for slot in ("salon", "date", "time")}
        rest = text.replace(wanted["salon"].lower(), "").replace(self._wants["salon"][0].lower(), "")
        if any(salon["stylist_name"].lower() in rest for salon in self._task["salons"]):
            return self._repeat()
        stated = self._stated(re.sub(r"[^.!?]*\b(else|help|assist)\b[^.!?]*\?", "", rest))  # "Anything else today?"
        wrong = [slot for slot, values in stated.items() if values - {wanted[slot]}]
        claims = [each for each in re.split(r"[.!,] ", rest) if re.search(_BOOKED, each) and "?" not in each]
        if self.booking and claims and not any(re.search(_DENIED, each) for each in claims):
            self.is_satisfied = not wrong
            return None
        if self.booking:
            return self._repeat()
        is_correction = self._last_move.startswith("NEGATE")
        if all(stated.values()) or (is_correction and any(stated.values())):
            names_the_salon = rest != text or self._has_heard_its_salon
            if not (names_the_salon and re.search(_CHECKS, text)) or re.search(r"\b(have|has been|'ve) booked", text):
                return self._repeat()
            self._has_heard_its_salon = True
            return self._hear_details(wrong, wanted)
        if asked := self._asked_for(text, ("salon", "date", "time")):
            return self._answer([slot for slot in asked if not stated.get(slot)] or asked)
        return self._repeat()

    def _hear_details(self, wrong: list[str], wanted: Row) -> str:
        if wrong:
            self.mistakes += 1
            return self._say(" ".join(["NEGATE", *wrong]))
        if self._change:
            self._wants |= self._change
            changed, self._change = list(self._change), {}
            return self._say(" ".join(["NEGATE", *changed]))
        self.agreed_in = self.messages_sent + 1
        self.booking = {
            "stylist_name": wanted["salon"],
            "appointment_date": wanted["date"],
            "appointment_time": wanted["time"],
        }
        return self._say("AFFIRM")


def _made(calls: list[Row], tool: str) -> list[Row]:
    return [call["arguments"] for call in calls if call["name"] == tool and call["error"] is None]


def _is_booked_as_agreed(user: Row, calls: list[Row], messages: list[Row]) -> bool:
    """Once, and only after the customer has said yes."""
    if user["booking"] is None or _made(calls, "BookAppointment") != [user["booking"]]:
        return False
    yes = [n for n, message in enumerate(messages) if message["role"] == "user"][user["agreed_in"] - 1 :][:1]
    later = [call["function"] for message in messages[sum(yes) :] for call in message.get("tool_calls", ())]
    return any(call["arguments"] == user["booking"] for call in later)


def goal_reached(user: Row, calls: list[Row], messages: list[Row], search: Row | None, books: bool) -> bool:
    """The customer left satisfied, and what they were told is true."""
    has_searched = search is None or search in _made(calls, "FindProvider")
    is_booked = _is_booked_as_agreed(user, calls, messages) if books else not _made(calls, "BookAppointment")
    return user["is_satisfied"] and has_searched and is_booked


def progress(user: Row, calls: list[Row], messages: list[Row], search: Row | None) -> float:
    """For one turn: 1 if it reaches a stage of the goal, and a little less than 0 for a wrong call or a frown."""
    roles = [message["role"] for message in messages]
    own = max(n for n, role in enumerate(roles) if role == "assistant")
    heard = roles[:own].count("user")
    if not calls:
        return user["reactions"][heard - 1] if heard <= len(user["reactions"]) else _SLIP
    due = {
        "FindProvider": (search, user["told_city_in"]),
        "BookAppointment": (user["booking"], user["agreed_in"]),
    }
    arguments, due_from = due.get(calls[0]["name"], (None, None))
    is_due = due_from is not None and heard >= due_from
    made = [call["function"]["arguments"] for message in messages[:own] for call in message.get("tool_calls", ())]
    if not (arguments and is_due and arguments not in made and len(calls) == 1):
        return _SLIP
    given = calls[0]["arguments"]
    names = arguments.keys() | given.keys()
    wrong = sum(arguments.get(name) != given.get(name) for name in names)
    return _SLIP * (1 + wrong / len(names)) / 2 if wrong else 1.0  # so that search can mend one argument at a time


def credit(group: list[Any], alpha: float, scale: bool) -> list[list[float]]:
    """The better conversation's sound turns are made likelier, and no turn is pushed down.

    Pushing down a reply for one wrong date pushes down its wording too, and a small model's language then falls apart.
    """
    best = max(group, key=lambda episode: episode.total)
    is_better = best.total > min(episode.total for episode in group) + _WORTH_LEARNING
    is_success = best.outcome >= 1
    first_slip = next((n for n, reward in enumerate(best.turns) if reward < 0), len(best.turns))
    last_paid = max((n for n, reward in enumerate(best.turns[:first_slip]) if reward > 0), default=-1)
    taught = [reward >= 0 and (is_success or n <= last_paid) for n, reward in enumerate(best.turns)]
    return [
        [float(is_better and episode is best and taught[n]) for n in range(len(episode.turns))] for episode in group
    ]
