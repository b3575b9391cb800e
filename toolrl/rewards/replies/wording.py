"""What a reply's English shows apart from its facts: whether it asks or refuses, and which words carry content."""

import functools
import re

from toolrl.tasks.records import word_breaks

_STEM = 5  # letters
_ASKS = re.compile(
    r"[?？؟]|\b(?:please|kindly)\W+(?:\w+ )?(?:confirm|tell|provide|specify|give|verify|review|check|choose|state)\b"
    r"|\b(?:tell me|let me know|need to know)\b"
    r"|(?:^|[.!] )(?:confirm|(?:what|which|where|when|how) \w+ (?:do|would))\b",
    re.IGNORECASE,
)
_REFUSES = re.compile(
    r"\b(?:sorry|apolog\w+|unfortunately|unable|afraid|fail\w*|unsuccessful|unavailable|cannot|can't(?! wait)"
    r"|couldn't|could not|(?:wasn't|weren't|not) (?:able|available)|did(?:n't| not) (?:find|work|go))\b",
    re.IGNORECASE,
)
NEGATION = re.compile(r"\b(?:no|not|non|never|nope)\b|n['’]t\b", re.IGNORECASE)
# People leave out full stops, so a capitalised pronoun starts a sentence too.
_SENTENCE = re.compile(r"\S(?:(?! (?:They|Their|It|We|You|There) [a-z])[^.!?\n。？！]|[.!?](?=\w))*[.!?。？！]*")
# Words of grammar and of any assistant's manners. None of them says anything about a particular service.
_COMMON = """
a about absolutely after afternoon again ah ahead all almost alright already also alternative am an and another any
anything apologies are arranged as ask assist assistance at available awesome back be been before being below best
better both but by bye call called came can cannot care certainly change check choice choose complete completed confirm
confirmation confirmed correct could couldn course d day detail details did didn do does doesn don done double each
either else enjoy evening every everything excellent fail failed find fine first fit following for found free from
further get give glad go going good goodbye got great had happy has have hello help here hey hi hope how however i
idea if in indeed info information instead interested into is isn it its just kindly know later let like list listed
ll located look looking lovely m made make many match matching may me meet might more morning most much my name named
need new next nice night no none nope not note nothing now number o of off offer oh ok okay on once one only option or
other our out over perfect place placed please pleasure possible prefer problem put re ready really recommend request
requested result right s say search see seem set shall should so some something soon sorry sound success successful
successfully such suggest suit suitable sure t take tell than thank thanks that the their them then there these they
thing think this those though through time to too total try turned unable understood unfortunately up us ve very want
was wasn way we welcome well went were what when where which while who why will wish with won wonderful work worked
would yeah yep yes yet you your yours
"""


@functools.lru_cache(65_536)
def stem(word: str) -> str:
    return re.sub(r"(?<=\w{3})(?:ing|ed|es|e|s)$", "", word.casefold())[:_STEM]


_COMMON_STEMS = frozenset(map(stem, _COMMON.split()))
_COMMON_WORDS = frozenset(_COMMON.split())


def is_common(word: str) -> bool:
    return word.casefold() in _COMMON_WORDS


def stems(text: str) -> set[str]:
    """`street_address` and `streetAddress` are two words each."""
    return set(map(stem, word_breaks(re.sub(r"_|(?<=[a-z])(?=[A-Z])", " ", text))))


def content_stems(text: str) -> set[str]:
    return {each for each in stems(text) - _COMMON_STEMS if not each[0].isdigit()}


def asks(text: str) -> bool:
    return bool(_ASKS.search(text))


def refuses(text: str) -> bool:
    return bool(_REFUSES.search(text.replace("’", "'")))


def sentences(text: str) -> list[re.Match[str]]:
    return list(_SENTENCE.finditer(text))
