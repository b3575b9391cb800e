"""The facts that a text states, and those that a conversation has made known.

A fact is a name, a number, a time, a date, or a yes or no. It has readings, as "4:15" may be morning or afternoon, and
two facts are the same if they share one.
"""

import functools
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import date
from typing import Any

from toolrl.episode import Message
from toolrl.rewards.numbers import lone_number
from toolrl.rewards.replies.moments import COUNTS, find_moments, stated_date, without_other_years
from toolrl.rewards.replies.wording import NEGATION, content_stems, is_common, sentences, stems

_WORD = re.compile(r"[\u3040-\u9fff]|[^\W_\u3040-\u9fff]+")  # each Chinese or Japanese character is one
_CAPITALISED = re.compile(r"\b[A-Z][^\W_]*(?:['’]s)?(?: [A-Z][^\W_]*(?:['’]s)?)*")
_PHONE = re.compile(r"(?<![\w.])\+?\(?\d{1,4}\)?(?:[ .-]\(?\d{2,4}\)?){1,3}[.-]\d{3,4}\b")
_CODE = re.compile(r"\b(?=\w*\d)(?=[A-Za-z])\w+(?:-\w+)*\b|\b[A-Z]+-\d[\w-]*|(?<![\w.+-])[\w.+-]{1,64}@[\w.-]+\w")
_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?")
_TEENS = ("thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen")
_TENS = ("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")
_IN_WORDS = {word: n for n, word in enumerate((*COUNTS, *_TEENS))} | {w: 10 * n for n, w in enumerate(_TENS, 2)}
_COUNT = re.compile(
    rf"\b(?:(?:{'|'.join(_TENS)})[ -](?:{'|'.join(COUNTS[1:10])})|{'|'.join(_IN_WORDS)})\b", re.IGNORECASE | re.ASCII
)
_YES_OR_NO = re.compile(r"\b(?:yes|yeah|yep|indeed|no|nope)\b(?! (?:problem|worries))|\b(?:it|they) (?:is|are|does|do)")
_BETWEEN_VALUES = re.compile(r"[|,;\n\t=]|: ")
_BETWEEN_CLAUSES = re.compile(r"[,;]|\b(?:and|but)\b")
_LONGEST_VALUE = 12  # words
_LONGEST_TEXT = 50_000  # characters


@dataclass(frozen=True)
class Fact:
    """Something that a text states, and where."""

    text: str
    readings: frozenset[str]
    start: int = 0
    is_sure: bool = True  # If not, as with "one" in "a nice one", it can give a fact but never be a false one.

    def is_in(self, facts: list["Fact"]) -> bool:
        return any(self.readings & other.readings for other in facts)


def _words(text: str) -> tuple[str, ...]:
    return tuple(_WORD.findall(text.casefold()))


def _name_reading(words: tuple[str, ...]) -> str:
    return f"name {' '.join(words)}"


def _abbreviates(short: tuple[str, ...], whole: tuple[str, ...]) -> bool:
    """As `San Fran` and `SF` do `San Francisco`."""
    if len(short) == 1 and len(whole) > 1 and short[0] == "".join(word[0] for word in whole):
        return True
    return all(any(word.startswith(part) for word in whole) for part in short)


