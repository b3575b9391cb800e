"""The times and dates that a text names, each with all that it may mean."""

import calendar
import contextlib
import re
from collections.abc import Iterable, Iterator
from datetime import date, timedelta

Found = tuple[re.Match[str], set[str]]
"""A match, and its readings, such as `time 16:15`, `date 03-07` and, where it has a year, `date 03-07 of 2019`."""

_ANY_CASE = re.IGNORECASE | re.ASCII  # in Unicode, a Turkish İ would match too
COUNTS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve")
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_MONTH = r"(?P<month>jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?|sep(?:t|tember)?"
_MONTH += r"|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)\b\.?"
_DAY = r"(?P<day>[12]\d|3[01]|0?[1-9])"
_ORDINAL = r"(?:st|nd|rd|th)"
_YEAR = r"(?:,? (?P<year>(?:19|20)\d\d)\b)?"
_ISO_DATE = re.compile(r"\b(?P<year>(?:19|20)\d\d)-(?P<month>\d\d)-(?P<day>\d\d)(?:T(?=\d)|\b)")
_NAMED_DATES = (
    _ISO_DATE,
    re.compile(rf"\b{_MONTH} (?:the )?{_DAY}{_ORDINAL}?\b(?!:){_YEAR}", _ANY_CASE),
    re.compile(rf"\b{_DAY}{_ORDINAL}? (?:of )?{_MONTH}{_YEAR}", _ANY_CASE),
)
_DAY_ALONE = re.compile(rf"\b{_DAY}{_ORDINAL}\b(?: of (?P<which>this|the|next) month)?(?! (?-i:[A-Z]))", _ANY_CASE)
_RELATIVE = re.compile(
    r"\b(?:(?P<after>day after )?tomorrow|today|tonight|yesterday)\b"
    rf"|\b(?:(?:next|this) )?(?P<weekday>{'|'.join(_WEEKDAYS)})s?\b(?: (?:of )?(?:next|this) week)?",
    _ANY_CASE,
)
_HOUR_WORDS = "|".join(COUNTS[1:])
_PART = r"morning|afternoon|evening|night"
_TIME = re.compile(
    rf"""(?:\b(?P<before>{_PART})\ (?:at\ )?)?
    (?:\b(?P<fraction>half\ past|quarter\ past|quarter\ to)\ )?
    (?<![\d.:])(?:(?<!-)|(?<=:\d\d-)|(?<=m-))(?P<hour>2[0-3]|[01]?\d|\b(?:{_HOUR_WORDS})\b)(?::(?P<minute>[0-5]\d)(?::\d\d)?)?(?!\d|\.\d|-\d+(?![\d:])|{_ORDINAL})
    (?P<clock>\ ?o.?clock)?
    (?:\ ?(?P<half>[ap])\.?m\b|\ (?:in\ the|at)\ (?P<after>{_PART}))?""",
    _ANY_CASE | re.VERBOSE,
)
_TODAY = re.compile(r"\b(?:today|current date|now)\b", _ANY_CASE)
_NOON = re.compile(r"\b(?:12 )?(noon|midnight)\b", _ANY_CASE)


def stated_date(text: str) -> date | None:
    """The day that a system prompt gives: the first whole date after a word such as "today", or else the first."""
    start = found.start() if (found := _TODAY.search(text)) else 0
    for match in (each for part in (text[start:], text) for pattern in _NAMED_DATES for each in pattern.finditer(part)):
        with contextlib.suppress(ValueError, TypeError):
            return date(int(match["year"]), _month_number(match["month"]), int(match["day"]))
    return None


def _month_number(month: str) -> int:
    return int(month) if month.isdigit() else _MONTHS.index(month[:3].lower()) + 1


def _named_date(match: re.Match[str], today: date | None) -> set[str]:
    """Where today is unknown, a weekday can be matched only through a whole date's own."""
    month = _month_number(match["month"])
    day = f"date {month:02}-{int(match['day']):02}"
    readings = {day, f"{day} of {match['year']}"} if match["year"] else {day}
    if today is None and match["year"]:
        with contextlib.suppress(ValueError):
            readings.add(_WEEKDAYS[calendar.weekday(int(match["year"]), month, int(match["day"]))])
    return readings


def _relative_date(match: re.Match[str], today: date | None) -> set[str]:
    """People disagree on which Friday is next Friday, so a weekday is any in the coming two weeks."""
    name = (match["weekday"] or match[0]).lower().replace("tonight", "today")
    if today is None:
        return {name}
    if match["weekday"]:
        first = int("next" in match[0].lower())
        offsets = [n for n in range(first, 15) if _WEEKDAYS[(today.weekday() + n) % 7] == name]
    else:
        offsets = [{"yesterday": -1, "today": 0, "tomorrow": 1}.get(name, 2)]
    return {f"date {today + timedelta(days):{form}}" for days in offsets for form in ("%m-%d", "%m-%d of %Y")}


def without_other_years(readings: frozenset[str], known: set[str]) -> frozenset[str]:
    """Less each day that they put in one year, while it is known only in others."""
    unknown = {each.partition(" of ")[0] for each in readings - known if each.startswith("date ") and " of " in each}
    return readings - {day for day in unknown if any(each.startswith(f"{day} of ") for each in known)}


def _time(match: re.Match[str]) -> set[str]:
    """Empty for a bare number."""
    part = (match["half"] or match["before"] or match["after"] or "").lower()
    if not (part or match["minute"] or match["clock"] or match["fraction"]):
        return set()
    hour = int(match["hour"]) if match["hour"].isdigit() else COUNTS.index(match["hour"].lower())
    if hour > 12 or (match["hour"].startswith("0") and not part):
        hours = [hour]
    elif part:
        hours = [hour % 12 + (0 if part in ("a", "morning") else 12)]
    else:
        hours = [hour % 12, hour % 12 + 12]
    shift = {"half past": 30, "quarter past": 15, "quarter to": -15}.get((match["fraction"] or "").lower(), 0)
    minutes = [(60 * each + int(match["minute"] or 0) + shift) % (24 * 60) for each in hours]
    return {f"time {each // 60:02}:{each % 60:02}" for each in minutes}


def find_moments(text: str, today: date | None) -> Iterator[Found]:
    """The most exact forms come first. Later matches may overlap them."""
    for pattern in _NAMED_DATES:
        yield from ((match, _named_date(match, today)) for match in pattern.finditer(text))
    yield from ((match, _relative_date(match, today)) for match in _RELATIVE.finditer(text))
    for match in _DAY_ALONE.finditer(text):
        months: Iterable[int] = range(1, 13)
        if today and match["which"]:
            months = [(today.month - 1 + (match["which"].lower() == "next")) % 12 + 1]
        yield match, {f"date {month:02}-{int(match['day']):02}" for month in months}
    for match in _NOON.finditer(text):
        yield match, {"time 12:00" if match[1].lower() == "noon" else "time 00:00"}
    yield from ((match, readings) for match in _TIME.finditer(text) if (readings := _time(match)))
