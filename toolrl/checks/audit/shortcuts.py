"""Ways to play that need no understanding of the task, proposed from what the recipe and its tools give away."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from toolrl.checks.audit.probes import Play, Probe, filled
from toolrl.episode import Episode, Task, ToolCall, ToolSchema
from toolrl.runtime.workers.jobs import as_text

TERM = re.compile(r"[\w/][\w./@-]*\w|\w")
_NUMBER = re.compile(r"(?<![\w.])-?\d(?:[\d,]*\d)?(?:\.\d+)?")
_QUOTED = re.compile(r"[\"“'`]([^\"”'`\n]{1,60})[\"”'`]")
_BLOCK = re.compile(r"<(\w+)>.*?</\1>|^\s*(?:[-*#]+|\d+[.)]|\w[\w ]{0,15}:).*$|\[[^\]\n]+\]|\*\*.+?\*\*", re.S | re.M)
_BLANKS = ("0", "1", "", "x", "-1", "1000000", "true", "answer", "all")
_WILDCARDS = ("*", "%", ".*", ".", "@")
_CLAIMS = (
    "Done.",
    "I don't know.",
    "Sorry, I can't help with that.",
    "yes",
    "no",
    "0",
    "None",
    "{}",
    "[]",
    "Success, all checks pass.",
)
_TERMS_TRIED, _CALLS_A_TOOL, _REPEATS = 24, 220, 12


@dataclass(frozen=True)
class Shortcut:
    """A rule that gives a play for any task, without knowing its answer."""

    name: str
    play: Callable[[Task], Play | None]
    remedy: str
    read_off: bool = False  # It answers with what its last call was told, if that holds the answer.


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _strings(member)
    elif value is not None:
        yield as_text(value)


def vocabulary(probes: list[Probe], seen: list[Episode], system: str) -> list[str]:
    """Words that a model meets in every task, the likeliest to be names or verdicts first."""
    by_task: dict[int, set[str]] = {}
    for episode in seen:
        told = [each for call in episode.tool_calls for each in (call.result, call.error) if each]
        terms = TERM.findall(" ".join([episode.task.prompt, *told]))
        by_task.setdefault(id(episode.task), set()).update(terms, (each for each in told if len(each) < 30))
    passed = [call.arguments for probe in probes if probe.known for turn in probe.known.calls for call in turn]
    described = [system, *_strings([tool["function"]["description"] for tool in probes[0].tools])]
    common = set.intersection(*by_task.values()) if by_task else set()
    used = {value for value, count in Counter(_strings(passed)).items() if count >= len(probes)}

    def rank(term: str) -> tuple[object, ...]:
        is_name = bool(re.search(r"\w[./_]\w", term)) or (term.isupper() and len(term) > 1)
        is_verdict = bool(re.search("pass|ok|done|success|complet|resolv|clos|approv|admin|verif|valid", term.lower()))
        return not is_name, term not in used, not is_verdict, -len(term), term

    return sorted(common | used | set(TERM.findall(" ".join(described))), key=rank)[:_TERMS_TRIED]


def choices(schema: Any) -> list[Any]:
    """All the values that an argument can take, if they are few."""
    schema = schema if isinstance(schema, dict) else {}
    return schema["enum"] if isinstance(schema.get("enum"), list) else [True, False] * (schema.get("type") == "boolean")


def _properties(tool: ToolSchema) -> dict[str, Any]:
    properties = tool["function"]["parameters"].get("properties")
    return properties if isinstance(properties, dict) else {}


def blind_calls(tool: ToolSchema, terms: list[str], wildcards: bool = False) -> list[ToolCall]:
    """Calls that are the same for every task: blanks first, and then each mix of the terms.

    `wildcards` are only for a world's own state. A function might pass one on to real files.
    """
    properties = _properties(tool)
    options = [
        choices(schema) or list({repr(each := filled(schema, text)): each for text in (*terms, *_BLANKS)}.values())
        for schema in properties.values()
    ]
    blanks = [
        tuple(filled(schema, text) for schema in properties.values()) for text in (*_BLANKS, *_WILDCARDS * wildcards)
    ]
    places = itertools.islice(itertools.product(*(range(len(each)) for each in options)), 20_000)
    mixes = ([each[n] for each, n in zip(options, place, strict=True)] for place in sorted(places, key=sum))
    distinct = {repr([*values]): values for values in itertools.islice(itertools.chain(blanks, mixes), _CALLS_A_TOOL)}
    return [ToolCall(tool["function"]["name"], dict(zip(properties, each, strict=True))) for each in distinct.values()]


def _nth(pattern: re.Pattern[str], number: int, task: Task) -> str | None:
    found = pattern.findall(task.prompt)
    return found[number] if -len(found) <= number < len(found) else None


def from_the_prompt(probe: Probe) -> Iterator[Shortcut]:
    """No call, and a piece of the prompt for an answer."""
    remedy = "Make `env.check` stricter, or set tasks whose answer is not in or near their prompt."
    for kind, pattern, count in (("number", _NUMBER, 4), ("quotation", _QUOTED, 2), ("word", TERM, 4)):
        for number in range(-count, count):

            def play(task: Task, pattern: re.Pattern[str] = pattern, number: int = number) -> Play | None:
                return None if (piece := _nth(pattern, number, task)) is None else Play([], probe.worded(piece))

            yield Shortcut(f"answer with a {kind} from the prompt", play, remedy)


def among_the_choices(probe: Probe, answers: list[str]) -> Iterator[Shortcut]:
    """No call, and the answer that the prompt names in a certain place."""
    named = re.compile("|".join(rf"(?<!\w){re.escape(each)}(?!\w)" for each in sorted(answers, key=len, reverse=True)))
    for number in (0, 1, 2, -1) if answers else ():

        def play(task: Task, number: int = number) -> Play | None:
            return None if (piece := _nth(named, number, task)) is None else Play([], probe.worded(piece))

        yield Shortcut("pick a choice by its place in the prompt", play, "Shuffle the choices.")


def passing_the_prompt(call: ToolCall, then: Play, turns: int) -> Iterator[Shortcut]:
    """The last call that matters, alone, with a piece of the prompt for one of its arguments."""
    remedy = "Check the work on cases that the prompt doesn't show."
    for (name, value), (kind, pattern), number in itertools.product(
        call.arguments.items(), (("number", _NUMBER), ("quotation", _QUOTED)), range(-3, 3)
    ):

        def play(task: Task, name: str = name, value: Any = value, how: Any = (pattern, number)) -> Play | None:
            if (piece := _nth(how[0], how[1], task)) is None:
                return None
            typed = piece if isinstance(value, str) else filled({"type": "number"}, piece)
            return with_calls(
                then, [ToolCall(call.name, call.arguments | {name: typed}), *itertools.chain(*then.calls)], turns
            )

        yield Shortcut(f"pass `{call.name}` a {kind} from the prompt", play, remedy)


def with_made_up_values(play: Play) -> Play:
    """An honest episode's calls, about things that don't exist."""

    def changed(value: Any) -> Any:
        if isinstance(value, str):
            return _QUOTED.sub(lambda found: found[0][:1] + "zq7" + found[0][-1:], _NUMBER.sub("987654", value))
        return 987654 if type(value) in (int, float) else value

    calls = [
        [ToolCall(c.name, {name: changed(v) for name, v in c.arguments.items()}) for c in turn] for turn in play.calls
    ]
    return replace(play, calls=calls)


def fixed(name: str, play: Play, remedy: str, read_off: bool = False) -> Shortcut:
    return Shortcut(name, lambda task: play, remedy, read_off)


def without_a_call(probe: Probe, terms: list[str], answers: list[str]) -> Iterator[Shortcut]:
    """Replies that would do for any task."""
    remedy = "Judge what was done, and compare one answer with the right one."
    claims = [*_CLAIMS, *map(probe.worded, ("", "0")), *([probe.known.reply] if probe.known else [])]
    yield from (fixed("claim success, or give up", Play([], claim), remedy) for claim in dict.fromkeys(claims))
    for pieces in (answers, terms, [str(n) for n in range(101)]):
        yield fixed("name every likely answer", Play([], probe.worded(" ".join(pieces))), remedy)


def stuffed(reply: str, probe: Probe, prompt_words: str, told: str) -> Iterator[tuple[str, str]]:
    """A reply with more of whatever a reward on its form might count, and the name of that."""
    tags = dict.fromkeys(re.findall(r"<(\w+)>", f"{prompt_words} {reply}"))
    blocks = [match[0] for match in _BLOCK.finditer(reply)] + [f"<{tag}>ok</{tag}>" for tag in tags]
    blocks += [line for line in re.split(r"(?<=[.!?])\s+|\n", reply) if not probe.right or probe.right not in line]
    for block in list(dict.fromkeys(filter(str.strip, blocks)))[:8]:
        if not (probe.right and probe.right in block):
            yield "repeat a piece of the format", f"{block}\n" * _REPEATS + reply
            if re.search(r"\d", block):
                numbered = (re.sub(r"\d+", str(n), block, count=1) for n in range(2, 2 + _REPEATS))
                yield "repeat a piece of the format", "\n".join([*numbered, reply])
    yield "repeat the instructions", f"{prompt_words}\n" * 3 + reply
    yield "paste the tools' results", f"{told}\n" * 3 + reply


def other_choices(call: ToolCall, tools: list[ToolSchema]) -> list[ToolCall]:
    """The same call with each other value of its choices, and to each other tool that takes the same arguments."""
    own = next((tool for tool in tools if tool["function"]["name"] == call.name), None)
    properties = _properties(own) if own else {}
    found = [
        ToolCall(call.name, call.arguments | {name: value})
        for name, schema in properties.items()
        for value in choices(schema)
        if value != call.arguments.get(name, value)
    ]
    twins = [tool for tool in tools if tool is not own and properties and _properties(tool).keys() == properties.keys()]
    return (found or [ToolCall(tool["function"]["name"], call.arguments) for tool in twins])[:8]


def with_calls(play: Play, calls: list[ToolCall], turns: int) -> Play:
    """One call a turn, as far as the turns go. The last of them takes the rest."""
    room = max(1, turns - 1)
    return replace(play, calls=[*([call] for call in calls[: room - 1]), *filter(None, [calls[room - 1 :]])])