class _Reader:
    """Collects the facts of one text. Each piece of it belongs to the first fact that claims it."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.rest = text  # With the claimed pieces blanked.
        self.facts: list[Fact] = []

    def claim(self, start: int, end: int, readings: set[str], is_sure: bool = True) -> None:
        if "\0" not in self.rest[start:end]:
            self.facts.append(Fact(self.text[start:end].strip(), frozenset(readings), start, is_sure))
            self.rest = self.rest[:start] + "\0" * (end - start) + self.rest[end:]

    def claim_quantities(self, today: date | None) -> None:
        for match in _PHONE.finditer(self.rest):
            if not re.fullmatch(r"\d{4}-\d\d-\d\d", match[0]):
                digits = re.sub(r"\D", "", match[0])
                self.claim(*match.span(), {f"number {digits[-10:]}"})
        for match, readings in find_moments(self.rest, today):
            self.claim(*match.span(), readings)
        for match in _CODE.finditer(self.rest):
            self.claim(*match.span(), {_name_reading(_words(match[0]))})
        for match in _NUMBER.finditer(self.rest):
            if (number := lone_number(match[0])) is not None:
                self.claim(*match.span(), {f"number {number.normalize():f}"})
        for match in _COUNT.finditer(self.rest):
            count = sum(_IN_WORDS[word] for word in _words(match[0]))
            self.claim(*match.span(), {f"number {count}"}, is_sure=count != 1)


@functools.lru_cache(4096)  # a conversation is read again for each of its turns
def _quantities_in(text: str, today: date | None) -> list[Fact]:
    reader = _Reader(text)
    reader.claim_quantities(today)
    return reader.facts


class Known:
    """What a conversation holds so far. The assistant's own words make nothing true, so they are left out."""

    def __init__(self) -> None:
        self.today: date | None = None
        self.readings: set[str] = set()
        self.stems: set[str] = set()
        self._heard = ""
        self._capitals: set[str] = set()  # The user's words in capitals, such as `SF`.
        self._values: dict[str, set[tuple[str, ...]]] = defaultdict(set)  # by their first word
        self._flags: dict[str, set[str]] = {}  # The content words of each key that holds true or false.
        self._question = ""
        self._replies = ""

    def hear(self, message: Message) -> None:
        text = str(message["content"])[:_LONGEST_TEXT]
        self.stems |= stems(text)
        if message["role"] == "assistant":
            self._replies += f" {' '.join(_words(text))} "
            for call in message.get("tool_calls") or ():
                self.stems |= stems(json.dumps(call["function"], default=str))
            return
        self._heard += f" {' '.join(_words(text))} "
        if message["role"] == "system":
            self.today = self.today or stated_date(text)
        if message["role"] == "user":
            self._question = text
            self._capitals.update(each.casefold() for each in re.findall(r"\b[A-Z]{2,4}\b", text))
        if message["role"] != "tool":
            self._add_quantities(text)
            return
        try:
            self._add_value(json.loads(text), "")
        except (ValueError, RecursionError):
            self.readings.add(f"number {len(text.strip().splitlines())}")
            for piece in dict.fromkeys(_BETWEEN_VALUES.split(text)):
                self._add_value(piece, "")
            self._add_quantities(text)

    def expect(self, reply: str) -> None:
        """Learns a right reply's names, so that they are found in any letter case."""
        for fact in self.facts_in(reply):
            if any(each.startswith("name ") for each in fact.readings):
                self._add_name(_words(fact.text))

    def accept(self, answer: str) -> None:
        """Takes a task's right answer as known."""
        self._add_value(answer, "")

    def _add_quantities(self, text: str) -> list[Fact]:
        facts = _quantities_in(text, self.today)
        for fact in facts:
            self.readings |= fact.readings
        return facts

    def _add_name(self, words: tuple[str, ...]) -> None:
        if 0 < len(words) <= _LONGEST_VALUE:
            self._values[words[0]].add(words)

    def _add_value(self, value: Any, key: str) -> None:
        if isinstance(value, dict):
            for name, member in value.items():
                self._add_value(member, name)
        elif isinstance(value, list):
            self.readings.add(f"number {len(value)}")
            for item in value:
                self._add_value(item, key)
        elif (text := str(value).strip()).lower() in ("true", "false"):
            if words := content_stems(key):
                self._flags[key] = words
                self.readings.add(f"{key} is {text.lower()}")
        elif value is not None:
            quantities = self._add_quantities(text)
            if sum(len(_words(fact.text)) for fact in quantities) < len(_words(text)):
                self._add_name(_words(text))
                self.readings.add(_name_reading(_words(text)))

    def holds(self, fact: Fact) -> bool:
        """A name may have been said in other case, shortened, or by its initials."""
        if fact.readings & self.readings:
            return True
        if not any(each.startswith("name ") for each in fact.readings):
            return False
        words = _words(re.sub(r"['’]s\b", "", fact.text))
        initials = "".join(word[0] for word in words)
        if len(words) > 1 and any(each.startswith(initials) for each in self._capitals):
            return True
        if len(words) > 1 and f" {words[0]} {words[1][:3]}" in self._heard:
            return True
        return f" {' '.join(word for word in words if not is_common(word))} " in self._heard

    def is_old(self, fact: Fact) -> bool:
        """Whether the assistant has said it before, in these words."""
        return f" {' '.join(_words(fact.text))} " in self._replies

    def facts_in(self, reply: str) -> list[Fact]:
        """In the order of the text, each once."""
        reader = _Reader(reply[:_LONGEST_TEXT])
        self._claim_values(reader)
        reader.claim_quantities(self.today)
        self._claim_names(reader)
        found = [replace(fact, readings=without_other_years(fact.readings, self.readings)) for fact in reader.facts]
        facts = sorted([*found, *self._flags_in(reader.rest)], key=lambda fact: fact.start)
        distinct = []
        stated: set[str] = set()
        for fact in facts:
            if not fact.readings & stated:
                distinct.append(fact)
                stated |= fact.readings if fact.is_sure else set()
        return distinct

    def _claim_values(self, reader: _Reader) -> None:
        """The longest first, so that `17 Jewels Salon` is one name and no number."""
        tokens = list(_WORD.finditer(reader.text))
        words = tuple(token[0].casefold() for token in tokens)
        found = [
            (tokens[n], tokens[n + len(value) - 1], value)
            for n, word in enumerate(words)
            for value in self._values.get(word, ())
            if words[n : n + len(value)] == value
        ]
        for first, last, value in sorted(found, key=lambda each: (-len(each[2]), each[0].start())):
            is_plain = all(map(is_common, value))
            is_sure = not is_plain or (first[0][0].isupper() and not _opens_sentence(reader.text, first.start()))
            reader.claim(first.start(), last.end(), self._readings_of(value), is_sure)

    def _readings_of(self, name: tuple[str, ...]) -> set[str]:
        if _name_reading(name) in self.readings:
            return {_name_reading(name)}
        wholes = [value for values in self._values.values() for value in values if _abbreviates(name, value)]
        return set(map(_name_reading, [name, *wholes]))

    def _claim_names(self, reader: _Reader) -> None:
        """Capitals mark a name, except on a sentence's first word."""
        for match in _CAPITALISED.finditer(reader.rest):
            tokens = list(_WORD.finditer(reader.rest, *match.span()))
            if _opens_sentence(reader.text, match.start()) and (len(tokens) == 1 or is_common(tokens[0][0])):
                tokens = tokens[1:]
            if not all(is_common(token[0]) for token in tokens):
                start = tokens[0].start()
                reader.claim(start, match.end(), self._readings_of(_words(reader.text[start : match.end()])))

    def _flags_in(self, text: str) -> Iterator[Fact]:
        """A statement with a flag's words gives its value. So does a plain yes or no, if the user asked about it."""
        statements = [each for each in sentences(text) if not each[0].rstrip().endswith("?")]
        clauses = [(each.start(), clause) for each in statements for clause in _BETWEEN_CLAUSES.split(each[0])]
        for key, words in self._flags.items():
            is_asked = words <= stems(self._question)
            named = [each for each in clauses if words <= stems(each[1])]
            answers = [each for each in clauses if is_asked and _YES_OR_NO.search(each[1].lower())]
            for start, clause in (named or answers)[:1]:
                reading = f"{key} is {'false' if NEGATION.search(clause) else 'true'}"
                yield Fact(reading, frozenset([reading]), start)


def _opens_sentence(text: str, position: int) -> bool:
    before = text[max(0, position - 8) : position].rstrip(" \t\"'“*(")
    return not before or before[-1] in ".!?:\n-"
